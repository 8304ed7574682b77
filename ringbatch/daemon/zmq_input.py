"""A bound ZeroMQ socket in the daemon's loop."""

import logging
from abc import ABC, abstractmethod
from typing import Any

import zmq

from ringbatch.daemon.hosted import Hosted
from ringbatch.daemon.loop import Loop
from ringbatch.daemon.refusals import Refusals
from ringbatch.errors import FrameError, ResourceError
from ringbatch.frames.spec import MAX_FIELDS

log = logging.getLogger("ringbatch")

# libzmq cuts off a sender whose part is longer, without telling either side. So this is far above a likely mistake.
MAX_PART_BYTES = 256 << 20
_MAX_PARTS = MAX_FIELDS + 3
# A turn is about a millisecond: one large frame, or 64 small ones.
_TURN_BYTES = 256 << 10
_MESSAGE_COST = 4 << 10
_NOBLOCK = int(zmq.NOBLOCK)


class ZmqInput(ABC):
    def __init__(
        self, socket: zmq.Socket[bytes], endpoint: str, loop: Loop, streams: dict[str, Hosted], refusals: Refusals
    ) -> None:
        self.socket, self.loop, self.streams, self.refusals = socket, loop, streams, refusals
        self.endpoint = open_endpoint(socket, endpoint, list(streams.values()), binds=True)
        # The descriptor signals only a change, so `read` must go on until the socket is empty, and after each send.
        loop.watch(int(socket.getsockopt(zmq.FD)), self.read)
        loop.soon(self.read)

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


def open_endpoint(socket: zmq.Socket[bytes], endpoint: str, streams: list[Hosted], binds: bool) -> str:
    """Returns the endpoint, with the port that was picked if it asked for any."""
    socket.maxmsgsize = max(MAX_PART_BYTES, *(2 * hosted.gate.spec.sent_bytes for hosted in streams))
    socket.ipv6 = "[" in endpoint
    verb = "bind" if binds else "connect to"
    try:
        (socket.bind if binds else socket.connect)(endpoint)
    except zmq.ZMQError as error:
        raise ResourceError(f"can't {verb} {endpoint}: {zmq.strerror(error.errno or 0)}.") from error
    if binds:
        endpoint = socket.getsockopt_string(zmq.LAST_ENDPOINT)
        if not endpoint.startswith(("ipc://", "tcp://127.", "tcp://[::1]")):
            log.warning("%s is open to the network: anyone who can reach it can send frames.", endpoint)
    return endpoint


def stream_name(parts: list[Any]) -> str:
    if len(parts) < 2:
        raise FrameError("a message has three parts or more, [stream][header][payload], but one of 1 came.")
    return str(parts[0].buffer[:256], "utf-8", "replace")
