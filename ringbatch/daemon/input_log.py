"""Copies a stream's input once, for its history and for recorders."""

import functools
import threading
import time

import numpy as np

from ringbatch.daemon.history import History, Kept
from ringbatch.daemon.input_peer import InputPeer, Stretch
from ringbatch.errors import ResourceError
from ringbatch.frames.arrays import Array, dtype_name
from ringbatch.frames.chunk import Chunk
from ringbatch.frames.copying import copy_past_cache
from ringbatch.frames.packet import Packet
from ringbatch.graph_capture import relaxed_if_torch_uses_cuda
from ringbatch.ingest.queue import SMALL_BYTES, IngestQueue
from ringbatch.transform.decoding.target import decoding_spec
from ringbatch.transform.image import Image

# Each has a thread, and may keep as much memory alive again as the history has.
MAX_RECORDERS = 8
# About what Python's heap spends on keeping a chunk or a packet, and on each of a chunk's arrays.
_ITEM_BYTES = 400
_ARRAY_BYTES = 200


class InputLog:
    def __init__(self, queue: IngestQueue, history: History | None) -> None:
        self.history = history
        self._queue, self._fields = queue, len(queue.check.spec.fields)
        self._peers: dict[InputPeer, Stretch] = {}
        self.compressed = False  # Whether a packet has ever come. Until then, a stream that could take one looks out.
        self._listen()

    def check_room(self) -> None:
        if len(self._peers) >= MAX_RECORDERS:
            raise ResourceError(f"the stream has {MAX_RECORDERS} recorders of its input already, which is the limit.")

    def join(self, peer: InputPeer) -> None:
        settings = self._queue.stream.settings
        # A "block" stream waits for the recorder's consumer, which is then at most each of its rings behind.
        room = settings.capacity * sum(self._queue.check.sent_bytes) * (settings.overflow == "block")
        stretch = self._peers[peer] = Stretch(room, not peer.stretches, functools.partial(self._leave, peer))
        peer.stretches.append(stretch)
        self._listen()

    def follow(self, old: "InputLog") -> None:
        """The recorders of a ring that this one replaces go on here, so a reload leaves no hole in their input."""
        for peer in old._peers:
            self.join(peer)

    def finish(self) -> None:
        """No more input comes. Recorders still get what is waiting for them."""
        while self._peers:
            self._peers.popitem()[1].close()

    def close(self) -> None:
        self.finish()
        history, self.history = self.history, None
        if history:
            threading.Thread(target=history.clear, name="ringbatch history", daemon=True).start()

    def _leave(self, peer: InputPeer) -> None:
        del self._peers[peer]
        self._listen()

    def _listen(self) -> None:
        taps = [tap for tap in self._queue.taps if tap != self._take]
        looks_out = not self.compressed and decoding_spec(self._queue.check.spec)
        self._queue.keeps_input = bool(self.history or self._peers)
        self._queue.taps = [*taps, self._take] if self._queue.keeps_input or looks_out else taps

    def _take(self, item: Chunk | Packet) -> None:
        if type(item) is Packet and not self.compressed:
            self.compressed = True
            self._listen()
        peers = [peer for peer in self._peers if peer.wants(item)] if self._peers else ()
        if type(item) is Packet and item.repeated:
            peers = [peer for peer in peers if self._peers[peer].is_first]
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
                return self._queue.refusals.add(ResourceError(f"can't keep {item.count} frames of input: {error!r}"))
            for copy in copies:
                size += copy.nbytes + _ARRAY_BYTES
            item = Chunk(item.count, copies, item.bounds[: self._fields], label, item.transform)
        kept = Kept(time.monotonic_ns(), size, item)
        if self.history:
            self.history.add(kept)
        for peer in peers:
            peer.offer(kept, self._peers[peer])


def _copy(array: Array) -> Array:
    """In host memory. A field that is converted has a list of one image, which becomes that image."""
    if type(array) is np.ndarray and array.nbytes <= SMALL_BYTES:
        return array.copy()
    if isinstance(array, list):
        image = array[0]
        return Image(image.color, [_copy(plane) for plane in image.planes], image.bits, image.matrix, image.full_range)
    if not isinstance(array, np.ndarray):
        with relaxed_if_torch_uses_cuda():
            copy_past_cache(copy := np.empty(array.shape, dtype_name(array)), array)
        return copy
    copy_past_cache(copy := np.empty(array.shape, array.dtype), array)
    return copy
