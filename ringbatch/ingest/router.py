"""`--listen`: producers over ZeroMQ, with refusals, acknowledgements and credit."""

import functools
import time
from typing import Any, NamedTuple

import msgpack
import zmq

from ringbatch.daemon.served_stream import ServedStream, find
from ringbatch.errors import Error, FrameError
from ringbatch.frames.check import FrameCheck
from ringbatch.ingest.feed import Feed, gate_of
from ringbatch.ingest.zmq_auth import ZmqAuth
from ringbatch.ingest.zmq_input import ZmqInput, stream_name
from ringbatch.protocol import header
from ringbatch.protocol.channel import check_protocol, refusal
from ringbatch.protocol.credit import MAX_QUEUED_FRAMES

# A ROUTER learns that a peer has gone only by sending to it. These messages are also a producer's sign of life.
_ROLL_CALL = 1.0
# libzmq hears a heartbeat only between parts, so this is also how long one part may take to cross a link.
_SILENCE_MS = 10_000
_MORE_NOW = int(zmq.SNDMORE | zmq.NOBLOCK)


class _Connection(NamedTuple):
    feed: Feed
    gate: FrameCheck


class Router(ZmqInput):
    """Always read, so that one full ring holds up no other. Credit keeps what it queues bounded."""

    def __init__(self, guard: ZmqAuth, endpoint: str, streams: dict[str, ServedStream]) -> None:
        socket = guard.context.socket(zmq.ROUTER)
        socket.router_mandatory = True
        socket.sndhwm = 2 * MAX_QUEUED_FRAMES
        socket.heartbeat_ivl, socket.heartbeat_timeout = int(_ROLL_CALL * 1000), _SILENCE_MS
        self._connections: dict[bytes, _Connection] = {}
        super().__init__(socket, guard, endpoint, streams)

    def take(self, parts: list[Any]) -> None:
        peer = parts.pop(0).bytes
        known = self._connections.get(peer)
        try:
            name, fields = stream_name(parts), header.unpack(parts[1].bytes)
            if fields.get("op") == "produce":
                self._greet(peer, find(self.streams, name), fields)
            elif known:
                self._handle(peer, *known, fields, parts[2:])
            else:
                if "op" not in fields:
                    self.refusals.add(
                        FrameError("frames came to --listen with no greeting. Plain senders need --pull.")
                    )
                self._reply(peer, "unknown")
        except Error as error:
            (known.feed.hosted.refusals if known else self.refusals).add(error)
            self._reply(peer, refusal(error))
            self._forget(peer)

    def _handle(self, peer: bytes, feed: Feed, gate: FrameCheck, fields: dict[Any, Any], payloads: list[Any]) -> None:
        match fields.get("op"):
            case "frames":
                chunk = header.decode(gate, fields, payloads)
                feed.check_credit(chunk.count)
                feed.add(chunk)
            case "end":
                feed.end(fields.get("seq"))
            case "leave":
                self._forget(peer)
            case _:
                feed.hurry()
        self.loop.soon(feed.pump)

    def _greet(self, peer: bytes, hosted: ServedStream, hello: dict[Any, Any]) -> None:
        check_protocol(hello)
        self._forget(peer)
        feed = Feed.of(hosted, self.loop, hello, "zmq", None)
        feed.connect((self, peer), functools.partial(self._reply, peer))
        self._connections[peer] = _Connection(feed, gate_of(hosted, hello))
        self._reply(peer, feed.welcome())
        self.loop.no_later_than(time.monotonic() + _ROLL_CALL, self._roll_call)

    def _reply(self, peer: bytes, message: Any) -> bool:
        """False if the peer has gone."""
        self.loop.soon(self.read)
        try:
            self.socket.send(peer, _MORE_NOW)
            self.socket.send(msgpack.packb(message))
        except zmq.ZMQError as error:
            return error.errno != zmq.EHOSTUNREACH
        return True

    def _roll_call(self) -> None:
        for peer, (feed, _) in list(self._connections.items()):
            if not self._reply(peer, feed.progress):
                self._forget(peer)
        if self._connections:
            self.loop.no_later_than(time.monotonic() + _ROLL_CALL, self._roll_call)

    def _forget(self, peer: bytes) -> None:
        if known := self._connections.pop(peer, None):
            known.feed.disconnect((self, peer))
