"""A producer anywhere: frames go over ZeroMQ to a daemon's `--listen` socket, straight from a private lane."""

import contextlib
import time
from typing import Any

import msgpack
import zmq

from ringbatch import deadline
from ringbatch.errors import ConfigError, Error, quoted
from ringbatch.frames.chunk import Chunk, Label
from ringbatch.producer.link import Link
from ringbatch.wire import address, header
from ringbatch.wire.channel import PROTOCOL, raise_if_refusal
from ringbatch.wire.lane import Lane, lane_blocks

# ZeroMQ hides a broken connection, so a producer that has waited this long asks whether it is still known.
_PING = 0.5
_LINGER_MS = 1000
_MORE = int(zmq.SNDMORE)  # Plain numbers, since arithmetic on flags is slow.
_MORE_NOW = int(zmq.SNDMORE | zmq.NOBLOCK)


class ZmqLink(Link):
    def __init__(self, endpoint: str, stream: str, source: str) -> None:
        super().__init__(stream, source)
        self._endpoint = address.endpoint(endpoint)
        self._topic = stream.encode()
        self._context = zmq.Context()
        self._patience = deadline.after(_PING)
        self._dial()

    def first_patience(self) -> float:
        return self._patience

    def send(self, chunk: Chunk, start: int) -> int:
        if deadline.passed(self._next_ping):  # Else a slow sensor would hear of a new daemon only with a full lane.
            self.pump(0.0)
        return super().send(chunk, start)

    def pump(self, until: float) -> None:
        if not self._socket.poll(int(deadline.left(min(until, self._next_ping)) * 1000 + 0.999)):
            if deadline.passed(self._next_ping):
                self.hurry()
            return
        with contextlib.suppress(zmq.Again):
            while True:
                self._handle(msgpack.unpackb(self._socket.recv(zmq.NOBLOCK)))

    def end(self) -> bool:
        return bool(self.lane) and self._send(msgpack.packb({"op": "end"}), [])

    def hurry(self) -> None:
        self._next_ping = time.monotonic() + _PING
        self._send(msgpack.packb({"op": "ping"}), [])

    def close(self) -> None:
        if self.lane:
            with contextlib.suppress(zmq.Again):
                self._socket.send_multipart([self._topic, msgpack.packb({"op": "leave"})], zmq.NOBLOCK)
        self._context.destroy(_LINGER_MS if self.lane else 0)
        self.lane = None

    def __str__(self) -> str:
        return f"the daemon at {self._endpoint}"

    def _dial(self) -> None:
        self._socket = self._context.socket(zmq.DEALER)
        self._socket.sndhwm = 0  # The lane is the bound.
        self._socket.linger = 0
        self._socket.ipv6 = "[" in self._endpoint
        try:
            self._socket.connect(self._endpoint)
        except zmq.ZMQError as error:
            raise ConfigError(f"can't connect to {quoted(self._endpoint)}: {error.strerror}.") from error
        self._send(msgpack.packb({"protocol": PROTOCOL, **self._hello()}), [])
        self._next_ping = time.monotonic() + _PING

    def _redial(self) -> None:
        """A new socket, so that nothing queued for the old connection reaches the new one."""
        self._socket.close()
        self._dial()

    def _announce(self, chunk: Chunk, arrays: list[Any]) -> bool:
        assert self.gate
        label = Label(self.source, self.seq, chunk.label.stamps, chunk.label.meta)
        return self._send(header.encode(self.gate.spec, Chunk(chunk.count, arrays, chunk.bounds, label)), arrays)

    def _send(self, packed_header: bytes, arrays: list[Any]) -> bool:
        send, last = self._socket.send, len(arrays) - 1
        try:
            send(self._topic, _MORE_NOW)
        except zmq.Again:  # libzmq has given up on a peer of the wrong kind.
            raise ConfigError(f"{self._endpoint} is not a daemon's --listen socket.") from None
        send(packed_header, _MORE if arrays else 0)
        for index, array in enumerate(arrays):
            send(array, 0 if index == last else _MORE, copy=False)
        return True

    def _handle(self, reply: Any) -> None:
        self._next_ping = time.monotonic() + _PING
        if isinstance(reply, list):
            self.received, self.published = reply
            return
        if reply == "unknown":
            if self.lane:
                self._lost()
            return self._redial()
        try:
            raise_if_refusal(reply)
            spec, depth = self._welcomed(reply), reply["depth"]
        except Error:
            if self.lane:
                self._lost()
            self._redial()
            raise
        self.lane = Lane(spec, depth, [block.mirror for block in lane_blocks(spec, depth)])
