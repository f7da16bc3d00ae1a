"""Random numbers for kernels and plain Python, which depend on nothing but their arguments."""

from ._kernel.random import bits, normal, uniform

__all__ = ["bits", "normal", "uniform"]
