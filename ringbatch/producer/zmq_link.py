"""A producer anywhere: frames go over ZeroMQ to a daemon's `--listen` socket, straight from a private lane."""

import contextlib
import functools
import threading
import time
from typing import Any

import msgpack
import zmq
from zmq.utils import garbage
from zmq.utils.monitor import recv_monitor_message

from ringbatch.errors import ConfigError, Error, needing_descriptors, quoted
from ringbatch.frames.chunk import Chunk
from ringbatch.frames.labels import NO_INFO
from ringbatch.frames.packet import Encoded
from ringbatch.producer.clock import DaemonClock
from ringbatch.producer.link import Identity, Link
from ringbatch.protocol import address, header, keys, messages
from ringbatch.protocol.lane import Area, Lane, lane_blocks
from ringbatch.protocol.messages import EndAt, Goodbye, Goto, Hurry, Progress, Received, Welcome, encode
from ringbatch.protocol.replies import Answer
from ringbatch.runtime import deadline

# A daemon speaks every second, and nothing that is sent to it can delay that.
_SILENCE = 4.0
# It answers this often, since the daemon can't tell a dead link from a quiet one.
_ANSWER = 2.0
_FIRST_PATIENCE = 0.5
_REDIAL = 0.1
_LINGER_MS = 1000
_MORE = int(zmq.SNDMORE)  # Plain numbers, since arithmetic on flags is slow.
_MORE_NOW = int(zmq.SNDMORE | zmq.NOBLOCK)
_WATCHED = zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_SUCCEEDED


