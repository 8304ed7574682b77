"""`--listen`: producers over ZeroMQ, with refusals, acknowledgements and credit."""

import time
from collections.abc import Mapping
from typing import Any, TypeAlias

import zmq

from ringbatch.errors import ConfigError, Error, FrameError, quoted
from ringbatch.ingest.feed import Feed, check_of
from ringbatch.ingest.queue import IngestQueue, find
from ringbatch.ingest.way_back import WayBack
from ringbatch.ingest.zmq_auth import ZmqAuth
from ringbatch.ingest.zmq_input import ZmqInput, stream_name
from ringbatch.protocol import header, messages
from ringbatch.protocol.credit import MAX_QUEUED_FRAMES
from ringbatch.protocol.messages import AskTime, EndAt, Goodbye, Hurry, Produce, Received, Refusal
from ringbatch.protocol.replies import Answer
from ringbatch.version import __version__

# A ROUTER learns that a peer has gone only by sending to it. These messages are also a producer's sign of life.
_ROLL_CALL = 1.0
# After so many without an answer, a producer counts as gone. libzmq's own heartbeats would abort the process if they
# fell on a full pipe whose peer has died.
_UNANSWERED = 10
# An acknowledgement wakes the producer, so one covers several frames unless the producer says that it is waiting.
_ACKNOWLEDGE_WITHIN = 0.01
_MORE_NOW = int(zmq.SNDMORE | zmq.NOBLOCK)
_Control: TypeAlias = EndAt | Hurry | Goodbye | Received


class _Connection:
    def __init__(self, router: "Router", peer: bytes, queue: IngestQueue, hello: Produce) -> None:
        self._router, self._peer, self._hello = router, peer, hello
        self.check, self._welcomed_with = check_of(queue, hello), queue.terms(hello.finished)
        self.feed = Feed.of(queue, hello, "zmq", None)
        self.feed.connect(self)
        self._told, self._awaited, self._unanswered = self.feed.progress, 0, 0
        self.way_back = WayBack(self.feed.session, self._send_reply) if hello.takes_replies else None

    def heard(self) -> None:
        """One that counted as gone was only stopped or busy, and goes on as it was."""
        self._unanswered = 0
        if self not in self.feed.connections:
            if (queue := self.feed.queue).life.is_removed:
                raise ConfigError(f"stream {quoted(queue.name)} has been removed, or has another spec.")
            self.feed = Feed.of(queue, self._hello, "zmq", None)
            self.feed.connect(self)
            self.feed.follow_change()

    def call_roll(self) -> bool:
        """False if the connection has closed."""
        self._unanswered += self._hello.answers
        if self._unanswered == _UNANSWERED:
            self.feed.disconnect(self)
        return self._router.reply(self._peer, self.feed.progress)

    def reassure(self) -> None:
        self._router.reply(self._peer, self.feed.progress)

    def report(self) -> None:
        told = self._told.published
        if self.feed.published - told >= self.feed.queue.depth // 4 or told < self._awaited:
            self.acknowledge()
        else:
            self._router.loop.no_later_than(time.monotonic() + _ACKNOWLEDGE_WITHIN, self.acknowledge)

    def hurry(self) -> None:
        self._awaited = self.feed.session.next_seq
        self.acknowledge()

    def acknowledge(self) -> None:
        if self in self.feed.connections and self._told != (progress := self.feed.progress):
            self._told = progress
            self._router.reply(self._peer, progress)

    def dismiss_if_outdated(self) -> bool:
        if is_outdated := self.feed.queue.terms(self._hello.finished) != self._welcomed_with:
            self._dismiss()
        return is_outdated

    def hang_up(self) -> None:
        self._dismiss()
        self._router.forget(self._peer)

    def _send_reply(self, answer: Answer) -> bool:
        return self in self.feed.connections and self._router.reply(self._peer, answer)

    def _dismiss(self) -> None:
        if self.way_back:
            self.way_back.close()
        self.acknowledge()
        self._router.reply(self._peer, messages.UNKNOWN)


