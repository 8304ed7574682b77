"""One stream's stamps, put in order. No I/O: it is fed, and times are nanoseconds."""

from collections import deque
from dataclasses import dataclass
from typing import Generic, TypeVar

Load = TypeVar("Load")

# Streams that jump back within this long of each other, by arrival, are taken to have jumped together.
JUMP_TOGETHER = 1_000_000_000


@dataclass(slots=True)
class Item(Generic[Load]):
    stamp: int
    arrival: int
    frames: int
    load: Load
    lap: int = 0  # How often the stamps had jumped back before it.
    lap_arrival: int = 0
    used: bool = False


class Track(Generic[Load]):
    """When a stamp goes back, the next decides: if that goes on from before, this one was late, else a lap began."""

    def __init__(self, tolerance: int, keeps_late: bool) -> None:
        self.items: deque[Item[Load]] = deque()
        self.unmatched = 0
        self._tolerance = tolerance
        self._keeps_late = keeps_late
        self._newest: Item[Load] | None = None
        self._undecided: Item[Load] | None = None
        self._laps_ahead = 0  # Of the stream that is matched on, by jumps that only one of the two made.

    def add(self, item: Item[Load]) -> None:
        if (back := self._undecided) and self._newest:
            if item.stamp > self._newest.stamp:
                self.settle()
            else:
                back.lap, back.lap_arrival = self._newest.lap + 1, back.arrival
                self._undecided, self._newest = None, back
                self.items.append(back)
        if self._newest and item.stamp < self._newest.stamp:
            self._undecided = item
            return
        if self._newest:
            item.lap, item.lap_arrival = self._newest.lap, self._newest.lap_arrival
        self._newest = item
        self.items.append(item)

    def settle(self) -> None:
        """Takes an undecided item for a late one."""
        if (late := self._undecided) and (newest := self._newest):
            self._undecided = None
            if self._keeps_late:
                late.stamp, late.lap, late.lap_arrival = newest.stamp, newest.lap, newest.lap_arrival
                self.items.append(late)
            else:
                self.unmatched += late.frames

    def reaches(self, anchor: Item[Load]) -> bool:
        """Whether no item that is still to come can matter to the anchor."""
        return bool(self.items) and self._distance(self.items[-1], anchor) >= 0

    def drop_passed(self, anchor: Item[Load]) -> None:
        """Of the items up to the anchor, only the last can be the nearest."""
        while len(self.items) > 1 and self._distance(self.items[1], anchor) <= 0:
            self.drop()

    def nearest(self, anchor: Item[Load]) -> Item[Load] | None:
        self.drop_passed(anchor)
        near = [(abs(self._distance(self.items[at], anchor)), at) for at in range(min(2, len(self.items)))]
        return self.items[min(near)[1]] if near and min(near)[0] <= self._tolerance else None

    def pop_until(self, anchor: Item[Load]) -> list[Item[Load]]:
        popped = []
        while self.items and self._distance(self.items[0], anchor) <= 0:
            popped.append(self.items.popleft())
        return popped

    def drop(self) -> None:
        item = self.items.popleft()
        self.unmatched += 0 if item.used else item.frames

    def _distance(self, item: Item[Load], anchor: Item[Load]) -> float:
        """How long after the anchor an item is, which is infinite across laps."""
        laps = item.lap - self._laps_ahead - anchor.lap
        jumped, other = (item, anchor) if laps > 0 else (anchor, item)
        if laps and other.arrival - jumped.lap_arrival <= JUMP_TOGETHER:
            return laps * float("inf")
        self._laps_ahead += laps
        return item.stamp - anchor.stamp
