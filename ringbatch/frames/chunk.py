"""Checked frames on their way to a ring, and what is known about them."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, Protocol, TypeAlias

import numpy as np
from msgspec import Struct

from ringbatch.frames.arrays import Array

# One stamp that all the frames share, or an int64 for each, little-endian.
Stamps: TypeAlias = int | bytes
# For each field: None if it is fixed, else the row at which each frame starts, and then the total.
Bounds: TypeAlias = tuple[list[int] | None, ...]
# Queues a kernel, given the address of its jobs on the GPU and their number.
Launch: TypeAlias = Callable[[int, int], None]


def lengths_of(bounds: list[int]) -> list[int]:
    return [high - low for low, high in pairwise(bounds)]


class Label(Struct, array_like=True, gc=False):
    """What a sender says about some frames. `seq` numbers the first. `meta` and `info` are packed."""

    source: str
    seq: int | None
    stamps: Stamps
    meta: bytes | None = None
    redelivered: bool = False  # An earlier daemon may have passed them on already.
    info: bytes | None = None
    origin: int = 0  # In a daemon, a random number for the session that sent them, if a reply can reach that.

    def part(self, start: int, stop: int) -> "Label":
        seq = None if self.seq is None else self.seq + start
        stamps = self.stamps if isinstance(self.stamps, int) else self.stamps[8 * start : 8 * stop]
        return Label(self.source, seq, stamps, self.meta, self.redelivered, self.info, self.origin)

    def stamp(self, frame: int) -> int:
        if isinstance(self.stamps, int):
            return self.stamps
        return int.from_bytes(self.stamps[8 * frame : 8 * frame + 8], "little", signed=True)


class Record(Struct, array_like=True, gc=False):
    """Frames that a ring took together, at `arrival` nanoseconds on the monotonic clock."""

    frames: int
    arrival: int
    label: Label

    def part(self, start: int, stop: int) -> "Record":
        return self if stop - start == self.frames else Record(stop - start, self.arrival, self.label.part(start, stop))


class GpuWork(Protocol):
    """What a fill can queue on its ring's GPU. The work of many fills is waited for together."""

    def copy(self, target: Array, source: Array) -> None:
        """Into a contiguous tensor on the GPU."""

    def fetch(self, source: Array) -> Array:
        """The same values on the GPU, where they stay until the work is done."""

    def launch(self, kernel: Launch, job: bytes) -> None:
        """The jobs of equal kernels share one launch, which follows all the copies."""


class Transform(Protocol):
    """A step between a chunk's arrays and the ring. It takes one frame at a time."""

    def plan(self, frame: "Chunk") -> "Chunk":
        """The frame with the label and bounds that it will have in the ring. Quick, since the loop calls it."""

    def fill(self, frame: "Chunk", slots: list[Array], gpu: GpuWork | None = None) -> None:
        """Writes a planned frame's rows of each field, through `gpu` if they are on one. It is thread-safe."""


class Chunk(Struct, gc=False):
    """Frames of one source, as an array of rows for each field. One with no arrays marks the end of a stream."""

    count: int
    arrays: list[Array]
    bounds: Bounds
    label: Label
    transform: Transform | None = None
    in_ring: bool = False  # Whether its producer wrote it into slots of the ring.

    def part(self, start: int, stop: int) -> "Chunk":
        stop = min(stop, self.count)
        if stop - start == self.count:
            return self
        arrays = [
            array[start:stop] if rows is None else array[rows[start] : rows[stop]]
            for array, rows in zip(self.arrays, self.bounds, strict=True)
        ]
        bounds = tuple(rows and [row - rows[start] for row in rows[start : stop + 1]] for rows in self.bounds)
        return Chunk(stop - start, arrays, bounds, self.label.part(start, stop), self.transform, self.in_ring)

    def continues(self, previous: "Chunk") -> bool:
        """Whether these are two single frames that one label can describe, but for their stamps."""
        ours, theirs = self.label, previous.label
        return (
            self.count == previous.count == 1
            and ours.seq == (theirs.seq or 0) + 1
            and (ours.source, ours.meta, ours.redelivered) == (theirs.source, theirs.meta, theirs.redelivered)
            and ours.info is theirs.info
            and ours.origin == theirs.origin
            and type(ours.stamps) is type(theirs.stamps) is int
        )


def end_mark(source: str, seq: int) -> Chunk:
    return Chunk(0, [], (), Label(source, seq, 0))


def joined(frames: list[Chunk]) -> Chunk:
    """One chunk from frames of fixed size that each continue the one before."""
    first = frames[0]
    if len(frames) == 1:
        return first
    arrays: list[Any] = [np.concatenate(column) for column in zip(*[frame.arrays for frame in frames], strict=True)]
    label = first.label.part(0, 1)
    label.stamps = np.array([frame.label.stamps for frame in frames], "<i8").tobytes()
    return Chunk(len(frames), arrays, first.bounds, label)
