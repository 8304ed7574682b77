"""What a producer is given before it has ever reached its daemon, and so before it can check it."""

import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from ringbatch.errors import FrameError
from ringbatch.frames.check import FrameCheck
from ringbatch.frames.chunk import Chunk, Label, end_mark
from ringbatch.frames.packet import Encoded

MAX_BYTES = 64 << 20
MAX_CALLS = 4096

# Turns what a call was given into chunks. None stands for the end of the stream.
Admit: TypeAlias = Callable[[FrameCheck, Any, Label], list[Chunk]] | None


class Backlog:
    def __init__(self) -> None:
        self.calls: list[tuple[Admit, Any, Label]] = []
        self._nbytes = 0

    @property
    def full(self) -> bool:
        return self._nbytes >= MAX_BYTES or len(self.calls) >= MAX_CALLS

    def add(self, admit: Admit, frames: Any, label: Label) -> None:
        self.calls.append((admit, self._copy(frames), label))

    def checked(self, check: FrameCheck) -> tuple[list[Chunk], FrameError | None]:
        """The chunks, and the first refusal. Refused calls are left out."""
        chunks, refusal = [], None
        for admit, frames, label in self.calls:
            try:
                chunks += [c for c in admit(check, frames, label) if c.count] if admit else [end_mark(label.source, 0)]
            except FrameError as error:
                refusal = refusal or error
        return chunks, refusal

    def _copy(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if isinstance(value, Mapping):
            return {name: self._copy(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._copy(item) for item in value]
        if isinstance(value, Encoded):  # Its bytes can't change.
            self._nbytes += len(value.data)
            return value
        if isinstance(value, int | float | complex | None):
            return value
        value = value.detach().to("cpu", copy=True) if torch and isinstance(value, torch.Tensor) else np.array(value)
        self._nbytes += value.nbytes
        return value
