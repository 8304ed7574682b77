"""A stream's memory on a GPU, as its one writer sees it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ringbatch.frames.arrays import Array
from ringbatch.graph_capture import RelaxedCaptureMode
from ringbatch.ring.memory.cuda import CudaBlock
from ringbatch.ring.memory.fences import fences_of
from ringbatch.ring.memory.gpu import Gpu
from ringbatch.ring.memory.host import HostMirror
from ringbatch.ring.memory.store import Store
from ringbatch.ring.memory.upload import Uploader
from ringbatch.ring.placement import Run
from ringbatch.ring.settings import RingSettings


class CudaStore(Store):
    """Its spare stays on the host, where it costs nothing until it is needed."""

    # Each piece ends with a wait for the upload, so it takes longer ones to keep the bus busy.
    piece_bytes = 64 << 20

    def __init__(self, gpu: Gpu, settings: RingSettings, shared: bool) -> None:
        self.gpu = gpu
        self.device, self.gpu_uuid = f"cuda:{gpu.index}", gpu.uuid
        super().__init__(settings, shared)
        self.uploader = Uploader(gpu)

    def write(self, run: Run, arrays: list[Array]) -> None:
        if run.spare:
            return super().write(run, arrays)
        try:
            for block, field, offset, array in zip(self.blocks, self.spec.fields, run.offsets, arrays, strict=True):
                if isinstance(array, np.ndarray):
                    self.uploader.upload(block.mirror.address + offset, array, field.carrier)
                else:
                    # On the caller's stream, so that it follows the kernels that make the tensor. Another GPU has no
                    # access to the ring, so its tensors come to this one first.
                    block.mirror.tensor(offset, tuple(array.shape), array.dtype).copy_(array.to(self.gpu.device))
                    self.gpu.finish_torch_work()
        finally:
            self.uploader.mark()

    @contextlib.contextmanager
    def slot(self, run: Run) -> Iterator[Any]:
        if run.spare:
            with super().slot(run) as slot:
                yield slot
        else:
            field = self.spec.fields[0]
            with RelaxedCaptureMode():
                try:
                    yield self.blocks[0].mirror.tensor(run.offsets[0], field.shape, getattr(torch, field.dtype))
                finally:
                    self.gpu.finish_torch_work()

    def finished(self) -> bool:
        return self.uploader.finished()

    def finish(self) -> None:
        self.uploader.finish()

    def pin(self, source: HostMirror) -> None:
        self.uploader.pin(source)

    def _free_bytes(self, needed: int) -> int:
        if self.gpu.integrated:  # Its driver leaves out the page cache, which the kernel gives up on demand.
            return super()._free_bytes(needed)
        if needed > self.gpu.call("cuMemGetInfo"):
            fences_of(self.gpu).drain()  # Dropped batches may be all that keeps an earlier ring mapped.
        return int(self.gpu.call("cuMemGetInfo"))

    def _allocate(self, sizes: list[int], shared: bool) -> list[CudaBlock]:
        self.blocks = [CudaBlock(self.gpu, size, shared) for size in sizes]
        return self.blocks
