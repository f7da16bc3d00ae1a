"""Seeded random programs over overlapping views, with NumPy's answer to each.

    program = Program(seed)
    arrays = program.allocate(queue)
    program.submit(queue, arrays)
    assert_same(fetch(queue, arrays), program.expected())

All arithmetic is on integers and does not commute, so any wrong order changes the result. No step
allocates or needs a result, so a program can be recorded. With `messages`, every rank runs the
same program on data of its own, and passes views around a ring.
"""

import random
from typing import NamedTuple

import numpy as np

import asyncaccel as aa

SIDE = 12
PRIME = 1_000_003
#: Arrays 0 and 1 are on the device, MAPPED is also usable on the host, and PAGEABLE only there.
MAPPED, PAGEABLE = 2, 3
KINDS = ("mix", "mix", "swap", "count", "reduce", "copy", "fill", "call", "host", "part", "marker")


@aa.function
def stirred(old, new, salt):
    return (3 * old + new + salt) % PRIME


@aa.kernel
def mix(index, dst, src, salt):
    dst[index] = stirred(dst[index], src[index], salt)


@aa.kernel
def swap(index, pair):
    first, second = pair
    row, column = index
    first[row][column], second[row, column] = second[index], first[index]


@aa.kernel
def count(index, dst, src):
    aa.atomic_add(dst, (0, 0), src[index] % 7)


@aa.kernel
def value_at(index, src):
    return src[index] % 1000


def mix_arrays(dst, src, salt):
    dst[...] = (3 * dst + src + salt) % PRIME


def mix_parts(dst, src, dst_index, src_index, salt):
    mix_arrays(dst[dst_index], src[src_index], salt)


class Part(NamedTuple):
    array: int
    index: tuple[slice, slice]
    transposed: bool = False

    def of(self, arrays):
        view = arrays[self.array][self.index]
        return view.T if self.transposed else view

    def cells(self):
        numbers = np.arange(SIDE * SIDE).reshape(SIDE, SIDE)[self.index]
        return {(self.array, int(number)) for number in numbers.flat}


class Step(NamedTuple):
    kind: str
    dst: Part
    src: Part
    salt: int

    @property
    def writes(self):
        """The (array, element) pairs that it changes."""
        if self.kind == "marker":
            return set()
        return self.dst.cells() | (self.src.cells() if self.kind == "swap" else set())

    @property
    def reads(self):
        return set() if self.kind in ("marker", "fill") else self.src.cells()

    def submit(self, queue, arrays, comm=None, **options):
        dst, src, salt = self.dst.of(arrays), self.src.of(arrays), self.salt
        match self.kind:
            case "mix":
                return queue.launch(mix, dst.shape, dst, src, salt, **options)
            case "swap":
                return queue.launch(swap, dst.shape, (dst, src), **options)
            case "count":
                return queue.launch(count, src.shape, dst, src, **options)
            case "reduce":
                return queue.launch_reduce(value_at, src.shape, src, out=dst[0], **options)
            case "copy":
                return queue.memcpy(dst, src, **options)
            case "fill":
                return queue.fill(dst, salt, **options)
            case "call":
                return queue.call(mix_arrays, dst, aa.read(src), salt, **options)
            case "host":
                return queue.host_task(mix_arrays, dst, aa.read(src), salt, **options)
            case "part":
                to, source = self.dst.index, self.src.index
                declared = (
                    aa.write(arrays[self.dst.array], to),
                    aa.read(arrays[self.src.array], source),
                )
                return queue.host_task(mix_parts, *declared, to, source, salt, **options)
            case "marker":
                return queue.marker(**options)
            case "message":
                options.pop("priority", None)
                comm.send(src, (comm.rank + 1) % comm.size, salt % 2, queue=queue, **options)
                return comm.recv(dst, (comm.rank - 1) % comm.size, salt % 2, queue=queue, **options)

    def apply(self, ranks):
        """Do it with NumPy, to each rank's arrays."""
        for rank, arrays in enumerate(ranks):
            dst, src = self.dst.of(arrays), self.src.of(arrays)
            match self.kind:
                case "mix" | "call" | "host" | "part":
                    mix_arrays(dst, src, self.salt)
                case "swap":
                    dst[...], src[...] = src.copy(), dst.copy()
                case "count":
                    dst[0, 0] += (src % 7).sum()
                case "reduce":
                    dst[0, 0] = (src % 1000).sum()
                case "copy":
                    dst[...] = src.copy()
                case "fill":
                    dst[...] = self.salt
                case "message":
                    dst[...] = self.src.of(ranks[rank - 1])


class Program:
    def __init__(self, seed, length=60, *, kinds=KINDS, messages=False):
        self.seed = seed
        self._random = random.Random(seed)
        kinds = (*kinds, "message", "message") if messages else kinds
        self.steps = [self._step(self._random.choice(kinds)) for _ in range(length)]

    def _step(self, kind):
        choose = self._random
        if kind == "marker" and choose.random() < 0.7:  # many would leave little to reorder
            kind = "mix"
        usable = {
            "host": (MAPPED, PAGEABLE),
            "part": (MAPPED, PAGEABLE),
            "call": (0, 1),
            "copy": (0, 1, MAPPED, PAGEABLE),
            "message": (0, 1, MAPPED, PAGEABLE),
        }.get(kind, (0, 1, MAPPED))
        while True:
            shape = choose.randint(2, 5), choose.randint(2, 5)
            plain = kind in ("part", "reduce")
            dst = self._part(usable, (1, 1) if kind == "reduce" else shape, plain)
            src = self._part(usable, shape, plain)
            if kind == "copy" or not dst.cells() & src.cells():
                return Step(kind, dst, src, choose.randrange(1000))

    def _part(self, usable, shape, plain):
        """No view is contiguous, so that each kernel is compiled only once."""
        choose = self._random
        transposed = not plain and choose.random() < 0.2
        index = []
        for length in reversed(shape) if transposed else shape:
            step = choose.choice((1, 1, 1, 2, -1))
            span = (length - 1) * abs(step) + 1
            low = choose.randint(1 if step < 0 else 0, SIDE - span)
            bounds = (low, low + span) if step > 0 else (low + span - 1, low - 1)
            index.append(slice(*bounds, step))
        return Part(choose.choice(usable), tuple(index), transposed)

    def initial(self, rank=0):
        generator = np.random.default_rng([self.seed, rank])
        return [generator.integers(PRIME, size=(SIDE, SIDE)) for _ in range(4)]

    def allocate(self, queue, rank=0):
        first, second, third, pageable = self.initial(rank)
        mapped = queue.device.mapped(third.shape, third.dtype)
        mapped[...] = third
        return [queue.to_device(first), queue.to_device(second), mapped, pageable]

    def submit(self, queue, arrays, comm=None):
        """On a Scheduler, the steps get priorities that have nothing to do with their order."""
        is_scheduler = isinstance(queue, aa.Scheduler)
        for step in self.steps:
            options = {"priority": step.salt % 3 - 1} if is_scheduler else {}
            step.submit(queue, arrays, comm, **options)

    def expected(self, passes=1, rank=0, size=1):
        ranks = [self.initial(each) for each in range(size)]
        for step in self.steps * passes:
            step.apply(ranks)
        return ranks[rank]


def fetch(queue, arrays):
    return aa.all_of([queue.to_host(array) for array in arrays]).wait()


def assert_same(found, expected):
    for number, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        np.testing.assert_array_equal(ours, theirs, f"array {number}")
