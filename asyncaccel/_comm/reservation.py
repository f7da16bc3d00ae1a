"""Room in a communicator's order for the passes of a replay that are submitted later."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .._task.operation import Reservation

if TYPE_CHECKING:
    from .endpoint import Endpoint


class Room(Reservation):
    """Collectives get their numbers from a range that was left free.

    Messages need no room: they are ordered among themselves, and apart from all that are pending.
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
        all_turns = [turns for route in routes for turns in (route.sends, route.receives)]
        self._set_aside = [(turns, turns.swap_pending({})) for turns in all_turns]

    def __exit__(self, *exception: object) -> None:
        self._swap_numbers()
        while self._set_aside:
            turns, pending = self._set_aside.pop()
            turns.swap_pending(pending)

    def _swap_numbers(self) -> None:
        endpoint, own = self._endpoint, self._next_collective
        self._next_collective, endpoint.collectives_submitted = endpoint.collectives_submitted, own