class ZmqLink(Link):
    """Each socket serves one connection, so that nothing queued for a broken one reaches the next."""

    def __init__(
        self, endpoint: str, identity: Identity, curve: tuple[keys.KeyPair, bytes] | None, corrects: bool
    ) -> None:
        super().__init__(identity)
        self.clock = DaemonClock(self.stream, self.source, self._session, corrects)
        self._home = self._endpoint = address.endpoint(endpoint)  # A cluster's coordinator sends it on.
        self._topic = identity.stream.encode()
        self._curve = curve
        with needing_descriptors():
            self._context = zmq.Context()
        self._hurried, self._answered_at = -1, time.monotonic()
        self._patience = deadline.after(_FIRST_PATIENCE)
        self._poller: zmq.Poller | None = None
        self._shaken = self._spurned = False
        self._due = 0.0  # With a socket, when to give up on it. Without, when to open one.
        self._dial()

    def first_patience(self) -> float:
        return self._patience

    def trouble(self) -> str:
        if not self._spurned:
            return super().trouble()
        advice = "is server_key its key?" if self._curve else "has it a key? Then give key and server_key."
        return f"It hangs up during the handshake. Is that a daemon's --listen socket, and {advice}"

    def hurry(self, everything: bool) -> None:
        if self.lane and everything and self._hurried != self.seq:  # The daemon tells of room unasked.
            self._hurried = self.seq
            self._send(encode(Hurry()), [])

    def close(self) -> None:
        self.clock.close()
        self.tell_of_drops()
        if self.lane:
            self._send(encode(Goodbye()), [])
        linger, self.lane = _LINGER_MS if self.lane else 0, None
        self._hang_up(linger)
        self._context.destroy(0)

    def __str__(self) -> str:
        return f"the daemon at {self._endpoint}"

    def _listen(self, until: float) -> None:
        wait = deadline.left(min(until, self._due))
        if not self._poller:
            time.sleep(wait)
            return self._dial() if deadline.passed(self._due) else None
        ready = dict(self._poller.poll(int(wait * 1000 + 0.999)))
        try:
            if ready:
                self._read(self._events in ready)
            elif deadline.passed(self._due):
                self._break()
        except Error:
            self._break()
            raise

    def _read(self, events: bool) -> None:
        with contextlib.suppress(zmq.Again):
            while self._poller:
                self._handle(msgpack.unpackb(self._socket.recv(zmq.NOBLOCK)))
        while events and self._poller and self._events.poll(0):
            event = recv_monitor_message(self._events)
            if event["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._shaken = True
            elif event["event"] == zmq.EVENT_DISCONNECTED:
                self._spurned = not self._shaken
                self._break()
            elif event["value"] == 400:
                raise ConfigError(f"{self} doesn't allow this producer's key. Add its .key file to the daemon's allow.")

    def _dial(self) -> None:
        with needing_descriptors():
            self._socket = socket = self._context.socket(zmq.DEALER)
            self._events = socket.get_monitor_socket(_WATCHED, f"inproc://{time.monotonic_ns()}")
        socket.sndhwm = 0  # The lane is the bound.
        _prepare(socket, self._endpoint, self._curve)
        poller = zmq.Poller()
        poller.register(socket, zmq.POLLIN)
        poller.register(self._events, zmq.POLLIN)
        self._poller, self._shaken, self._due = poller, False, deadline.after(_SILENCE)
        try:
            socket.connect(self._endpoint)
        except zmq.ZMQError as error:
            self._hang_up()
            raise ConfigError(f"can't connect to {quoted(self._endpoint)}: {error.strerror}.") from error
        hello = self._hello()
        hello.protocol, hello.answers = messages.ZMQ_PROTOCOL, True
        self._send(encode(hello), [])

    def _break(self, daemon_lives: bool = False) -> None:
        self._due = deadline.after(0 if self.lane else _REDIAL)
        if self.lane:
            self._lost(daemon_lives)
        self._hang_up()
        self._endpoint = self._home

    def repair(self) -> None:
        super().repair()
        self._due, self._endpoint = 0.0, self._home
        # Before Python 3.13, Ctrl-C inside `is_alive` marks a running thread as ended. pyzmq would then forget the
        # buffers that libzmq is sending, and fail to start another collector at every send.
        if (collector := garbage.gc.thread) and collector in threading.enumerate() and not collector.is_alive():
            collector.is_alive = lambda: collector in threading.enumerate()  # type: ignore[method-assign]

    def descriptor(self) -> int | None:
        if self._poller and int(self._socket.get(zmq.EVENTS)) & zmq.POLLIN:
            self.inbox.ring()  # The descriptor signals only a change.
        return int(self._socket.get(zmq.FD)) if self._poller else None

    def _tell_received(self, cost: int) -> None:
        self._send(encode(Received(cost)), [])

    def _skip_to(self, seq: int) -> None:
        self._send(encode(Hurry(seq)), [])

    def _hang_up(self, linger: int = 0) -> None:
        polling, self._poller = self._poller, None
        if polling:
            self._socket.disable_monitor()
            self._events.close(0)
            self._socket.close(linger)

    def _announce(self, chunk: Chunk, flag: int) -> bool:
        assert self.check
        if not chunk.count:
            return self._send(encode(EndAt(chunk.label.seq or 0)), [])
        fields = header.encode(self.check, chunk, with_info=(new_info := self._is_new(chunk.label.info)))
        payloads = [chunk.data] if type(chunk) is Encoded else chunk.arrays
        if (sent := self._send(encode({"op": "frames", **fields}), payloads)) and new_info:
            self._info_sent = chunk.label.info or NO_INFO
        return sent

    def _send(self, packed_header: bytes, arrays: list[Any]) -> bool:
        send, last = self._socket.send, len(arrays) - 1
        try:
            send(self._topic, _MORE_NOW)
        except zmq.Again:  # libzmq has given up on the peer, and an event says so.
            return False
        send(packed_header, _MORE if arrays else 0)
        for index, array in enumerate(arrays):
            send(array, 0 if index == last else _MORE, copy=False)
        if self.inbox.is_awaited:
            self.descriptor()  # Sending may have taken the signal that another thread waits for.
        return True

    def _handle(self, reply: Any) -> None:
        self._heard_at = now = time.monotonic()
        self._due = now + _SILENCE
        if isinstance(reply, list) and reply[:1] == ["answer"]:
            self.inbox.add(messages.parsed(reply, Answer, "a reply"))
        elif isinstance(reply, list):
            if now > self._answered_at + _ANSWER:
                self._answered_at = now
                self._send(encode(Hurry()), [])
            self._acknowledged(Progress(*reply[: len(Progress._fields)]))
        elif reply == messages.UNKNOWN:
            self._break(daemon_lives=True)
        elif "goto" in reply:
            self._hang_up()
            self._endpoint = address.endpoint(messages.parsed(reply, Goto, "a redirection").goto)
            self._dial()
        else:
            messages.raise_if_refusal(reply)
            welcome = messages.parsed(reply, Welcome, "a welcome")
            if welcome.version != messages.UNNAMED_VERSION:
                self.clock.follow(functools.partial(_connected, self._endpoint, self._curve))
            blocks = lane_blocks(check := self._welcomed(welcome), welcome.depth)
            own = Area([block.mirror for block in blocks], 0, [block.fd for block in blocks], blocks)
            self._spurned, self._hurried, self.lane = False, -1, Lane(check, welcome.depth, own)


def _prepare(socket: zmq.Socket[bytes], endpoint: str, curve: tuple[keys.KeyPair, bytes] | None) -> None:
    socket.ipv6 = "[" in endpoint
    if curve:
        keys.present(socket, *curve)


def _connected(
    endpoint: str, curve: tuple[keys.KeyPair, bytes] | None, context: zmq.Context[zmq.Socket[bytes]]
) -> zmq.Socket[bytes]:
    _prepare(socket := context.socket(zmq.DEALER), endpoint, curve)
    socket.connect(endpoint)
    return socket
