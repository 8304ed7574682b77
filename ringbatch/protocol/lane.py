"""A producer's own few frames of shared memory: a queue of mirrored bytes for each field.

Producer and daemon each keep their own position in it, and move it alike. No bookkeeping is shared.
"""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from ringbatch.frames.spec import CARRIERS, Spec
from ringbatch.ring.memory.host import HostBlock, HostMirror


def lane_blocks(spec: Spec, depth: int) -> list[HostBlock]:
    sizes = [spec.sent_bytes] if spec.convert else [field.max_bytes for field in spec.fields]
    return [HostBlock(depth * size, populate=False, others_write=True) for size in sizes]


class Lane:
    def __init__(self, spec: Spec, depth: int, mirrors: Sequence[HostMirror]) -> None:
        self.spec = spec
        self.depth = depth
        self._columns = list(zip(spec.fields, mirrors, strict=True))
        self._offsets = [0] * len(mirrors)

    def next_arrays(self, rows: Sequence[int]) -> list[NDArray[Any]]:
        """The next so many rows of each field."""
        return [
            mirror.array(self._offsets[index], (rows[index], *field.row_shape), field.carrier)
            for index, (field, mirror) in enumerate(self._columns)
        ]

    def next_image(self, shape: Sequence[int], dtype: str) -> list[NDArray[Any]]:
        """For a stream that converts: a chunk of one image, of any size up to the stream's limit."""
        return [self._columns[0][1].array(self._offsets[0], (1, *shape), CARRIERS[dtype])]

    def advance(self, arrays: Sequence[NDArray[Any]]) -> None:
        for index, (_, mirror) in enumerate(self._columns):
            self._offsets[index] = (self._offsets[index] + arrays[index].nbytes) % mirror.size
