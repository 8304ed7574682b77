"""A stream's memory, as a consumer sees it: read-only."""

import threading
import warnings
from collections.abc import Callable, Sequence

import torch

from ringbatch.errors import ResourceError
from ringbatch.frames.spec import Spec
from ringbatch.ring.memory.cuda import CudaMirror, DeviceMirror
from ringbatch.ring.memory.fences import fences_of
from ringbatch.ring.memory.gpu import Gpu, gpu_at, gpu_with_uuid
from ringbatch.ring.memory.host import HostMirror
from ringbatch.ring.memory.pinned import PinnedMirror
from ringbatch.ring.memory.store import Store

# Called with each host mapping that batches will lie in, before the first of them is made.
on_host_mapping: list[Callable[[HostMirror], None]] = []


class Views:
    def __init__(
        self,
        spec: Spec,
        ring: Sequence[HostMirror | DeviceMirror],
        spare: Sequence[HostMirror],
        gpu: Gpu | None,
        pinned: bool = False,
    ) -> None:
        self.with_recipes = spec  # The spec that also says how these frames were converted.
        self.spec = spec
        self.device = gpu.device if gpu else torch.device("cpu")
        self.fences = fences_of(gpu) if gpu else None
        self.dtypes: list[torch.dtype] = [getattr(torch, field.dtype) for field in spec.fields]
        self._areas = ring, spare
        self._pinned = pinned
        self._for_gpus: dict[int, Views | None] = {}
        self._lock = threading.Lock()

    @classmethod
    def of(cls, store: Store) -> "Views":
        gpu = gpu_with_uuid(store.gpu_uuid) if store.gpu_uuid else None
        ring, spare = [block.read_only() for block in store.ring], [block.read_only() for block in store.spare]
        _announce([*ring, *spare])
        return cls(store.spec, ring, spare, gpu, store.pinned)

    @classmethod
    def imported(cls, spec: Spec, uuid: bytes | None, pinned: bool, blocks: list[tuple[int, int]]) -> "Views":
        """`blocks` are the descriptor and size of each field of the ring, and then of the spare."""
        gpu = gpu_with_uuid(uuid) if uuid else None
        ring = [
            CudaMirror.imported(gpu, fd, size) if gpu else HostMirror(fd, size, writable=False)
            for fd, size in blocks[: len(spec.fields)]
        ]
        spare = [HostMirror(fd, size, writable=False) for fd, size in blocks[len(ring) :]]
        _announce([*ring, *spare])
        return cls(spec, ring, spare, gpu, pinned)

    def from_gpu(self, device: torch.device | None) -> "Views | None":
        """A pinned ring as that device sees it, if it is a GPU that shares the host's memory."""
        if not (self._pinned and device and device.type == "cuda"):
            return None
        with self._lock:  # The consumers of an embedded ring share this, and memory can be registered only once.
            if device.index not in self._for_gpus:
                self._for_gpus[device.index] = self._registered(device.index)
            return self._for_gpus[device.index]

    def _registered(self, index: int) -> "Views | None":
        ring, spare = self._areas
        try:
            if not (gpu := gpu_at(index)).integrated:
                raise ResourceError("this GPU has memory of its own.")
            return Views(
                self.spec, [PinnedMirror(gpu, host) for host in ring if isinstance(host, HostMirror)], spare, gpu
            )
        except ResourceError as error:
            warnings.warn(f"batches of the pinned ring will be copies: {error}", RuntimeWarning, stacklevel=5)
            return None

    def tensor(self, index: int, spare: bool, offset: int, nbytes: int) -> torch.Tensor:
        """Rows of a field, with a storage that spans them and nothing else."""
        field, mirror, dtype = self.spec.fields[index], self._areas[spare][index], self.dtypes[index]
        shape = (nbytes // field.row_bytes, *field.row_shape)
        if isinstance(mirror, DeviceMirror):
            return mirror.tensor(offset, shape, dtype)
        tensor = torch.from_numpy(mirror.array(offset, shape, field.carrier))
        return tensor if tensor.dtype is dtype else tensor.view(dtype)


def _announce(mirrors: Sequence[HostMirror | DeviceMirror]) -> None:
    for mirror in mirrors:
        if isinstance(mirror, HostMirror):
            for listener in on_host_mapping:
                listener(mirror)
