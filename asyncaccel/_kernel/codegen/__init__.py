"""The compilers. Numba compiles the user's functions; the loops around them are emitted as IR.

Emitting the loops directly keeps compilation short, and leaves the layout of the arguments and
the order of every reduction in our hands.
"""
