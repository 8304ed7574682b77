"""Copies batches of a CUDA ring to host memory, for a consumer that wants them there and may be unable to use CUDA."""

import weakref

from ringbatch.ring.memory.cuda_store import CudaStore
from ringbatch.ring.memory.host import HostBlock
from ringbatch.ring.memory.store import Store
from ringbatch.ring.placement import Run


class Downloader:
    """To its consumer, it looks like a host ring that holds one batch."""

    def __init__(self, store: Store, frames: int) -> None:
        assert isinstance(store, CudaStore)
        self._gpu = store.gpu
        self.blocks = [HostBlock(frames * field.max_bytes, populate=False) for field in store.spec.fields]
        self._stream = self._gpu.new_stream()
        weakref.finalize(self, self._gpu.tidy, ("cuStreamDestroy", self._stream)).atexit = False

    def download(self, store: Store, segment: int, runs: list[Run]) -> list[Run]:
        """Waits for the copies of the runs that lie in this segment, and returns where all the frames now lie."""
        moved, offsets = [], [0] * len(self.blocks)
        try:
            for run in runs:
                if run.offsets and run.segment == segment and not run.spare:  # The spare is on the host already.
                    self._queue(store, run, offsets)
                    run = Run(run.first, run.frames, False, offsets, run.sizes, segment)
                    offsets = [offset + size for offset, size in zip(offsets, run.sizes, strict=True)]
                moved.append(run)
        finally:
            self._gpu.call("cuStreamSynchronize", self._stream)
        return moved

    def _queue(self, store: Store, run: Run, offsets: list[int]) -> None:
        for field, (target, source) in enumerate(zip(self.blocks, store.ring, strict=True)):
            if size := run.sizes[field]:
                addresses = target.mirror.address + offsets[field], source.mirror.address + run.offsets[field]
                self._gpu.call("cuMemcpyDtoHAsync", *addresses, size, self._stream)
