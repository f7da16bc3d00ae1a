"""Finding a CUDA C kernel's pointers to const in its source, before the compiler has seen it."""

from __future__ import annotations

import functools
import re

_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.DOTALL)
_MACRO = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)(?![\w(])(.*)$", re.MULTILINE)
_TYPEDEF = re.compile(r"\btypedef\b([^;{}()]*?)\b(\w+)\s*;")
_USING = re.compile(r"\busing\s+(\w+)\s*=([^;{}()]*);")
_ANGLES = re.compile(r"<[^<>]*>")
_WORD = re.compile(r"\w+")


@functools.lru_cache(maxsize=256)
def const_pointers(source: str, name: str, count: int) -> tuple[bool, ...]:
    """Whether each of the `count` parameters of the kernel `name` surely points to const."""
    text = _expanded(_COMMENT_OR_STRING.sub(" ", source.replace("\\\n", " ")))
    aliases: dict[str, list[str]] = {}
    for alias, meaning in (*_USING.findall(text), *(m[::-1] for m in _TYPEDEF.findall(text))):
        aliases.setdefault(alias, []).append(meaning)
    for parameters in re.findall(r"\btemplate\s*<([^<>]*)>", text):
        for word in _WORD.findall(parameters):
            aliases.pop(word, None)
    plain_name = re.escape(name.partition("<")[0].rpartition("::")[2].strip())
    # There may be several: declarations, overloads, and the branches of an #if.
    found = re.findall(rf"\b{plain_name}\s*(?:<[^<>();]*>\s*)?\(([^()]*)\)", text)
    lists = [_without_angles(parameters).split(",") for parameters in found]
    if not lists or any(len(parameters) != count or "#" in str(parameters) for parameters in lists):
        return (False,) * count
    return tuple(
        all(_points_to_const(parameter, aliases) for parameter in alternatives)
        for alternatives in zip(*lists, strict=True)
    )


def _expanded(text: str) -> str:
    """With the macros replaced that take no arguments. One with several meanings says nothing."""
    macros: dict[str, str] = {}
    for name, meaning in _MACRO.findall(text):
        macros[name] = "" if name in macros else meaning
    return _WORD.sub(lambda word: macros.get(word[0], word[0]), _MACRO.sub("", text))


def _without_angles(text: str) -> str:
    while (shorter := _ANGLES.sub(" ", text)) != text:
        text = shorter
    return text


def _points_to_const(declaration: str, aliases: dict[str, list[str]]) -> bool:
    target, *pointers = re.split(r"[*\[]", _without_angles(declaration))
    words = _WORD.findall(target)
    if pointers:
        return len(pointers) == 1 and "const" in words
    # A `const` here belongs to the pointer itself, so only the alias's meaning counts.
    kind = next((word for word in words if word not in ("const", "volatile")), "")
    rest = {alias: meanings for alias, meanings in aliases.items() if alias != kind}
    return kind in aliases and all(_points_to_const(each, rest) for each in aliases[kind])
