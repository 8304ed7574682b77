"""`--listen`: producers over ZeroMQ, with refusals, acknowledgements and credit."""

import functools
import time
from typing import Any

import msgpack
import zmq

from ringbatch.daemon.feed import Feed
from ringbatch.daemon.hosted import Hosted, find
from ringbatch.daemon.loop import Loop
from ringbatch.daemon.refusals import Refusals
from ringbatch.daemon.zmq_input import ZmqInput, stream_name
from ringbatch.errors import Error, FrameError
from ringbatch.frames import labels
from ringbatch.wire import header
from ringbatch.wire.channel import check_protocol, refusal
from ringbatch.wire.credit import MAX_QUEUED_FRAMES

# A ROUTER learns that a peer has gone only by sending to it.
_ROLL_CALL = 1.0
_MORE_NOW = int(zmq.SNDMORE | zmq.NOBLOCK)


class Router(ZmqInput):
    """Always read, so that one full ring holds up no other. Credit keeps what it queues bounded."""

    def __init__(
        self,
        context: zmq.Context[zmq.Socket[bytes]],
        endpoint: str,
        loop: Loop,
        streams: dict[str, Hosted],
        refusals: Refusals,
    ) -> None:
        socket = context.socket(zmq.ROUTER)
        socket.router_mandatory = True
        socket.sndhwm = 2 * MAX_QUEUED_FRAMES
        self._feeds: dict[bytes, Feed] = {}
        super().__init__(socket, endpoint, loop, streams, refusals)

    def take(self, parts: list[Any]) -> None:
        peer = parts.pop(0).bytes
        feed = self._feeds.get(peer)
        try:
            name = stream_name(parts)
            self._handle(peer, feed, name, header.unpack(parts[1].bytes), parts[2:])
        except Error as error:
            (feed.hosted.refusals if feed else self.refusals).add(error)
            self._reply(peer, refusal(error))
            self._forget(peer)

    def _handle(self, peer: bytes, feed: Feed | None, name: str, fields: dict[Any, Any], payloads: list[Any]) -> None:
        op = fields.get("op")
        if op == "produce":
            self._greet(peer, find(self.streams, name), fields)
        elif not feed:
            if op is None:
                self.refusals.add(FrameError("frames came to --listen with no greeting. Plain senders need --pull."))
            self._reply(peer, "unknown")
        elif op is None:
            chunk = header.decode(feed.hosted.gate, fields, payloads)
            feed.check_credit(chunk.count)
            feed.add(chunk)
            self.loop.soon(feed.pump)
        elif op == "end":
            feed.end()
            self.loop.soon(feed.pump)
        elif op == "leave":
            self._forget(peer)
        else:
            feed.hurry()
            self._acknowledge(peer, feed.received, feed.published)

    def _greet(self, peer: bytes, hosted: Hosted, hello: dict[Any, Any]) -> None:
        check_protocol(hello)
        self._forget(peer)
        who = {"source": labels.source(hello.get("source")), "transport": "zmq", "pid": None}
        self._feeds[peer] = Feed(hosted, self.loop, who, functools.partial(self._acknowledge, peer))
        self._reply(peer, hosted.welcome())
        self.loop.no_later_than(time.monotonic() + _ROLL_CALL, self._roll_call)

    def _acknowledge(self, peer: bytes, received: int, published: int) -> bool:
        """The counts are totals, so the next acknowledgement makes up for one that is dropped."""
        return self._reply(peer, [received, published])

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
        for peer, feed in list(self._feeds.items()):
            if not self._acknowledge(peer, feed.received, feed.published):
                self._forget(peer)
        if self._feeds:
            self.loop.no_later_than(time.monotonic() + _ROLL_CALL, self._roll_call)

    def _forget(self, peer: bytes) -> None:
        if feed := self._feeds.pop(peer, None):
            feed.close()
