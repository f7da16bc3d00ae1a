"""A finished recording: what all replays of a graph share, and keep alive while they run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import Any

from ..._array import region_of
from ..._array.regions import Region
from ..._task import (
    BackgroundInit,
    Executor,
    HostCall,
    Operation,
    Procedure,
    Steps,
    Task,
    graph,
    step,
)
from ..ordering import footprint
from .nodes import Node
from .plan import ReplayPlan


class RecordedGraph:
    def __init__(
        self,
        name: str,
        nodes: Sequence[Node],
        awaited: tuple[Task[Any], ...],
        has_marker: bool,
        executor: Executor,
    ) -> None:
        self.name, self.nodes = name, nodes
        #: The tasks from outside the recording that its calls were to follow.
        self.awaited = awaited
        self.has_marker = has_marker
        self.backend, self.generation = executor.backend, graph.generation()
        self._executor = executor
        operations = [node.operation for node in nodes]
        self.external = any(operation.external for operation in operations)
        self.cancellable = all(operation.cancellable for operation in operations)
        #: The positions of the nodes that take a place in a communicator's order, and those orders.
        self.communications = [
            k for k, each in enumerate(operations) if each.outside_order is not None
        ]
        self.orders = list({order: None for each in operations if (order := each.outside_order)})
        self.guards = list({guard: None for each in operations if (guard := each.guard)})
        self.calls_functions = any(isinstance(each, HostCall) for each in operations)
        self.coroutines = {
            position: operation
            for position, operation in enumerate(operations)
            if isinstance(operation, HostCall) and operation.is_thread_bound
        }
        #: The latest replay, which the next must not overlap.
        self.latest: Task[Any] | None = None
        #: Ends with the replays before that one which its queue's order does not cover.
        self.fence: Task[Any] | None = None
        #: None until the first replay has had it made.
        self.plan: ReplayPlan | None = None
        self._planning: Planning | None = None

    def planning(self) -> Planning:
        """Start making the plan, unless that is under way. One that failed is tried again, since
        it may only have lacked memory."""
        if self._planning is None or self._planning.has_failed:
            self._planning = Planning(self.nodes, self._executor)
        return self._planning

    @cached_property
    def accesses(self) -> tuple[list[Any], list[Any]]:
        """Each view once, so that placing a replay costs less than placing its nodes would."""
        reads: dict[Region, Any] = {}
        writes: dict[Region, Any] = {}
        for node in self.nodes:
            for views, arrays in zip((reads, writes), node.operation.accesses(), strict=True):
                views.update((region_of(array), array) for array in arrays)
        return [array for view, array in reads.items() if view not in writes], [*writes.values()]

    @cached_property
    def indirect_arrays(self) -> list[Any]:
        direct: set[Region] = set()
        for operation in self._operations():
            indirect = set(map(id, operation.indirect_arrays()))
            arrays = chain(*operation.accesses())
            direct.update(region_of(each) for each in arrays if id(each) not in indirect)
        return [each for each in chain(*self.accesses) if region_of(each) not in direct]

    @cached_property
    def evident_writes(self) -> list[Any]:
        writes = (array for each in self._operations() for array in each.evident_writes())
        return [*{region_of(array): array for array in writes}.values()]

    @cached_property
    def has_unknown_accesses(self) -> bool:
        return any(each.has_unknown_accesses for each in self._operations())

    def _operations(self) -> Iterator[Operation]:
        return (node.operation for node in self.nodes)

    @cached_property
    def conflicts_with_itself(self) -> bool:
        is_fence = self.has_marker or self.has_unknown_accesses
        return is_fence or any(footprint(*self.accesses).values())


class Planning:
    """Waits for the compiles, and then has the plan made off the loop."""

    def __init__(self, nodes: Sequence[Node], executor: Executor) -> None:
        self._make_plan = _MakePlan(nodes, executor)
        self.prerequisites = (step(self._make_plan),)

    @property
    def has_failed(self) -> bool:
        making = self._make_plan.making
        return making is not None and making.error is not None

    def get(self) -> ReplayPlan:
        assert self._make_plan.making is not None
        return self._make_plan.making.get()


class _MakePlan(Procedure):
    label = "plan"

    def __init__(self, nodes: Sequence[Node], executor: Executor) -> None:
        self._nodes, self._executor = nodes, executor
        self.making: BackgroundInit[ReplayPlan] | None = None
        operations: list[Operation] = [node.operation for node in nodes]
        self.prerequisites = tuple({t: None for each in operations for t in each.prerequisites})

    def steps(self, task: Task[Any]) -> Steps[None]:
        self.making = BackgroundInit(partial(ReplayPlan, self._nodes, self._executor))
        yield self.making.prerequisites[0]
