"""One producer's frames on their way into a ring, in order, whichever transport brought them."""

from collections import deque
from collections.abc import Callable
from typing import Any

from ringbatch.daemon.hosted import Hosted
from ringbatch.daemon.loop import Loop
from ringbatch.errors import FrameError
from ringbatch.frames.chunk import Chunk


class Feed:
    def __init__(self, hosted: Hosted, loop: Loop, who: dict[str, Any], acknowledge: Callable[[], None]) -> None:
        self.hosted = hosted
        self.received = self.published = 0
        self._loop = loop
        self._acknowledge: Callable[[], None] | None = acknowledge
        self._queue: deque[Chunk | None] = deque()  # None is the producer's end.
        self._start = 0
        hosted.join(self, lambda: {**who, "frames": self.published})

    def check_credit(self, count: int) -> None:
        if not 0 < count <= self.hosted.depth - self.received + self.published:
            raise FrameError(f"a producer may have 1 to {self.hosted.depth} frames in flight, but sent {count} more.")

    def add(self, chunk: Chunk) -> None:
        self.received += chunk.count
        self._queue.append(chunk)

    def end(self) -> None:
        if not self._queue or self._queue[-1]:
            self._queue.append(None)

    def close(self) -> None:
        """The producer has gone. What it had handed over still goes into the ring."""
        self._acknowledge = None
        self._loop.soon(self.pump)

    def pump(self) -> None:
        queue, hosted = self._queue, self.hosted
        if queue and (chunk := queue[0]):
            hosted.resume(self)
            if not (count := hosted.write(chunk, self._start, self._published, self.pump)):
                return
            self._start += count
            if self._start == chunk.count:
                self._start = 0
                queue.popleft()
        elif queue:
            queue.popleft()
            hosted.end(self)
        if queue:
            self._loop.soon(self.pump)
        elif not self._acknowledge:
            hosted.leave(self)

    def _published(self, count: int) -> None:
        self.published += count
        if self._acknowledge:
            self._acknowledge()
