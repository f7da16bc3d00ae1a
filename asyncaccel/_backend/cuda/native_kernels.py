"""Launching kernels that find their own index: CuPy's two kinds, cuda.core's and numba-cuda's."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import cupy
import numpy as np

from ..._array import Array, View, array_ref, is_array, undeclared
from ..._errors import CompileError, Error
from ..._kernel import signature
from ..._kernel.access_source import const_pointers
from ..._kernel.cuda import native_ptx
from ..._native import KernelCommand, LaunchConfig, PythonCommand, Template
from ..._task import BackgroundInit
from ..grid import MAX_BLOCKS, Grid, grid_for
from ..lowering import template_after
from . import driver
from .foreign import Borrowed
from .modules import load_ptx, with_its_stack
from .parameters import Parameter, lay_out, parameters_of, untyped_parameters

if TYPE_CHECKING:
    from .backend import CudaBackend

T = TypeVar("T")

_MAX_REMEMBERED = 4096
_CONTIGUOUS = signature.C_CONTIGUOUS | signature.F_CONTIGUOUS

_prepared: dict[Hashable, BackgroundInit[Any]] = {}


def lower_launch(backend: CudaBackend, config: LaunchConfig) -> Template:
    kernel = config.kernel
    if isinstance(kernel, cupy.RawKernel):
        return _lower_raw(_Launch(backend, config, kernel.name), config)
    if type(kernel).__module__.startswith("cupyx.jit"):
        return _lower_jit(_Launch(backend, config, kernel._func.__name__), config)
    if is_numbas(kernel):
        return _lower_numba(_Launch(backend, config, kernel.py_func.__name__), config)
    # Whoever has such a kernel has imported cuda.core, which we do not depend on.
    if (core := sys.modules.get("cuda.core")) and isinstance(kernel, core.Kernel):
        label = driver.call(driver.api.cuKernelGetName, int(kernel.handle)).decode()
        return _lower_core(_Launch(backend, config, label), config)
    raise TypeError(
        f"cannot launch {kernel!r}: a kernel is an @aa.kernel, a cupy.RawKernel, a "
        "cuda.core.Kernel, or a cupyx.jit or numba.cuda.jit kernel; use queue.call for array code "
        "such as an ElementwiseKernel"
    )


def is_numbas(kernel: object) -> bool:
    return type(kernel).__module__.startswith("numba.cuda") and hasattr(kernel, "py_func")


class _Launch:
    """What all kinds have in common. Templates keep it, so it has none of the arrays."""

    def __init__(self, backend: CudaBackend, config: LaunchConfig, label: str) -> None:
        shared_bytes = operator.index(config.shared_bytes)
        if shared_bytes < 0:
            raise ValueError(f"shared_bytes cannot be negative, but is {shared_bytes}")
        if shared_bytes >= 2**31:  # the driver would see only its low bits
            raise ValueError(f"shared_bytes={shared_bytes} is far more than a block can have")
        self.backend, self.kernel, self.label = backend, config.kernel, label
        self.grid = grid_for(config.extent, config.block, config.grain)
        self.shared_bytes, self.arguments = shared_bytes, signature.parse(config.signature)
        self.all_written = (True,) * len(config.arrays)
        #: The grid follows from each call's count.
        self._is_counted = not isinstance(config.extent, Grid)
        self.advice = (
            f"The kernel may not fit blocks of {prod(self.grid.threads)} threads with "
            f"shared_bytes={shared_bytes}; lower one. Beyond 48 KiB, set the "
            "kernel's max_dynamic_shared_size_bytes first"
        )

    def prepared(self, types: Hashable, prepare: Callable[[], T]) -> BackgroundInit[T]:
        """Compile and load on a host thread, unless that was done for these types."""
        key = (self.backend, self.kernel, types)
        if (found := _prepared.get(key)) is None or found.error:
            if len(_prepared) >= _MAX_REMEMBERED:
                _prepared.clear()
            found = _prepared[key] = BackgroundInit(partial(self._on_gpu, prepare))
        return found

    def _on_gpu(self, prepare: Callable[[], T]) -> T:
        gpu = self.backend.gpu
        try:
            with gpu.current(gpu.service_stream):
                return prepare()
        except (Error, MemoryError):
            raise
        except Exception as error:
            raise CompileError(f"kernel {self.label!r} does not compile:\n{error}") from error

    def template(
        self,
        function: int,
        size: int,
        moves: list[tuple[int, int, int]],
        written: Sequence[bool],
        module: object = None,
        **options: Any,
    ) -> Template:
        blocks, threads, per_block = self.grid.blocks, self.grid.threads, 0
        if self._is_counted:
            blocks, per_block = (MAX_BLOCKS, 1, 1), threads[0]
            options["max_count"] = MAX_BLOCKS * per_block
        command = KernelCommand(
            function,
            blocks,
            threads,
            bytes(size),
            moves,
            per_block=per_block,
            shared_bytes=self.shared_bytes,
            owner=(self.kernel, module),
            advice=self.advice,
        )
        return Template(self.label, [command], tuple(written), **options)


def _lower_raw(launch: _Launch, config: LaunchConfig) -> Template:
    kernel = launch.kernel
    if kernel.enable_cooperative_groups:
        raise TypeError(f"kernel {launch.label!r} is cooperative; launch it inside queue.call")

    def load() -> _Function:
        compiled = kernel.kernel
        return _Function(with_its_stack(compiled.ptr), parameters_of(kernel), compiled)

    return _lower_cpp(launch, config, load, kernel.code or "")


def _lower_core(launch: _Launch, config: LaunchConfig) -> Template:
    """Such a kernel belongs to no GPU, and does not keep its source."""

    def load() -> _Function:
        handle = int(driver.call(driver.api.cuKernelGetFunction, int(launch.kernel.handle)))
        driver.call(driver.api.cuFuncLoad, handle)  # or else the first launch would, on the loop
        parameters = untyped_parameters(launch.label, handle)
        return _Function(with_its_stack(handle), parameters, launch.kernel)

    return _lower_cpp(launch, config, load, "")


class _Function(NamedTuple):
    handle: int
    parameters: list[Parameter]
    owner: object


def _lower_cpp(
    launch: _Launch, config: LaunchConfig, load: Callable[[], _Function], source: str
) -> Template:
    arguments = launch.arguments
    for array in map(array_ref, config.arrays):
        if not array.flags & _CONTIGUOUS:
            raise ValueError(
                f"kernel {launch.label!r} gets only a pointer, so it cannot take shape "
                f"{array.shape} with strides {array.strides}; pass the whole array, or a "
                "contiguous copy"
            )
    shown = [
        repr(arg) if isinstance(packed, signature.Scalar) else f"a {type(arg).__name__}"
        for arg, packed in zip(config.args, arguments, strict=True)
    ]
    prepared = launch.prepared(None, load)

    def written() -> Sequence[bool]:
        known: Sequence[Parameter] = prepared.value.parameters if prepared.value else ()
        if len(known) == len(arguments) and all(each.is_pointer is not None for each in known):
            only_read: Sequence[bool] = [each.is_const for each in known]
        else:
            only_read = const_pointers(source, launch.label, len(arguments))
        pairs = zip(arguments, only_read, strict=True)
        flags = [not is_const for packed, is_const in pairs if isinstance(packed, signature.Array)]
        return flags if len(flags) == len(launch.all_written) else launch.all_written

    def build() -> Template:
        function, parameters, owner = prepared.get()
        size, moves, conversions = lay_out(launch.label, parameters, arguments, shown)
        return launch.template(function, size, moves, written(), owner, conversions=conversions)

    # Until it is compiled, each call has a template of its own, whose errors show its values.
    return template_after([prepared], build, launch.label, written, is_reusable=False)


def _lower_numba(launch: _Launch, config: LaunchConfig) -> Template:
    kernel, gpu, types = launch.kernel, launch.backend.gpu, config.signature
    bounds = kernel.targetoptions.get("launch_bounds")
    size = 8 * (config.word_count - 1)

    def load() -> tuple[object, int]:
        ptx, entry = native_ptx(kernel.py_func, types, gpu.capability, bounds)
        module = load_ptx(gpu, ptx)
        return module, module.function(entry)

    def build() -> Template:
        module, function = prepared.get()
        return launch.template(function, size, [(1, 0, size)], launch.all_written, module)

    prepared = launch.prepared(types, load)

    return template_after([prepared], build, launch.label, launch.all_written, is_reusable=False)


class _NoStream(Exception):
    """Stops a launch of CuPy's at its last step, when it asks for the stream's handle."""

    @property
    def ptr(self) -> int:
        raise _NoStream


def _lower_jit(launch: _Launch, config: LaunchConfig) -> Template:
    """Only CuPy knows this kind's parameters, so each call has a template with its own values."""
    kernel, grid, arrays = launch.kernel, launch.grid, iter(undeclared(config.arrays))
    values = tuple(
        _as_cupy(launch.backend, next(arrays)) if is_array(arg) else _number(launch.label, arg)
        for arg in undeclared(config.args)
    )

    def compile() -> bool:
        # cupyx.jit compiles only in a launch, so `_NoStream` stops one. Capturing it instead would
        # make other threads' waits for the whole device fail while the compiler runs.
        with suppress(_NoStream):
            kernel((1,), (1,), values, 0, _NoStream())
        return True

    def enqueue(stream: int) -> None:
        on = cupy.cuda.Stream.from_external(Borrowed(stream))
        try:
            kernel(grid.blocks, grid.threads, values, launch.shared_bytes, on)
        except cupy.cuda.driver.CUDADriverError as error:
            error.add_note(launch.advice)
            raise

    def build() -> Template:
        prepared.get()
        commands = [PythonCommand(enqueue)] if prod(grid.blocks) else []
        return Template(launch.label, commands, launch.all_written, is_reusable=False)

    prepared = launch.prepared(tuple(map(_jit_type, values)), compile)
    return template_after([prepared], build, launch.label, launch.all_written, is_reusable=False)


