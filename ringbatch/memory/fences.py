"""Holds back the end of a lease until the GPU has finished the work that was queued on its batch."""

import functools
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from ringbatch.memory.gpu import Gpu

_FIRST_WITH_CONTEXT_EVENTS = 12050


class Fences:
    """One for each GPU in a process, so that any consumer's `get` also ends the leases of closed ones."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._dropped: deque[Callable[[], None]] = deque()
        self._fenced: deque[tuple[Any, list[Callable[[], None]]]] = deque()
        self._spare_events: list[Any] = []
        self._lock = threading.Lock()

    def defer(self, release: Callable[[], None]) -> None:
        """Safe in a finalizer: a call to the driver there could break a graph capture in progress."""
        self._dropped.append(release)

    def advance(self) -> int:
        """Fences what was dropped, releases what has passed, and returns the number of fences still standing."""
        with self._lock:
            if self._dropped:
                releases = [self._dropped.popleft() for _ in range(len(self._dropped))]
                self._fenced.append((self._record(), releases))
            while self._fenced and self._gpu.has_passed(self._fenced[0][0]):
                event, releases = self._fenced.popleft()
                self._spare_events.append(event)
                for release in releases:
                    release()
            return len(self._fenced)

    def _record(self) -> Any:
        event = self._spare_events.pop() if self._spare_events else self._gpu.new_event()
        if self._gpu.version >= _FIRST_WITH_CONTEXT_EVENTS:
            self._gpu.call("cuCtxRecordEvent", self._gpu.context, event)  # Covers every stream, TensorRT's too.
        else:
            self._gpu.call("cuCtxSynchronize")  # The event, unrecorded, then counts as passed.
        return event


@functools.cache
def fences_of(gpu: Gpu) -> Fences:
    return Fences(gpu)
