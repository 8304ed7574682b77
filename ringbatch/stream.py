"""A ledger and its memory: the core that the embedded ring and the daemon share."""

import time

from ringbatch.frames.admit import Gate
from ringbatch.frames.chunk import Chunk
from ringbatch.ledger.ledger import Ledger
from ringbatch.ledger.placement import Run
from ringbatch.memory.store import Store
from ringbatch.settings import RingSettings

# About a millisecond of copying. A longer chunk is published in pieces, so that nobody waits for the whole of it.
PIECE_BYTES = 8 << 20


class Stream:
    """Every frame goes the same way: `gate`, `reserve`, `store.write`, `store.finish`, `publish`."""

    def __init__(self, name: str, settings: RingSettings, shared: bool) -> None:
        self.name = name
        self.settings = settings
        self.gate = Gate(name, settings.spec)
        self.store = Store(settings, shared)
        self.ledger = Ledger(
            settings, [block.size for block in self.store.ring], [block.size for block in self.store.spare]
        )
        # Each piece ends with a wait for the upload, so a GPU needs longer ones to keep its link busy.
        self._piece = max(1, PIECE_BYTES * (8 if self.store.uploader else 1) // settings.spec.max_bytes)

    def reserve(self, chunk: Chunk, start: int) -> tuple[Run, Chunk] | None:
        """A place for the next piece of a chunk from frame `start` on, and that piece. None if there is no room."""
        count = self.ledger.room(min(chunk.count - start, self._piece))
        if not count:
            return None
        piece = chunk.part(start, start + count)
        run = self.ledger.reserve(piece, time.monotonic())
        return run and (run, piece.part(0, run.frames))

    def publish(self, run: Run, piece: Chunk) -> None:
        self.ledger.publish(run, piece, time.monotonic())
