"""Where each frame lies in a segment: one allocation of a stream's memory, whose frames have one recipe.

Frames follow each other round the ring, and the writer steps over bytes that are still in use. Consumers can pin so
much that the ring has no room for a frame. That frame goes to the spare instead: host memory that costs nothing
until it is touched, and from which batches are always copied.

A *position* counts bytes through all the laps, so it only grows. An *offset* is a position within one lap.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import chain
from operator import add, mod, sub

from msgspec import Struct

from ringbatch.frames.chunk import Bounds
from ringbatch.frames.spec import Spec
from ringbatch.ring.coverage import Coverage


class Run(Struct, array_like=True, gc=False):
    """Frames that are adjacent in every field. `offsets` and `sizes` are bytes, for each field.

    A hole, which stands for an absent frame, has no offsets.
    """

    first: int
    frames: int
    spare: bool
    offsets: list[int]
    sizes: list[int]
    segment: int = 0


class Ticket(Struct, eq=False, gc=False):
    """A writer's hold on the bytes between two positions of each field. With no frames, it is room for later ones."""

    frames: int
    spare: bool
    starts: tuple[int, ...]
    ends: tuple[int, ...]
    bounds: Bounds = ()
    segment: int = 0


class Placement:
    def __init__(
        self, spec: Spec, ring_sizes: Sequence[int], spare_sizes: Sequence[int], segment: int = 0, recipe: int = 0
    ) -> None:
        """`spec` has the fields that are stored. Segments have an equal `recipe` if their frames are made alike."""
        self.segment, self.recipe = segment, recipe
        self.ragged = [field.ragged for field in spec.fields]
        self.row_bytes = [field.row_bytes for field in spec.fields]
        self.sizes = list(ring_sizes), list(spare_sizes)
        # For the ring and the spare: bytes from the write head on that are known to be free.
        self.clear = [Ticket(0, bool(spare), (0,) * len(sizes), tuple(sizes)) for spare, sizes in enumerate(self.sizes)]
        self.forget_pins()

    def forget_pins(self) -> None:
        self._pins = [[Coverage() for _ in sizes] for sizes in self.sizes]

    def pin(self, runs: Iterable[Run], change: int) -> None:
        """Keeps `seek` off these bytes (+1), or lets it back (-1). Pins add up. Other segments' runs are left out."""
        for run in runs:
            if run.segment != self.segment:
                continue
            for offset, nbytes, pins, size in zip(
                run.offsets, run.sizes, self._pins[run.spare], self.sizes[run.spare], strict=False
            ):
                pins.add(offset, min(offset + nbytes, size), change)
                if offset + nbytes > size:
                    pins.add(0, offset + nbytes - size, change)

    def cut(self, room: Ticket, count: int, bounds: Bounds) -> Ticket | None:
        """Takes as many of `count` frames as fit from the start of some room."""
        starts, ends = room.starts, []
        for field, row_bytes in enumerate(self.row_bytes):
            fitting, rows = (room.ends[field] - starts[field]) // row_bytes, bounds[field]
            if rows:
                fitting = bisect_right(rows, fitting) - 1
            if fitting < count:
                if not fitting:
                    return None
                count = fitting
        for field, row_bytes in enumerate(self.row_bytes):
            rows = bounds[field]
            ends.append(starts[field] + row_bytes * (rows[count] if rows else count))
        room.starts = tuple(ends)
        return Ticket(count, room.spare, starts, room.starts, bounds, self.segment)

    def give_back(self, ticket: Ticket) -> None:
        """If they were the last bytes taken, the next frame gets them. Else a later `seek` finds them."""
        if (clear := self.clear[ticket.spare]).starts == ticket.ends:
            clear.starts = ticket.starts

    def seek(self, spare: bool, needed: Sequence[int]) -> bool:
        """Moves the write head of each field on to the next unpinned stretch of the bytes that it needs."""
        starts, ends = [], []
        for head, nbytes, pins, size in zip(
            self.clear[spare].starts, needed, self._pins[spare], self.sizes[spare], strict=True
        ):
            # The spare fills from its start, so that as few of its pages as possible are ever touched.
            if not (found := _free_stretch(pins, size, 0 if spare else head % size, nbytes)):
                return False
            starts.append(head + (found[0] - head) % size)
            ends.append(starts[-1] + found[1])
        self.clear[spare] = Ticket(0, spare, tuple(starts), tuple(ends))
        return True

    def run(self, first: int, frames: int, spare: bool, starts: Sequence[int], ends: Sequence[int]) -> Run:
        offsets = list(map(mod, starts, self.sizes[spare]))
        return Run(first, frames, spare, offsets, list(map(sub, ends, starts)), self.segment)

    def merged(self, runs: Iterable[Run]) -> list[Run]:
        """The same frames in the same order, with each run that carries on from the last made one with it."""
        merged: list[Run] = []
        for run in runs:
            if merged and self._carries_on(last := merged[-1], run):
                sizes = list(map(add, last.sizes, run.sizes))
                merged[-1] = Run(last.first, last.frames + run.frames, last.spare, last.offsets, sizes, last.segment)
            else:
                merged.append(run)
        return merged

    def _carries_on(self, last: Run, run: Run) -> bool:
        if not last.offsets or run.first != last.first + last.frames or run.spare != last.spare:
            return False
        ends = list(map(mod, map(add, last.offsets, last.sizes), self.sizes[run.spare]))
        return run.segment == last.segment == self.segment and run.offsets == ends


def _free_stretch(pins: Coverage, size: int, start: int, nbytes: int) -> tuple[int, int] | None:
    """The offset and length of the first that has `nbytes`, going round once from `start`."""
    if not nbytes and not any(pins.gaps(start, start + 1)):
        return start, 0
    for low, high in chain(pins.gaps(start, size), pins.gaps(0, start)):
        if high == size:
            wrapped = next(pins.gaps(0, low), (0, 0))
            high += 0 if wrapped[0] else wrapped[1]
        if high - low >= nbytes:
            return low, high - low
    return None
