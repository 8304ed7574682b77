"""The frames that a ring has now, numbered from 0 in the order in which it took them."""

import weakref
from bisect import bisect_left, bisect_right
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from operator import attrgetter

from msgspec import Struct

from ringbatch.frames.chunk import Bounds, Label, Record, lengths_of
from ringbatch.frames.matching import FIRST_LAP, Clock, Lap, last_lap
from ringbatch.ring.placement import Placement, Run, Ticket

# Past this many, the source that has been silent longest is forgotten.
MAX_SOURCES = 4096
# The seq of a row that has no frame.
ABSENT = -1
# About what Python's heap spends on each frame that was pushed alone, without its `meta`.
RECORD_BYTES = 500
# A source is dead after a silence of this many nanoseconds and of its periods. One frame shows no period.
DEAD_AFTER, _DEAD_AFTER_PERIODS, _DEAD_AFTER_ONE_FRAME = 1e9, 3, 10e9

_FIRST, _INDEX, _STRETCH, _LAP_NUMBER = map(attrgetter, ("first", "index", "stretch", "lap.number"))
_RECORD, _ARRIVAL = attrgetter("record"), attrgetter("record.arrival")


class Stored(Struct, gc=False):
    """A committed ticket: frames `first` to `stop`. Those of one `stretch` are adjacent in memory."""

    first: int
    stop: int
    index: int  # How many frames its source had before.
    lap: Lap  # The lap in which its first frame lies.
    stretch: int
    placement: Placement
    spare: bool
    starts: tuple[int, ...]
    ends: tuple[int, ...]
    bounds: Bounds
    record: Record


class Excerpt(Struct, gc=False):
    """All that it takes to read some frames. While its runs are pinned, it outlives their place in the window."""

    frames: int
    runs: list[Run]
    lengths: list[list[int] | None]
    records: list[Record]
    fresh: int  # How many of the frames have been in no earlier batch of their consumer.
    redelivered: bool = False


class Source:
    """One source's part of the window. Its newest record stays when that has left the window."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.stored: list[Stored] = []
        self.stamp, self.lap = -(1 << 63), FIRST_LAP  # These describe its newest frame.
        self.period = 0  # The longest of its recent pauses, in nanoseconds.

    @property
    def count(self) -> int:
        return self.stored[-1].index + self.stored[-1].record.frames if self.stored else 0

    def count_before(self, frame: int) -> int:
        """For a frame from the window's tail on."""
        if at := bisect_right(self.stored, frame, key=_FIRST):
            stored = self.stored[at - 1]
            return stored.index + min(frame, stored.stop) - stored.first
        return self.stored[0].index if self.stored else 0

    def find(self, index: int) -> Stored:
        """The record with that one of its frames or, if that has gone, its oldest."""
        return self.stored[max(0, bisect_right(self.stored, index, key=_INDEX) - 1)]

    def after_lap(self, number: int) -> int | None:
        """The first frame of its first record that begins in a later lap."""
        at = bisect_right(self.stored, number, key=_LAP_NUMBER)
        return self.stored[at].first if at < len(self.stored) else None

    def lap_start(self) -> int:
        """How many frames it had before its stamps last stepped back. It may say fewer if those have gone."""
        at, lap = bisect_left(self.stored, self.lap.number, key=_LAP_NUMBER), self.lap
        if not at:
            return self.stored[0].index if self.stored[0].record.arrival == lap.arrival else 0
        before = self.stored[at - 1]
        place = lap.seq - (before.record.label.seq or 0)
        is_within = before.record.arrival == lap.arrival and 0 < place < before.record.frames
        return before.index + (place if is_within else before.record.frames)

    def count_arrived_before(self, arrival: float) -> int:
        at = bisect_left(self.stored, arrival, key=_ARRIVAL)
        return self.stored[at].index if at < len(self.stored) else self.count

    @property
    def longest_silence(self) -> float:
        """In nanoseconds. After a longer one it is dead."""
        return max(DEAD_AFTER, _DEAD_AFTER_PERIODS * self.period) if self.count > 1 else _DEAD_AFTER_ONE_FRAME

    def is_dead(self, now: float) -> bool:
        """Whether its newest frame would be stale. `now` is in nanoseconds."""
        return now - self.stored[-1].record.arrival > self.longest_silence

    def clock(self) -> Clock | None:
        return Clock(self.stamp, self.stored[-1].record.arrival, self.lap) if self.stored else None


