"""`sources=`: a row for each source, with its newest frame."""

import math
from collections.abc import Iterator

from ringbatch.ring.placement import Run
from ringbatch.ring.rules.rule import Rule
from ringbatch.ring.settings import ReadOptions
from ringbatch.ring.window import Excerpt, Source, Window


class Rows(Rule):
    """Each source's newest frame is pinned until it is read, so that no other source can push it out."""

    spans_segments = True

    def __init__(self, window: Window, options: ReadOptions, start: int) -> None:
        super().__init__(window, options, start)
        self._sources = [window.follow(name) for name in options.sources or ()]
        # For each source, how many of its frames have been passed.
        self._cursors = [source.count_before(start) if start else 0 for source in self._sources]
        self._first_cursors = sum(self._cursors)
        self.forget_lapped()

    def ready(self, stop: int, final: bool, now: float) -> bool:
        self.position = stop
        unread = [self._has_unread(row, stop) for row in range(len(self._sources))]
        if all(unread) or self.options.max_wait is None:  # Without it, the consumer expects no absent rows.
            return all(unread)
        return any(unread) and (final or now >= self._partial_time())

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
        self._cursors = list(map(max, self._cursors, (self._count(source, stop) for source in self._sources)))

    def due(self) -> tuple[int, float]:
        return self.window.head + 1, self._partial_time()

    def floor(self) -> int:
        return self.window.head

    def pinned(self) -> Iterator[Run]:
        for source, cursor in zip(self._sources, self._cursors, strict=True):
            if cursor < source.count and source.stored[-1].stop <= self.window.tail:
                yield from self._frame(source, source.count - 1).runs

    def forget_lapped(self) -> None:
        tail = self.window.tail
        self._cursors = list(map(max, self._cursors, (source.count_before(tail) for source in self._sources)))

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