def _as_cupy(backend: CudaBackend, array: Array) -> Array:
    """It takes only CuPy's arrays, so mapped memory goes as one."""
    if not isinstance(array, np.ndarray):
        return array
    pointer = backend.mapped_pointer(array_ref(array))
    low, high = View.of(array)._replace(pointer=pointer).bounds()
    memory = cupy.cuda.UnownedMemory(low, high - low, array, backend.index)
    start = cupy.cuda.MemoryPointer(memory, pointer - low)
    return cupy.ndarray(array.shape, array.dtype, start, array.strides)


def _number(label: str, arg: object) -> object:
    if not isinstance(arg, int | float | complex | np.number | np.bool_):
        raise TypeError(
            f"kernel {label!r} takes numbers and device arrays, not {type(arg).__name__}"
        )
    return arg


def _jit_type(value: Any) -> Hashable:
    if isinstance(value, cupy.ndarray):
        return value.dtype, value.ndim, array_ref(value).flags & _CONTIGUOUS, value._index_32_bits
    return type(value).__name__, isinstance(value, int) and -(2**31) <= value < 2**31


def symbol(
    backend: CudaBackend, module: Any, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> Any:
    if not isinstance(module, cupy.RawModule):
        raise TypeError(f"symbols belong to a cupy.RawModule, not to {type(module).__name__}")
    with backend.gpu.current():
        status, pointer, size = driver.api.cuModuleGetGlobal(module.module.ptr, name.encode())
        if status:
            raise ValueError(f"the module has no __device__ or __constant__ variable {name!r}")
        if prod(shape) * dtype.itemsize > size:
            raise ValueError(f"{name!r} has {size} bytes, too few for shape {shape} of {dtype}")
        memory = cupy.cuda.UnownedMemory(int(pointer), size, module, backend.index)
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))
