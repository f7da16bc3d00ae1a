"""Objects that stand for something which exists only once."""

from __future__ import annotations

from typing import Self


class Handle:
    """Is its own copy, like a class or a function, so settings that hold one can be deep-copied.

    A real copy would share streams and communicators, and release them a second time.
    """

    __slots__ = ()

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self
