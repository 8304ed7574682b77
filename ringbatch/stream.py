"""A ledger and its memory: the core that the embedded ring and the daemon share."""

import time

from ringbatch.frames.chunk import Chunk
from ringbatch.frames.image_gate import gate_for
from ringbatch.frames.spec import Spec
from ringbatch.ledger.ledger import Ledger
from ringbatch.ledger.placement import Run
from ringbatch.memory.store import Store
from ringbatch.settings import RingSettings


def _open_store(settings: RingSettings, shared: bool) -> Store:
    if settings.device not in ("cpu", "pinned"):  # Only then is torch loaded.
        from ringbatch.memory.choice import ring_device
        from ringbatch.memory.cuda_store import CudaStore
        from ringbatch.memory.gpu import gpu_at

        if (device := ring_device(settings.device, shared)).type == "cuda":
            return CudaStore(gpu_at(device.index), settings, shared)
    return Store(settings, shared)


class Stream:
    """Every frame goes the same way: `gate`, `reserve`, `write`, `store.finish`, `publish`."""

    def __init__(self, name: str, settings: RingSettings, shared: bool) -> None:
        self.settings = settings
        self.gate = gate_for(name, settings.spec)
        self.finished_gate = gate_for(name, Spec(settings.spec.fields))
        self.store = _open_store(settings, shared)
        self.ledger = Ledger(
            settings, [block.size for block in self.store.ring], [block.size for block in self.store.spare]
        )
        self.longest_piece = max(1, self.store.piece_bytes // settings.spec.max_bytes)
        self._converter = None
        if settings.spec.convert:
            from ringbatch.converter import Converter  # Loads torch.

            self._converter, self.longest_piece = Converter(settings.spec), 1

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
            piece = self._converter.labelled(piece)
        self.ledger.publish(run, piece, time.monotonic())
