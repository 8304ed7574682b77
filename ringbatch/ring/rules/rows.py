"""`sources=`: a row for each source, with its newest frame or with frames whose stamps agree."""

import math

from ringbatch.ring.rules.candidates import Candidates
from ringbatch.ring.rules.rule import Rule
from ringbatch.ring.settings import ReadOptions
from ringbatch.ring.window import Excerpt, Record, Window


class Rows(Rule):
    """It is told of its sources' frames as they are published, since it may not be asked until they are gone."""

    def __init__(self, window: Window, options: ReadOptions) -> None:
        super().__init__(window, options)
        self._matching = options.tolerance is not None
        self._tolerance = math.inf if options.tolerance is None else round(options.tolerance * 1e9)
        self._sources = {name: Candidates(window, newest_only=not self._matching) for name in options.sources or ()}
        self._all = list(self._sources.values())
        self._first_arrival = math.inf  # Since the last batch. Newer frames replace that one, but not its wait.
        for record in window.records(max(self.position, window.tail), window.head):
            if record.source in self._sources:
                self._notice(record)
        for name in self._sources:
            window.watchers.setdefault(name, []).append(self._notice)

    def ready(self, stop: int, final: bool, now: float) -> bool:
        self.position = self.window.head
        if self._complete():
            return True
        waiting = any(source.queue for source in self._all)
        if final and self.options.max_wait is None:  # Without it, the consumer expects no absent rows.
            self._drop_all()
            return False
        return waiting and (final or now >= self._partial_time())

    def take(self, stop: int) -> Excerpt:
        rows = self._pop_rows()
        while self.options.latest and self._complete():
            self.missed += sum(row is not None for row in rows)
            rows = self._pop_rows()
        self._first_arrival = math.inf
        for source in self._all:
            self.missed, source.dropped = self.missed + source.dropped, 0
        return self.window.join(
            [row or self.window.absent(name) for row, name in zip(rows, self._sources, strict=True)]
        )

    def due(self) -> tuple[int, float]:
        return self.window.head + 1, self._partial_time()

    def floor(self) -> int:
        window = self.window
        if not self._matching or self.options.latest:
            return window.head
        oldest = min((source.queue[0].frame for source in self._all if source.queue), default=window.head)
        if self.options.max_wait is None and not all(source.queue for source in self._all):
            return max(oldest, window.head + 1 - window.capacity)  # Leave room for the frame that it waits for.
        return max(oldest, window.tail)

    def close(self) -> None:
        self._drop_all()
        for name in self._sources:
            self.window.watchers[name].remove(self._notice)
            if not self.window.watchers[name]:
                del self.window.watchers[name]

    def _notice(self, record: Record) -> None:
        self._sources[record.source].add(record)
        self._first_arrival = min(self._first_arrival, record.arrival / 1e9)

    def _complete(self) -> bool:
        """Drops frames that can have no partners, until the oldest of each source agree or some source has none."""
        for source in self._all:
            source.expire()
        while all(source.queue for source in self._all):
            early = min(self._all, key=lambda source: source.queue[0].stamp)
            late = max(self._all, key=lambda source: source.queue[0].stamp)
            low, high = early.queue[0].stamp, late.queue[0].stamp
            if high - low > self._tolerance:
                (late if late.is_lap_behind(early) else early).drop()
                continue
            for source in self._all:
                while len(source.queue) > 1 and source.queue[0].stamp < source.queue[1].stamp <= high:
                    source.drop()
            return True
        return False

    def _pop_rows(self) -> list[Excerpt | None]:
        """The frame that came first, and those that agree with it."""
        heads = [source.queue[0] for source in self._all if source.queue]
        first = min(heads).stamp
        low = min(head.stamp for head in heads if head.stamp >= first - self._tolerance)
        return [
            source.pop() if source.queue and low <= source.queue[0].stamp <= low + self._tolerance else None
            for source in self._all
        ]

    def _partial_time(self) -> float:
        oldest = min((source.queue[0].arrival for source in self._all if source.queue), default=math.inf)
        return self.patience_ends(oldest if self._matching else self._first_arrival)

    def _drop_all(self) -> None:
        self._first_arrival = math.inf
        for source in self._all:
            while source.queue:
                source.drop()
