"""`sources=`: a row for each source, with its newest frame."""

import math
from collections.abc import Iterator

from ringbatch.ring.placement import Run
from ringbatch.ring.rules.rule import Rule
from ringbatch.ring.settings import ReadOptions
from ringbatch.ring.window import ABSENT, Excerpt, Source, Window


class Rows(Rule):
    """Each source's newest frame is pinned until it is read, so that no other source can push it out."""

    spans_segments = True

    def __init__(self, window: Window, options: ReadOptions, start: int) -> None:
        super().__init__(window, options, start)
        self._sources = [window.follow(name) for name in options.sources or ()]
        # For each source, how many of its frames have been passed.
        self._cursors = [source.count_before(start) if start else 0 for source in self._sources]
        self._first_cursors = sum(self._cursors)
        # After a look that found no batch: a row that lacked a frame, and when a batch is due without it.
        self._lacking: int | None = None
        self._due = math.inf
        self.forget_lapped()

    def ready(self, stop: int, final: bool, now: float) -> bool:
        self.position = stop
        if self._still_lacks_a_row(final, now):
            return False
        unread = [self._has_unread(row, stop) for row in range(len(self._sources))]
        self._note_lack([row for row, has_one in enumerate(unread) if not has_one])
        if all(unread) or self.options.max_wait is None:  # Without it, the consumer expects no absent rows.
            return all(unread)
        return any(unread) and (final or now >= self._due)

    def pass_over_stale(self, stop: int, final: bool, now: float) -> bool:
        pairs = zip(self._sources, self._cursors, strict=True)
        cursors = [s.count if cursor < s.count and self.is_stale(s, final, now) else cursor for s, cursor in pairs]
        before, self._cursors, self._lacking = self._cursors, cursors, None
        return cursors != before

    def give_back(self, excerpt: Excerpt) -> None:
        for row, (source, record) in enumerate(zip(self._sources, excerpt.records, strict=True)):
            if record.label.seq != ABSENT and self._cursors[row] == source.count:
                self._cursors[row] -= 1
        self._lacking = None

    def take(self, stop: int) -> Excerpt:
        counts = [self._count(source, stop) for source in self._sources]
        rows = [
            self._frame(source, counts[row] - 1) if self._has_unread(row, stop) else source.name
            for row, source in enumerate(self._sources)
        ]
        self._cursors = list(map(max, self._cursors, counts))
        return self.window.join(rows)

    def passed(self) -> int:
        return sum(self._cursors) - self._first_cursors

    def give_up(self, stop: int) -> None:
        super().give_up(stop)
        self._lacking = None
        self._cursors = list(map(max, self._cursors, (self._count(source, stop) for source in self._sources)))

    def due(self) -> tuple[int, float]:
        return self.window.head + 1, self._due

    def floor(self) -> int:
        return self.window.head

    def pinned(self) -> Iterator[Run]:
        for source, cursor in zip(self._sources, self._cursors, strict=True):
            if cursor < source.count and source.stored[-1].stop <= self.window.tail:
                yield from self._frame(source, source.count - 1).runs

    def forget_lapped(self) -> None:
        tail, self._lacking = self.window.tail, None
        self._cursors = list(map(max, self._cursors, (source.count_before(tail) for source in self._sources)))

    def repair(self) -> None:
        self._lacking = None

    def _note_lack(self, rows: list[int]) -> None:
        """It watches the source that was heard last, which will most likely be the last to send again."""
        silent = [row for row in rows if self._cursors[row] >= self._sources[row].count]
        self._lacking, self._due = max(silent, key=self._last_frame, default=None), self._partial_time()

    def _still_lacks_a_row(self, final: bool, now: float) -> bool:
        """It looks at one source, so that a frame costs the same however many there are."""
        if (row := self._lacking) is None or final or now >= self._due:
            return False
        is_due_unknown = self.options.max_wait is not None and self._due == math.inf
        return not is_due_unknown and self._cursors[row] >= self._sources[row].count

    def _last_frame(self, row: int) -> int:
        stored = self._sources[row].stored
        return stored[-1].first if stored else self.window.head + row

    def _count(self, source: Source, stop: int) -> int:
        """Of frames before `stop`. All that have left the window count, as their numbers are gone."""
        return source.count if stop == self.window.head else source.count_before(max(stop, self.window.tail))

    def _first_intact(self, source: Source) -> int:
        return min(source.count_before(self.window.tail), source.count - 1)

    def _has_unread(self, row: int, stop: int) -> bool:
        source = self._sources[row]
        count = self._count(source, stop)
        return self._cursors[row] < count and (count == source.count or count > self._first_intact(source))

    def _frame(self, source: Source, index: int) -> Excerpt:
        stored = source.find(index)
        return self.window.frame(stored, stored.first + index - stored.index)

    def _partial_time(self) -> float:
        """A newer frame replaces one that waits, but not its wait."""
        if self.options.max_wait is None:
            return math.inf
        pairs = zip(self._sources, self._cursors, strict=True)
        arrivals = [source.find(cursor).record.arrival for source, cursor in pairs if cursor < source.count]
        return self.patience_ends(min(arrivals, default=math.inf) / 1e9)
