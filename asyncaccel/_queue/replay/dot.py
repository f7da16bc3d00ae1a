"""A recording in Graphviz's language."""

from __future__ import annotations

from collections.abc import Sequence

from .nodes import Node

# Graphviz reads HTML entities, and escapes such as \N, even inside a quoted label.
_ESCAPES = {
    **{code: f"\\\\x{code:02x}" for code in (*range(32), 127)},
    **str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": "\\n"}),
}


def to_dot(name: str, nodes: Sequence[Node]) -> str:
    lines = ["digraph {", f"  label={_quoted(name)};"]
    for position, node in enumerate(nodes):
        lines.append(f"  n{position} [label={_quoted(node.name)}, shape={_shape(node)}];")
        lines += [f"  n{earlier} -> n{position};" for earlier in node.earlier]
    return "\n".join([*lines, "}", ""])


def _shape(node: Node) -> str:
    operation = node.operation
    return "hexagon" if operation.external else "box" if operation.on_device else "ellipse"


def _quoted(text: object) -> str:
    return f'"{str(text).translate(_ESCAPES)}"'
