"""A connection to the daemon's Unix socket."""

import contextlib
import select
import socket
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from ringbatch.errors import FrameError, quoted
from ringbatch.ingest.loop import Loop
from ringbatch.ingest.refusals import Refusals
from ringbatch.protocol.channel import Channel, Disconnected, Garbled


class Peer(ABC):
    """Whatever goes wrong with one, only it is dropped."""

    # A peer that doesn't read has at most one large answer waiting, so more than this behind one is a broken peer.
    max_backlog = 1 << 20

    def __init__(self, channel: Channel, loop: Loop, refusals: Refusals, kinds: Any) -> None:
        channel.expect(kinds)
        self.channel = channel
        self.loop = loop
        self._refusals = refusals
        self._writing = self._deaf = False
        loop.watch(channel.socket.fileno(), self._ready)

    @abstractmethod
    def handle(self, messages: list[Any]) -> None: ...

    def send(self, message: Any, fds: Sequence[int] = ()) -> None:
        """A failure is left for the next read to find: the peer's last messages must still be handled."""
        try:
            if len(self.channel.unsent) > self.max_backlog:
                self.channel.interrupt()
            elif not self._deaf:
                self.channel.send(message, fds)
        except Disconnected:
            self._deaf, self.channel.unsent = True, bytearray()
        if self._writing or self.channel.unsent:
            self._watch()

    def dismiss(self) -> None:
        """The peer finds the connection closed. It is dropped once it has closed its own end."""
        self._deaf = True
        with contextlib.suppress(OSError):
            self.channel.socket.shutdown(socket.SHUT_WR)

    def drop(self) -> None:
        self._deaf = True
        self.loop.unwatch(self.channel.socket.fileno())
        self.channel.close()

    def _watch(self) -> None:
        if self._writing != bool(self.channel.unsent) and self.channel.socket.fileno() >= 0:
            self._writing = not self._writing
            self.loop.watch(self.channel.socket.fileno(), self._ready, select.EPOLLIN | select.EPOLLOUT * self._writing)

    def _ready(self) -> None:
        if self._writing:
            try:
                self.channel.flush()
            except Disconnected:
                self._deaf, self.channel.unsent = True, bytearray()
            self._watch()
        try:
            if messages := self.channel.read():
                self.handle(messages)
        except Garbled as error:
            self._refusals.add(FrameError(f"a local peer sent what is not a ringbatch message: {quoted(str(error))}."))
            self.drop()
        except Disconnected:
            self.drop()
        except Exception as error:
            self._refusals.add_any(error)
            self.drop()
