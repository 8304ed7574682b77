"""A stream's memory, as its one writer sees it. A host ring loads no torch."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from rich.filesize import decimal

from ringbatch.errors import OutOfMemory
from ringbatch.frames.arrays import Array, copy_in_parallel, copy_into
from ringbatch.ring.memory.host import HostBlock, HostMirror, available_bytes
from ringbatch.ring.placement import Run
from ringbatch.ring.settings import RingSettings

# In capacities: one for the waiting frames, and the rest for frames pinned while they are copied out.
SPARE_FACTOR = 4


class Block(Protocol):
    size: int
    fd: int

    def read_only(self) -> Any: ...


class Store:
    """A ring in host memory. `shared` is for a daemon, whose consumers are other processes."""

    device = "cpu"
    gpu_uuid: bytes | None = None
    # About a millisecond of copying. A longer chunk is published in pieces, so that nobody waits for all of it.
    piece_bytes = 8 << 20

    def __init__(self, settings: RingSettings, shared: bool) -> None:
        self.spec = settings.spec
        self.pinned = settings.device == "pinned"
        # A daemon leaves the other cores to producers and models. A ring in the user's process follows torch's threads.
        self._copy = copy_into if shared else copy_in_parallel
        frames = settings.capacity + settings.hold
        needed = frames * self.spec.max_bytes
        if needed > (free := self._free_bytes(needed)):
            raise OutOfMemory(
                f"a ring of {self.spec} with capacity {settings.capacity} and hold {settings.hold} needs "
                f"{decimal(needed)}, but {self.device} has {decimal(free)} of memory free. Lower capacity or hold."
            )
        sizes = [field.max_bytes for field in self.spec.fields]
        self.spare = [HostBlock(SPARE_FACTOR * settings.capacity * size, populate=False) for size in sizes]
        self.ring = self._allocate([frames * size for size in sizes], shared)

    def write(self, run: Run, arrays: list[Array]) -> None:
        """Copies frames, or begins to: see `finished`."""
        blocks = self.spare if run.spare else self._host_ring
        for index, field in enumerate(self.spec.fields):
            array = arrays[index]
            self._copy(blocks[index].mirror.array(run.offsets[index], array.shape, field.carrier), array)

    @contextlib.contextmanager
    def slot(self, run: Run) -> Iterator[Any]:
        """A tensor to write one frame of one field to. The frame is in place on leaving the block."""
        import torch

        field, (block,) = self.spec.fields[0], self.spare if run.spare else self._host_ring
        array = block.mirror.array(run.offsets[0], field.shape, field.carrier)
        yield torch.from_numpy(array).view(getattr(torch, field.dtype))

    def finished(self) -> bool:
        """Whether all that was written can be read, and its sources are free."""
        return True

    def finish(self) -> None:
        """Waits until `finished`."""

    def pin(self, source: HostMirror) -> None:
        """Prepares memory that will be written from again and again."""

    def export(self) -> tuple[dict[str, Any], list[int]]:
        """What `Views.imported` needs in another process."""
        blocks = [*self.ring, *self.spare]
        layout = {"gpu": self.gpu_uuid, "pinned": self.pinned, "sizes": [block.size for block in blocks]}
        return layout, [block.fd for block in blocks]

    def _free_bytes(self, needed: int) -> int:
        return available_bytes()

    def _allocate(self, sizes: list[int], shared: bool) -> Sequence[Block]:
        self._host_ring = [HostBlock(size, populate=True, others_write=self.pinned) for size in sizes]
        return self._host_ring
