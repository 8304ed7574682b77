"""An input's socket, read and decoded on a thread of its own, so that it holds up no other."""

import contextlib
import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import zmq
from zmq.utils.monitor import recv_monitor_message

from ringbatch.errors import Error, FrameError, ResourceError, import_extra
from ringbatch.frames import labels
from ringbatch.frames.chunk import Chunk
from ringbatch.frames.packet import PACKETS_IN_FLIGHT, Encoded
from ringbatch.ingest import formats
from ringbatch.ingest.feed import plain_check
from ringbatch.ingest.inputs import Input
from ringbatch.ingest.lerobot import LeRobotReader
from ringbatch.ingest.queue import IngestQueue, find
from ringbatch.ingest.refusals import Refusals
from ringbatch.ingest.sender import Sender
from ringbatch.ingest.zmq_auth import REVOKED, ZmqAuth
from ringbatch.ingest.zmq_input import largest_frame, receive, stream_name
from ringbatch.protocol import header, keys
from ringbatch.protocol.credit import messages_in_flight

_SOCKETS = {"sub": (zmq.SUB, "PUB"), "pull": (zmq.PULL, "PUSH"), "rep": (zmq.REP, "REQ")}
# Seconds between attempts to connect to a peer that fails the handshake: the first pause, and the longest.
_PAUSES = 0.1, 5.0


class _Outlet(Sender):
    """Carries chunks from a subscriber's thread to one queue, a bounded number of frames at a time."""

    def __init__(self, queue: IngestQueue) -> None:
        super().__init__()
        self._queue = queue
        self._room = threading.Condition()
        self._posted = 0  # Frames that have left the thread, and are not yet settled.
        self._closed = False

    def put(self, chunk: Chunk, session: str | None, waits: bool) -> None:
        queue = self._queue
        with self._room:
            depth = max(queue.depth, PACKETS_IN_FLIGHT) if isinstance(chunk, Encoded) else queue.depth
            if waits:
                self._room.wait_for(lambda: self._posted < depth or self._closed)
            fits = waits or self._posted < depth + messages_in_flight(sum(queue.check.sent_bytes))
            self._posted += chunk.count * fits
        queue.loop.post(functools.partial(self._add if fits else self._drop, chunk, session))

    def settled(self, piece: Chunk, failed: bool) -> None:
        self._free(piece.count)

    def hang_up(self) -> None:
        with self._room:
            self._closed = True
            self._room.notify()

    def _add(self, chunk: Chunk, session: str | None) -> None:
        queue, label = self._queue, chunk.label
        if queue.life.is_removed:
            self._count_as_gap(chunk, session)
        else:
            self._free(chunk.count - queue.add(self, chunk, queue.tracker.session(label.source, session, label.seq)))
            queue.wake()

    def _count_as_gap(self, chunk: Chunk, session: str | None) -> None:
        tracker, label = self._queue.tracker, chunk.label
        tracker.lose(label.source, tracker.fresh(chunk, tracker.session(label.source, session, label.seq)).count)

    def _drop(self, chunk: Chunk, session: str | None) -> None:
        self._count_as_gap(chunk, session)
        self._queue.refusals.add(ResourceError("the ring is full, and its input goes on for the streams beside it."))

    def _free(self, count: int) -> None:
        if count:
            with self._room:
                self._posted -= count
                self._room.notify()


_Route: TypeAlias = tuple[IngestQueue, _Outlet]
_Delivery: TypeAlias = tuple[_Route, Callable[[Any], Chunk]]


