"""A stream's memory, as a consumer sees it: read-only."""

from collections.abc import Sequence
from typing import Any

import torch

from ringbatch.frames.spec import Spec
from ringbatch.memory.cuda import CudaMirror
from ringbatch.memory.fences import fences_of
from ringbatch.memory.gpu import Gpu, gpu_with_uuid
from ringbatch.memory.host import HostMirror
from ringbatch.memory.store import Store


class Views:
    def __init__(
        self, spec: Spec, ring: Sequence[HostMirror | CudaMirror], spare: Sequence[HostMirror], gpu: Gpu | None
    ) -> None:
        self.spec = spec
        self.device = gpu.device if gpu else torch.device("cpu")
        self.fences = fences_of(gpu) if gpu else None
        self.dtypes: list[torch.dtype] = [getattr(torch, field.dtype) for field in spec.fields]
        self._areas = ring, spare

    @classmethod
    def of(cls, store: Store) -> "Views":
        gpu = gpu_with_uuid(store.gpu_uuid) if store.gpu_uuid else None
        return cls(store.spec, [block.read_only() for block in store.ring], [b.read_only() for b in store.spare], gpu)

    @classmethod
    def imported(cls, spec: Spec, layout: dict[str, Any], fds: list[int]) -> "Views":
        gpu = gpu_with_uuid(layout["gpu"]) if layout["gpu"] else None
        blocks = list(zip(fds, layout["sizes"], strict=True))
        ring = [
            CudaMirror.imported(gpu, fd, size) if gpu else HostMirror(fd, size, writable=False)
            for fd, size in blocks[: len(spec.fields)]
        ]
        return cls(spec, ring, [HostMirror(fd, size, writable=False) for fd, size in blocks[len(ring) :]], gpu)

    def tensor(self, index: int, spare: bool, offset: int, nbytes: int) -> torch.Tensor:
        """Rows of a field, with a storage that spans them and nothing else."""
        field, mirror, dtype = self.spec.fields[index], self._areas[spare][index], self.dtypes[index]
        shape = (nbytes // field.row_bytes, *field.row_shape)
        if isinstance(mirror, CudaMirror):
            return mirror.tensor(offset, shape, dtype)
        tensor = torch.from_numpy(mirror.array(offset, shape, field.carrier))
        return tensor if tensor.dtype is dtype else tensor.view(dtype)
