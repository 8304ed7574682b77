"""What is measured, and the frames that are sent for it."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringbatch.errors import Error
from ringbatch.frames.spec import Field, Spec, notation

# Distinct frames, sent in turn. A prime, so that a batch that is repeated or skipped breaks the turn.
POOL = 5


@dataclass(frozen=True)
class Case:
    shape: tuple[int, ...] = (3, 256, 224)
    dtype: str = "float32"
    batch_size: int = 32
    capacity: int = 128
    producers: int = 1
    consumers: int = 1
    # Frames that ringbatch is given in one `extend`. The hand-written ways always take a message for each frame.
    chunk: int = 1
    device: str = "cpu"
    # Frames a second from all producers together, or None for as fast as possible.
    rate: float | None = None
    seconds: float = 1.0
    reads: bool = False  # Whether consumers read every byte of each batch, as a model on the CPU does.

    @property
    def spec(self) -> str:
        return notation(self.dtype, self.shape)

    @cached_property
    def field(self) -> Field:
        return Spec.parse(self.spec).fields[0]


class Frames:
    """The same frames in every process, so that a consumer knows what it should get."""

    def __init__(self, case: Case) -> None:
        self._case = case
        random = np.random.default_rng(0)
        self._bytes = random.integers(0, 256, (POOL, case.field.max_bytes), np.uint8)
        self._bytes[:, 0] = np.arange(POOL)
        self.pool = self._bytes.view(case.field.carrier).reshape(POOL, *case.shape)
        self.end_columns = slice(None, None, max(1, case.field.max_bytes - 1))
        self._ends = self._bytes[:, self.end_columns].copy()
        self._checked = 0

    def source(self, start: float, producer: int, chunk: int) -> Iterator[NDArray[Any]]:
        """Chunks, or single frames if `chunk` is 1, each at the time planned for its last frame."""
        case, pool = self._case, self.pool
        items = (
            list(pool) if chunk == 1 else [pool[np.arange(at * chunk, at * chunk + chunk) % POOL] for at in range(POOL)]
        )
        if case.rate is None:
            yield from itertools.cycle(items)
        for index, item in enumerate(itertools.cycle(items)):
            time.sleep(
                max(0.0, self.planned(start, (index * case.producers + producer + 1) * chunk) - time.monotonic())
            )
            yield item

    def planned(self, start: float, frames: int) -> float:
        """When the last of so many frames is due to be sent. A sender that falls behind is charged for it."""
        return start + frames / (self._case.rate or float("inf"))

    def check(self, rows: NDArray[np.uint8], whole: bool) -> None:
        """`rows` are each frame's bytes or, unless `whole`, its first and last byte."""
        # Frames of several producers come in any order, so each is known by its first byte.
        turns = np.arange(self._checked, self._checked + len(rows)) if self._case.producers == 1 else rows[:, 0]
        if whole:
            right = all(np.array_equal(row, self._bytes[turn % POOL]) for row, turn in zip(rows, turns, strict=True))
        else:
            right = np.array_equal(rows, self._ends[turns % POOL])
        if not right or len(rows) != self._case.batch_size:
            raise Error(f"the batch after frame {self._checked} doesn't hold the frames that were sent.")
        self._checked += len(rows)
