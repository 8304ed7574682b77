"""A stream's memory, as its writers see it. A host ring loads no torch."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from rich.filesize import decimal

from ringbatch.errors import OutOfMemory
from ringbatch.frames.arrays import Array
from ringbatch.frames.copying import copy_for
from ringbatch.ring.memory.host import HostBlock, available_bytes
from ringbatch.ring.placement import Ticket
from ringbatch.ring.settings import RingSettings

if TYPE_CHECKING:
    from ringbatch.ring.memory.gpu_writer import GpuWriter
    from ringbatch.ring.memory.upload import Uploads

# In capacities: one for the waiting frames, and the rest for frames pinned while they are copied out.
SPARE_FACTOR = 4
# That a ring gives to its GPU's writer. It bounds the memory of the images that wait there to be converted.
FILLS_AT_ONCE = 32


class Block(Protocol):
    size: int
    fd: int  # For consumers.
    mirror: Any

    def read_only(self) -> Any: ...


class Store:
    """A ring in host memory. `shared` is for a daemon, whose consumers are other processes."""

    device = "cpu"
    gpu_uuid: bytes | None = None
    host_ring: Sequence[HostBlock] = ()
    gpu_writer: "GpuWriter | None" = None  # If there is one, it alone may fill tickets.
    # About a millisecond of copying. A longer chunk is published in pieces, so that nobody waits for all of it.
    piece_bytes = 8 << 20

    def __init__(self, settings: RingSettings, shared: bool, ahead: int = 0) -> None:
        self.spec = settings.spec
        self.pinned = settings.device == "pinned"
        self.ahead = ahead
        frames = settings.capacity + settings.hold + ahead
        needed = frames * self.spec.max_bytes
        # A daemon leaves the other cores to producers and models. A ring in the user's process follows torch's threads.
        self._copy = copy_for(needed, has_threads=not shared)
        if needed > (free := self._free_bytes(needed)):
            raise OutOfMemory(
                f"a ring of {self.spec} with capacity {settings.capacity} and hold {settings.hold} needs "
                f"{decimal(needed)}, but {self.device} has {decimal(free)} of memory free. Lower capacity or hold."
            )
        sizes = [field.max_bytes for field in self.spec.fields]
        self.spare = [HostBlock(SPARE_FACTOR * settings.capacity * size, populate=False) for size in sizes]
        self.ring = self._allocate([frames * size for size in sizes], shared)

    def write(self, ticket: Ticket, arrays: list[Array], uploads: "Uploads | None" = None) -> None:
        blocks = self.spare if ticket.spare else self.ring
        for index, field in enumerate(self.spec.fields):
            array, block = arrays[index], blocks[index]
            self._copy(block.mirror.array(ticket.starts[index] % block.size, array.shape, field.carrier), array)

    def slots(self, ticket: Ticket) -> list[Array]:
        """A ticket's rows of each field."""
        return self.rows(ticket.spare, ticket.starts, list(map(int.__sub__, ticket.ends, ticket.starts)))

    def rows(self, spare: bool, positions: Sequence[int], sizes: Sequence[int]) -> list[Array]:
        places = zip(self.spare if spare else self.ring, self.spec.fields, positions, sizes, strict=True)
        return [
            block.mirror.array(position % block.size, (size // field.row_bytes, *field.row_shape), field.carrier)
            for block, field, position, size in places
        ]

    def gpu_blocks(self, sizes: list[int]) -> list[Any]:
        """Memory beside a CUDA ring, for a producer's frames that are on that GPU already."""
        return []

    def _free_bytes(self, needed: int) -> int:
        return available_bytes()

    def _allocate(self, sizes: list[int], shared: bool) -> Sequence[Block]:
        writers: Any = "anyone" if self.pinned else "owner" if self.ahead else "maker"
        self.host_ring = [HostBlock(size, populate=True, writers=writers) for size in sizes]
        return self.host_ring
