"""One source's frames that wait for a row."""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from ringbatch.ring.window import Excerpt, Record, Window


class Candidate(NamedTuple):
    frame: int
    stamp: int
    arrival: float
    lap: int  # How often the stamps had jumped back, up to this one.


class Candidates:
    """The newest is pinned, so that no other source can push it out. The others last while the ring has them."""

    def __init__(self, window: Window, newest_only: bool) -> None:
        self.queue: deque[Candidate] = deque()
        self.dropped = 0
        self._window = window
        self._newest_only = newest_only
        self._newest: Excerpt | None = None
        self._last_stamp = -math.inf
        self._lap = self._matched_lap = 0

    def add(self, record: Record) -> None:
        last = record.first + record.frames - 1
        if self._newest_only:
            self.dropped += len(self.queue) + record.frames - 1
            self.queue.clear()
            record = record.between(last, last + 1)
        for frame, stamp in enumerate(np.frombuffer(record.packed_stamps(), "<i8").tolist(), record.first):
            self._lap, self._last_stamp = self._lap + (stamp < self._last_stamp), stamp
            self.queue.append(Candidate(frame, stamp, record.arrival / 1e9, self._lap))
        self._pin(self._window.excerpt(last, last + 1))
        self.expire()

    def expire(self) -> None:
        while len(self.queue) > 1 and self.queue[0].frame < self._window.tail:
            self.drop()

    def is_lap_behind(self, other: "Candidates") -> bool:
        """Whether the other's stamps have jumped back since the last match, and the oldest here is from before that."""
        ours, theirs = self.queue[0], other.queue[0]
        jumped = ours.lap - self._matched_lap < theirs.lap - other._matched_lap
        return jumped and (ours.lap < self._lap or ours.frame < theirs.frame)

    def pop(self) -> Excerpt:
        frame, self._matched_lap = self.queue[0].frame, self.queue[0].lap
        excerpt = self._newest if len(self.queue) == 1 else self._window.excerpt(frame, frame + 1)
        assert excerpt
        self._advance()
        return excerpt

    def drop(self) -> None:
        self.dropped += 1
        self._advance()

    def _advance(self) -> None:
        self.queue.popleft()
        if not self.queue:
            self._pin(None)

    def _pin(self, newest: Excerpt | None) -> None:
        for excerpt, change in ((newest, +1), (self._newest, -1)):
            if excerpt:
                self._window.placement.pin(excerpt.runs, change)
        self._newest = newest
