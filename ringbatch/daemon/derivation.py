"""`from`: a consumer of one stream, inside the daemon, that is the sender of another."""

import math
import os
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable
from itertools import accumulate

from ringbatch.daemon.consumer_peer import numbers
from ringbatch.daemon.served_stream import ServedStream
from ringbatch.errors import Error
from ringbatch.frames.check import Offer
from ringbatch.frames.chunk import Chunk, end_mark, lengths_of
from ringbatch.ingest.queue import Sender
from ringbatch.ring.events import End, Event, Grant
from ringbatch.ring.reader import Reader
from ringbatch.ring.settings import ReadOptions
from ringbatch.transform.originals import shown_label


class Derivation(Sender):
    """Its frames are read where they lie, under a lease, so the parent's ring is their only copy on the way."""

    def __init__(
        self,
        parent: ServedStream,
        child: ServedStream,
        start: "str | Derivation",
        drained: Callable[[str], None],
        identity: str | None = None,
    ) -> None:
        """`start` is a consumer's, or one whose place this takes.

        At a retired parent's end, `drained` gets the `identity` with which to go on at the parent's next ring.
        """
        super().__init__()
        self.parent, self.child, self._drained = parent, child, drained
        self.identity: str = (identity or uuid.uuid4().hex) if isinstance(start, str) else start.identity
        self.who = {"id": next(numbers), "pid": os.getpid(), "program": f"stream {child.name}"}
        # A few frames at a time, so that it takes little of the parent's `hold`.
        self._depth = max(1, min(child.queue.depth, parent.settings.capacity // 2))
        self._leases: deque[list[int]] = deque()  # Each lease, and how many of its frames are not yet settled.
        self._asking = self._closed = self._ended = False
        self._reader: Reader
        if isinstance(start, str):
            options = ReadOptions.checked(max(1, self._depth // 2), max_wait=0, start=start, copy=True)
            self._reader = parent.attach(self, options, 0)
        else:
            self._reader, self._asking, self._ended, start._closed = start._reader, start._asking, start._ended, True
            parent.consumers[self._reader] = self
        parent.followers[self._reader] = self._ask
        parent.loop.soon(self._ask)

    def deliver(self, event: Event) -> None:
        parent = self.parent
        if isinstance(event, Grant):
            self._ended = False
            self._leases.append([event.lease, self._add(event)])
        elif isinstance(event, End):
            last = parent.queue.retired and event.frames == parent.ledger.window.head
            if not self._ended and (not last or parent.ended_itself):
                self.child.queue.add_end(self, end_mark("", 0))
            self._ended = True
        else:
            return
        self._asking = False
        self.child.queue.wake()
        parent.loop.soon(self._ask)

    def settled(self, piece: Chunk, failed: bool) -> None:
        _count_off(self._leases, piece.count)  # The queue joins small frames, also those of different leases.
        self._ask()

    def close(self) -> None:
        """It reads no more. Frames that it has read keep their leases until the child takes them, or hangs up."""
        if not self._closed:
            self._closed = True
            if move := self.parent.detach(self._reader, finished=True):
                move.hurry()

    def give_up_unread(self) -> None:
        """For when no other derivation can take its place."""
        self.child.lost += self.child.count_as_gaps(self.parent.ledger.window, self._reader.rule.position)
        self.close()

    def hang_up(self) -> None:
        _count_off(reversed(self._leases), self.child.queue.withdraw(self))
        self._ask()

    def _ask(self) -> None:
        parent = self.parent
        while self._leases and not self._leases[0][1]:
            parent.ledger.leases.release(self._reader.holder, self._leases.popleft()[0])
            parent.wake_waiters()
        if self._ended and not self.chunks and not self._closed and parent.is_drained_by(self._reader):
            self.close()
            self._drained(self.identity)
        if not self._asking and not self._closed and self.in_flight < self._depth:
            self._asking = True
            parent.deliver(parent.ledger.ask(self._reader, math.inf, time.monotonic(), past_end=self._ended))

    def _add(self, grant: Grant) -> int:
        """Returns how many of its frames have joined the queue."""
        store, queue, fields = self.parent.stream.store, self.child.queue, self.parent.settings.spec.fields
        records, row, added = deque(grant.records), 0, 0
        for run in grant.runs:
            arrays, first = store.rows(run.spare, run.offsets, run.sizes), 0
            bounds = tuple(rows and [0, *accumulate(rows[row : row + run.frames])] for rows in grant.lengths)
            whole = Chunk(run.frames, arrays, bounds, records[0].label)
            while first < run.frames:
                record = records.popleft()
                part, label = whole.part(first, first := first + record.frames), shown_label(store.spec, record.label)
                offers = [  # Without the parent's originals, which follow its fields.
                    Offer(field.dtype, array, rows and lengths_of(rows))
                    for field, array, rows in zip(fields, part.arrays, part.bounds, strict=False)
                ]
                try:
                    chunk = queue.check.admit(offers, label)
                except Error as error:
                    queue.refusals.add(error)
                else:
                    added += queue.add(self, chunk, queue.tracker.session(label.source, None, label.seq))
            row += run.frames
        return added


def _count_off(leases: Iterable[list[int]], frames: int) -> None:
    for lease in leases:
        if not frames:
            return
        lease[1], frames = max(0, lease[1] - frames), max(0, frames - lease[1])
