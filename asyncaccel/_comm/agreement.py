"""What ranks compare before a collective, and the small reductions that travel with that."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from hashlib import blake2b
from struct import Struct
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._backend.numbers import NUMBER, TYPES, codes_for
from .._kernel import PROD, SUM, Op
from .._native import MAX_CELLS, RANK_BITS, Signature

#: Stands for the call of a rank that will make no more.
LEFT = "closed its Comm or returned"
#: A rank, its call, and its data's shape and dtype; None if it brings no data, as in `bcast(None)`.
Terms: TypeAlias = tuple[int, str, str | None]
#: Single values of these dtypes mix, as Python's numbers do: each becomes the widest of any rank.
NUMBERS = tuple(map(np.dtype, (np.bool_, np.int64, np.float64)))

_LAST_RANK = (1 << RANK_BITS) - 1
_FLOAT_AT_8 = Struct("8xd").unpack


class Field(NamedTuple):
    """An `aa_field` of runtime/requests.h."""

    op: int
    source: int
    target: int
    cells: int
    offset: int = 0
    result_offset: int = 0


def field(
    op: Op, source: np.dtype[Any], target: np.dtype[Any] | None, count: int, *offsets: int
) -> Field | None:
    """Reduces `count` values; None if the runtime cannot. No `target` is for `as_number`."""
    codes = codes_for(op, source)
    if codes is None:
        return None
    parts = 2 if source.kind == "c" else 1
    target_type = NUMBER if target is None else TYPES[np.empty(0, target).real.dtype]
    return Field(*codes, target_type, parts * count, *offsets)


def fit(fields: Sequence[Field | None]) -> bool:
    return all(fields) and sum(each.cells for each in fields if each) <= MAX_CELLS


def as_number(op: Op, raw: NDArray[np.int64]) -> Any:
    """The result of a field without a target, from its two words."""
    kind, value = raw.tolist()
    if kind == TYPES[NUMBERS[2]]:
        return _FLOAT_AT_8(raw.data)[0]
    return bool(value) if kind == TYPES[NUMBERS[0]] and op not in (SUM, PROD) else value


@lru_cache(maxsize=1024)
def _hash(text: str) -> int:
    """`LEFT` gets the least hash. An error names the extremes, and so a rank that has left."""
    digest = blake2b(text.encode(errors="replace"), digest_size=(64 - RANK_BITS) // 8).digest()
    return 0 if text == LEFT else max(1, int.from_bytes(digest)) << RANK_BITS


@lru_cache(maxsize=256)
def signature_of(
    terms: tuple[Terms, ...],
    fields: tuple[Field | None, ...] = (),
    mpi_reduction: tuple[int, int, int] = (0, 0, 0),
) -> Signature:
    """For the ranks of this process. `mpi_reduction` is MPI's count, datatype and op."""
    least_calls, most_calls = [], []
    least_forms, most_forms = [(2**64 - 1, "")], [(0, "")]
    for rank, call, form in terms:
        text = f"rank {rank} has {call}" if call == LEFT else f"rank {rank} called {call}"
        text += f" with {form}" if form else ""
        # The number is inverted for the maximum, so that on both sides of a disagreement the error
        # names the lowest rank that made that call.
        least_calls.append((_hash(call) | rank, text))
        most_calls.append((_hash(call) | _LAST_RANK - rank, text))
        if form is not None:
            key = _hash("a number" if form.startswith("a number") else form)
            least_forms.append((key | rank, text))
            most_forms.append((key | _LAST_RANK - rank, text))
    extremes = min(least_calls), max(most_calls), min(least_forms), max(most_forms)
    keys, texts = [key for key, _ in extremes], [text for _, text in extremes]
    return Signature(keys, texts, fields, *mpi_reduction)