class Router(ZmqInput):
    """Always read, so that one full ring holds up no other. Credit keeps what it queues bounded."""

    def __init__(self, auth: ZmqAuth, endpoint: str, queues: Mapping[str, IngestQueue]) -> None:
        socket = auth.socket(zmq.ROUTER)
        socket.router_mandatory = True
        socket.sndhwm = 2 * MAX_QUEUED_FRAMES
        socket.tcp_maxrt = int(_UNANSWERED * _ROLL_CALL * 1000)  # The kernel's, for producers that don't answer.
        self._connections: dict[bytes, _Connection] = {}
        super().__init__(socket, auth, endpoint, queues)

    def take(self, parts: list[Any]) -> None:
        peer = parts.pop(0).bytes
        known = self._connections.get(peer)
        try:
            name, fields = stream_name(parts), header.unpack(parts[1].bytes)
            if known and fields.get("op") != "produce":
                known.heard()
            if known and fields.get("op") == "frames":
                known.feed.add(header.decode(known.check, fields, parts[2:]))
                self.loop.soon(known.feed.queue.pump)
                known.report()
            elif fields.get("op") == "produce":
                self._greet(peer, find(self.queues, name), fields)
            elif fields.get("op") == "time":
                self._tell_time(peer, name, messages.parsed(fields, AskTime, "a request for the time"))
            elif known:
                self._control(peer, known, messages.parsed(fields, _Control, "a producer's message"))
            else:
                if "op" not in fields:
                    self.refusals.add(
                        FrameError("frames came to --listen with no greeting. Plain senders need --pull.")
                    )
                self.reply(peer, messages.UNKNOWN)
        except Error as error:
            (known.feed.queue.refusals if known else self.refusals).add(error)
            self.reply(peer, Refusal.of(error))
            self.forget(peer)

    def turn_away(self, parts: list[Any]) -> None:
        self.reply(parts[0].bytes, Refusal.of(ConfigError("the daemon no longer allows this producer's key.")))
        self.forget(parts[0].bytes)
        super().turn_away(parts)

    def reply(self, peer: bytes, message: Any) -> bool:
        """False if the peer has gone."""
        self.loop.soon(self.read)
        try:
            self.socket.send(peer, _MORE_NOW)
            self.socket.send(messages.encode(message))
        except zmq.ZMQError as error:
            return error.errno != zmq.EHOSTUNREACH
        return True

    def forget(self, peer: bytes) -> None:
        if known := self._connections.pop(peer, None):
            known.feed.disconnect(known)
            if known.way_back:
                known.way_back.close()

    def close(self) -> None:
        for peer in list(self._connections):
            self.forget(peer)
        super().close()

    def _tell_time(self, peer: bytes, stream: str, request: AskTime) -> None:
        self.reply(peer, (request.sent, time.time_ns()))
        feed = self.queues[stream].producers.get((request.source, request.session)) if stream in self.queues else None
        if isinstance(feed, Feed):
            feed.note_clock(request)

    def _control(self, peer: bytes, known: _Connection, message: _Control) -> None:
        if isinstance(message, Received):
            return known.way_back.note_received(message.cost) if known.way_back else None
        if isinstance(message, Goodbye):
            self.forget(peer)
            return known.feed.stop_waiting()
        if isinstance(message, EndAt):
            known.feed.end(message.seq)
            self.loop.soon(known.feed.queue.pump)
        known.feed.skip_to(message.seq)
        known.hurry()

    def _greet(self, peer: bytes, queue: IngestQueue, fields: dict[Any, Any]) -> None:
        messages.check_version(fields.get("protocol"), messages.ZMQ_PROTOCOL)
        hello = messages.parsed(fields, Produce, "a producer's greeting")
        if not hello.revision:
            raise ConfigError(
                f"this producer is of ringbatch's first release, and the daemon is {__version__}. Upgrade it."
            )
        self.forget(peer)
        connection = self._connections[peer] = _Connection(self, peer, queue, hello)
        welcome = queue.welcome()
        welcome.progress = connection.feed.progress
        self.reply(peer, welcome)
        self.loop.no_later_than(time.monotonic() + _ROLL_CALL, self._roll_call)

    def _roll_call(self) -> None:
        for peer, connection in list(self._connections.items()):
            if not connection.call_roll():
                self.forget(peer)
        if self._connections:
            self.loop.no_later_than(time.monotonic() + _ROLL_CALL, self._roll_call)
