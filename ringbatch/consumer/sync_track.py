"""One stream of a `Sync`: its batches in the order of their stamps. An item's load is a batch and one of its rows."""

import itertools
import time

from ringbatch.consumer.batch.batch import Batch, nbytes_of
from ringbatch.consumer.consumer import Consumer
from ringbatch.errors import quoted
from ringbatch.frames.matching import FIRST_LAP, Clock, Item, Lap, Matcher, Track

# Asking a daemon for a clock takes a round trip, so an answer serves for one match, and at most this long.
_CLOCK_LIFE = 0.001
_MOST_LATE_IN_A_ROW = _LEADS_IN_A_ROW = 3
# In nanoseconds. Clocks may differ by the first, and stamps that are older than the second are not wall time.
_LEAST_LEAD, _MOST_DELAY = 10_000_000, 60_000_000_000


class SyncTrack(Track):
    """When a stamp goes back, the next few decide: if one goes on from before, they were late, else a lap began."""

    def __init__(self, name: str, consumer: Consumer, matcher: Matcher, keeps_late: bool) -> None:
        self.clock_reader = _ClockReader(consumer)
        super().__init__(name, self.clock_reader)
        self.unmatched, self._max_age = 0, consumer._options.max_age
        self._leads = 0  # Matches in a row at which a clock was ahead, or -1 once that has been said.
        self._matcher, self._keeps_late = matcher, keeps_late
        self._newest: Item | None = None
        self._undecided: list[Item] = []
        self._first_stamp: int | None = None  # The stamp with which this lap began.
        self._stamp_before: int | None = None  # The stamp of the item before the newest.

    def add(self, batch: Batch, row: int, frames: int) -> None:
        item = Item(int(batch.stamps[row]), int(batch.arrivals[row]), int(batch.seqs[row]), FIRST_LAP, (batch, row))
        item.frames = frames
        self.clock_reader.source = batch.sources[row]
        self._add(item)

    def settle(self) -> None:
        """Takes the undecided items for late ones."""
        lates, self._undecided = self._undecided, []
        for late in lates:
            if self._keeps_late and self._newest:
                late.stamp, late.lap = self._newest.stamp, self._newest.lap
                self.items.append(late)
            else:
                self.unmatched += late.frames

    def _add(self, item: Item) -> None:
        if (undecided := self._undecided) and (newest := self._newest):
            back, before = undecided[0], self._stamp_before
            explained = back.stamp == self._first_stamp or (before is not None and back.stamp > before)
            if item.stamp > newest.stamp:
                self.settle()
            elif explained or len(undecided) >= _MOST_LATE_IN_A_ROW:
                self._step_back(newest, back)
                for later in undecided[1:]:
                    self._add(later)
                return self._add(item)
            else:
                return undecided.append(item)
        if self._newest and item.stamp < self._newest.stamp:
            self._undecided = [item]
        else:
            self._append(item, self._newest.lap if self._newest else FIRST_LAP)

    def drop(self, at: int = 0) -> None:
        item = self.items[at]
        del self.items[at]
        self.note_passed(item)
        self.unmatched += 0 if item.used else item.frames

    def drop_stale(self) -> None:
        if self._max_age is not None:
            oldest = time.monotonic_ns() - self._max_age * 1e9
            while self.items and self.items[0].arrival < oldest:
                self.drop()

    def keep_since(self, arrival: float, most_bytes: int) -> None:
        """The last one before that stays too, since it may be the nearest."""
        most = max(2, most_bytes // max(1, nbytes_of(self.items[-1].load[0]))) if self.items else 0
        while len(self.items) > most or (len(self.items) > 1 and self.items[1].arrival < arrival):
            self.drop()

    def complaint_about_lead(self, anchor: Item, on: str) -> str | None:
        """No frame can be taken after it has arrived. So if only one of two streams says so, its clock is ahead."""
        if not self._newest or self._leads < 0:
            return None
        wall = time.time_ns() - time.monotonic_ns()
        leads = {self.name: self._newest.stamp - self._newest.arrival - wall, on: anchor.stamp - anchor.arrival - wall}
        behind, ahead = sorted(leads, key=leads.__getitem__)
        is_wrong = leads[ahead] > max(self._matcher.tolerance, _LEAST_LEAD) and -_MOST_DELAY < leads[behind] <= 0
        self._leads = self._leads + 1 if is_wrong else 0
        if self._leads < _LEADS_IN_A_ROW:
            return None
        self._leads = -1
        return (
            f"the stamps of {quoted(ahead)} are {leads[ahead] / 1e9:.3g} s ahead of their own arrival, so it is "
            f"matched with frames of {quoted(behind)} from another moment. Set the senders' clocks alike, as with "
            "chrony or PTP."
        )

    def reaches(self, anchors: Track, anchor: Item) -> bool:
        """Whether no item that is still to come can matter to the anchor."""
        return bool(self.items) and self._matcher.distance(self, self.items[-1], anchors, anchor) >= 0

    def shows_stray(self, anchors: Track, anchor: Item) -> bool:
        """Whether the anchor is ahead of this stream by mistake."""
        return bool(self.items) and self._matcher.is_stray(anchors, anchor, self, self.items[-1])

    def drop_strays(self, anchors: Track, anchor: Item) -> None:
        while True:
            first_two = enumerate(itertools.islice(self.items, 2))
            at = next((at for at, item in first_two if self._matcher.is_stray(self, item, anchors, anchor)), None)
            if at is None:
                return
            self.drop(at)

    def drop_passed(self, anchors: Track, anchor: Item) -> None:
        """Of the items up to the anchor, only the last can be the nearest."""
        while len(self.items) > 1 and self._matcher.distance(self, self.items[1], anchors, anchor) <= 0:
            self.drop()

    def nearest(self, anchors: Track, anchor: Item) -> Item | None:
        self.drop_passed(anchors, anchor)
        first_two = enumerate(itertools.islice(self.items, 2))
        near = [(abs(self._matcher.distance(self, item, anchors, anchor)), at) for at, item in first_two]
        return self.items[min(near)[1]] if near and min(near)[0] <= self._matcher.tolerance else None

    def pop_until(self, anchors: Track, anchor: Item) -> list[Item]:
        popped = []
        while self.items and self._matcher.distance(self, self.items[0], anchors, anchor) <= 0:
            popped.append(self.items.popleft())
        if (
            popped
            and popped[-1].stamp <= anchor.stamp
            and popped[-1].lap.number != self.lap_at_match + anchor.lap.number
        ):
            is_leftover = self._matcher.distance(self, popped[-1], anchors, anchor) == float("-inf")
            self.matched(self.lap_at_match if is_leftover else popped[-1].lap.number - anchor.lap.number)
        return popped

    def _step_back(self, newest: Item, back: Item) -> None:
        lap, before, self._undecided = newest.lap, self._stamp_before, []
        if before is None and lap.number:  # The lap has only just begun, with a stray.
            before, self._first_stamp = back.stamp - 1, back.stamp
        if before is None or back.stamp <= before:
            lap = Lap(lap.number + 1, back.arrival, back.seq, back.stamp, newest.stamp - back.stamp)
        elif self._keeps_late:  # Only the newest was out of line.
            newest.stamp = before
        elif self.items and self.items[-1] is newest:
            self.drop(-1)
        self._append(back, lap)

    def _append(self, item: Item, lap: Lap) -> None:
        if not self._newest or lap is not self._newest.lap:
            self._first_stamp = item.stamp
        self._stamp_before = self._newest.stamp if self._newest and self._newest.stamp <= item.stamp else None
        item.lap, self._newest = lap, item
        self.items.append(item)


class _ClockReader:
    def __init__(self, consumer: Consumer) -> None:
        self.source = ""
        self._consumer = consumer
        self._clock: Clock | None = None
        self._stale_at = 0.0

    def forget(self) -> None:
        self._stale_at = 0.0

    def __call__(self) -> Clock | None:
        if time.monotonic() > self._stale_at:
            self._clock, self._stale_at = self._consumer._clock(self.source), time.monotonic() + _CLOCK_LIFE
        return self._clock
