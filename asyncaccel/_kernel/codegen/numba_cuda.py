"""Compiling a `numba.cuda.jit` kernel, with numba-cuda, so that it takes our words.

Its entry is a Python function of int64 words whose body is one intrinsic, which unpacks them. So
nothing depends on how numba-cuda would lay out an array or a tuple.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from typing import Any

from numba import typeof, types

from ..cache import Artefact
from ..frozen import FrozenFunction
from ..spec import KernelSpec
from .diagnosis import compile_error
from .emitter import Builder
from .kernel_types import numba_type
from .numba_internals import cgutils, numba_cuda


def compile_native(spec: KernelSpec, capability: tuple[int, int], launch_bounds: Any) -> Artefact:
    cuda, count = numba_cuda(), sum(packed.words for packed in spec.arguments)
    if cuda.toolkit_version() < (13, 0):  # Beyond 9.0, it refuses to add floats atomically.
        capability = min(capability, (9, 0))
    # A GPU that is newer than the toolkit runs the PTX of an older one.
    capability = max((cc for cc in cuda.capabilities() if cc <= capability), default=capability)

    def unpack(typing_context: Any, words: Any) -> Any:
        kind = types.Tuple([numba_type(packed) for packed in spec.arguments])

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            given = iter(cgutils.unpack_tuple(builder, args[0]))
            values = [Builder(context, builder).unpack(packed, given) for packed in spec.arguments]
            return context.make_tuple(builder, kind, values)

        return kind(words), emit

    words = "".join(f"w{place}, " for place in range(count))
    namespace = {
        "__name__": "asyncaccel",
        "kernel": _Callees(capability).translate(spec.source.body),
        "unpack": cuda.intrinsic(unpack),
    }
    exec(f"def entry({words}): kernel(*unpack(({words})))", namespace)
    entry = namespace["entry"]
    entry.__qualname__ = re.sub(r"\W", "_", spec.name)  # What profilers will show.
    try:
        with cuda.lock:
            signature = (types.int64,) * count
            ptx, _ = cuda.compile_ptx(entry, signature, cc=capability, launch_bounds=launch_bounds)
    except Exception as error:
        raise compile_error(spec, "CUDA", str(error), None) from error
    name = re.search(r"\.entry\s+([\w$]+)", ptx)
    assert name is not None
    return Artefact(ptx.encode(), name[1])


class _Callees:
    """Makes an intrinsic of each function: a dispatcher would open a context on the first GPU."""

    def __init__(self, capability: tuple[int, int]) -> None:
        self._capability = capability
        self._intrinsics: dict[FrozenFunction, Any] = {}

    def translate(self, value: Any) -> Any:
        if not isinstance(value, FrozenFunction):
            return value
        if value not in self._intrinsics:
            self._intrinsics[value] = numba_cuda().intrinsic(self._definition(value))
        return self._intrinsics[value]

    def _definition(self, function: FrozenFunction) -> Callable[..., Any]:
        parameters = inspect.signature(function.thaw(lambda value: value))

        def definition(typing_context: Any, *args: Any, **keywords: Any) -> Any:
            given = parameters.bind(*args, **keywords).arguments
            kinds = tuple(
                types.unliteral(given[name]) if name in given else typeof(parameter.default)
                for name, parameter in parameters.parameters.items()
            )
            compiled = numba_cuda().compile_function(
                function.thaw(self.translate), None, kinds, forceinline=True, cc=self._capability
            )

            def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                context.add_linking_libs([compiled.library])
                return context.call_internal(builder, compiled.fndesc, signature, values)

            return compiled.signature.return_type(*kinds), emit

        first = inspect.Parameter("_typing_context", inspect.Parameter.POSITIONAL_ONLY)
        vars(definition)["__signature__"] = parameters.replace(
            parameters=[first, *parameters.parameters.values()]
        )
        definition.__name__ = definition.__qualname__ = function.code.co_name
        return definition
