"""A consumer's way from a ring that a reload has replaced, through any that came since, to the present one."""

import time
from collections import Counter
from typing import Protocol

from ringbatch.ingest.loop import Loop

# A consumer that has hung up on a replaced ring is given this long to attach to the next.
_PATIENCE = 1.0


class Ring(Protocol):
    def stop_expecting(self, move: "Move") -> None: ...


class Move:
    def __init__(self, loop: Loop, identity: str) -> None:
        self._loop, self._identity = loop, identity
        self.rings: list[Ring] = []  # Those that expect the consumer, oldest first.
        self.skipped = Counter[str]()  # Each source's frames in the rings that didn't stay for it.
        self.is_between_rings = False

    def leads(self, identity: str | None, ring: Ring) -> bool:
        return self.is_between_rings and self._identity == identity and self.rings[0] is ring

    def hurry(self) -> None:
        """It has hung up, so either it comes at once or it has gone."""
        if self.is_between_rings:
            self._loop.no_later_than(time.monotonic() + _PATIENCE, self._give_up_if_between_rings)

    def arrive(self) -> Counter[str]:
        """Returns what it has skipped."""
        self.is_between_rings = False
        self._loop.cancel(self._give_up_if_between_rings)
        self.rings[0].stop_expecting(self)
        skipped, self.skipped = self.skipped, Counter()
        return skipped

    def give_up(self) -> None:
        while self.rings:
            self.rings[0].stop_expecting(self)

    def _give_up_if_between_rings(self) -> None:
        """The loop knows a timer by its callback, and an arrival must not cancel that of `consumer_timeout`."""
        self.give_up()
