"""A ledger and its memory: the core that the embedded ring and the daemon share."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ringbatch.frames.chunk import Chunk
from ringbatch.frames.spec import Spec
from ringbatch.ring.ledger import Ledger
from ringbatch.ring.memory.store import Store
from ringbatch.ring.placement import Ticket
from ringbatch.ring.settings import RingSettings

if TYPE_CHECKING:
    from ringbatch.ring.memory.upload import Uploads


def _open_store(settings: RingSettings, shared: bool, ahead: int) -> Store:
    if settings.device not in ("cpu", "pinned"):  # Only then is torch loaded.
        from ringbatch.ring.memory.choice import ring_device
        from ringbatch.ring.memory.cuda_store import CudaStore
        from ringbatch.ring.memory.gpu import gpu_at

        if (device := ring_device(settings.device, shared)).type == "cuda":
            return CudaStore(gpu_at(device.index), settings, shared)
    return Store(settings, shared, ahead)


class Stream:
    """Every frame goes the same way: `reserve`, `fill`, and then the ledger's `commit` or `abort`.

    A host ring gets room for `ahead` more frames, for a producer that writes into it. `stored` is the spec with any
    ragged fields that a transform adds after the others.
    """

    def __init__(self, settings: RingSettings, shared: bool, ahead: int = 0, stored: Spec | None = None) -> None:
        self.settings = settings
        settings = replace(settings, spec=stored or settings.spec)
        self._added = settings.spec.fields[len(self.settings.spec.fields) :]
        self.store = _open_store(settings, shared, ahead)
        self.ledger = Ledger(
            settings, [block.size for block in self.store.ring], [block.size for block in self.store.spare]
        )
        self.longest_piece = max(1, self.store.piece_bytes // settings.spec.max_bytes)

    def reserve(
        self, chunk: Chunk, start: int, now: float, within: Ticket | None = None
    ) -> tuple[Ticket, Chunk] | None:
        """A ticket for the next piece of a chunk from frame `start` on, and that piece. None if there is no room."""
        if chunk.count > 1:
            longest = 1 if chunk.transform else chunk.count if within and chunk.in_ring else self.longest_piece
            if (count := self.ledger.room(min(chunk.count - start, longest))) <= 0:
                return None
            chunk = chunk.part(start, start + count)
        if chunk.transform:
            chunk = chunk.transform.plan(chunk)
        elif self._added:  # They stay empty.
            arrays = [*chunk.arrays, *(np.empty((0, *field.row_shape), field.carrier) for field in self._added)]
            bounds = (*chunk.bounds, *([0] * (chunk.count + 1) for _ in self._added))
            chunk = Chunk(chunk.count, arrays, bounds, chunk.label)
        ticket = self.ledger.reserve(chunk.count, chunk.bounds, now, within)
        return (ticket, chunk if ticket.frames == chunk.count else chunk.part(0, ticket.frames)) if ticket else None

    def fill(self, ticket: Ticket, piece: Chunk, uploads: "Uploads | None" = None) -> None:
        """Needs no lock. For a ring on a GPU, the store's `gpu_writer` calls it, and gives it `uploads`."""
        if piece.transform:
            piece.transform.fill(piece, self.store.slots(ticket), None if ticket.spare else uploads)
        else:
            self.store.write(ticket, piece.arrays, uploads)
