"""One stream of a job: holds its pictures until the daemon has them, and converts each into its place."""

import functools
import logging
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from ringbatch.errors import Error
from ringbatch.frames.chunk import Chunk, Label
from ringbatch.frames.spec import Spec
from ringbatch.ring.memory.host import HostMirror
from ringbatch.transform.conversion import converting, stored_spec, warm_up
from ringbatch.transform.converter import warm_up_host
from ringbatch.video.decoder import Picture
from ringbatch.video.messages import SLOTS, Offer, Plan, StreamLayout
from ringbatch.video.target import Target

log = logging.getLogger("ringbatch")

_NO_LABEL = Label("", None, 0)
# By inode. Jobs share a ring's mapping, or each would have page tables and page faults of its own.
_host_rings = weakref.WeakValueDictionary[int, HostMirror]()
_mapping = threading.Lock()


class Output:
    def __init__(self, layout: StreamLayout, fds: Iterator[int]) -> None:
        spec = converting(Spec.parse(layout.spec), layout.convert)
        self.target, self._fields = Target(layout.name, spec), stored_spec(spec).fields
        self._scratch = [HostMirror(next(fds), size, writable=True) for size in layout.scratch_sizes]
        self.gpu: Any = None
        self._writer: Any = None
        self.ring: list[Any] = []
        blocks = [(next(fds), size) for size in layout.ring_sizes]
        if layout.gpu:
            self._map_gpu_ring(layout.gpu, blocks, spec)
        else:
            self.ring = [_host_ring(fd, size) for fd, size in blocks]
        warm_up_host(spec.fields[0])
        # By number. A picture stays until it has a ticket, since a reload may want it converted in another way.
        self.pictures: dict[int, tuple[Picture, Chunk]] = {}
        self.slots: dict[int, int] = {}
        self._free = list(reversed(range(SLOTS)))  # The slot that was used last is used next, as it is in the cache.

    def offer(self, picture: Picture) -> Offer:
        if not self._free:
            return None
        try:
            frame = self.target.planned(picture.image, picture.reduction, _NO_LABEL)
            # A kernel waits for its turn on the model's GPU, and a copy doesn't. So the CPU converts what it decoded.
            is_written = not self.ring or bool(self.gpu and isinstance(picture.image.planes[0], np.ndarray))
            slot = self._free.pop()
            self.pictures[picture.token], self.slots[picture.token] = (picture, frame), slot
            if is_written:
                self.fill(frame, picture.token, None)
        except Exception as error:  # Such as a GPU with no memory left.
            self.release(picture.token)
            return str(error) if isinstance(error, Error) else f"can't convert a picture: {error!r}."
        return Plan(frame.label.meta, frame.bounds, slot, is_written)

    def fill(self, frame: Chunk, number: int, offsets: list[int] | None) -> None:
        """Without `offsets` in the ring, into the picture's slot."""
        mirrors = self.ring if offsets else self._scratch
        starts = offsets or [self.slots[number] * field.max_bytes for field in self._fields]
        places = zip(mirrors, starts, self._fields, frame.bounds, strict=True)
        slots = [at.array(start, (rows[1] if rows else 1, *f.row_shape), f.carrier) for at, start, f, rows in places]
        assert frame.transform
        if self._writer and offsets:
            self._writer.run([functools.partial(frame.transform.fill, frame, slots)])
        else:
            frame.transform.fill(frame, slots)

    def release(self, number: int) -> None:
        self.pictures.pop(number, None)
        if (slot := self.slots.pop(number, None)) is not None:
            self._free.append(slot)

    def _map_gpu_ring(self, uuid: bytes, blocks: list[tuple[int, int]], spec: Spec) -> None:
        from ringbatch.ring.memory.cuda import CudaMirror
        from ringbatch.ring.memory.gpu import gpu_with_uuid
        from ringbatch.ring.memory.gpu_writer import writer_of

        try:
            gpu = gpu_with_uuid(uuid)
            self._writer = writer_of(gpu)
            self.ring, self.gpu = [CudaMirror.imported(gpu, fd, size, writable=True) for fd, size in blocks], gpu
            warm_up(spec, str(gpu.device))
        except Error as error:
            log.warning("a decoder can't reach its ring's GPU, so the CPU decodes: %s", error)


def _host_ring(fd: int, size: int) -> HostMirror:
    with _mapping:
        if not (mirror := _host_rings.get(inode := os.fstat(fd).st_ino)):
            mirror = _host_rings[inode] = HostMirror(fd, size, writable=True, populate=True)
        return mirror
