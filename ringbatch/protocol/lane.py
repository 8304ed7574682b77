"""A producer's shared memory: a queue of mirrored bytes for each field, notes about its frames, and a few counters.

Producer and daemon each keep their own position in the queues, and move it alike. Each counter has one writer, so
there is no lock that a killed process could leave held. docs/c.md has the protocol.
"""

import mmap
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from ringbatch.frames.arrays import Array
from ringbatch.frames.check import FrameCheck
from ringbatch.frames.copying import fence
from ringbatch.frames.labels import MAX_META_BYTES
from ringbatch.ring.memory.host import HostBlock, HostMirror, round_up

# The state, as int64s. The producer's words, and then the daemon's, have cache lines of their own.
WRITTEN, WRITING = 0, 1
ASLEEP = 16  # The daemon sets it, and then looks for notes once more. The producer clears it when it sends a `Wake`.
WAKE_SEQ = 17  # A frame with a lower seq needs no `Wake`: the daemon will look by itself within about 2 ms.
READ, RECEIVED, PUBLISHED, ENDED, FAILED, OPEN = range(32, 38)
SHIFTS, LIMITS = 64, 128  # One for each field.
STATE_BYTES = mmap.PAGESIZE  # The words take 4096 bytes of it.

# Seq, stamp, bytes of details, frames and flags. A note of no frames ends the stream.
NOTE = struct.Struct("<qqIHH")
REDELIVERED, IN_RING, ON_GPU = 1, 2, 4


class LaneState:
    def __init__(self, state: HostMirror, notes: HostMirror) -> None:
        self.words = memoryview(state.array(0, (STATE_BYTES,), np.dtype("uint8")).data).cast("q")
        self.notes = memoryview(notes.array(0, (2 * notes.size,), np.dtype("uint8")).data)
        self.notes_bytes = notes.size
        self.fence = fence  # Keeps earlier reads and writes before later ones, as another core sees them.


def notes_bytes(check: FrameCheck, depth: int) -> int:
    """Room for a full lane of frames with a little `meta`, or for the longest single note."""
    return depth * (128 + 9 * len(check.spec.fields)) + 2 * MAX_META_BYTES + 4096


def slot_bytes(check: FrameCheck) -> list[int]:
    """Frames that differ in shape each start a slot, so that a lane touches only as many pages as they need."""
    return [round_up(size, 64) if check.takes_other_shapes else 0 for size in check.sent_bytes]


def lane_blocks(check: FrameCheck, depth: int) -> list[HostBlock]:
    sizes = [slot or size for slot, size in zip(slot_bytes(check), check.sent_bytes, strict=True)]
    return [HostBlock(depth * size, populate=False, writers="anyone") for size in sizes]


class Area:
    """Memory in which a lane's frames can lie. A position of the lane is `shifts` before that of the area."""

    def __init__(self, mirrors: Sequence[Any], flag: int = 0, fds: Sequence[int] = (), owner: object = None) -> None:
        self.mirrors, self.flag, self.fds = mirrors, flag, fds
        self.shifts = [0] * len(mirrors)
        self._owner = owner  # It keeps the descriptors open.


class Lane:
    def __init__(self, check: FrameCheck, depth: int, own: Area) -> None:
        self.depth = depth
        self.own = own
        self.positions = [0] * len(own.mirrors)
        self.carriers = [field.carrier for field in check.spec.fields]
        self._slot_bytes = slot_bytes(check)

    def offset(self, area: Area, field: int) -> int:
        return int((self.positions[field] + area.shifts[field]) % area.mirrors[field].size)

    def next_arrays(self, area: Area, shapes: Sequence[Any], dtypes: Sequence[Any]) -> list[Array]:
        arrays = []
        for field, mirror in enumerate(area.mirrors):
            offset = (self.positions[field] + area.shifts[field]) % mirror.size
            arrays.append(mirror.array(offset, shapes[field], dtypes[field]))
        return arrays

    def advance(self, arrays: Sequence[Array]) -> None:
        for field, array in enumerate(arrays):
            self.positions[field] += self._slot_bytes[field] or array.nbytes