class Subscriber:
    def __init__(self, auth: ZmqAuth, settings: Input, queues: Mapping[str, IngestQueue]) -> None:
        if settings.format == "image":
            import_extra("PIL.Image", "sensors")
        self.auth, self._settings = auth, settings
        self._outlets: dict[IngestQueue, _Outlet] = {}
        self._lerobot = LeRobotReader()
        self.serve(queues)
        self._socket = socket = auth.socket(_SOCKETS[settings.socket][0])
        socket.rcvhwm = messages_in_flight(largest_frame(queues))
        if settings.socket == "sub":
            for topic in settings.topics or [""]:
                socket.subscribe(topic)
        if settings.curve:
            keys.present(socket, *settings.curve)
        watched = zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED
        self._events = None if settings.binds else socket.get_monitor_socket(watched)
        self._shaken, self._pause = False, _PAUSES[0]
        self.endpoint = auth.open(socket, settings.endpoint, largest_frame(queues), settings.binds)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="ringbatch input", daemon=True)
        self._thread.start()

    def serve(self, queues: Mapping[str, IngestQueue], settings: Input | None = None) -> None:
        self._settings = settings or self._settings
        old, outlets = self._outlets, {queue: self._outlets.get(queue) or _Outlet(queue) for queue in queues.values()}
        self._routes = {name: (queue, outlets[queue]) for name, queue in queues.items()}
        self._outlets = outlets
        for queue in old.keys() - outlets.keys():
            old[queue].hang_up()

    def close(self) -> None:
        self._closing.set()
        for outlet in self._outlets.values():
            outlet.hang_up()
        self.auth.close(in_use_by_a_thread=True)
        self._thread.join()

    def _run(self) -> None:
        poller = zmq.Poller()
        socket, events = self._socket, self._events
        with socket, events or contextlib.nullcontext(), contextlib.suppress(zmq.ContextTerminated):
            for watched in filter(None, (socket, events)):
                poller.register(watched, zmq.POLLIN)
            while not self._closing.is_set():
                if socket in dict(poller.poll()):
                    if parts := receive(socket):
                        self._take(parts)
                elif events:
                    self._follow(recv_monitor_message(events)["event"])

    def _follow(self, event: int) -> None:
        """It connects again by itself, since libzmq doesn't after cutting off a message that is too long."""
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._shaken, self._pause = True, _PAUSES[0]
            return
        with contextlib.suppress(zmq.ZMQError):
            self._socket.disconnect(self.endpoint)
        if not self._shaken:
            peer, keyed = _SOCKETS[self._settings.socket][1], self._settings.curve
            advice = "is server_key its key, and does it allow key" if keyed else "does it need key and server_key"
            cause = f"{self.endpoint} hangs up during the handshake. Is it a {peer} socket, and {advice}?"
            self._refuse(lambda refusals: refusals.add(ResourceError(cause)))
            self._pause = min(2 * self._pause, _PAUSES[1])
        self._shaken = False
        self._closing.wait(self._pause)
        self._socket.connect(self.endpoint)

    def _take(self, parts: list[Any]) -> None:
        routes, chunks = self._routes, []
        errors: list[Exception] = []
        try:
            if self.auth.is_revoked(parts[-1]):
                raise ResourceError(REVOKED)
            deliveries, session = self._decode(parts, routes)
        except Exception as error:
            self._refuse(functools.partial(Refusals.add_any, error=error))
            deliveries, errors = [], [error]
        for (queue, outlet), make_chunk in deliveries:
            try:
                if (chunk := make_chunk(plain_check(queue))).count:
                    if latency := round(self._settings.latency * 1e9):
                        chunk.label.stamps = labels.earlier(chunk.label.stamps, latency)
                    chunks.append((queue, outlet, chunk))
            except Exception as error:
                queue.refusals.add_any(error)
                errors.append(error)
        if self._settings.socket == "rep":  # A REQ sender hangs without an answer, even after a refusal.
            self._socket.send(str(errors[0]).encode(errors="replace") if errors else b"OK")
        # A publisher drops what isn't read. So waiting for one stream would only lose the frames of the others too.
        shared = self._settings.socket == "sub" and any(_never_waits(queue) for queue, _ in routes.values())
        for queue, outlet, chunk in chunks:
            outlet.put(chunk, session, waits=_never_waits(queue) or not shared)

    def _decode(self, parts: list[Any], routes: dict[str, _Route]) -> tuple[list[_Delivery], str | None]:
        """Each stream that gets a part of the message, with how to make its chunk of that, and the session."""
        settings, views, targets = self._settings, [part.buffer for part in parts], list(routes.values())
        try:
            if settings.format == "ringbatch":
                name, fields = stream_name(parts), header.unpack(parts[1].bytes)
                make_chunk = functools.partial(header.decode, header=fields, payloads=parts[2:])
                targets = targets if settings.streams else [find(routes, name)]
                return [(target, make_chunk) for target in targets], header.session(fields)
            if settings.format == "lerobot":
                has_topic = len(views) > 1 and b"_cams" not in bytes(views[0])
                topic, views = self._split_topic(views, len(views) - has_topic)
                return [
                    (route, part.chunk_for)
                    for part in self._lerobot.read(views, topic or settings.source, settings.camera_prefix)
                    for name, route in routes.items()
                    if part.is_state == (name == settings.state)
                ], None
            topic, views = self._split_topic(views, formats.FORMATS[settings.format].parts)
            wanted = formats.Wanted(settings.raw, [queue.check for queue, _ in targets])
            decoded = formats.FORMATS[settings.format].decode(views, wanted)
        except Error:
            for view in views[:3]:  # Only now, since raw bytes can look like anything.
                formats.refuse_pickle(view)
            raise
        make_chunk = functools.partial(formats.chunk_of, decoded, topic or settings.source)
        return [(target, make_chunk) for target in targets], None

    def _split_topic(self, parts: list[memoryview], wanted: int) -> tuple[str, list[memoryview]]:
        """A topic is a part of its own, or else the start of the first."""
        name = self._settings.format
        if len(parts) == wanted + 1:
            return str(parts[0][:256], "utf-8", "replace"), parts[1:]
        if len(parts) != wanted:
            raise FrameError(f'format "{name}" has {wanted} parts after any topic, but {len(parts)} came.')
        for topic in sorted(self._settings.topics, key=len, reverse=True):
            if parts[0][: (length := len(topic.encode()))] == topic.encode():
                return topic.strip(), [parts[0][length:], *parts[1:]]
        return "", parts

    def _refuse(self, add: Callable[[Refusals], None]) -> None:
        for refusals in [queue.refusals for queue in self._outlets] if self._settings.streams else [self.auth.refusals]:
            add(refusals)


def _never_waits(queue: IngestQueue) -> bool:
    return queue.stream.settings.overflow == "overwrite"
