"""Switches in the environment."""

import os


def is_switched_on(variable: str) -> bool:
    return os.environ.get(variable, "") not in ("", "0")
