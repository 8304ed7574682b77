"""A bound ZeroMQ socket in the daemon's loop."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import zmq

from ringbatch.errors import FrameError, ResourceError
from ringbatch.frames.spec import MAX_FIELDS
from ringbatch.ingest.queue import IngestQueue
from ringbatch.ingest.zmq_auth import REVOKED, ZmqAuth

_MAX_PARTS = MAX_FIELDS + 3
# A turn is about a millisecond: one large frame, or 64 small ones.
_TURN_BYTES = 256 << 10
_MESSAGE_COST = 4 << 10
_NOBLOCK = int(zmq.NOBLOCK)


class ZmqInput(ABC):
    def __init__(
        self, socket: zmq.Socket[bytes], auth: ZmqAuth, endpoint: str, queues: Mapping[str, IngestQueue]
    ) -> None:
        self.socket, self.auth, self.queues = socket, auth, queues
        self.loop, self.refusals = auth.loop, auth.refusals
        self.endpoint = auth.open(socket, endpoint, largest_frame(queues))
        # The descriptor signals only a change, so `read` must go on until the socket is empty, and after each send.
        auth.watch(socket, self.read)

    def serve(self, queues: Mapping[str, IngestQueue], settings: None = None) -> None:
        """After a reload."""
        self.queues = queues

    def close(self) -> None:
        self.auth.close()

    def read(self) -> None:
        """One turn's worth of messages. It waits for none, so a lone frame is never delayed."""
        budget = 0 if self.socket.closed else _TURN_BYTES
        while budget > 0 and (parts := receive(self.socket)):
            budget -= _MESSAGE_COST + len(parts[-1])
            try:
                self.turn_away(parts) if self.auth.is_revoked(parts[-1]) else self.take(parts)
            except Exception as error:
                self.refusals.add_any(error)
            if budget <= 0:
                self.loop.soon(self.read)

    def turn_away(self, parts: list[Any]) -> None:
        raise ResourceError(REVOKED)

    @abstractmethod
    def take(self, parts: list[Any]) -> None: ...


def receive(socket: zmq.Socket[bytes]) -> list[Any] | None:
    """The parts of one message as `zmq.Frame`s, or None if there is none."""
    recv = socket.recv
    try:
        parts = [part := recv(_NOBLOCK, False)]
    except zmq.Again:
        return None
    while part.more:
        part = recv(_NOBLOCK, False)
        if len(parts) <= _MAX_PARTS:
            parts.append(part)
    return parts


def largest_frame(queues: Mapping[str, IngestQueue]) -> int:
    return max((sum(queue.check.sent_bytes) for queue in queues.values()), default=0)


def stream_name(parts: list[Any]) -> str:
    if len(parts) < 2:
        raise FrameError("a message has three parts or more, [stream][header][payload], but one of 1 came.")
    return str(parts[0].buffer[:256], "utf-8", "replace")
