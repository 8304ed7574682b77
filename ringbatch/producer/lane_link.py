"""A producer on the daemon's host: frames go through shared memory, and only notes about them through the socket."""

import select
from typing import Any

from ringbatch import deadline
from ringbatch.frames.chunk import Chunk, lengths_of
from ringbatch.memory.host import HostMirror
from ringbatch.producer.link import Link
from ringbatch.wire.channel import Disconnected
from ringbatch.wire.dialer import Dialer
from ringbatch.wire.lane import Lane


class LaneLink(Link):
    def __init__(self, name: str, stream: str, source: str) -> None:
        super().__init__(stream, source)
        self._dialer = Dialer(name)
        self._choked = False
        self._dialer.dial(self._hello())

    def first_patience(self) -> float:
        return deadline.after(2.0 if self._dialer.dial(self._hello()) else 0.0)

    def pump(self, until: float) -> None:
        channel = self._dialer.channel
        if not self.lane or not channel:
            return self._greet(until)
        try:
            writable = select.POLLOUT if not channel.flush() or self._choked else 0
            self._choked = False
            if channel.wait(until, select.POLLIN | writable) and (acks := channel.read()):
                self.published = acks[-1]
        except Disconnected:
            self._lost()

    def end(self) -> bool:
        return self._note("end")

    def hurry(self) -> None:
        self._note("hurry")

    def close(self) -> None:
        self._dialer.hang_up()
        self.lane = None

    def __str__(self) -> str:
        return str(self._dialer)

    def _announce(self, chunk: Chunk, arrays: list[Any]) -> bool:
        _, _, stamps, meta = chunk.label
        note: Any = stamps  # The usual frame is announced by its stamp alone, so that the daemon can take many at once.
        if self.lane and self.lane.spec.convert:
            note = ["image", stamps, meta, arrays[0].dtype.name, arrays[0].shape[1:]]
        elif chunk.count > 1 or meta or isinstance(stamps, bytes) or any(chunk.bounds):
            lengths = [rows and lengths_of(rows) for rows in chunk.bounds]
            note = [chunk.count, stamps, meta, lengths]
        if not self._note(note):
            return False
        self.received += chunk.count  # The daemon empties a lane even after its producer has gone.
        return True

    def _note(self, note: Any) -> bool:
        channel = self._dialer.channel
        if not self.lane or not channel:
            return False
        try:
            self._choked = not channel.try_send(note)
            return not self._choked
        except Disconnected:
            while self.lane:  # Its last acknowledgements are still there to read.
                channel.unsent = b""
                self.pump(0.0)
            return False

    def _greet(self, until: float) -> None:
        welcome, channel = self._dialer.greet(self._hello(), until), self._dialer.channel
        if welcome and channel:
            try:
                spec = self._welcomed(welcome)
                blocks = zip(channel.fds, welcome["sizes"], strict=True)
                self.lane = Lane(spec, welcome["depth"], [HostMirror(fd, size, writable=True) for fd, size in blocks])
                channel.drop_fds()
            except BaseException:
                self.close()
                raise

    def _lost(self) -> None:
        super()._lost()
        self._dialer.hang_up()
