"""An input's socket, read and decoded on a thread of its own, so that it holds up no other."""

import contextlib
import functools
import threading
from typing import Any

import zmq

from ringbatch.daemon.served_stream import ServedStream, find
from ringbatch.errors import Error, FrameError, import_extra
from ringbatch.files.picture import as_declared
from ringbatch.frames import labels
from ringbatch.frames.arrays import as_array
from ringbatch.frames.check import Offer
from ringbatch.frames.chunk import Chunk, Label
from ringbatch.ingest.access import Access
from ringbatch.ingest.formats import FORMATS, Decoded, refuse_pickle
from ringbatch.ingest.inputs import Input
from ringbatch.ingest.loop import Loop
from ringbatch.ingest.queue import Inbox
from ringbatch.ingest.refusals import Refusals
from ringbatch.ingest.zmq_auth import ZmqAuth
from ringbatch.ingest.zmq_input import stream_name
from ringbatch.protocol import header, keys
from ringbatch.protocol.credit import messages_in_flight

_SOCKETS = {"sub": zmq.SUB, "pull": zmq.PULL, "rep": zmq.REP}


class _Outlet:
    """Carries chunks from a listener's thread to one ring, a bounded number of frames at a time."""

    def __init__(self, hosted: ServedStream, loop: Loop) -> None:
        self._loop, self._depth, self._tally = loop, hosted.depth, hosted.tally
        self._inbox = Inbox(hosted, self._published, self._pump)
        self._room = threading.Condition()
        self._in_flight = 0
        self._closed = False

    def put(self, chunk: Chunk) -> None:
        with self._room:
            self._room.wait_for(lambda: self._in_flight < self._depth or self._closed)
            self._in_flight += chunk.count
        self._loop.post(functools.partial(self._add, chunk))

    def close(self) -> None:
        with self._room:
            self._closed = True
            self._room.notify()

    def _add(self, chunk: Chunk) -> None:
        if (fresh := self._tally.fresh(chunk)).count:
            self._inbox.chunks.append(fresh)
            self._loop.soon(self._pump)
        if fresh.count < chunk.count:
            self._free(chunk.count - fresh.count)

    def _pump(self) -> None:
        if self._inbox.chunks and self._inbox.write() and self._inbox.chunks:
            self._loop.soon(self._pump)

    def _published(self, piece: Chunk) -> None:
        self._free(piece.count)

    def _free(self, count: int) -> None:
        with self._room:
            self._in_flight -= count
            self._room.notify()


