"""`one_per_source=True`: the newest unread frame of each source that is alive."""

import math
from collections.abc import Iterator

from ringbatch.ring.placement import Run
from ringbatch.ring.rules.rule import Rule
from ringbatch.ring.settings import ReadOptions
from ringbatch.ring.window import DEAD_AFTER, MAX_SOURCES, Excerpt, Source, Window

# A batch doesn't wait for a source that has been silent for twice its longest recent pause, within these seconds.
_SILENCE = 0.05, 1.0


class OnePerSource(Rule):
    """A waiting frame is pinned, so that a fast source can't push out a slow one's."""

    spans_segments = True

    def __init__(self, window: Window, options: ReadOptions, start: int) -> None:
        super().__init__(window, options, start)
        self._served: dict[str, int] = {}  # By source: the end of its last frame that was read or given up.
        self._settled = max(start, window.tail)  # No frame before this one waits.
        self._due = math.inf
        # After a look that found no batch: the source that it waits for longest, and those that have a frame.
        self._awaited: Source | None = None
        self._heard: set[Source] = set()

    def ready(self, stop: int, final: bool, now: float) -> bool:
        looked, self.position = self.position, max(self.position, stop)
        if self._awaited and not final and now < self._due:  # A frame then costs the same however many sources.
            self._heard.update(self._waiting(stop, since=looked))
            if self._awaited not in self._heard and len(self._heard) < self.options.batch_size:
                return False
        waiting, self._due, self._awaited = self._waiting(stop), math.inf, None
        if not waiting:
            return False
        if not final and len(waiting) < self.options.batch_size:
            first = min(source.find(source.count_before(self._read_to(source))).record.arrival for source in waiting)
            self._heard = set(waiting)
            silent_at, self._awaited = self._last_to_fall_silent(self._heard, now)
            half_stale = min(self._half_stale(it.stored[-1].record.arrival, it.longest_silence) for it in waiting)
            due = min(self.patience_ends(first / 1e9), silent_at, half_stale)
            self._due = min(due, self._half_stale(now * 1e9, DEAD_AFTER))  # For frames that come before the next look.
            return now >= due
        return True

    def pass_over_stale(self, stop: int, final: bool, now: float) -> bool:
        stale, self._awaited = [source for source in self._waiting(stop) if self.is_stale(source, final, now)], None
        self._served.update({source.name: source.stored[-1].stop for source in stale})
        return bool(stale)

    def give_back(self, excerpt: Excerpt) -> None:
        frames = (run.first + at for run in excerpt.runs for at in range(run.frames))
        self._served.update({record.label.source: frame for record, frame in zip(excerpt.records, frames, strict=True)})
        self._settled, self._awaited = min(self._settled, excerpt.runs[0].first), None

    def repair(self) -> None:
        self._awaited = None

    def take(self, stop: int) -> Excerpt:
        waiting = sorted(self._waiting(stop), key=lambda source: self._served.get(source.name, 0))
        chosen = sorted((source.stored[-1] for source in waiting[: self.options.batch_size]), key=lambda s: s.first)
        if len(self._served) > 2 * MAX_SOURCES:
            self._served = {name: end for name, end in self._served.items() if name in self.window.sources}
        self._served.update({stored.record.label.source: stored.stop for stored in chosen})
        self._settled = min((source.stored[-1].stop - 1 for source in waiting[len(chosen) :]), default=stop)
        return self.window.join([self.window.frame(stored, stored.stop - 1) for stored in chosen])

    def passed(self) -> int:
        return super().passed() - len(self._waiting(self.position))

    def give_up(self, stop: int) -> None:
        super().give_up(stop)
        self._settled, self._awaited = max(self._settled, stop), None

    def due(self) -> tuple[int, float]:
        return self.window.head + 1, self._due

    def floor(self) -> int:
        return self.window.head

    def pinned(self) -> Iterator[Run]:
        window = self.window
        lapped = [source.stored[-1] for source in self._waiting(window.tail)]
        for number, stored in enumerate(lapped):
            newest = window.find(window.head - 1).record.arrival
            if number < window.capacity and not window.sources[stored.record.label.source].is_dead(newest):
                yield from window.frame(stored, stored.stop - 1).runs
            else:
                self._served[stored.record.label.source], self._awaited = stored.stop, None

    def forget_lapped(self) -> None:
        self._settled, self._awaited = max(self._settled, self.window.tail), None

    def _half_stale(self, arrival: float, longest_silence: float) -> float:
        """When a frame stops waiting for other sources, so that the waiting itself never makes it stale."""
        max_age = math.inf if self.options.max_age is None else self.options.max_age
        return arrival / 1e9 + min(longest_silence / 1e9, max_age) / 2

    def _read_to(self, source: Source) -> int:
        return max(self._served.get(source.name, 0), self.start)

    def _waiting(self, stop: int, since: int = 0) -> list[Source]:
        """The sources whose newest frame is unread, and before `stop`. The one heard from last comes first."""
        waiting = []
        for source in reversed(self.window.sources.values()):
            if source.stored:
                if (end := source.stored[-1].stop) <= self._settled or end <= since:
                    break
                if self._served.get(source.name, 0) < end <= stop:
                    waiting.append(source)
        return waiting

    def _last_to_fall_silent(self, waiting: set[Source], now: float) -> tuple[float, Source | None]:
        """When all the sources that have no frame waiting will have been silent for too long, and the last of them."""
        latest, last = -math.inf, None
        for source in reversed(self.window.sources.values()):
            if source.stored and source not in waiting:
                if (arrival := source.stored[-1].record.arrival / 1e9) + _SILENCE[1] < now:
                    break
                patience = min(max(2 * source.period / 1e9, _SILENCE[0]), _SILENCE[1]) if source.period else _SILENCE[1]
                if arrival + patience > latest:
                    latest, last = arrival + patience, source
        return latest, last
