"""What a CUDA C++ kernel takes, and the way of each argument into its parameters."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.resources import files
from typing import Any, NamedTuple

import cupy
import numpy as np

from ..._errors import DeviceError
from ..._kernel.signature import Array, Packed, Scalar
from ..._native import Conversion
from . import driver

_POINTER, _CONST, _SIZE_SHIFT = 256, 512, 10
#: For each kind of parameter, the kinds of scalar that it takes.
_ACCEPTED = {"b": "biu", "i": "biu", "u": "biu", "f": "biuf", "c": "biufc"}
#: A converted scalar may be a complex number.
_WORDS_PER_CONVERSION = 2


class Parameter(NamedTuple):
    offset: int
    size: int
    #: None if the kernel came without source. Otherwise whether it is a pointer, and then the
    #: dtype is that of its target. A struct has no dtype.
    is_pointer: bool | None = None
    dtype: np.dtype[Any] | None = None
    is_const: bool = False

    def check(self, packed: Packed, shown: str) -> None:
        if isinstance(packed, Array) or (isinstance(packed, Scalar) and packed.dtype is None):
            if self.is_pointer is False or self.size != 8:
                raise TypeError(f"is {self.dtype or 'a value'}, but got an array or None")
            if isinstance(packed, Array) and not self._points_to(packed.dtype):
                raise TypeError(f"points to {self.dtype}, but got an array of {packed.dtype}")
            return
        given = packed.dtype if isinstance(packed, Scalar) else None
        if self.is_pointer:
            raise TypeError(f"is a pointer, but got {shown}; pass a device array")
        if self.dtype is None:
            is_numpy = isinstance(packed, Scalar) and not packed.is_pythons
            if given is None or not is_numpy or given.itemsize != self.size:
                raise TypeError(
                    f"needs a NumPy scalar or record of {self.size} bytes, but got {shown}"
                )
        elif given is None or given.kind not in _ACCEPTED[self.dtype.kind]:
            raise TypeError(f"is {self.dtype}, but got {shown}; convert it first")

    def _points_to(self, dtype: np.dtype[Any]) -> bool:
        if self.dtype is None or self.dtype.itemsize == 1:  # void, structs and bytes view anything
            return True
        both_integers = dtype.kind in "iu" and self.dtype.kind in "iu"
        return dtype == self.dtype or (both_integers and dtype.itemsize == self.dtype.itemsize)


class ParameterLayout(NamedTuple):
    size: int
    moves: list[tuple[int, int, int]]
    conversions: list[Conversion]


def lay_out(
    name: str, parameters: Sequence[Parameter], arguments: Sequence[Packed], shown: Sequence[str]
) -> ParameterLayout:
    """Check a call's arguments, which errors give as `shown`, and say where their words go."""
    if len(arguments) != len(parameters):
        raise TypeError(
            f"kernel {name!r} takes {len(parameters)} argument(s), but got {len(arguments)}; "
            "the call is launch(kernel, extent, *args)"
        )
    moves, conversions = [], []
    word, spare_word = 1, 1 + sum(packed.words for packed in arguments)
    for number, (parameter, packed) in enumerate(zip(parameters, arguments, strict=True)):
        what = f"parameter {number + 1} of kernel {name!r}"
        try:
            parameter.check(packed, shown[number])
        except TypeError as error:
            raise TypeError(f"{what} {error}") from None
        given, target = packed.dtype if isinstance(packed, Scalar) else None, parameter.dtype
        if given is not None and target is not None and given != target:
            conversions.append(Conversion(word, given, spare_word, target, what))
            moves.append((spare_word, parameter.offset, parameter.size))
            spare_word += _WORDS_PER_CONVERSION
        elif packed.words:  # None has no word, and stays a null pointer
            moves.append((word, parameter.offset, parameter.size))
        word += packed.words
    size = max((parameter.offset + parameter.size for parameter in parameters), default=0)
    return ParameterLayout(size, moves, conversions)


def untyped_parameters(name: str, function: int) -> list[Parameter]:
    """All that the driver knows. The function's GPU must be current."""
    if driver.call(driver.api.cuDriverGetVersion) < 12040:
        raise DeviceError(
            f"launching kernel {name!r} needs driver 550 (CUDA 12.4) or later; "
            "upgrade the driver, or launch it inside queue.call"
        )
    found: list[Parameter] = []
    # The driver gives no count: it refuses the position after the last.
    while not (answer := driver.api.cuFuncGetParamInfo(function, len(found)))[0]:
        found.append(Parameter(*answer[1:]))
    return found


def parameters_of(kernel: Any) -> list[Parameter]:
    """Those of a RawKernel. Compiles, so it is slow. The kernel's GPU must be current."""
    found = untyped_parameters(kernel.name, kernel.kernel.ptr)
    codes = _type_codes(kernel, len(found)) if kernel.code and found else None
    return found if codes is None else list(map(_with_type, found, codes))


def _type_codes(kernel: Any, count: int) -> list[int] | None:
    expressions = {mangled: text for text, mangled in (kernel.kernel.module.mapping or {}).items()}
    probe = files(__package__).joinpath("parameters.cu").read_text()
    probe = probe.replace("ASYNCACCEL_KERNEL", expressions.get(kernel.name, kernel.name))
    module = cupy.RawModule(
        code=kernel.code + probe, options=kernel.options, backend=kernel.backend
    )
    try:
        table = module.get_global("asyncaccel_parameters")
    except cupy.cuda.compiler.CompileException:  # such as a kernel known by its mangled name
        return None
    return list(cupy.ndarray(count, np.int32, table).get().tolist())


def _with_type(parameter: Parameter, code: int) -> Parameter:
    kind = chr(code & 255)
    dtype = None if kind == "V" else np.dtype(f"{kind}{code >> _SIZE_SHIFT}")
    return Parameter(
        parameter.offset, parameter.size, bool(code & _POINTER), dtype, bool(code & _CONST)
    )