class Listener:
    def __init__(
        self, settings: Input, loop: Loop, access: Access, streams: dict[str, ServedStream], refusals: Refusals
    ) -> None:
        if settings.format == "image":
            import_extra("PIL.Image", "sensors")
        self._settings, self._streams = settings, streams
        self._targets = [streams[name] for name in settings.streams]
        self._refusals = [hosted.refusals for hosted in self._targets] or [refusals]
        self._outlets = {hosted: _Outlet(hosted, loop) for hosted in self._targets or streams.values()}
        self._guard = guard = ZmqAuth(loop, access, refusals)  # With a context of its own, whose end stops the thread.
        self._socket = socket = guard.context.socket(_SOCKETS[settings.socket])
        socket.linger = 0
        socket.rcvhwm = min(messages_in_flight(hosted.gate.spec) for hosted in self._outlets)
        if settings.socket == "sub":
            for topic in settings.topics or [""]:
                socket.subscribe(topic)
        if settings.curve:
            keys.present(socket, *settings.curve)
        self._breaks = None if settings.binds else socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        largest = max(hosted.gate.spec.sent_bytes for hosted in self._outlets)
        try:
            self.endpoint = guard.open(socket, settings.endpoint, largest, settings.binds)
        except Error:
            guard.close()
            guard.context.destroy(0)
            raise
        self._thread = threading.Thread(target=self._run, name="ringbatch input", daemon=True)
        self._thread.start()

    def close(self) -> None:
        for outlet in self._outlets.values():
            outlet.close()
        self._guard.close()
        self._guard.context.term()
        self._thread.join()

    def _run(self) -> None:
        try:
            self._read()
        except Exception as failure:  # The daemon fails with it, rather than run on with a deaf input.
            self._guard.loop.post(functools.partial(_raise, failure))

    def _read(self) -> None:
        poller = zmq.Poller()
        socket, breaks = self._socket, self._breaks
        with socket, breaks or contextlib.nullcontext(), contextlib.suppress(zmq.ContextTerminated):
            for watched in filter(None, (socket, breaks)):
                poller.register(watched, zmq.POLLIN)
            while True:
                if socket in dict(poller.poll()):
                    chunks, errors = self._admit(socket.recv_multipart(copy=False))
                    if self._settings.socket == "rep":  # A REQ sender hangs without an answer, even after a refusal.
                        socket.send(str(errors[0]).encode() if errors else b"OK")
                    for hosted, chunk in chunks:
                        self._outlets[hosted].put(chunk)
                elif breaks:  # After cutting off a message that is too long, libzmq doesn't reconnect.
                    breaks.recv_multipart()
                    with contextlib.suppress(zmq.ZMQError):
                        socket.disconnect(self.endpoint)
                    socket.connect(self.endpoint)

    def _admit(self, parts: list[Any]) -> tuple[list[tuple[ServedStream, Chunk]], list[Error]]:
        chunks = []
        errors: list[Error] = []
        try:
            targets, admit = self._decode(parts)
        except Error as error:
            for refusals in self._refusals:
                refusals.add(error)
            return [], [error]
        for hosted in targets:
            try:
                if (chunk := admit(hosted)).count:
                    chunks.append((hosted, chunk))
            except Error as error:
                hosted.refusals.add(error)
                errors.append(error)
        return chunks, errors

    def _decode(self, parts: list[Any]) -> tuple[list[ServedStream], "functools.partial[Chunk]"]:
        """The streams that a message is for, and how to make each one's chunk of it."""
        settings, views = self._settings, [part.buffer for part in parts]
        try:
            if settings.format == "ringbatch":
                name = stream_name(parts)
                fields = header.unpack(parts[1].bytes)
                return self._targets or [find(self._streams, name)], functools.partial(_own_chunk, fields, parts[2:])
            topic, views = self._split_topic(views)
            decoded = FORMATS[settings.format].decode(views, settings.raw)
        except Error:
            for view in views[:3]:  # Only now, since raw bytes can look like anything.
                refuse_pickle(view)
            raise
        source = labels.source(topic or settings.source if decoded.source is None else str(decoded.source))
        return self._targets, functools.partial(_foreign_chunk, decoded, Label(source, None, labels.stamp(None), None))

    def _split_topic(self, parts: list[memoryview]) -> tuple[str, list[memoryview]]:
        """A topic is a part of its own, or else the start of the first."""
        name, wanted = self._settings.format, FORMATS[self._settings.format].parts
        if len(parts) == wanted + 1:
            return str(parts[0][:256], "utf-8", "replace"), parts[1:]
        if len(parts) != wanted:
            raise FrameError(f'format "{name}" has {wanted} parts after any topic, but {len(parts)} came.')
        for topic in sorted(self._settings.topics, key=len, reverse=True):
            if parts[0][: (length := len(topic.encode()))] == topic.encode():
                return topic.strip(), [parts[0][length:], *parts[1:]]
        return "", parts


def _raise(failure: Exception) -> None:
    raise failure


def _own_chunk(fields: dict[Any, Any], payloads: list[Any], hosted: ServedStream) -> Chunk:
    return header.decode(hosted.gate, fields, payloads)


def _foreign_chunk(decoded: Decoded, label: Label, hosted: ServedStream) -> Chunk:
    spec, array = hosted.gate.spec, decoded.array
    if len(spec.fields) > 1:
        raise hosted.gate.refusal(label.source, "one array. Only ringbatch's own format has several fields.")
    if decoded.from_image and spec.convert:
        array = as_declared(array, spec.convert)
    return hosted.gate.admit([Offer(*as_array(array, spec.fields[0]))], label)
