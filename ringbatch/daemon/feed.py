"""One producer's frames on their way into a ring, whichever transport brought them."""

import time
from collections.abc import Callable
from typing import Any

from ringbatch.daemon.hosted import Hosted
from ringbatch.daemon.inbox import Inbox
from ringbatch.daemon.loop import Loop
from ringbatch.errors import FrameError
from ringbatch.frames.chunk import Chunk, Label

# An acknowledgement wakes the producer, so one covers several frames unless the producer says that it is waiting.
_ACKNOWLEDGE_WITHIN = 0.01
_END = Chunk(0, [], (), Label("", None, 0, None))


class Feed:
    def __init__(self, hosted: Hosted, loop: Loop, who: dict[str, Any], tell: Callable[[int, int], object]) -> None:
        """`tell` passes on how many frames have been received and published."""
        self.hosted = hosted
        self.received = self.published = 0
        self._loop = loop
        self._tell: Callable[[int, int], object] | None = tell
        self._told = 0, 0
        self._awaited = 0
        self._inbox = Inbox(hosted, self._published, self.pump)
        hosted.join(self, lambda: {**who, "frames": self.published})

    def check_credit(self, count: int) -> None:
        if not 0 < count <= self.hosted.depth - self.received + self.published:
            raise FrameError(f"a producer may have 1 to {self.hosted.depth} frames in flight, but sent {count} more.")

    def add(self, chunk: Chunk) -> None:
        self.received += chunk.count
        self._inbox.chunks.append(chunk)

    def end(self) -> None:
        chunks = self._inbox.chunks
        if not chunks or chunks[-1] is not _END:
            chunks.append(_END)

    def hurry(self) -> None:
        """The producer is waiting for all that it has sent."""
        self._awaited = self.received
        self.acknowledge()

    def acknowledge(self) -> None:
        if self._tell and self._told != (self.received, self.published):
            self._told = self.received, self.published
            self._tell(*self._told)

    def close(self) -> None:
        """The producer has gone. What it had handed over still goes into the ring."""
        self._tell = None
        self._loop.soon(self.pump)

    def pump(self) -> None:
        chunks, hosted = self._inbox.chunks, self.hosted
        if chunks and chunks[0] is _END:
            chunks.popleft()
            hosted.end(self)
        elif chunks:
            hosted.resume(self)
            if not self._inbox.write():
                return self._acknowledge_soon()
        if chunks:
            self._loop.soon(self.pump)
        elif not self._tell:
            hosted.leave(self)

    def _published(self, count: int) -> None:
        self.published += count
        if self.published - self._told[1] >= self.hosted.depth // 4 or self._told[1] < self._awaited:
            self.acknowledge()
        else:
            self._acknowledge_soon()

    def _acknowledge_soon(self) -> None:
        self._loop.no_later_than(time.monotonic() + _ACKNOWLEDGE_WITHIN, self.acknowledge)