class Window:
    """Frames `tail` to `head`, all fully written. They are at most `capacity`, unless that has just been lowered."""

    def __init__(self, placement: Placement, capacity: int) -> None:
        self.placement = placement  # It belongs to the newest segment.
        self.capacity = capacity
        # The frames that lie in another segment than the one before them, and those that also have another recipe.
        self.segment_edges: list[int] = []
        self.recipe_edges: list[int] = []
        self.tail = self.head = 0
        self.sources: OrderedDict[str, Source] = OrderedDict()  # The one heard from last comes last.
        self._followed = weakref.WeakValueDictionary[str, Source]()
        self.kept: dict[int, Excerpt] = {}  # Frames that were chosen for observers, until those come for them.
        self._stored: list[Stored] = []
        self._trim_step = max(16, capacity // 256)

    def follow(self, name: str) -> Source:
        """The source of that name, even before it sends. It keeps its counts for as long as the caller has it."""
        source = self._followed[name] = self.sources.get(name) or self._followed.get(name) or Source(name)
        return source

    def clock(self, name: str | None) -> Clock | None:
        """Without a name, of the source that was heard last."""
        source = next(reversed(self.sources.values()), None) if name is None else self.sources.get(name)
        return source.clock() if source else None

    def first_since(self, arrival: float) -> int:
        """The first frame that arrived then, in nanoseconds, or later. It may have left the window."""
        at = bisect_left(self._stored, arrival, key=_ARRIVAL)
        return self._stored[at].first if at < len(self._stored) else self.head

    def stamp(self, frame: int) -> int:
        stored = self.find(frame)
        return stored.record.label.stamp(frame - stored.first)

    def append(self, ticket: Ticket, placement: Placement, label: Label, arrival: int) -> None:
        source = self.sources.get(label.source) or self._admit(label.source)
        self.sources.move_to_end(label.source)
        index = seq = stretch = 0
        if source.stored:
            last = source.stored[-1]
            index, seq = last.index + last.record.frames, (last.record.label.seq or 0) + last.record.frames
            source.period = max(arrival - last.record.arrival, source.period * 7 // 8)
        if label.seq is None:
            label = Label(label.source, seq, label.stamps, label.meta, label.redelivered, label.info)
        if self._stored:
            last = self._stored[-1]
            stretch = last.stretch + (last.ends != ticket.starts or last.spare != ticket.spare)
            if last.placement is not placement:
                stretch += 1
                self.segment_edges.append(self.head)
                self.recipe_edges += [self.head] * (last.placement.recipe != placement.recipe)
        stamps, lap, seq = label.stamps, source.lap, label.seq or 0
        stamp = stamps if isinstance(stamps, int) else label.stamp(0)
        if stamp < source.stamp:
            lap = Lap(lap.number + 1, arrival, seq, stamp, source.stamp - stamp)
        stop, record = self.head + ticket.frames, Record(ticket.frames, arrival, label)
        place = placement, ticket.spare, ticket.starts, ticket.ends, ticket.bounds
        stored = Stored(self.head, stop, index, lap, stretch, *place, record)
        if not isinstance(stamps, int):
            stamp, lap = label.stamp(ticket.frames - 1), last_lap(lap, stamps, arrival, seq)
        self._stored.append(stored)
        source.stored.append(stored)
        self.head, source.stamp, source.lap = stop, stamp, lap  # This publishes it.
        if len(self._stored) > self._trim_step and self._stored[self._trim_step].first <= self.tail:
            self._trim()

    def repair(self) -> None:
        """Undoes an `append` that was cut short."""
        for stored in (self._stored, *(source.stored for source in self.sources.values())):
            if stored and stored[-1].stop > self.head:
                stored.pop()

    def find(self, frame: int) -> Stored:
        return self._stored[bisect_right(self._stored, frame, key=_FIRST) - 1]

    def arrival(self, frame: int) -> float:
        """In seconds, like the ledger's `now`."""
        return self.find(frame).record.arrival / 1e9

    def runs(self, first: int, stop: int) -> list[Run]:
        runs = []
        while first < stop:
            low, high = self.find(first), self.find(stop - 1)
            if high.stretch != low.stretch:
                high = self._stored[bisect_right(self._stored, low.stretch, key=_STRETCH) - 1]
            runs.append(_run(low, first, high, end := min(stop, high.stop)))
            first = end
        return runs

    def excerpt(self, first: int, stop: int) -> Excerpt:
        everything = self._stored
        start = bisect_right(everything, first, key=_FIRST) - 1
        return self._excerpt(everything[start : bisect_right(everything, stop - 1, start, key=_FIRST)], first, stop)

    def frame(self, stored: Stored, frame: int) -> Excerpt:
        """One frame, which may have left the window."""
        return self._excerpt([stored], frame, frame + 1)

    def records(self, first: int) -> Iterator[Record]:
        """The records from this frame on, in whichever segments they lie."""
        for run in self.runs(max(first, self.tail), self.head):
            yield from self.excerpt(run.first, run.first + run.frames).records

    def join(self, rows: Sequence[Excerpt | str]) -> Excerpt:
        """A source's name stands for a row of zeros, or of length 0 in a ragged field."""
        model = next(row for row in rows if not isinstance(row, str))
        excerpts = [_absent(row, model) if isinstance(row, str) else row for row in rows]
        lengths = [
            None if own is None else [length for excerpt in excerpts for length in excerpt.lengths[field] or ()]
            for field, own in enumerate(model.lengths)
        ]
        return Excerpt(
            sum(excerpt.frames for excerpt in excerpts),
            self.placement.merged(run for excerpt in excerpts for run in excerpt.runs),
            lengths,
            [record for excerpt in excerpts for record in excerpt.records],
            sum(excerpt.fresh for excerpt in excerpts),
        )

    def _excerpt(self, stored: list[Stored], first: int, stop: int) -> Excerpt:
        low, high = stored[0], stored[-1]
        runs = [_run(low, first, high, stop)] if low.stretch == high.stretch else self.runs(first, stop)
        records = list(map(_RECORD, stored))
        if stop < high.stop:
            records[-1] = records[-1].part(0, stop - high.first)
        if first > low.first:
            records[0] = records[0].part(first - low.first, records[0].frames)
        lengths: list[list[int] | None] = [None] * len(ragged := low.placement.ragged)
        if True in ragged:
            lengths = [_lengths(stored, at, first, stop) if its else None for at, its in enumerate(ragged)]
        return Excerpt(stop - first, runs, lengths, records, stop - first)

    def _admit(self, name: str) -> Source:
        if len(self.sources) >= MAX_SOURCES:
            self.sources.popitem(last=False)
        source = self.sources[name] = self._followed.get(name) or Source(name)
        return source

    def _trim(self) -> None:
        """A few at a time, since freeing many records would be a long pause."""
        for name in {stored.record.label.source for stored in self._stored[: self._trim_step]}:
            if source := self.sources.get(name):
                del source.stored[: max(0, bisect_right(source.stored, self.tail, key=_FIRST) - 1)]
        del self._stored[: self._trim_step]


def _run(low: Stored, first: int, high: Stored, stop: int) -> Run:
    starts = low.starts if first == low.first else _positions(low, first - low.first)
    ends = high.ends if stop == high.stop else _positions(high, stop - high.first)
    return low.placement.run(first, stop - first, low.spare, starts, ends)


def _positions(stored: Stored, frames: int) -> list[int]:
    fields = zip(stored.starts, stored.placement.row_bytes, stored.bounds, strict=True)
    return [start + row_bytes * (rows[frames] if rows else frames) for start, row_bytes, rows in fields]


def _absent(source: str, row: Excerpt) -> Excerpt:
    (run,), lengths = row.runs, [own and [0] for own in row.lengths]
    sizes = [0 if own else size for own, size in zip(lengths, run.sizes, strict=True)]
    hole = Run(ABSENT, 1, False, [], sizes, run.segment)
    return Excerpt(1, [hole], lengths, [Record(1, 0, Label(source, ABSENT, 0))], 0)


def _lengths(stored: list[Stored], field: int, first: int, stop: int) -> list[int]:
    return [
        length
        for part in stored
        for length in lengths_of(
            (part.bounds[field] or [])[max(0, first - part.first) : min(stop, part.stop) - part.first + 1]
        )
    ]
