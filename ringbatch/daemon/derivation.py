"""`from`: a consumer of one stream, inside the daemon, that is the sender of another."""

import dataclasses
import math
import os
from collections import deque
from collections.abc import Iterable
from itertools import accumulate

from ringbatch.daemon.served_stream import ServedStream
from ringbatch.errors import Error
from ringbatch.frames.check import Offer
from ringbatch.frames.chunk import Chunk, end_mark, lengths_of
from ringbatch.ingest.sender import Sender
from ringbatch.ring.events import End, Event, Grant, Revoked, TimedOut
from ringbatch.ring.reader import Who
from ringbatch.ring.settings import ReadOptions
from ringbatch.ring.window import MAX_SOURCES
from ringbatch.transform.originals import shown_label
from ringbatch.transform.placement import handed_on


class Derivation(Sender):
    """Its frames are read where they lie, under a lease, so the parent's ring is their only copy on the way."""

    def __init__(self, parent: ServedStream, child: ServedStream, start: int, before: "Derivation | None") -> None:
        """It begins once the one `before` has given the child the rest of the frames of its own parent."""
        super().__init__()
        self.parent, self.child = parent, child
        self._before = before
        self._after: Derivation | None = None
        self._leases: deque[list[int]] = deque()  # Each lease, and how many of its frames are not yet settled.
        self._asking = self._closed = self._ended = self.is_finishing = False
        self._until = math.inf  # The parent's frame at which it stops.
        options = dataclasses.replace(ReadOptions.checked(max_wait=0, copy=True), start=start)
        who = Who(pid=os.getpid(), program=f"stream {child.name}", is_model=False)
        self._reader = parent.audience.attach(self._deliver, options, who)
        # For each source of the parent, how many of its frames have been read or counted as gaps.
        self._passed = {name: source.count_before(start) for name, source in parent.ledger.window.sources.items()}
        self._missed = 0
        self.follow_change()
        if before and not before._closed:
            before._after = self

    def follow_change(self) -> None:
        self._check, rule = self.child.queue.check, self._reader.rule
        # A few frames at a time, so that it takes little of the parent's `hold`.
        self._depth = max(1, min(self.child.queue.depth, self.parent.settings.capacity // 2))
        rule.options = dataclasses.replace(rule.options, batch_size=max(1, self._depth // 2))
        self.parent.loop.soon(self._ask)

    def finish(self, is_parent_removed: bool) -> None:
        """The child has another parent now, or none. It still gets the frames that this one has had until now."""
        if not self.is_finishing and not is_parent_removed:
            self._until = self.parent.ledger.window.head
        self.is_finishing = True
        self.parent.loop.soon(self._ask)

    def give_up(self) -> int:
        """The child is removed. Returns how many of the parent's frames it won't get, which count as its gaps."""
        lost = self._before.give_up() if self._before else 0
        if not self._closed:
            self._count_missed(self._missed + max(0, self.parent.ledger.window.tail - self._reader.rule.position), 0)
            lost += self.child.queue.tracker.lose_all(self.parent.ledger.window.records(self._reader.rule.position))
            self._close()
        return lost

    def settled(self, piece: Chunk, failed: bool) -> None:
        _count_off(self._leases, piece.count)  # The queue joins small frames, also those of different leases.
        self._ask()

    def hang_up(self) -> None:
        _count_off(reversed(self._leases), self.child.queue.withdraw(self))
        self._ask()

    def _deliver(self, event: Event) -> None:
        if isinstance(event, Grant):
            self._count_missed(event.missed, event.runs[0].first)
            self._ended = False
            self._leases.append([event.lease, self._add(event)])
        elif isinstance(event, End):
            self._count_missed(event.missed, event.frames)
            if event.removed:
                self._until = event.frames
            elif not self._ended:
                self.child.queue.add_end(self, end_mark("", 0))
            self._ended = True
        elif isinstance(event, Revoked):
            return self.hang_up()
        elif not isinstance(event, TimedOut):
            return
        self._asking = False
        self.child.queue.wake()
        self.parent.loop.soon(self._ask)

    def _count_missed(self, total: int, frame: int) -> None:
        """A jump in seqs can't tell, since a source may have started again or gone in between."""
        window, tracker = self.parent.ledger.window, self.child.queue.tracker
        left, self._missed = total - self._missed, total
        for name, source in window.sources.items() if left else ():
            missed = min(left, source.count_before(max(frame, window.tail)) - self._passed.get(name, 0))
            if missed > 0:
                tracker.skip(name, tracker.session(name, None, None), missed)
                self._passed[name], left = self._passed.get(name, 0) + missed, left - missed
        if left:  # The rest were from sources that the parent has forgotten.
            tracker.skip("", tracker.session("", None, None), left)
        if len(self._passed) > 2 * MAX_SOURCES:
            self._passed = {name: count for name, count in self._passed.items() if name in window.sources}

    def _close(self) -> None:
        """Frames that it has read keep their leases until the child takes them, or hangs up."""
        self._closed = True
        self.parent.audience.detach(self._reader, finished=True)
        if self._after:
            self.parent.loop.soon(self._after._ask)

    def _ask(self) -> None:
        ledger, audience = self.parent.ledger, self.parent.audience
        while self._leases and not self._leases[0][1]:
            ledger.leases.release(self._reader.holder, self._leases.popleft()[0])
            audience.deliver(())
        if self._closed or (self._before and not self._before._closed):
            return
        self._before = None
        if self._reader.rule.position >= self._until:
            if not self.chunks:
                self._close()
        elif not self._asking and self.in_flight < self._depth:
            self._asking = True
            audience.ask(self._reader, math.inf, past_end=self._ended)

    def _add(self, grant: Grant) -> int:
        """Returns how many of its frames have joined the queue."""
        queue, fields = self.child.queue, self.parent.settings.spec.fields
        records, row, added = deque(grant.records), 0, 0
        for run in grant.runs:
            store = self.parent.stream.segments[run.segment].store
            arrays, first = store.rows(run.spare, run.offsets, run.sizes), 0
            bounds = tuple(rows and [0, *accumulate(rows[row : row + run.frames])] for rows in grant.lengths)
            whole = Chunk(run.frames, arrays, bounds, records[0].label)
            while first < run.frames:
                record = records.popleft()
                part, label = whole.part(first, first := first + record.frames), shown_label(store.spec, record.label)
                if self._check.transform:
                    label = handed_on(label, self.parent.settings.spec.names)
                offers = [  # Without the parent's originals, which follow its fields.
                    Offer(field.dtype, array, rows and lengths_of(rows))
                    for field, array, rows in zip(fields, part.arrays, part.bounds, strict=False)
                ]
                session = queue.tracker.session(label.source, None, label.seq)
                session.info = None  # Each of the parent's frames has its own.
                self._passed[label.source] = self._passed.get(label.source, 0) + record.frames
                try:
                    added += queue.add(self, self._check.admit(offers, label), session)
                except Error as error:
                    queue.refusals.add(error)
                    queue.tracker.skip(label.source, session, record.frames)
            row += run.frames
        return added


def _count_off(leases: Iterable[list[int]], frames: int) -> None:
    for lease in leases:
        if not frames:
            return
        lease[1], frames = max(0, lease[1] - frames), max(0, frames - lease[1])
