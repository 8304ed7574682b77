"""A recorder's connection for the frames of a ring. Unlike a consumer it needs no torch, which is slow to load."""

import contextlib
import itertools
import os
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringbatch.errors import EndOfStream, ResourceError, quoted
from ringbatch.files.recording.entry import Entry
from ringbatch.files.recording.input_link import WallClock, changed
from ringbatch.frames.check import Offer
from ringbatch.frames.chunk import Label
from ringbatch.frames.spec import Spec
from ringbatch.protocol.channel import Channel, Disconnected
from ringbatch.protocol.dialer import Dialer
from ringbatch.protocol.messages import Ask, Leave, MapSegment, Memory, Resync, ToConsumer, Welcome, consume, parsed
from ringbatch.ring.events import End, Grant, Ready, Revoked, TimedOut
from ringbatch.ring.memory.host import Descriptors, HostMirror
from ringbatch.ring.settings import ReadOptions
from ringbatch.runtime import deadline
from ringbatch.transform.conversion import converting, stored_spec
from ringbatch.transform.originals import shown_label

_PATIENCE = 30.0
# The writer needs the rest of the ring while a recorder works on one batch.
BATCHES_IN_RING = 4


class RingLink:
    """It goes on when the daemon restarts."""

    def __init__(
        self, name: str, stream: str, spec: Spec, options: ReadOptions, clock: WallClock, since: int | None = None
    ) -> None:
        self._stream, self._spec, self._clock = stream, spec, clock
        self._hello = consume(stream, options, older=False)
        self._hello.batches_in_ring = 0 if options.visits else BATCHES_IN_RING
        self._hello.since = since
        self._dialer = Dialer(name)
        self._channel: Channel | None = None
        self._viewed: int | None = None  # The lease that the last entries depend on.
        self._asked, self._delivered, self._missed = False, 0, 0
        self.is_removed = False
        self._asked_at = self._read_up_to = 0  # Monotonic nanoseconds.
        self.life, self.blocks = "", False  # These describe the stream that it is attached to.
        if not self._dialer.dial(self._hello) or not self._attach(deadline.after(_PATIENCE)):
            self._dialer.hang_up()
            raise ResourceError(f"{self._dialer} has stopped, or doesn't answer.")
        self._hello.older = True  # A daemon that is found after this point started later than this recorder.

    @property
    def descriptor(self) -> int | None:
        """Readable once `ask` has its answer. None while the daemon is away."""
        return self._channel.socket.fileno() if self._channel else None

    def is_read_up_to(self, arrival: float) -> bool:
        """Whether no frame from before then can still come. A daemon that has stopped or hangs gives no more."""
        now = time.monotonic_ns()
        return self._read_up_to >= arrival or now >= arrival + _PATIENCE * 1e9 * bool(self._channel)

    def ask(self, timeout: float = _PATIENCE, past_end: bool = False) -> None:
        """For the next batch. That ends the life of entries that view the ring."""
        if self._viewed is not None:
            self._release(self._viewed)
            self._viewed = None
        if (self._channel or self._attach(0)) and not self._asked:
            assert self._channel
            self._asked, self._asked_at = True, time.monotonic_ns()
            with contextlib.suppress(Disconnected):  # `take` notices a closed connection too.
                self._channel.send(Ask(timeout, past_end))

    def take(self, until: float) -> list[Entry]:
        """The batch that was asked for, if it comes in time. It is a copy if the options say so."""
        try:
            while self._channel and self._asked and (answer := self._receive(until)):
                self._asked = not isinstance(answer, Grant | End | TimedOut)
                if isinstance(answer, TimedOut):
                    self._read_up_to = self._asked_at
                if isinstance(answer, End):
                    self.is_removed = answer.removed
                    raise EndOfStream("the stream has ended.")
                if isinstance(answer, Grant):
                    return self._taken(answer)
        except Disconnected:
            self._channel = None
            self._dialer.hang_up()
        return []

    def close(self) -> None:
        if self._channel:
            with contextlib.suppress(Disconnected):
                self._channel.send(Leave(self._delivered, True))
        self._dialer.hang_up()
        self._channel, self._pipe = None, Descriptors([])

    def _attach(self, until: float) -> bool:
        if not (reply := self._dialer.greet(self._hello, until)):
            return False
        channel, welcome = self._dialer.channel, parsed(reply, Welcome, "a welcome")
        assert channel
        if Spec.parse(welcome.spec).fields != self._spec.fields:
            self._dialer.hang_up()
            raise changed(self._stream)
        # With both ends open, a write never fails, whatever has become of the daemon.
        self._pipe = Descriptors(channel.fds)
        channel.expect(ToConsumer)
        self._channel, self._asked, self._delivered, self._missed = channel, False, 0, 0
        self._revoked = 0
        self.life, self.blocks = welcome.life, welcome.overflow == "block"
        self._segments: dict[int, tuple[Spec, list[HostMirror]]] = {}
        try:
            self._map(None)
        except Disconnected:
            self._channel = None
            self._dialer.hang_up()
        return bool(self._channel)

    def _map(self, segment: int | None) -> None:
        """Keeps its stored spec, and the mirrors of its ring and then of its spare."""
        assert self._channel
        self._channel.send(MapSegment(segment, on_host=True))
        if not isinstance(memory := self._receive(deadline.after(_PATIENCE)), Memory):
            raise Disconnected
        fds, spec = Descriptors(self._channel.fds), converting(Spec(self._spec.fields), memory.convert)
        if segment is None:
            self._recipe = memory.recipe
        if memory.recipe > self._recipe or (segment is None and spec != self._spec):
            raise changed(self._stream)
        mirrors = [HostMirror(fd, size, writable=False) for fd, size in zip(fds, memory.sizes, strict=True)]
        self._segments[memory.segment] = stored_spec(spec), mirrors

    def _taken(self, grant: Grant) -> list[Entry]:
        for number in grant.segments - self._segments.keys():
            self._map(number)
        if self._revoked == grant.lease:
            return self._give_back(grant)
        self._segments = {number: self._segments[number] for number in grant.segments}
        columns = [self._column(grant, index) for index in range(len(self._spec.fields))]
        if grant.view:
            self._viewed = grant.lease
        else:
            self._release(grant.lease)
            if self._was_revoked(grant):
                return self._give_back(grant)
        entries = list(self._entries(grant, columns))
        if entries:
            entries[0].missed, self._missed = grant.missed - self._missed, grant.missed
        self._delivered = grant.lease
        return entries

    def _was_revoked(self, grant: Grant) -> bool:
        """Whether the writer may have changed its bytes while they were being copied."""
        with contextlib.suppress(Disconnected):  # The next `take` notices a closed connection too.
            self._receive(0.0)
        return self._revoked == grant.lease

    def _give_back(self, grant: Grant) -> list[Entry]:
        assert self._channel
        self._channel.send(Resync(grant.lease - 1, b""))
        return []

    def _receive(self, until: float) -> Any:
        assert self._channel
        while isinstance(message := self._channel.receive(until), Revoked | Ready | Resync):
            self._revoked = message.lease if isinstance(message, Revoked) else self._revoked
        return message

    def _release(self, lease: int) -> None:
        os.write(self._pipe[1], lease.to_bytes(8, "little"))

    def _column(self, grant: Grant, index: int) -> NDArray[Any]:
        field, parts = self._spec.fields[index], []
        for run in grant.runs:
            stored, mirrors = self._segments[run.segment]
            mirror = mirrors[run.spare * len(stored.fields) + index]
            shape = (run.sizes[index] // field.row_bytes, *field.row_shape)
            parts.append(mirror.array(run.offsets[index], shape, field.carrier))
        return parts[0] if grant.view else np.concatenate(parts)

    def _entries(self, grant: Grant, columns: list[NDArray[Any]]) -> Iterator[Entry]:
        bounds, row = [lengths and [0, *itertools.accumulate(lengths)] for lengths in grant.lengths], 0
        for record in grant.records:
            whole = shown_label(self._segments[grant.runs[0].segment][0], record.label)
            for at in range(record.frames):
                label = Label(whole.source, (whole.seq or 0) + at, whole.stamp(at), whole.meta, False, whole.info)
                fields = {
                    field.name: Offer(field.dtype, array[rows[row] : rows[row + 1]] if rows else array[row, ...])
                    for field, array, rows in zip(self._spec.fields, columns, bounds, strict=False)
                }
                yield Entry(self._stream, self._clock.at(record.arrival), label, fields)
                row += 1


def held_now(name: str, stream: str, spec: Spec, capacity: int, clock: WallClock) -> list[Entry]:
    """A copy of all that a ring has. It disturbs nobody."""
    options = ReadOptions.checked(capacity, copy=True, visits="peek")
    with contextlib.closing(RingLink(name, stream, spec, options, clock)) as link:
        link.ask()
        if entries := link.take(deadline.after(_PATIENCE)):
            return entries
    raise ResourceError(f"can't read the ring of stream {quoted(stream)}: its daemon has stopped, or doesn't answer.")
