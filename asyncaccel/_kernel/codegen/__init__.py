"""The compilers. Numba compiles the user's functions; the loops around them are emitted as IR.

Emitting the loops directly keeps compilation short, and leaves the layout of the arguments and
the order of every reduction in our hands.
"""

# The package before any of its parts: if another thread is importing it too, the opposite order
# makes Python break the deadlock by handing one of us a half-initialised module.
import numba  # noqa: F401
