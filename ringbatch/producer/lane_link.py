"""A producer on the daemon's host: frames go through shared memory, and only notes about them through the socket."""

import select
import time
from typing import Any

from ringbatch import deadline
from ringbatch.frames.chunk import Chunk, lengths_of
from ringbatch.producer.link import Link, Sender
from ringbatch.protocol.channel import Disconnected
from ringbatch.protocol.dialer import PATIENCE, Dialer
from ringbatch.protocol.lane import Lane
from ringbatch.ring.memory.host import HostMirror


class LaneLink(Link):
    def __init__(self, name: str, sender: Sender) -> None:
        super().__init__(sender)
        self._dialer = Dialer(name)
        # The seq and `redelivered` that the daemon will give the next frame, unless a note says otherwise.
        self._expected: tuple[int, bool] | None = None
        self._dialer.dial(self._hello())

    def first_patience(self) -> float:
        return deadline.after(2.0 if self._dialer.dial(self._hello()) else 0.0)

    def handed_over(self) -> bool:
        return not self._again and not self.has_unsent  # The daemon empties a lane even after its producer has gone.

    @property
    def has_unsent(self) -> bool:
        return bool(self._dialer.channel and self._dialer.channel.unsent)

    def hurry(self) -> None:
        self._note("hurry")

    def close(self) -> None:
        self._dialer.hang_up()
        self.lane = None

    def __str__(self) -> str:
        return str(self._dialer)

    def _listen(self, until: float) -> None:
        channel = self._dialer.channel
        if not self.lane or not channel:
            return self._greet(until)
        try:
            writable = 0 if channel.flush() else select.POLLOUT
            if channel.wait(until, select.POLLIN | writable) and (acks := channel.read()):
                self._acknowledged(acks[-1])
        except Disconnected:
            self._lose_channel()

    def _announce(self, chunk: Chunk, arrays: list[Any], seq: int) -> bool:
        label = chunk.label
        if not chunk.count:
            return self._note(["end", seq])
        if self._expected != (here := (seq, label.redelivered)):
            if not self._note(["at", *here]):
                return False
            self._expected = here
        note: Any = label.stamps  # The usual frame is announced by this alone, so the daemon can take many at once.
        if self.lane and self.lane.spec.convert:
            note = ["image", label.stamps, label.meta, arrays[0].dtype.name, arrays[0].shape[1:]]
        elif chunk.count > 1 or label.meta or isinstance(note, bytes) or any(chunk.bounds):
            note = [chunk.count, label.stamps, label.meta, [rows and lengths_of(rows) for rows in chunk.bounds]]
        if not self._note(note):
            return False
        self._expected = seq + chunk.count, label.redelivered
        return True

    def _note(self, note: Any) -> bool:
        channel = self._dialer.channel
        if not self.lane or not channel:
            return False
        try:
            channel.send(note)  # The socket holds only some hundreds of notes. The rest wait, as the lane has room.
            return True
        except Disconnected:
            self._lose_channel()
            return False

    def _greet(self, until: float) -> None:
        if not self._dialer.channel and self._dialer.dial(self._hello()):
            self._dialled_at = time.monotonic()
        welcome = self._dialer.greet(self._hello(), until, 0.0 if self.gate else PATIENCE)
        if welcome and (channel := self._dialer.channel):
            try:
                spec = self._welcomed(welcome)
                blocks = zip(channel.fds, welcome["sizes"], strict=True)
                self.lane = Lane(spec, welcome["depth"], [HostMirror(fd, size, writable=True) for fd, size in blocks])
                self._expected = None
                channel.drop_fds()
            except BaseException:
                self.close()
                raise

    def _lose_channel(self) -> None:
        assert self._dialer.channel
        if acks := self._dialer.channel.last_words():
            self._acknowledged(acks[-1])
        self._lost()
        self._dialer.hang_up()
