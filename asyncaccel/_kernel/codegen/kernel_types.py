"""The types of a kernel's values: Numba's, and three of our own."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from types import FunctionType
from typing import Any, ClassVar

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import models, register_model, typeof_impl

from .. import signature
from ..signature import Array, Packed, Tuple
from .numba_internals import Operation, from_dtype, imputils


class _Half(types.Float):  # type: ignore[misc]
    """The float16 of an array. Numba has no code for its own, and arithmetic is done in float32."""

    def can_convert_to(self, context: Any, other: Any) -> Any:
        return context.can_convert(types.float16, other)

    def can_convert_from(self, context: Any, other: Any) -> Any:
        return context.can_convert(other, types.float32)


HALF = _Half("float16")


@register_model(_Half)
class _HalfModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, ir.IntType(16))


class CapturedInt(types.Integer):  # type: ignore[misc]
    """A global int that has changed, and so is passed with each launch.

    Its sign is in its type, as a literal's is: `2 ** N` must stay a float for a negative `N`.
    """

    def __init__(self, is_negative: bool) -> None:
        super().__init__(f"{'negative' if is_negative else 'natural'} int64", 64, True)
        self.is_negative = is_negative

    def __unliteral__(self) -> Any:
        return types.int64

    def can_convert_to(self, context: Any, other: Any) -> Any:
        return context.can_convert(types.int64, other)


register_model(CapturedInt)(models.IntegerModel)


class Builtin:
    """A function that the compiler provides, as compiled code sees it.

    `resolve` takes the types of a call's arguments and of its keywords, and gives the operation.
    """

    def __init__(
        self,
        name: str,
        resolve: Callable[[Sequence[Any], dict[str, Any]], Operation],
    ) -> None:
        self.name, self.resolve = name, resolve

    def __repr__(self) -> str:
        return self.name


class BuiltinType(types.Dummy):  # type: ignore[misc]
    def __init__(self, builtin: Builtin) -> None:
        super().__init__(f"function({builtin.name})")
        self._reference = weakref.ref(builtin)  # Numba keeps some types for ever.

    @property
    def builtin(self) -> Builtin:
        builtin = self._reference()
        assert builtin is not None
        return builtin

    @property
    def key(self) -> object:
        return self._reference


class Callee:
    """One of the user's functions, as compiled code sees it.

    A kernel's own calls need only `thaw`. If it is passed to one of Numba's functions, such as
    `map`, that finds the rest of a dispatcher here, and compiles it by its own rules.
    """

    # Numba reads these two of a dispatcher.
    is_compiling = False
    targetoptions: ClassVar[dict[str, Any]] = {}

    def __init__(self, name: str, thaw: Callable[[], FunctionType], boundscheck: bool) -> None:
        self._name, self.thaw, self._boundscheck = name, thaw, boundscheck

    @cached_property
    def _dispatcher(self) -> Any:
        return njit(boundscheck=self._boundscheck, error_model="numpy")(self.thaw())

    def get_call_template(self, *call: Any) -> Any:
        return self._dispatcher.get_call_template(*call)

    def get_overload(self, args: Any) -> Any:
        return self._dispatcher.get_overload(args)

    @property
    def nopython_signatures(self) -> Any:
        return self._dispatcher.nopython_signatures

    def __repr__(self) -> str:
        return self._name


class CalleeType(types.Dispatcher):  # type: ignore[misc]
    def unify(self, context: Any, other: Any) -> None:
        """A variable cannot hold one function or another, since each is inlined."""


for _value, _type in ((Builtin, BuiltinType), (Callee, CalleeType)):
    register_model(_type)(models.OpaqueModel)
    typeof_impl.register(_value)(lambda value, _, kind=_type: kind(value))
    imputils.lower_constant(_type)(lambda context, *_: context.get_dummy_value())


def element_type(dtype: np.dtype[Any]) -> Any:
    return HALF if dtype == np.float16 else from_dtype(dtype)


def numba_type(packed: Packed) -> Any:
    """The type that a packed value has in a kernel."""
    if isinstance(packed, Tuple):
        items = [numba_type(item) for item in packed.items]
        return types.BaseTuple.from_types(items, packed.kind if packed.fields else None)
    if isinstance(packed, Array):
        flags = packed.flags
        contiguous = "F" if flags & signature.F_CONTIGUOUS else "A"
        return types.Array(
            element_type(packed.dtype),
            packed.ndim,
            "C" if flags & signature.C_CONTIGUOUS else contiguous,
            readonly=bool(flags & signature.READ_ONLY),
            aligned=not flags & signature.UNALIGNED,
        )
    return types.none if packed.dtype is None else element_type(packed.dtype)


def computed_as(kind: Any) -> Any:
    """The type with float32 in place of float16, for an array too."""
    if isinstance(kind, types.Array) and kind.dtype == HALF:
        return kind.copy(dtype=types.float32)
    return types.float32 if kind == HALF else kind


def is_number(kind: Any) -> bool:
    return isinstance(kind, types.Number | types.Boolean)


def is_integral(kind: Any) -> bool:
    return isinstance(kind, types.Integer | types.Boolean)


def is_signed(kind: Any) -> bool:
    return isinstance(kind, types.Integer) and bool(kind.signed)


def is_uint64(kind: Any) -> bool:
    return isinstance(kind, types.Integer) and not kind.signed and kind.bitwidth == 64


def known_sign(kind: Any) -> int | None:
    """-1 if an integer of this type is negative, 1 if it is not, and None if it may be either."""
    if isinstance(kind, types.IntegerLiteral):
        return -1 if kind.literal_value < 0 else 1
    if isinstance(kind, CapturedInt):
        return -1 if kind.is_negative else 1
    return None if is_signed(kind) else 1
