"""Imports run one way, and each optional library has one home."""

import ast
from importlib.util import resolve_name

from support import ROOT

#: Each may import only those before it.
LAYERS = ["_native", "_task", "_kernel", "_backend", "_queue", "_comm", "_insight"]
HOMES = {
    "cupy": "asyncaccel._backend.cuda",
    "numba": "asyncaccel._kernel",
    "llvmlite": "asyncaccel._kernel",
    "mpi4py": "asyncaccel._comm",
}


def imports():
    """Every (importing package, imported name), those inside functions too."""
    for path in (ROOT / "asyncaccel").rglob("*.py"):
        package = ".".join(path.relative_to(ROOT).parent.parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((package, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from ((package, f"{module}.{alias.name}") for alias in node.names)


def height(name):
    part = [*name.split("."), ""][1]
    return LAYERS.index(part) if part in LAYERS else len(LAYERS)


def test_no_layer_imports_one_above_it():
    ours = [(package, name) for package, name in imports() if name.startswith("asyncaccel")]
    assert ours
    assert [(package, name) for package, name in ours if height(name) > height(package)] == []


def test_each_library_is_imported_only_in_its_home():
    uses = [(package, name.split(".")[0]) for package, name in imports()]
    uses = [(package, library) for package, library in uses if library in HOMES]
    assert {library for _, library in uses} == set(HOMES)
    assert [use for use in uses if not use[0].startswith(HOMES[use[1]])] == []
