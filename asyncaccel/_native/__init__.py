"""The compiled core: `runtime/` in C without Python, and the rest in Cython."""

from ._core import *  # noqa: F403
