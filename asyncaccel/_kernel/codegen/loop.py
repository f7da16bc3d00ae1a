"""A compiled kernel, ready to be put inside either target's loop."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from numba.core import cgutils, types
from numba.np.numpy_support import as_dtype

from ..signature import Array, Packed
from ..spec import ReductionLayout
from .compiler import Compiler, omitted
from .emitter import ADDRESS, Emitter, numba_type, word
from .index_space import IndexSpace, index_type
from .totals import Total


class Body:
    """The kernel's own code, and the totals of what it returns if this is a reduction."""

    def __init__(self, compiler: Compiler, hidden_params: tuple[Packed, ...]) -> None:
        spec = compiler.spec
        self.spec = spec
        self.extent = hidden_params[-1]
        self.destination = None if spec.ops is None else hidden_params[0]
        self.words = sum(packed.words for packed in (*hidden_params, *spec.arguments))
        argument_types = (index_type(self.extent), *map(numba_type, spec.arguments))
        self.compiled = compiler.compile(spec.body, argument_types)
        self.totals: list[Total] = []
        self.facts: dict[str, Any] = {}
        self.is_tuple = isinstance(self.compiled.signature.return_type, types.BaseTuple)
        self.record_size = 0
        if spec.ops is not None:
            self._prepare_totals(compiler)

    def _prepare_totals(self, compiler: Compiler) -> None:
        returned = self.compiled.signature.return_type
        terms = tuple(returned) if self.is_tuple else (returned,)
        if not terms or not all(isinstance(term, (types.Number, types.Boolean)) for term in terms):
            raise compiler.error(
                "launch_reduce needs a kernel that returns a number or a tuple of numbers "
                f"on every path, but this one returns {returned}"
            )
        names = [as_dtype(types.unliteral(term)).name for term in terms]
        reduction = ReductionLayout.of(self.spec, names, self.is_tuple)
        if isinstance(self.destination, Array):
            reduction.check_out_dtype(self.spec.name, self.destination.dtype)
        self.facts["returns"] = [names, self.is_tuple]
        self.record_size = reduction.record.itemsize
        self.totals = [Total.of(compiler, reduction, *pair) for pair in enumerate(terms)]


class Loop:
    """A body within one entry point, with that entry point's words unpacked."""

    def __init__(self, body: Body, emitter: Emitter, words: Iterator[Any]) -> None:
        self._body = body
        self._emitter = emitter
        size = 0 if body.destination is None else body.destination.words
        self._destination = [next(words) for _ in range(size)]
        self.index_space = IndexSpace.read(emitter, body.extent, words)
        self.arguments = [emitter.unpack(packed, words) for packed in body.spec.arguments]

    def run(self, index: Any, arguments: list[Any] | None = None) -> list[Any]:
        """Call the kernel, by default with its own arguments, and give one term for each total."""
        body, arguments = self._body, arguments or self.arguments
        defaults = omitted(body.spec.body, 1 + len(arguments))
        returned = self._emitter.call(body.compiled, index, *arguments, defaults=defaults)
        if not body.totals:
            return []
        if body.is_tuple:
            return list(cgutils.unpack_tuple(self._emitter.builder, returned, len(body.totals)))
        return [returned]

    def deliver(self, place: int, cell: Any) -> None:
        """Store the finished total number `place` in `out`, or else in the result record."""
        emitter, builder = self._emitter, self._emitter.builder
        out, total = self._body.destination, self._body.totals[place]
        if not isinstance(out, Array):
            record = builder.inttoptr(self._destination[0], ADDRESS)
            total.export(emitter, cell, total.cell_in(emitter, record))
            return
        address, shape, strides = emitter.array_parts(out, iter(self._destination))
        for coordinate, stride in zip(emitter.unravel(word(place), shape), strides, strict=True):
            address = emitter.at(address, builder.mul(coordinate, stride))
        array = numba_type(out)
        result = total.result(emitter, cell, array.dtype)
        emitter.store(address, array.dtype, result, aligned=array.aligned)
