"""A stream's memory, as its one writer sees it."""

from typing import Any

import numpy as np
from rich.filesize import decimal

from ringbatch.errors import OutOfMemory
from ringbatch.frames.arrays import Array, copy_into
from ringbatch.ledger.placement import Run
from ringbatch.memory.cuda import CudaBlock, CudaMirror
from ringbatch.memory.gpu import gpu_at, resolve_device
from ringbatch.memory.host import HostBlock, HostMirror, available_bytes
from ringbatch.memory.upload import Uploader
from ringbatch.memory.views import Views
from ringbatch.settings import RingSettings

# In capacities: one for the waiting frames, and the rest for frames pinned while they are copied out.
SPARE_FACTOR = 4


class Store:
    def __init__(self, settings: RingSettings, shared: bool) -> None:
        self._spec = settings.spec
        self.device = resolve_device(settings.device)
        self._gpu = gpu_at(self.device.index) if self.device.type == "cuda" else None
        frames = settings.capacity + settings.hold
        needed = frames * self._spec.max_bytes
        free = self._gpu.call("cuMemGetInfo") if self._gpu else available_bytes()
        if needed > free:
            raise OutOfMemory(
                f"a ring of {self._spec} with capacity {settings.capacity} and hold {settings.hold} needs "
                f"{decimal(needed)}, but {self.device} has {decimal(free)} of memory free. Lower capacity or hold."
            )
        sizes = [field.max_bytes for field in self._spec.fields]
        self.ring: list[HostBlock | CudaBlock] = [
            CudaBlock(self._gpu, frames * size, shared) if self._gpu else HostBlock(frames * size, populate=True)
            for size in sizes
        ]
        self.spare = [HostBlock(SPARE_FACTOR * settings.capacity * size, populate=False) for size in sizes]
        self.uploader = Uploader(self._gpu) if self._gpu else None

    @property
    def nbytes(self) -> int:
        return sum(block.size for block in self.ring)

    def write(self, run: Run, arrays: list[Array]) -> None:
        """On a GPU the copy is only begun: see `finish`."""
        blocks = self.spare if run.spare else self.ring
        try:
            for index, field in enumerate(self._spec.fields):
                mirror, array = blocks[index].mirror, arrays[index]
                if isinstance(mirror, HostMirror):
                    copy_into(mirror.array(run.offsets[index], array.shape, field.carrier), array)
                else:
                    self._write_to_gpu(mirror, run.offsets[index], array, field.carrier)
        finally:
            if self.uploader:
                self.uploader.mark()

    def finished(self) -> bool:
        return not self.uploader or self.uploader.finished()

    def finish(self) -> None:
        """Returns once all that was written can be read, and its sources are free."""
        if self.uploader:
            self.uploader.finish()

    def views(self) -> Views:
        ring = [block.read_only() for block in self.ring]
        return Views(self._spec, ring, [block.read_only() for block in self.spare], self._gpu)

    def export(self) -> tuple[dict[str, Any], list[int]]:
        """What `Views.imported` needs in another process."""
        blocks = [*self.ring, *self.spare]
        layout = {"gpu": self._gpu.uuid if self._gpu else None, "sizes": [block.size for block in blocks]}
        return layout, [block.fd for block in blocks]

    def _write_to_gpu(self, mirror: CudaMirror, offset: int, array: Array, carrier: np.dtype[Any]) -> None:
        assert self.uploader
        if isinstance(array, np.ndarray):
            self.uploader.upload(mirror.address + offset, array, carrier)
        else:
            # On the caller's stream, so that it follows the kernels that make the tensor.
            mirror.tensor(offset, tuple(array.shape), array.dtype).copy_(array)
            mirror.gpu.finish_torch_work()
