"""The public `Sync`."""

import contextlib
import math
import select
import time
import warnings
from collections.abc import Collection, Iterator, Mapping
from itertools import groupby

from ringbatch.consumer.batch.batch import Batch, copy_of_rows
from ringbatch.consumer.consumer import Consumer
from ringbatch.consumer.sync_track import SyncTrack
from ringbatch.errors import ConfigError, EndOfStream, Timeout, checks, quoted
from ringbatch.frames.matching import SECOND, Clock, Item, Matcher
from ringbatch.ring.settings import Limit
from ringbatch.runtime import deadline

# Frames of a `between` stream that wait for a match: over a minute of a 1 kHz sensor.
MAX_BETWEEN = 100_000
# While the `on` stream is silent, a "block" stream's frames wait for it this many seconds, within this many bytes.
LATE_SPAN, LATE_BYTES = 2.0, 512_000_000
# Past its timeout, a call may still read this many batches within these seconds, so that `get(0)` can find a match.
_GRACE_READS, _GRACE = 100, 0.2
# A consumer with `latest` gives no batch that has waited this long, if it has a newer one.
_STALE = 1.0


class Sync:
    """For each batch of the consumer `on`, the batch of every other consumer whose stamp is nearest.

    A consumer named in `between` gives all of its frames since the last match instead. What is absent is None.
    """

    def __init__(
        self,
        consumers: Mapping[str, Consumer],
        on: str,
        tolerance: float,
        *,
        between: Collection[str] = (),
        max_wait: float | None = None,
    ) -> None:
        self._between = [between] if isinstance(between, str) else list(between)
        if on not in consumers or on in self._between or any(name not in consumers for name in self._between):
            raise ConfigError(
                f"on and between must be different names from {quoted(list(consumers))}, "
                f"not {quoted(on)} and {quoted(self._between)}."
            )
        self._consumers, self._on = dict(consumers), on
        self._max_wait = math.inf if max_wait is None else checks.seconds("max_wait", max_wait)
        if max_wait is not None and (max_age := consumers[on]._options.max_age) is not None:
            self._max_wait = min(self._max_wait, max_age / 2)  # Else it would go stale while it waits for a partner.
        self._matcher = Matcher(checks.seconds("tolerance", tolerance), together=SECOND)
        self._tracks = {
            name: SyncTrack(name, consumer, self._matcher, keeps_late=name in self._between)
            for name, consumer in consumers.items()
        }
        self._matched = [name for name in consumers if name != on and name not in self._between]
        self._ended: set[str] = set()
        self._due: float | None = None  # The deadline of an anchor that a newer one has replaced.
        self._until, self._grace = math.inf, 0

    @property
    def unmatched(self) -> dict[str, int]:
        """For each stream, the frames that were passed over without being in any match."""
        return {name: track.unmatched for name, track in self._tracks.items()}

    def get(self, timeout: float | None = None) -> dict[str, Batch | None]:
        until, anchors = deadline.after(timeout), self._tracks[self._on].items
        for consumer in self._consumers.values():
            consumer._wait_for_gpu(until)
        began, self._until, self._grace = time.monotonic_ns(), until, _GRACE_READS
        while True:
            for track in self._tracks.values():
                track.clock_reader.forget()
                track.drop_stale()
            if anchors and not self._consumers[self._on]._options.wants_every_frame:
                self._catch_up()
            while not anchors and self._pull(self._on):
                pass
            # These can't wait in their rings, since many come between two matches.
            draining = [name for name in self._between if self._drain(name)]
            if not anchors and self._on in self._ended:
                self._count_leftovers()
                raise EndOfStream(f"stream {quoted(self._on)} has ended.")
            awaited, due = [self._on], math.inf
            if not anchors:
                for name in self._matched:
                    self._make_room(name)
                draining += self._matched
            else:
                anchor = anchors[0]
                awaited = [name for name in (*self._matched, *self._between) if not self._reach(name, anchor)]
                due = self._due or anchor.arrival / 1e9 + self._max_wait
                stray = any(self._tracks[name].shows_stray(self._tracks[self._on], anchor) for name in awaited)
                if stray or not awaited or deadline.passed(due):
                    self._due = None
                    if match := self._match(stray):
                        return match
                    if anchor.arrival <= began:  # A caller who polls must get past a backlog of old anchors.
                        continue
                    awaited, due = [], 0.0
            if deadline.passed(until) and (awaited or not anchors):
                raise Timeout(f"no match came within {timeout} s. Still waiting for {quoted(awaited or [self._on])}.")
            self._sleep({*awaited, *draining} - self._ended, min(until, due))

    def __iter__(self) -> Iterator[dict[str, Batch | None]]:
        with contextlib.suppress(EndOfStream):
            while True:
                yield self.get()

    def _pull(self, name: str, limit: Limit | None = None) -> bool:
        track = self._tracks[name]
        if deadline.passed(self._until):
            self._grace -= 1
            if self._grace < 0 or deadline.passed(self._until + _GRACE):
                raise Timeout(f"no match came in time. Still reading the backlog of {quoted(name)}.")
        self._ended.discard(name)
        try:
            batch = self._consumers[name]._next(0, limit=limit)
        except Timeout:
            return False
        except EndOfStream:
            self._ended.add(name)
            track.settle()
            return False
        if name not in self._between:
            track.add(batch, int(batch.present.nonzero()[0][-1]), int(batch.present.sum()) + batch.missed)
            return True
        batch = copy_of_rows([(batch, 0, len(batch))])  # So many views would soon be past `hold`.
        track.unmatched += batch.missed
        for row in range(len(batch)):
            track.add(batch, row, 1)
        while len(track.items) > MAX_BETWEEN:
            track.drop()
        return True

    def _catch_up(self) -> None:
        """For a consumer that wants the newest, replaces an anchor that has waited by a later one with partners."""
        track, others = self._tracks[self._on], [name for name in self._consumers if name != self._on]
        clocks = [self._consumers[name]._clock(None) for name in others if name not in self._ended]
        reached = min((clock.stamp if clock else -math.inf for clock in clocks), default=math.inf)
        if track.items[-1].stamp < reached:
            self._pull(self._on, Limit(int(reached)) if clocks else None)
        while len(track.items) > 1 and track.items[1].stamp <= reached:
            track.drop()
        oldest = track.items[0]
        if time.monotonic() - oldest.arrival / 1e9 > _STALE + self._slowest(clocks) and self._pull(self._on):
            if oldest.stamp > reached:  # A partner is silent. The newer anchor doesn't wait for it all over again.
                self._due = self._due or oldest.arrival / 1e9 + self._max_wait
            while len(track.items) > 1:
                track.drop()

    def _slowest(self, clocks: list[Clock | None]) -> float:
        """By how many seconds the partners that are sending are behind the anchor's stream."""
        anchor, now = self._tracks[self._on].items[0], time.monotonic_ns()
        live = [clock for clock in clocks if clock and now - clock.arrival < _STALE * SECOND]
        return max([0, *((c.arrival - c.stamp) - (anchor.arrival - anchor.stamp) for c in live)]) / SECOND

    def _make_room(self, name: str) -> None:
        """Takes the frames that a "block" stream would have to wait for, and keeps recent ones for a late anchor."""
        track, now = self._tracks[name], time.monotonic_ns()
        while not (track.items and track.items[-1].arrival > now) and self._pull(name, Limit(only_excess=True)):
            oldest = time.monotonic_ns() - LATE_SPAN * SECOND
            if track.items and (item := track.items[-1]).arrival >= oldest and item.load[0].is_view:
                batch, row = item.load
                item.load = copy_of_rows([(batch, 0, len(batch))]), row
            track.keep_since(oldest, LATE_BYTES)

    def _drain(self, name: str) -> bool:
        """Reads up to the present. False if it stopped because the stream is far ahead of the matches."""
        now, items = time.monotonic_ns(), self._tracks[name].items
        full = MAX_BETWEEN // 2 if self._tracks[self._on].items else math.inf
        while len(items) < full and self._pull(name) and not (items and items[-1].arrival > now):
            pass
        return len(items) < full

    def _reach(self, name: str, anchor: Item) -> bool:
        """Reads until no frame that is still to come can matter to the anchor, if it can."""
        track, anchors = self._tracks[name], self._tracks[self._on]
        while True:
            track.drop_strays(anchors, anchor)
            if track.reaches(anchors, anchor):
                return True
            if track.shows_stray(anchors, anchor) or not self._pull(name, Limit(anchor.stamp)):
                return name in self._ended and not track.shows_stray(anchors, anchor)
            if name in self._matched:
                track.drop_passed(anchors, anchor)
                self._complain(track)

    def _match(self, stray: bool) -> dict[str, Batch | None] | None:
        anchors = self._tracks[self._on]
        anchor = anchors.items[0]
        partners = {name: None if stray else self._tracks[name].nearest(anchors, anchor) for name in self._matched}
        anchor.used = self._max_wait < math.inf or (all(partners.values()) and not stray)
        anchors.drop()
        match: dict[str, Batch | None] = dict.fromkeys(self._consumers)
        match[self._on], lacking = anchor.load[0], [name for name, item in partners.items() if not item]
        for name, item in partners.items() if anchor.used else ():
            if item:
                item.used, match[name] = True, item.load[0]
                self._tracks[name].matched(item.lap.number - anchor.lap.number)
        for name in self._between if anchor.used and not stray else ():
            loads = [item.load for item in self._tracks[name].pop_until(anchors, anchor)]
            pieces = [(batch, [row for _, row in rows]) for batch, rows in groupby(loads, lambda load: load[0])]
            match[name] = copy_of_rows([(batch, rows[0], rows[-1] + 1) for batch, rows in pieces]) if loads else None
            lacking += [name] if self._tracks[name].items and not loads else []
        for name in (*self._matched, *self._between):
            if complaint := self._tracks[name].complaint_about_lead(anchor, self._on):
                warnings.warn(complaint, RuntimeWarning, stacklevel=3)
        for name in lacking:
            self._complain(self._tracks[name])
        if not lacking and not stray:
            anchors.matched(0)
        return match if anchor.used else None

    def _complain(self, track: SyncTrack) -> None:
        if complaint := self._matcher.complaint(self._tracks[self._on], track):
            warnings.warn(complaint, RuntimeWarning, stacklevel=4)

    def _count_leftovers(self) -> None:
        for name in (*self._matched, *self._between):
            track, now = self._tracks[name], time.monotonic_ns()
            more = True
            while more:
                more = self._pull(name) and not (track.items and track.items[-1].arrival > now)
                while track.items:
                    track.drop()

    def _sleep(self, names: Collection[str], until: float) -> None:
        poll = select.poll()
        for name in names:
            poll.register(self._consumers[name], select.POLLIN)
        poll.poll(deadline.left(until) * 1000)
