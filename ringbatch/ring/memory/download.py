"""Copies batches of a CUDA ring to host memory, for a consumer that wants them there and may be unable to use CUDA."""

import weakref
from typing import Any

from ringbatch.ring.memory.cuda_store import CudaStore
from ringbatch.ring.memory.host import HostBlock
from ringbatch.ring.memory.store import Store
from ringbatch.ring.placement import Run


class Downloader:
    """To its consumer, it looks like a host ring that holds one batch."""

    def __init__(self, store: Store, frames: int) -> None:
        assert isinstance(store, CudaStore)
        self._store, self._gpu = store, store.gpu
        self._blocks = [HostBlock(frames * field.max_bytes, populate=False) for field in store.spec.fields]
        self._stream = self._gpu.new_stream()
        weakref.finalize(self, self._gpu.tidy, ("cuStreamDestroy", self._stream)).atexit = False

    def export(self) -> tuple[dict[str, Any], list[int]]:
        """In place of the store's."""
        blocks = [*self._blocks, *self._store.spare]
        return {"gpu": None, "pinned": False, "sizes": [block.size for block in blocks]}, [block.fd for block in blocks]

    def download(self, runs: list[Run]) -> list[Run]:
        """Waits for the copies, and returns where the frames now lie."""
        moved, offsets = [], [0] * len(self._blocks)
        try:
            for run in runs:
                if run.offsets and not run.spare:  # The spare is on the host already.
                    self._queue(run, offsets)
                    run = Run(run.first, run.frames, False, offsets, run.sizes)
                    offsets = [offset + size for offset, size in zip(offsets, run.sizes, strict=True)]
                moved.append(run)
        finally:
            self._gpu.call("cuStreamSynchronize", self._stream)
        return moved

    def _queue(self, run: Run, offsets: list[int]) -> None:
        for field, (target, source) in enumerate(zip(self._blocks, self._store.blocks, strict=True)):
            if size := run.sizes[field]:
                addresses = target.mirror.address + offsets[field], source.mirror.address + run.offsets[field]
                self._gpu.call("cuMemcpyDtoHAsync", *addresses, size, self._stream)
