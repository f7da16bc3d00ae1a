"""A range of a communicator's order, reserved for a replay's passes that are submitted later."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .._task.protocols import Reservation

if TYPE_CHECKING:
    from .endpoint import Endpoint


class ReservedRange(Reservation):
    """Collectives get their numbers from a range that was left free.

    Messages need no range: they are ordered among themselves, and apart from all that are pending.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._next_collective = endpoint.collectives_submitted
        self._set_aside: list[tuple[Any, Any]] = []

    def leave_room(self, repeats: int) -> None:
        endpoint = self._endpoint
        each = endpoint.collectives_submitted - self._next_collective
        self._next_collective = endpoint.collectives_submitted
        endpoint.collectives_submitted += repeats * each

    def __enter__(self) -> None:
        self._swap_numbers()
        routes = filter(None, (self._endpoint.route, self._endpoint.private_route))
        orders = [order for route in routes for order in (route.sends, route.receives)]
        self._set_aside = [(order, order.swap_pending({})) for order in orders]

    def __exit__(self, *exception: object) -> None:
        self._swap_numbers()
        while self._set_aside:
            order, pending = self._set_aside.pop()
            order.swap_pending(pending)

    def _swap_numbers(self) -> None:
        endpoint, own = self._endpoint, self._next_collective
        self._next_collective, endpoint.collectives_submitted = endpoint.collectives_submitted, own
