"""Where each frame lies in memory.

Frames follow each other round the ring, and the writer steps over bytes that are still in use. Consumers can pin so
much that the ring has no room for a frame. That frame goes to the spare instead: host memory that costs nothing
until it is touched, and from which batches are always copied.
"""

from bisect import bisect_right
from collections.abc import Sequence
from operator import add
from typing import NamedTuple

from ringbatch.frames.chunk import Bounds, lengths_of
from ringbatch.frames.spec import Spec
from ringbatch.ring.space import Space


class Run(NamedTuple):
    """Frames that are adjacent in every field. `offsets` and `sizes` are bytes, for each field.

    A hole, which stands for an absent frame, has no offsets.
    """

    first: int
    frames: int
    spare: bool
    offsets: list[int]
    sizes: list[int]


class Placement:
    def __init__(self, spec: Spec, ring_sizes: Sequence[int], spare_sizes: Sequence[int], history: int) -> None:
        self._row_bytes = [field.row_bytes for field in spec.fields]
        self._areas = [Space(size) for size in ring_sizes], [Space(size) for size in spare_sizes]
        self._history = history
        self._head = 0
        # The spaces learn of new and dropped frames only when the writer must look for room, not frame by frame.
        # They know of the frames from `_base` to `_claimed`.
        self._base = self._claimed = 0
        # Running totals of rows for the ragged fields, from frame `_base` on.
        self._rows: list[list[int] | None] = [[0] if field.ragged else None for field in spec.fields]
        # Each unbroken stretch of frames: its first frame, and its area and offsets.
        self._firsts: list[int] = []
        self._origins: list[tuple[bool, list[int]]] = []
        self._unbroken = False

    def reserve(self, tail: int, count: int, bounds: Bounds, may_spill: bool) -> Run | None:
        """Finds room for as many of `count` frames as fit side by side. Frames before `tail` may be overwritten."""
        if tail - self._base > self._history:
            self._update_claims(tail)
        if run := self._fit(False, count, bounds):
            return run
        self._update_claims(tail)
        if self._seek(False, bounds):
            return self._fit(False, count, bounds)
        if may_spill and self._seek(True, bounds):
            return self._fit(True, count, bounds)
        return None

    def commit(self, run: Run, bounds: Bounds) -> None:
        if not self._unbroken or run.spare:
            self._firsts.append(run.first)
            self._origins.append((run.spare, run.offsets))
            self._unbroken = not run.spare
        for field, space in enumerate(self._areas[run.spare]):
            space.advance(run.sizes[field])
            if (totals := self._rows[field]) and (rows := bounds[field]):
                before = totals[-1]
                totals.extend([before + row for row in rows[1 : run.frames + 1]])
        self._head += run.frames

    def runs(self, first: int, stop: int) -> list[Run]:
        runs = []
        stretch = bisect_right(self._firsts, first) - 1
        while first < stop:
            end = min(self._firsts[stretch + 1], stop) if stretch + 1 < len(self._firsts) else stop
            spare, origins = self._origins[stretch]
            skipped = self._sizes(self._firsts[stretch], first)
            offsets = [(origins[at] + skipped[at]) % space.size for at, space in enumerate(self._areas[spare])]
            runs.append(Run(first, end - first, spare, offsets, self._sizes(first, end)))
            first, stretch = end, stretch + 1
        return runs

    def lengths(self, first: int, stop: int) -> list[list[int] | None]:
        span = slice(first - self._base, stop - self._base + 1)
        return [totals and lengths_of(totals[span]) for totals in self._rows]

    def pin(self, runs: list[Run], change: int) -> None:
        """Keeps the writer off these bytes (+1), or lets it back (-1). Pins add up."""
        for run in runs:
            for field, offset in enumerate(run.offsets):
                self._areas[run.spare][field].claim(offset, run.sizes[field], change)

    def hole(self) -> tuple[Run, list[list[int] | None]]:
        """The run and the lengths of an absent frame."""
        sizes = [0 if totals else row_bytes for row_bytes, totals in zip(self._row_bytes, self._rows, strict=True)]
        return Run(-1, 1, False, [], sizes), [totals and [0] for totals in self._rows]

    def merged(self, runs: list[Run]) -> list[Run]:
        """The same frames in the same order, with each run that carries on from the last made one with it."""
        merged = runs[:1]
        for run in runs[1:]:
            first, frames, spare, offsets, sizes = merged[-1]
            if offsets and run.first == first + frames and run.spare == spare and run.offsets == self._ends(merged[-1]):
                merged[-1] = Run(first, frames + run.frames, spare, offsets, list(map(add, sizes, run.sizes)))
            else:
                merged.append(run)
        return merged

    def _ends(self, run: Run) -> list[int]:
        return [(run.offsets[at] + run.sizes[at]) % space.size for at, space in enumerate(self._areas[run.spare])]

    def _sizes(self, first: int, stop: int) -> list[int]:
        return [
            row_bytes * (totals[stop - self._base] - totals[first - self._base] if totals else stop - first)
            for row_bytes, totals in zip(self._row_bytes, self._rows, strict=True)
        ]

    def _fit(self, spare: bool, count: int, bounds: Bounds) -> Run | None:
        offsets = []
        for field, space in enumerate(self._areas[spare]):
            room, rows = space.clear // self._row_bytes[field], bounds[field]
            if rows:
                room = bisect_right(rows, room) - 1
            if room < count:
                if not room:
                    return None
                count = room
            offsets.append(space.head)
        sizes = [self._row_bytes[field] * (rows[count] if rows else count) for field, rows in enumerate(bounds)]
        return Run(self._head, count, spare, offsets, sizes)

    def _seek(self, spare: bool, bounds: Bounds) -> bool:
        for space, row_bytes, rows in zip(self._areas[spare], self._row_bytes, bounds, strict=True):
            head = space.head
            # The spare fills from its start, so that as few of its pages as possible are ever touched.
            if not space.seek(0 if spare else head, row_bytes * (rows[1] if rows else 1)):
                return False
            self._unbroken &= space.head == head
        return True

    def _update_claims(self, tail: int) -> None:
        self.pin(self.runs(self._base, min(tail, self._claimed)), -1)
        self.pin(self.runs(max(tail, self._claimed), self._head), +1)
        self._claimed = self._head
        # Start the first stretch at the tail, and forget all before it.
        stretch = bisect_right(self._firsts, tail) - 1
        if tail == self._head:
            stretch, self._unbroken = len(self._firsts), False
        else:
            (run,) = self.runs(tail, tail + 1)
            self._firsts[stretch], self._origins[stretch] = tail, (run.spare, run.offsets)
        del self._firsts[:stretch], self._origins[:stretch]
        for totals in self._rows:
            if totals:
                del totals[: tail - self._base]
        self._base = tail
