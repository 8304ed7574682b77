"""Copies a stream's input once, for its history and for recorders."""

import contextlib
import functools
import socket
import threading
import time

import numpy as np

from ringbatch.daemon.config import StreamSettings
from ringbatch.daemon.history import DEFAULT_BYTES, History, Kept, span_of
from ringbatch.daemon.input_peer import InputPeer
from ringbatch.errors import ResourceError
from ringbatch.frames.arrays import Array, dtype_name
from ringbatch.frames.chunk import Chunk
from ringbatch.frames.copying import copy_past_cache
from ringbatch.frames.packet import VIDEO_ENCODINGS, Packet
from ringbatch.ingest.queue import SMALL_BYTES, IngestQueue
from ringbatch.protocol.input_messages import InputWelcome, ReadInput
from ringbatch.runtime.graph_capture import relaxed_if_torch_uses_cuda
from ringbatch.transform.conversion import table_of
from ringbatch.transform.packets import decoding_spec

# Each has a thread, and may keep as much memory alive again as the history has.
MAX_RECORDERS = 8
# About what Python's heap spends on keeping a chunk or a packet, and on each of a chunk's arrays.
_ITEM_BYTES = 400
_ARRAY_BYTES = 200
# Input is noted just before the ring takes its frame.
_NOTED_BEFORE = 0.005
# Without a history, video is kept for so many seconds and back to a key frame, so that a recording can begin at once.
_RECENT_VIDEO = 1.0


class InputLog:
    def __init__(self, queue: IngestQueue, settings: StreamSettings) -> None:
        self._queue, self._spec, self._fields = queue, settings.spec, len(settings.spec.fields)
        self.history: History | None = None
        self._peers: set[InputPeer] = set()
        self._recent_video = History()
        self._recent_video.resize(_RECENT_VIDEO, DEFAULT_BYTES, 0)
        self.compressed = False  # Whether a packet has ever come.
        self.bytes = self.frames = 0  # These count pictures that came as packets, or to be converted.
        self.change(settings)

    def change(self, settings: StreamSettings) -> None:
        if settings.spec != self._spec:  # A recording has one recipe.
            self._spec = settings.spec
            self.finish()
        if settings.history:
            self.history = self.history or History()
            self.history.resize(settings.history, settings.history_bytes or DEFAULT_BYTES, time.monotonic_ns())
        else:
            self._clear_history()
        self._listen()

    def send_to(self, connection: socket.socket, request: ReadInput) -> None:
        """Hands a recorder's socket to a thread, which closes it."""
        if len(self._peers) >= MAX_RECORDERS:
            raise ResourceError(f"the stream has {MAX_RECORDERS} recorders of its input already, which is the limit.")
        history, window, now = self.history, self._queue.stream.ledger.window, time.monotonic_ns()
        if (since := request.since) is None:
            since = int((window.arrival(window.tail) - _NOTED_BEFORE) * 1e9) if window.head > window.tail else now
        snapshot = history.snapshot() if history else self._recent_video.snapshot() if request.leads_in else {}
        past, packets_only = span_of(snapshot, since, request.follow), request.packets_only and not history
        peer = InputPeer(connection, self._spec, past, set(snapshot), request, packets_only)
        whole_since, capped = (history.whole_since(now), history.is_capped(now)) if history else (now, False)
        about = str(self._spec), table_of(self._spec, whole=True), whole_since, capped, self.compressed, self._queue.id
        peer.start(InputWelcome(*about), lambda: self._queue.loop.post(functools.partial(self._leave, peer)))
        self._peers.add(peer)
        self._listen()

    def finish(self) -> None:
        """No more input comes. Recorders still get what is waiting for them."""
        while self._peers:
            self._peers.pop().finish()

    def close(self) -> None:
        self.finish()
        self._clear_history()
        self._recent_video.clear()

    def _clear_history(self) -> None:
        history, self.history = self.history, None
        if history:
            with contextlib.suppress(RuntimeError):  # With no thread to spare, the loop frees it.
                threading.Thread(target=history.clear, name="ringbatch history", daemon=True).start()

    def _leave(self, peer: InputPeer) -> None:
        self._peers.discard(peer)
        peer.close()
        self._listen()

    def _listen(self) -> None:
        taps = [tap for tap in self._queue.taps if tap != self._take]
        looks_out = decoding_spec(self._queue.check.spec)
        self._queue.keeps_input = bool(self.history or self._peers)
        self._queue.taps = [*taps, self._take] if self._queue.keeps_input or looks_out else taps

    def _take(self, item: Chunk | Packet) -> None:
        if isinstance(item, Packet):
            self.compressed, self.bytes, self.frames = True, self.bytes + len(item.data), self.frames + item.shown
            if item.encoding in VIDEO_ENCODINGS:
                self._recent_video.add(Kept(time.monotonic_ns(), _ITEM_BYTES + len(item.data), item))
        elif item.transform and isinstance(images := item.arrays[0], list):
            self.bytes, self.frames = self.bytes + images[0].nbytes, self.frames + 1
        peers = [peer for peer in self._peers if peer.wants(item)] if self._peers else ()
        if not peers and not self.history:
            return
        label = item.label
        size = _ITEM_BYTES + len(label.meta or b"") + (0 if isinstance(label.stamps, int) else len(label.stamps))
        if isinstance(item, Packet):
            size += len(item.data)
        else:
            try:  # Arrays beyond the spec's are room for originals.
                copies = [_copy(array) for array in item.arrays[: self._fields]]
            except (MemoryError, RuntimeError) as error:
                for peer in peers:
                    peer.miss(item)
                return self._queue.refusals.add(ResourceError(f"can't keep {item.count} frames of input: {error!r}"))
            for copy in copies:
                size += copy.nbytes + _ARRAY_BYTES
            item = Chunk(item.count, copies, item.bounds[: self._fields], label, item.transform)
        kept = Kept(time.monotonic_ns(), size, item)
        if self.history:
            self.history.add(kept)
        for peer in peers:
            peer.offer(kept, self._room())

    def _room(self) -> int:
        """A "block" stream waits for a recorder's consumer, which is then at most the ring's frames behind."""
        window, blocks = self._queue.stream.ledger.window, self._queue.stream.settings.overflow == "block"
        return max(window.capacity, window.head - window.tail) * sum(self._queue.check.sent_bytes) * blocks


def _copy(array: Array) -> Array:
    """In host memory. A field that is converted has a list of one image, which becomes that image."""
    if type(array) is np.ndarray and array.nbytes <= SMALL_BYTES:
        return array.copy()
    if isinstance(array, list):
        image = array[0]
        return image.with_planes([_copy(plane) for plane in image.planes])
    if not isinstance(array, np.ndarray):
        with relaxed_if_torch_uses_cuda():
            copy_past_cache(copy := np.empty(array.shape, dtype_name(array)), array)
        return copy
    copy_past_cache(copy := np.empty(array.shape, array.dtype), array)
    return copy
