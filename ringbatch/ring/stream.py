"""A ledger and its memory: the core that the embedded ring and the daemon share."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ringbatch.frames.chunk import Chunk
from ringbatch.frames.spec import Spec
from ringbatch.ring.ledger import Ledger
from ringbatch.ring.memory.store import Store
from ringbatch.ring.placement import Placement, Ticket
from ringbatch.ring.settings import RingSettings

if TYPE_CHECKING:
    from ringbatch.ring.memory.upload import Uploads


def _open_store(settings: RingSettings, shared: bool, ahead: int) -> Store:
    if settings.device not in ("cpu", "pinned"):  # Only a GPU's ring loads torch.
        from ringbatch.ring.memory.choice import ring_device
        from ringbatch.ring.memory.cuda_store import CudaStore
        from ringbatch.ring.memory.gpu import gpu_at

        if (device := ring_device(settings.device, shared)).type == "cuda":
            return CudaStore(gpu_at(device.index), settings, shared)
    return Store(settings, shared, ahead)


class Segment:
    """One allocation of a stream's memory. Making it takes long, and so does closing it.

    A host ring gets room for `ahead` more frames, for a producer that writes into it. `stored` is the spec with any
    ragged fields that a transform adds after the others.
    """

    def __init__(
        self, settings: RingSettings, shared: bool, stored: Spec, ahead: int = 0, before: "Segment | None" = None
    ) -> None:
        self.spec, self.capacity = settings.spec, settings.capacity
        self.number: int = before.number + 1 if before else 0
        self.recipe: int = before.recipe if before and before.spec == self.spec else self.number  # Where that began.
        self.store = store = _open_store(replace(settings, spec=stored), shared, ahead)
        ring, spare = ([block.size for block in blocks] for blocks in (store.ring, store.spare))
        self.placement = Placement(stored, ring, spare, self.number, self.recipe)

    def close(self) -> None:
        """Its memory goes with the last array over it."""
        for block in self.store.host_ring:
            block.mirror.empty_page_tables()
        del self.store


class Stream:
    """Every frame goes the same way: `reserve`, `fill`, and then the ledger's `commit` or `abort`."""

    def __init__(self, settings: RingSettings, segment: Segment) -> None:
        self.ledger = Ledger(settings, segment.placement)
        self.segments: dict[int, Segment] = {}
        self.change(settings, segment)

    def change(self, settings: RingSettings, segment: Segment | None) -> None:
        self.settings = settings
        self.ledger.change(settings, segment.placement if segment else None)
        if segment:
            self.newest = self.segments[segment.number] = segment
            self.store = segment.store
            self.longest_piece = max(1, self.store.piece_bytes // self.store.spec.max_bytes)
            self._added = self.store.spec.fields[len(settings.spec.fields) :]

    def unused_segments(self) -> list[Segment]:
        """The old ones that nothing refers to any more, for the caller to close."""
        return [self.segments.pop(number) for number in self.ledger.close_segments()]

    def all_segments(self) -> list[Segment]:
        """For the caller to close. The stream is of no more use."""
        segments, self.segments = list(self.segments.values()), {}
        vars(self).pop("store", None)
        return segments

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
        if self._added and len(chunk.bounds) < len(self.store.spec.fields):  # They stay empty.
            empty = [] if chunk.transform else [np.empty((0, *f.row_shape), f.carrier) for f in self._added]
            bounds = (*chunk.bounds, *([0] * (chunk.count + 1) for _ in self._added))
            chunk = Chunk(chunk.count, [*chunk.arrays, *empty], bounds, chunk.label, chunk.transform)
        ticket = self.ledger.reserve(chunk.count, chunk.bounds, now, within)
        return (ticket, chunk if ticket.frames == chunk.count else chunk.part(0, ticket.frames)) if ticket else None

    def fill(self, ticket: Ticket, piece: Chunk, uploads: "Uploads | None" = None) -> None:
        """Needs no lock. For a ring on a GPU, the store's `gpu_writer` calls it, and gives it `uploads`."""
        store = self.segments[ticket.segment].store
        if piece.transform:
            piece.transform.fill(piece, store.slots(ticket), None if ticket.spare else uploads)
        else:
            store.write(ticket, piece.arrays, uploads)
