"""A stream's memory on a GPU, as its writers see it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ringbatch.frames.arrays import Array
from ringbatch.graph_capture import RelaxedCaptureMode
from ringbatch.ring.memory.cuda import CudaBlock
from ringbatch.ring.memory.fences import fences_of
from ringbatch.ring.memory.gpu import Gpu
from ringbatch.ring.memory.host import HostMirror
from ringbatch.ring.memory.store import Store
from ringbatch.ring.memory.upload import Uploader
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
        self.uploader = Uploader(gpu)

    def write(self, ticket: Ticket, arrays: list[Array]) -> Callable[[], None] | None:
        if ticket.spare:
            return super().write(ticket, arrays)
        try:
            for block, field, start, array in zip(self.blocks, self.spec.fields, ticket.starts, arrays, strict=True):
                offset = start % block.size
                if isinstance(array, np.ndarray):
                    self.uploader.upload(block.mirror.address + offset, array, field.carrier)
                else:
                    # On the caller's stream, so that it follows the kernels that make the tensor. Another GPU has no
                    # access to the ring, so its tensors come to this one first.
                    with RelaxedCaptureMode():
                        block.mirror.tensor(offset, tuple(array.shape), array.dtype).copy_(array.to(self.gpu.device))
                        self.gpu.finish_torch_work()
            return self.uploader.mark()
        except BaseException:
            self.drain()  # The ticket's bytes are about to be given back.
            raise

    @contextlib.contextmanager
    def slots(self, ticket: Ticket) -> Iterator[list[Array]]:
        with RelaxedCaptureMode(), super().slots(ticket) as slots:
            try:
                yield slots
            finally:
                self.gpu.finish_torch_work()

    def drain(self) -> None:
        self.uploader.drain()

    def pin(self, source: HostMirror) -> None:
        self.uploader.pin(source)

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
