"""Sees to it that the rings which a reload has finished with give their memory back."""

import time
import weakref

from ringbatch.daemon.process import collect_garbage
from ringbatch.ingest.loop import Loop
from ringbatch.ring.memory.store import Store

# Time for peers and workers to let go. A collection pauses every stream, so each further wait is four times as long.
_FIRST_WAIT = 0.25


class OldRings:
    """Senders, decoders and streams refer to each other, and Python's collector counts objects and not their bytes."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._stores = weakref.WeakSet[Store]()
        self._wait = _FIRST_WAIT

    def add(self, store: Store) -> None:
        self._stores.add(store)
        self._wait = _FIRST_WAIT
        self._loop.no_later_than(time.monotonic() + self._wait, self._collect)

    def _collect(self) -> None:
        if self._stores:
            collect_garbage()
        if self._stores:
            self._wait *= 4
            self._loop.no_later_than(time.monotonic() + self._wait, self._collect)
