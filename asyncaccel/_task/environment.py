"""Switches in the environment."""

from .._native import getenv

_ON, _OFF = ("1", "true", "on", "yes"), ("0", "false", "off", "no")


def switch(variable: str) -> bool | None:
    """Whether it is on; None if it is not set."""
    if not (setting := getenv(variable)):
        return None
    if (word := setting.strip().lower()) not in _ON + _OFF:
        raise ValueError(f"{variable} is {setting!r}; set it to 0 or 1, or unset it")
    return word in _ON


def is_switched_on(variable: str) -> bool:
    return bool(switch(variable))
