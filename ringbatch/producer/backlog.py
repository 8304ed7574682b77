"""What a producer is given before it has ever reached its daemon, and so before it can check it."""

import sys
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ringbatch.frames.check import FrameCheck
from ringbatch.frames.chunk import Chunk

MAX_BYTES = 64 << 20
MAX_CALLS = 4096

Check = Callable[[FrameCheck, Any], list[Chunk]]


class Backlog:
    def __init__(self) -> None:
        self._unchecked: deque[tuple[Check | None, Any]] = deque()
        self._checked: deque[Chunk] = deque()
        self._nbytes = 0

    def __bool__(self) -> bool:
        return bool(self._unchecked or self._checked)

    @property
    def full(self) -> bool:
        return self._nbytes >= MAX_BYTES or len(self._unchecked) >= MAX_CALLS

    def add(self, check: Check | None, frames: Any) -> None:
        """A `check` of None stands for the end of the stream."""
        self._unchecked.append((check, self._copy(frames)))

    def drain(self, gate: FrameCheck, send: Callable[[Chunk, int], int], end: Callable[[], None]) -> None:
        """Sends what can go without waiting. Refused frames are dropped, and their error is raised."""
        while self:
            if self._checked:
                chunk = self._checked[0]
                if chunk.count and not (sent := send(chunk, 0)):
                    return
                self._checked.popleft()
                if chunk.count and sent < chunk.count:
                    self._checked.appendleft(chunk.part(sent, chunk.count))
            else:
                check, frames = self._unchecked.popleft()
                if check:
                    self._checked.extend(check(gate, frames))
                else:
                    end()

    def _copy(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if isinstance(value, Mapping):
            return {name: self._copy(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._copy(item) for item in value]
        if isinstance(value, int | float | complex | None):
            return value
        value = value.detach().to("cpu", copy=True) if torch and isinstance(value, torch.Tensor) else np.array(value)
        self._nbytes += value.nbytes
        return value
