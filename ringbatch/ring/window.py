"""The frames that a ring has now, numbered from 0 in the order in which it took them."""

from bisect import bisect_right
from collections.abc import Callable, Collection
from typing import NamedTuple

from ringbatch.frames.chunk import Chunk, Stamps, stamps_between
from ringbatch.ring.placement import Placement, Run

# Past this many, the source that has been silent longest is forgotten.
MAX_SOURCES = 4096
# The seq of a row that has no frame.
ABSENT = -1


class Record(NamedTuple):
    """What is known about frames that were published together. `seq` numbers the first, `arrival` is nanoseconds."""

    first: int
    frames: int
    source: str
    seq: int
    stamps: Stamps
    arrival: int
    meta: bytes | None
    redelivered: bool = False

    def packed_stamps(self) -> bytes:
        """An int64 for each frame."""
        stamps = self.stamps
        return stamps.to_bytes(8, "little", signed=True) * self.frames if isinstance(stamps, int) else stamps

    def between(self, first: int, stop: int) -> "Record":
        start, end = max(first - self.first, 0), min(stop - self.first, self.frames)
        stamps = stamps_between(self.stamps, start, end)
        return Record(self.first + start, end - start, self.source, self.seq + start, stamps, *self[5:])


class Excerpt(NamedTuple):
    """All that it takes to read some frames. While its runs are pinned, it outlives their place in the window."""

    frames: int
    runs: list[Run]
    lengths: list[list[int] | None]
    records: list[Record]


class Window:
    """Frames `tail` to `head`: at most `capacity` of them, all fully written."""

    def __init__(self, placement: Placement, capacity: int) -> None:
        self.placement = placement
        self.capacity = capacity
        self.tail = self.head = 0
        self.newest: dict[str, Record] = {}
        self.watchers: dict[str, list[Callable[[Record], None]]] = {}  # By source: who is told of each new record.
        self._firsts: list[int] = []
        self._records: list[Record] = []

    def append(self, run: Run, chunk: Chunk, arrival: int) -> None:
        source, seq, stamps, meta, redelivered, _ = chunk.label
        previous = self.newest.pop(source, None)
        if seq is None:
            seq = previous.seq + previous.frames if previous else 0
        if len(self.newest) >= MAX_SOURCES:
            del self.newest[next(iter(self.newest))]
        record = self.newest[source] = Record(run.first, run.frames, source, seq, stamps, arrival, meta, redelivered)
        self.placement.commit(run, chunk.bounds)
        self._firsts.append(run.first)
        self._records.append(record)
        self.head += run.frames
        for watcher in self.watchers.get(source, ()):
            watcher(record)
        if self.tail - self._firsts[0] > self.capacity:
            dropped = bisect_right(self._firsts, self.tail) - 1
            del self._firsts[:dropped], self._records[:dropped]

    def records(self, first: int, stop: int) -> list[Record]:
        if first >= stop:
            return []
        records = self._records[bisect_right(self._firsts, first) - 1 : bisect_right(self._firsts, stop - 1)]
        for end in (0, -1):
            if records[end].frames > 1:
                records[end] = records[end].between(first, stop)
        return records

    def arrival(self, frame: int) -> float:
        """In seconds, like the ledger's `now`."""
        return self._records[bisect_right(self._firsts, frame) - 1].arrival / 1e9

    def excerpt(self, first: int, stop: int) -> Excerpt:
        place = self.placement
        return Excerpt(stop - first, place.runs(first, stop), place.lengths(first, stop), self.records(first, stop))

    def absent(self, source: str) -> Excerpt:
        """A row of zeros, or of length 0 in a ragged field."""
        run, lengths = self.placement.hole()
        return Excerpt(1, [run], lengths, [Record(ABSENT, 1, source, ABSENT, 0, 0, None)])

    def join(self, excerpts: Collection[Excerpt]) -> Excerpt:
        columns = zip(*[excerpt.lengths for excerpt in excerpts], strict=True)
        return Excerpt(
            sum(excerpt.frames for excerpt in excerpts),
            self.placement.merged([run for excerpt in excerpts for run in excerpt.runs]),
            [column[0] and [length for lengths in column for length in lengths] for column in columns],
            [record for excerpt in excerpts for record in excerpt.records],
        )
