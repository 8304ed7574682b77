"""Holds back the end of a lease until the GPU has finished the work that was queued on its batch."""

import functools
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from ringbatch.ring.memory.gpu import Gpu

# How often a waiting consumer looks whether the GPU has finished with earlier batches.
POLL = 0.001
_FIRST_WITH_CONTEXT_EVENTS = 12050

_Lease = tuple[Callable[[], object], object]


class Fences:
    """One for each GPU in a process, so that any consumer's `get` also ends the leases of closed ones."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._dropped: deque[_Lease] = deque()
        self._fenced: deque[tuple[Any, list[_Lease]]] = deque()
        self._spare_events: list[Any] = []
        self._lock = threading.Lock()

    @property
    def waiting(self) -> bool:
        return bool(self._dropped or self._fenced)

    def deferred(self, release: Callable[[], object], memory: object) -> Callable[[], object]:
        """For a finalizer, where a fence could break a graph capture. `memory` stays mapped until the release."""
        return functools.partial(self._dropped.append, (release, memory))

    def advance(self) -> int:
        """Fences what was dropped, releases what has passed, and returns the number of fences still standing."""
        with self._lock:
            if count := len(self._dropped):
                event = self._record()  # If this fails, they wait for the next fence.
                self._fenced.append((event, [self._dropped.popleft() for _ in range(count)]))
            while self._fenced and self._gpu.has_passed(self._fenced[0][0]):
                event, leases = self._fenced.popleft()
                self._spare_events.append(event)
                for release, _ in leases:
                    release()
            return len(self._fenced)

    def drain(self) -> None:
        while self.advance():
            time.sleep(POLL)

    def _record(self) -> Any:
        if not self._spare_events:
            self._spare_events.append(self._gpu.new_event())
        if self._gpu.version >= _FIRST_WITH_CONTEXT_EVENTS:
            # It covers every stream, TensorRT's too.
            self._gpu.call("cuCtxRecordEvent", self._gpu.context, self._spare_events[-1])
        else:
            self._gpu.call("cuCtxSynchronize")  # The event, unrecorded, then counts as passed.
        return self._spare_events.pop()


@functools.cache
def fences_of(gpu: Gpu) -> Fences:
    return Fences(gpu)
