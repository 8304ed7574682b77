"""A lane in the memory of the ring's GPU, so that frames which are there already never visit the host."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ringbatch.errors import ResourceError
from ringbatch.frames.arrays import Array
from ringbatch.protocol.lane import ON_GPU, Area
from ringbatch.ring.memory.cuda import CudaMirror
from ringbatch.ring.memory.gpu import Gpu, gpu_at


def gpu_of(tensor: Any, uuid: bytes) -> Gpu | None:
    """The tensor's GPU, if it is that one and this process can share its memory."""
    try:
        return gpu if tensor.is_cuda and (gpu := gpu_at(tensor.device.index)).uuid == uuid else None
    except ResourceError:
        return None


class GpuMemory:
    def __init__(self, gpu: Gpu, fds: Sequence[int], sizes: Sequence[int]) -> None:
        self._gpu = gpu
        blocks = zip(fds, sizes, strict=True)
        self.area = Area([CudaMirror.imported(gpu, fd, size, writable=True) for fd, size in blocks], ON_GPU)

    def copy(self, targets: list[Array], sources: list[Array]) -> None:
        """On the caller's stream, so that it follows the kernels that make the frames."""
        for target, source in zip(targets, sources, strict=True):
            if isinstance(source, np.ndarray):
                source = torch.from_numpy(source.astype(source.dtype.newbyteorder("="), order="C"))
            target.copy_(source.to(self._gpu.device))
        self._gpu.finish_torch_work()
