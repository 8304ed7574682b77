"""A stream's memory on a GPU, as its writers see it."""

from typing import Any

import numpy as np

from ringbatch.frames.arrays import Array
from ringbatch.ring.memory.cuda import CudaBlock
from ringbatch.ring.memory.fences import fences_of
from ringbatch.ring.memory.gpu import Gpu
from ringbatch.ring.memory.gpu_writer import writer_of
from ringbatch.ring.memory.store import Store
from ringbatch.ring.memory.upload import Uploads
from ringbatch.ring.placement import Ticket
from ringbatch.ring.settings import RingSettings


class CudaStore(Store):
    """Its spare stays on the host, where it costs nothing until it is needed."""

    # Each piece ends with a wait for the upload, so longer ones keep the bus busier.
    piece_bytes = 64 << 20

    def __init__(self, gpu: Gpu, settings: RingSettings, shared: bool) -> None:
        self.gpu = gpu
        self.device, self.gpu_uuid = f"cuda:{gpu.index}", gpu.uuid
        super().__init__(settings, shared)
        self.gpu_writer = writer_of(gpu)

    def write(self, ticket: Ticket, arrays: list[Array], uploads: Uploads | None = None) -> None:
        if ticket.spare:
            return super().write(ticket, arrays)
        assert uploads
        for block, field, start, array in zip(self.blocks, self.spec.fields, ticket.starts, arrays, strict=True):
            if isinstance(array, np.ndarray):
                uploads.upload(block.mirror.address + start % block.size, array, field.carrier)
            else:
                uploads.copy(block.mirror.tensor(start % block.size, tuple(array.shape), array.dtype), array)

    def gpu_blocks(self, sizes: list[int]) -> list[Any]:
        return [CudaBlock(self.gpu, size, shared=True) for size in sizes]

    def _free_bytes(self, needed: int) -> int:
        if self.gpu.integrated:  # Its driver leaves out the page cache, which the kernel gives up on demand.
            return super()._free_bytes(needed)
        if needed > self.gpu.call("cuMemGetInfo"):
            fences_of(self.gpu).drain()  # Dropped batches may be all that keeps an earlier ring mapped.
        return int(self.gpu.call("cuMemGetInfo"))

    def _allocate(self, sizes: list[int], shared: bool) -> list[CudaBlock]:
        self.blocks = [CudaBlock(self.gpu, size, shared) for size in sizes]
        return self.blocks
