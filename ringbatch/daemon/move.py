"""A consumer's way from a ring that a reload has replaced, through any that came since, to the present one."""

import time
from typing import Protocol

from ringbatch.ingest.loop import Loop

# A consumer that has left a replaced ring is given this long to attach to the next.
_PATIENCE = 1.0


class Ring(Protocol):
    def stop_expecting(self, move: "Move") -> None: ...


class Move:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self.rings: list[Ring] = []  # Those that expect the consumer, oldest first.
        self._left: str | None = None  # While it is between two rings, the life of the last.

    def leads(self, after: str, ring: Ring) -> bool:
        """Consumers that have left the same ring have the same way to go, so any of them may take this move."""
        return self._left == after and self.rings[0] is ring

    def leave(self, life: str) -> None:
        self._left = life
        self._loop.no_later_than(time.monotonic() + _PATIENCE, self._give_up_if_between_rings)

    def arrive(self) -> None:
        self._left = None
        self._loop.cancel(self._give_up_if_between_rings)
        self.rings[0].stop_expecting(self)

    def give_up(self) -> None:
        while self.rings:
            self.rings[0].stop_expecting(self)

    def _give_up_if_between_rings(self) -> None:
        """The loop knows a timer by its callback, and an arrival must not cancel that of `consumer_timeout`."""
        self.give_up()
