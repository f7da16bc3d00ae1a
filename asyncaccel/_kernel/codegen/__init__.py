"""The compiler. Numba types and lowers the user's functions, to LLVM IR that suits either target.

`compiler` is the front end, `cpu` and `cuda` are the targets, and the rest serves those.

Emitting the loops around a kernel directly as IR keeps compilation short, and leaves the layout of
the arguments and the order of every reduction in our hands.
"""

# The package before any of its parts: if another thread is importing it too, the opposite order
# makes Python break the deadlock by handing one of us a half-initialised module.
import numba  # noqa: F401
