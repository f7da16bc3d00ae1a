"""What both targets share: compiling frozen functions with all that they call."""

from __future__ import annotations

import inspect
import linecache
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from numba import typeof
from numba.core import types
from numba.core.errors import TypingError

from ..._errors import CompileError
from ..frozen import FrozenFunction, FrozenModule, Snapshot, rebuild_tuple
from ..language import BUILTINS
from ..spec import KernelSpec
from . import diagnosis, intrinsics


class Compiler(ABC):
    """One compilation of a `KernelSpec`. Use it while holding Numba's compiler lock."""

    target: str
    cgutils: Any  # The target's module of IR helpers.

    def __init__(self, spec: KernelSpec) -> None:
        self.spec = spec
        self._compiled: dict[tuple[FrozenFunction, tuple[Any, ...]], Any] = {}
        self._callables: dict[Any, Any] = {}
        self._helpers = Snapshot()
        self._active: list[FrozenFunction] = []
        self._callee_failure: CompileError | None = None

    @abstractmethod
    def compile_python(self, function: FunctionType, argument_types: tuple[Any, ...]) -> Any:
        """Numba's compile result for a function that will be inlined."""

    @abstractmethod
    def intrinsic(self, definition: Callable[..., Any], **options: bool) -> Any:
        """Make a Numba intrinsic for this target."""

    @abstractmethod
    def atomic_float_add(self, builder: Any, pointer: Any, value: Any) -> Any:
        """Emit an atomic addition that gives the old value."""

    @abstractmethod
    def atomic_target(self, builder: Any, pointer: Any) -> tuple[Any, Any]:
        """A test for private memory that forbids atomics, and `pointer` as they are to get it."""

    def compile(self, function: FrozenFunction, argument_types: tuple[Any, ...]) -> Any:
        """Compile `function`; parameters that get no type take that of their default."""
        argument_types += tuple(map(typeof, omitted(function, len(argument_types))))
        key = (function, argument_types)
        if key not in self._compiled:
            self._active.append(function)
            try:
                thawed = function.thaw(self._translate)
                self._compiled[key] = self.compile_python(thawed, argument_types)
            except Exception as error:
                raise self._explain(error, function) from error
            finally:
                self._active.pop()
        return self._compiled[key]

    def compile_helper(self, function: Any, *argument_types: Any) -> Any:
        """Compile one of this package's own `@function`s."""
        return self.compile(self._helpers.function(function.py_func), argument_types)

    def error(
        self, reason: str, function: FrozenFunction | None = None, line: int | None = None
    ) -> CompileError:
        """An error that points at `line` of `function`; by default, at the top of the kernel."""
        code = (function or self.spec.body).code
        line = line or code.co_firstlineno
        arguments = ", ".join(map(str, self.spec.arguments))
        source = linecache.getline(code.co_filename, line).strip()
        error = CompileError(
            f"cannot compile kernel {self.spec.name!r} for {self.target} "
            f"with arguments ({arguments})\n"
            f'  File "{code.co_filename}", line {line}, in {code.co_name}\n'
            + (f"    {source}\n" if source else "")
            + reason
        )
        vars(error)["kernel_line"] = line
        return error

    def _explain(self, error: Exception, function: FrozenFunction) -> CompileError:
        line = diagnosis.failing_line(error, function.code)
        explained = self.error(diagnosis.reason(error), function, line)
        if self._callee_failure is not None:
            # Numba buries a callee's failure in a list of rejected candidates.
            place = f"{function.code.co_name}, line {line or function.code.co_firstlineno}"
            explained.args = (f"{self._callee_failure}\nCalled from {place}.",)
        return explained

    def _translate(self, value: Any) -> Any:
        """What compiled code sees in place of a frozen value."""
        if isinstance(value, FrozenModule):
            module = ModuleType(value.name)
            vars(module).update({k: self._translate(v) for k, v in value.attributes.items()})
            return module
        if isinstance(value, tuple):
            return rebuild_tuple(value, [self._translate(item) for item in value])
        if isinstance(value, FrozenFunction) or any(value is builtin for builtin in BUILTINS):
            if value not in self._callables:
                self._callables[value] = (
                    self._callable(value)
                    if isinstance(value, FrozenFunction)
                    else intrinsics.counterpart(self, value)
                )
            return self._callables[value]
        return value

    def _callable(self, function: FrozenFunction) -> Any:
        """An intrinsic that calls `function`.

        A Numba dispatcher would optimise the callee apart from the loop, and on CUDA it would
        open a context on the first GPU to ask what that is.
        """
        parameters = inspect.signature(function.thaw(lambda value: value))

        def definition(typing_context: Any, *args: Any, **kwargs: Any) -> Any:
            if function in self._active:
                raise diagnosis.misuse("kernels cannot use recursion; write a loop")
            given = parameters.bind(*args, **kwargs).arguments
            argument_types = tuple(
                types.unliteral(given[name]) if name in given else typeof(parameter.default)
                for name, parameter in parameters.parameters.items()
            )
            try:
                compiled = self.compile(function, argument_types)
            except CompileError as error:
                self._callee_failure = error
                raise TypingError(str(error)) from error
            self._callee_failure = None

            def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                context.add_linking_libs([compiled.library])
                return context.call_internal(builder, compiled.fndesc, signature, values)

            return compiled.signature.return_type(*argument_types), emit

        first = inspect.Parameter("_typing_context", inspect.Parameter.POSITIONAL_ONLY)
        vars(definition)["__signature__"] = parameters.replace(
            parameters=[first, *parameters.parameters.values()]
        )
        definition.__name__ = definition.__qualname__ = function.code.co_name
        return self.intrinsic(definition)


def omitted(function: FrozenFunction, given: int) -> tuple[Any, ...]:
    """The default values that a call with `given` arguments relies on."""
    missing = function.code.co_argcount - given
    return function.defaults[-missing:] if missing > 0 and function.defaults else ()
