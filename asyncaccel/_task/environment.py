"""Switches in the environment."""

from .._native import getenv


def is_switched_on(variable: str) -> bool:
    return getenv(variable) not in (None, "", "0")
