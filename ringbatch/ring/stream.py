"""A ledger and its memory: the core that the embedded ring and the daemon share."""

import time

import msgpack

from ringbatch.frames.chunk import Chunk
from ringbatch.frames.labels import unpack_meta
from ringbatch.frames.spec import Spec
from ringbatch.ring.ledger import Ledger
from ringbatch.ring.memory.store import Store
from ringbatch.ring.placement import Run
from ringbatch.ring.settings import RingSettings
from ringbatch.transform.image_check import check_for


def _open_store(settings: RingSettings, shared: bool) -> Store:
    if settings.device not in ("cpu", "pinned"):  # Only then is torch loaded.
        from ringbatch.ring.memory.choice import ring_device
        from ringbatch.ring.memory.cuda_store import CudaStore
        from ringbatch.ring.memory.gpu import gpu_at

        if (device := ring_device(settings.device, shared)).type == "cuda":
            return CudaStore(gpu_at(device.index), settings, shared)
    return Store(settings, shared)


class Stream:
    """Every frame goes the same way: `gate`, `reserve`, `write`, `store.finish`, `publish`."""

    def __init__(self, name: str, settings: RingSettings, shared: bool) -> None:
        self.settings = settings
        self.gate = check_for(name, settings.spec)
        self.finished_gate = check_for(name, Spec(settings.spec.fields))
        self.store = _open_store(settings, shared)
        self.ledger = Ledger(
            settings, [block.size for block in self.store.ring], [block.size for block in self.store.spare]
        )
        self.longest_piece = max(1, self.store.piece_bytes // settings.spec.max_bytes)
        self._converter = None
        if settings.spec.convert:
            from ringbatch.transform.converter import Converter  # Loads torch.

            self._converter, self.longest_piece = Converter(settings.spec.convert, settings.spec.fields[0]), 1

    def reserve(self, chunk: Chunk, start: int) -> tuple[Run, Chunk] | None:
        """A place for the next piece of a chunk from frame `start` on, and that piece. None if there is no room."""
        count = self.ledger.room(min(chunk.count - start, self.longest_piece))
        if not count:
            return None
        piece = chunk.part(start, start + count)
        run = self.ledger.reserve(piece, time.monotonic())
        return run and (run, piece.part(0, run.frames))

    def write(self, run: Run, piece: Chunk) -> None:
        if self._converter and piece.raw:
            with self.store.slot(run) as slot:
                self._converter.convert(piece.arrays[0][0], slot)
        else:
            self.store.write(run, piece.arrays)

    def publish(self, run: Run, piece: Chunk) -> None:
        if self._converter and piece.raw:
            recipe, field = self.settings.spec.convert, self.settings.spec.fields[0]
            assert recipe
            if recipe.resize != "none" and (size := recipe.size_of(tuple(piece.arrays[0].shape[1:]))):
                meta = unpack_meta(piece.label.meta) | {"resize": recipe.geometry(size, field.shape[1:]).describe()}
                piece = Chunk(piece.count, piece.arrays, piece.bounds, piece.label._replace(meta=msgpack.packb(meta)))
        self.ledger.publish(run, piece, time.monotonic())
