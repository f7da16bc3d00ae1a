"""Checks of the arguments of a pool's methods."""

from __future__ import annotations

import operator
from typing import SupportsIndex


def checked_int(value: SupportsIndex, name: str, least: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an int, not {value!r}") from None
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def checked_limit(value: SupportsIndex | None, name: str, least: int) -> int | None:
    return None if value is None else checked_int(value, name, least)


def check_function(fn: object, call: str) -> None:
    if not callable(fn):
        raise TypeError(f"expected a function to call as {call}, not {type(fn).__name__}")
