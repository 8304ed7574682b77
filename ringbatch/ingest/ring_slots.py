"""Lets a stream's only producer write its frames where they will stay, so that the daemon copies nothing.

The slots are one ticket, reserved ahead. Each position of the producer's lane stands for a position in that ticket,
and the producer may put a frame at either. One that it puts in the lane is copied to its place, as ever.
"""

import math
from collections.abc import Callable

from ringbatch.frames.chunk import Chunk
from ringbatch.ingest.feed import Feed
from ringbatch.ingest.sender import Sender
from ringbatch.protocol.lane import IN_RING, LIMITS, OPEN, SHIFTS, WRITING, Area, Lane, LaneState
from ringbatch.ring.placement import Ticket

# How long other senders wait for a frame that is half written. Going round it would split a batch in two.
_GRACE = 0.05


class RingSlots:
    def __init__(self, feed: Feed, lane: Lane, state: LaneState, read_notes: Callable[[], None]) -> None:
        self.sender: Sender = feed
        self.segment = feed.queue.stream.newest.number
        self._feed, self._queue, self._ledger = feed, feed.queue, feed.queue.stream.ledger
        self._lane, self._state, self._words, self._read_notes = lane, state, state.words, read_notes
        self._fields = feed.queue.check.spec.fields
        self._sizes = [lane.depth * field.max_bytes for field in self._fields]
        self.area = Area([block.mirror for block in feed.queue.stream.store.ring], IN_RING)
        self.ticket: Ticket | None = None
        self.needed_until = 0  # The seq after the last frame that the producer put in the ring.
        self._open = self._in_step = self._gone = self.writer_may_live = False
        self._patient_until = math.inf

    def tend(self) -> None:
        """Follows each frame: moves the end of the slots on, or ends them, or begins new ones."""
        if self._open:
            self._grow()
        elif self.ticket:
            self._release_if_unused()
        if not self.ticket and (self._gone or self.segment != self._queue.stream.newest.number):
            self.area.mirrors = []
        elif not self.ticket and not self._queue.slots and self._queue.is_alone(self._feed):
            self._begin()

    def room_for(self, chunk: Chunk, start: int) -> Ticket | None:
        """The ticket from which the sender's next frame takes its bytes, if it still can."""
        ticket = self.ticket
        if ticket and self._in_step:
            for index, rows in enumerate(chunk.bounds):
                needed = self._fields[index].row_bytes * (rows[start + 1] - rows[start] if rows else 1)
                if ticket.ends[index] - ticket.starts[index] < needed:  # A held batch is in the way.
                    self.fall_out_of_step()
                    self._release_if_unused()
                    return None
            return ticket
        return None

    def give_way(self, now: float) -> bool:
        """Another sender has frames. True if it may go ahead."""
        if self._patient_until == math.inf:
            self._close()
            self._patient_until = now + _GRACE
        if self._in_step and now > self._patient_until and self._feed.published >= self.needed_until:
            self._in_step = False
        self._release_if_unused()
        return not self._in_step

    def fall_out_of_step(self) -> None:
        """A frame takes no bytes from the ticket. From here on the slots are an ordinary lane, and are copied from."""
        self._close()
        self._in_step = False

    def retire(self) -> None:
        """They lie in an old segment now. Nobody waits for a frame that is being written there."""
        self.fall_out_of_step()
        self._leave_queue()
        self.tend()

    def close_to_writer(self) -> bool:
        """True if the producer is still writing to the slots."""
        self._close()
        return bool(self.ticket and self._words[WRITING])

    def end(self) -> None:
        """The connection is closed, and all its notes have been read."""
        self._gone, self._read_notes = True, lambda: None
        self._close()
        self.tend()

    def _begin(self) -> None:
        # The producer may still be acting on the last shifts.
        if self._words[WRITING] or not (ticket := self._ledger.reserve_ahead(None, self._sizes)):
            return
        feed = self._feed
        for chunk in feed.chunks:  # They lie in a lane, or in the slots of an earlier connection.
            chunk.in_ring = False
        waiting = [chunk.part(0 if at else feed.start, chunk.count) for at, chunk in enumerate(feed.chunks)]
        for field, start in enumerate(ticket.starts):
            position = self._lane.positions[field] - sum(c.arrays[field].nbytes for c in waiting if c.count)
            self._words[SHIFTS + field] = self.area.shifts[field] = start - position
        self.ticket, self._queue.slots, self._open, self._in_step = ticket, self, True, True
        self._patient_until = math.inf
        self._grow()
        self._state.fence()
        self._words[OPEN] = 1

    def _grow(self) -> None:
        ticket = self._ledger.reserve_ahead(self.ticket, self._sizes)
        for field, end in enumerate(ticket.ends if ticket else ()):
            self._words[LIMITS + field] = end - self.area.shifts[field]

    def _close(self) -> None:
        self._open, self._words[OPEN] = False, 0
        self._state.fence()

    def _release_if_unused(self) -> None:
        """The producer sets WRITING before it looks at OPEN. So one that isn't writing now will never use the slots."""
        if self.ticket and not self.writer_may_live and (self._gone or not self._words[WRITING]):
            self._read_notes()
            if self.ticket and self._feed.published >= self.needed_until:
                ticket, self.ticket, self._in_step = self.ticket, None, False
                self._leave_queue()
                self._queue.abort(ticket)

    def _leave_queue(self) -> None:
        if self._queue.slots is self:
            self._queue.slots = None
