"""A bound ZeroMQ socket in the daemon's loop."""

from abc import ABC, abstractmethod
from typing import Any

import zmq

from ringbatch.daemon.served_stream import ServedStream
from ringbatch.errors import FrameError
from ringbatch.frames.spec import MAX_FIELDS
from ringbatch.ingest.zmq_auth import ZmqAuth

_MAX_PARTS = MAX_FIELDS + 3
# A turn is about a millisecond: one large frame, or 64 small ones.
_TURN_BYTES = 256 << 10
_MESSAGE_COST = 4 << 10
_NOBLOCK = int(zmq.NOBLOCK)


class ZmqInput(ABC):
    def __init__(
        self, socket: zmq.Socket[bytes], guard: ZmqAuth, endpoint: str, streams: dict[str, ServedStream]
    ) -> None:
        self.socket, self.loop, self.streams, self.refusals = socket, guard.loop, streams, guard.refusals
        self.endpoint = guard.open(
            socket, endpoint, max((hosted.gate.spec.sent_bytes for hosted in streams.values()), default=0)
        )
        # The descriptor signals only a change, so `read` must go on until the socket is empty, and after each send.
        self.loop.watch(int(socket.getsockopt(zmq.FD)), self.read)
        self.loop.soon(self.read)

    def read(self) -> None:
        """One turn's worth of messages. It waits for none, so a lone frame is never delayed."""
        budget = _TURN_BYTES
        while budget > 0 and (parts := self._receive()):
            budget -= _MESSAGE_COST + len(parts[-1])
            self.take(parts)
        if budget <= 0:
            self.loop.soon(self.read)

    @abstractmethod
    def take(self, parts: list[Any]) -> None: ...

    def _receive(self) -> list[Any] | None:
        """The parts of one message as `zmq.Frame`s, or None if there is none."""
        recv = self.socket.recv
        try:
            parts = [part := recv(_NOBLOCK, False)]
        except zmq.Again:
            return None
        while part.more:
            part = recv(_NOBLOCK, False)
            if len(parts) <= _MAX_PARTS:
                parts.append(part)
        return parts


def stream_name(parts: list[Any]) -> str:
    if len(parts) < 2:
        raise FrameError("a message has three parts or more, [stream][header][payload], but one of 1 came.")
    return str(parts[0].buffer[:256], "utf-8", "replace")
