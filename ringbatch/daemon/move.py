"""A consumer's way from a ring that a reload has replaced, through any that came since, to the present one."""

import time
from collections import Counter
from typing import Protocol

from ringbatch.ingest.loop import Loop

# A consumer that has hung up on a replaced ring is given this long to attach to the next.
_PATIENCE = 1.0


class Ring(Protocol):
    def stop_expecting(self, move: "Move") -> None: ...

    def review_arrivals(self) -> None: ...


class Move:
    def __init__(self, loop: Loop, identity: str, group: str | None) -> None:
        self._loop, self._identity, self.group = loop, identity, group
        self.rings: list[Ring] = []  # Those that expect the consumer, oldest first.
        self.skipped = Counter[str]()  # Each source's frames in the rings that didn't stay for it.
        self.missed = 0  # In the ring that it has left, after its last batch.
        self.is_between_rings = False
        self.is_timed_out = False  # No ring keeps frames for it then.

    def leads(self, identity: str | None, ring: Ring) -> bool:
        return self.is_between_rings and self._identity == identity and self.rings[0] is ring

    def hurry(self) -> None:
        """It has hung up, so either it comes at once or it has gone."""
        if self.is_between_rings:
            self._loop.no_later_than(time.monotonic() + _PATIENCE, self._give_up)

    def arrive(self) -> None:
        self.is_between_rings, self.skipped, self.missed = False, Counter(), 0
        self._loop.cancel(self._give_up)
        self.rings[0].stop_expecting(self)

    def time_out(self) -> None:
        self.is_timed_out = True
        for ring in list(self.rings):
            ring.review_arrivals()

    def _give_up(self) -> None:
        while self.rings:
            self.rings[0].stop_expecting(self)
