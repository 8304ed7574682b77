"""`sources=` with `tolerance=`: a row for each source, with frames whose stamps agree."""

import math
from collections.abc import Iterator

from ringbatch.frames.matching import SECOND, Item, Lap, Matcher, Track, last_lap
from ringbatch.ring.placement import Run
from ringbatch.ring.rules.rows import Rows
from ringbatch.ring.rules.rule import BUDGET
from ringbatch.ring.settings import ReadOptions
from ringbatch.ring.window import Excerpt, Stored, Window

_ITEMS_AT_ONCE = 32


class MatchedRows(Rows):
    """Each track holds a few of its source's frames, from its cursor on, with their record and number as the load."""

    def __init__(self, window: Window, options: ReadOptions, start: int) -> None:
        self._found: list[tuple[Stored, int] | None] = []
        self._taken = self._found
        super().__init__(window, options, start)
        self._matcher = Matcher(options.tolerance or 0, together=0)  # In one ring, the order of arrival is exact.
        self._tracks = [Track(source.name, source.clock) for source in self._sources]
        for track, source, cursor in zip(self._tracks, self._sources, self._cursors, strict=True):
            track.lap_at_match = source.find(cursor).lap.number if cursor < source.count else source.lap.number
        self._counts: list[int] = []
        self._budget = 0

    def ready(self, stop: int, final: bool, now: float) -> bool:
        self.position, self._budget = stop, BUDGET + 2 * len(self._tracks)
        if not self._found and self._still_lacks_a_row(final, now):
            return False
        self._counts = [self._count(source, stop) for source in self._sources]
        for row, source in enumerate(self._sources):
            self._skip_to(row, self._first_intact(source))
            self._refill(row)
        while (self.options.latest or not self._found) and self._complete():
            self._found = self._pop_rows()
        self.busy = self._budget <= 0 and (self.options.latest or not self._found)
        self._note_lack([] if self.busy else [row for row, track in enumerate(self._tracks) if not track.items])
        if self.busy or self._found or self.options.max_wait is None:
            return bool(self._found) and not self.busy
        return any(track.items for track in self._tracks) and (final or now >= self._due)

    def pass_over_stale(self, stop: int, final: bool, now: float) -> bool:
        """Without `latest`, old frames are a backlog, and only `max_age` passes them over."""
        oldest, latest, before, self._lacking = self.oldest_arrival(now), self.options.latest, self.passed(), None
        for row, source in enumerate(self._sources if latest or oldest > -math.inf else ()):
            is_dead = latest and source.stored and self.is_stale(source, final, now)
            if self._found and (frame := self._found[row]) and (is_dead or frame[0].record.arrival < oldest):
                self._found = []
            self._skip_to(row, source.count if is_dead else source.count_arrived_before(oldest) * (oldest > -math.inf))
        return self.passed() != before

    def give_back(self, excerpt: Excerpt) -> None:
        self._found, self._lacking = self._found or self._taken, None

    def take(self, stop: int) -> Excerpt:
        if self.options.latest and not self._found:  # A row is absent, and the others must not be old for that.
            for row, count in enumerate(self._counts):
                self._skip_to(row, count - 1)
                self._refill(row)
        window, found = self.window, self._found or self._pop_rows()
        self._found, self._taken = [], found
        rows = zip(found, self._sources, strict=True)
        return window.join([window.frame(*frame) if frame else source.name for frame, source in rows])

    def passed(self) -> int:
        return super().passed() - sum(frame is not None for frame in self._found)

    def give_up(self, stop: int) -> None:
        super().give_up(stop)
        self._found = []
        self.repair()

    def floor(self) -> int:
        window = self.window
        if self.options.latest:
            return window.head
        pairs = zip(self._sources, self._cursors, strict=True)
        waiting = [(source.find(cursor), cursor) for source, cursor in pairs if cursor < source.count]
        oldest = min((stored.first + cursor - stored.index for stored, cursor in waiting), default=window.head)
        if self.options.max_wait is None and len(waiting) < len(self._sources) and not self._found:
            return max(oldest, window.head + 1 - window.capacity)  # Leave room for the frame that it waits for.
        return max(oldest, window.tail)

    def pinned(self) -> Iterator[Run]:
        yield from super().pinned()
        yield from (self.window.frame(*frame).runs[0] for frame in self._found if frame)

    def forget_lapped(self) -> None:
        if any(frame and frame[1] < self.window.tail for frame in self._found):
            self._found = []
        super().forget_lapped()
        if hasattr(self, "_tracks"):
            self.repair()

    def repair(self) -> None:
        super().repair()
        for track in self._tracks:
            track.items.clear()

    def _skip_to(self, row: int, index: int) -> None:
        if (index := min(index, self._counts[row])) > self._cursors[row]:
            self._tracks[row].items.clear()
            self._cursors[row] = index

    def _refill(self, row: int) -> None:
        items, source = self._tracks[row].items, self._sources[row]
        while len(items) < 2 and (index := self._cursors[row] + len(items)) < self._counts[row]:
            stored = source.find(index)
            start, label, arrival, lap = index - stored.index, stored.record.label, stored.record.arrival, stored.lap
            first_seq = label.seq or 0
            if start and isinstance(label.stamps, bytes):
                lap = items[-1].lap if items else last_lap(lap, label.stamps[: 8 * start], arrival, first_seq)
            for at in range(start, min(start + _ITEMS_AT_ONCE, stored.record.frames)):
                stamp = label.stamp(at)
                if at and (jump := label.stamp(at - 1) - stamp) > 0:
                    lap = Lap(lap.number + 1, arrival, first_seq + at, stamp, jump)
                items.append(Item(stamp, arrival, first_seq + at, lap, (stored, stored.first + at)))

    def _drop(self, row: int) -> None:
        self._tracks[row].drop()
        self._cursors[row] += 1
        self._budget -= 1
        self._refill(row)

    def _complete(self) -> bool:
        """Drops frames that can have no partners, until the oldest of each source agree or some source has none."""
        tracks, matcher = self._tracks, self._matcher
        while self._budget > 0 and all(track.items for track in tracks):
            stamps = [track.items[0].stamp for track in tracks]
            low, high = min(stamps), max(stamps)
            if high - low <= matcher.tolerance:
                for row, track in enumerate(tracks):
                    while len(track.items) > 1 and track.items[0].stamp < track.items[1].stamp <= high:
                        self._drop(row)
                return True
            first, last = stamps.index(low), stamps.index(high)
            pair = tracks[last], tracks[last].items[0], tracks[first], tracks[first].items[0]
            is_leftover = matcher.distance(*pair) < 0 or self._has_looped(last, first)
            is_wrong = is_leftover or matcher.is_stray(*pair)
            for row in [last] if is_wrong else self._as_early_as(first, high):
                self._drop(row)
            self._budget -= len(tracks) // 32
            self.complaint = self.complaint or matcher.complaint(tracks[last], tracks[first])
        return False

    def _as_early_as(self, first: int, high: int) -> list[int]:
        """The rows that go with the first. One at a time, each would cost a look at them all."""
        if self.options.max_wait is not None or len(self._tracks) < 3:  # Those that stay can still make a batch.
            return [first]
        laps = [track.items[0].lap.number - track.lap_at_match for track in self._tracks]
        earliest, too_early = self._tracks[first].items[0].stamp, high - self._matcher.tolerance
        if min(laps) != max(laps) or too_early - earliest > SECOND // 4:
            return [first]
        return [row for row, track in enumerate(self._tracks) if track.items[0].stamp < too_early]

    def _has_looped(self, late: int, early: int) -> bool:
        """Whether the early source is in a new lap, and the late one will be after its oldest frame."""
        own, other = self._tracks[late], self._tracks[early]
        behind = own.items[0].lap.number - own.lap_at_match < other.items[0].lap.number - other.lap_at_match
        if not behind or own.items[0].lap.number >= self._sources[late].lap.number:
            return False
        own_next = self._sources[late].after_lap(own.items[0].lap.number)
        other_next = self._sources[early].after_lap(other.items[0].lap.number)
        if own_next is None or other_next is None or own.items[0].load[1] > other_next:
            return True
        # If the late source steps back nearer to the early one's next lap, the present one came of a stray.
        return bool(abs(own_next - other.items[0].load[1]) <= abs(own_next - other_next))

    def _pop_rows(self) -> list[tuple[Stored, int] | None]:
        """The frame that came first, and those that agree with it."""
        tolerance = self._matcher.tolerance
        heads = [track.items[0] if track.items else None for track in self._tracks]
        first = min((head for head in heads if head), key=lambda head: head.load[1]).stamp
        low = min(head.stamp for head in heads if head and head.stamp >= first - tolerance)
        chosen = {row: head for row, head in enumerate(heads) if head and low <= head.stamp <= low + tolerance}
        for row in chosen:
            self._drop(row)
        if len(chosen) == len(heads):
            for row, head in chosen.items():
                self._tracks[row].matched(head.lap.number)
        return [chosen[row].load if row in chosen else None for row in range(len(heads))]
