"""Chunks that wait to be written to one ring, in order."""

from collections import deque
from collections.abc import Callable

from ringbatch.daemon.served_stream import ServedStream
from ringbatch.frames.chunk import Chunk, joined
from ringbatch.ingest.loop import Task

# Up to this size, copying a frame once more costs less than taking it through the ledger alone.
_SMALL_BYTES = 16 << 10


class Inbox:
    def __init__(self, hosted: ServedStream, published: Callable[[Chunk], None], retry: Task) -> None:
        self.chunks: deque[Chunk] = deque()
        self._hosted, self._published, self._retry = hosted, published, retry
        spec = hosted.gate.spec
        self._joins = not (spec.ragged or spec.convert) and spec.max_bytes <= _SMALL_BYTES
        self._start = 0

    def write(self) -> bool:
        """Writes a piece. False if there is no room, in which case `retry` is called when there may be."""
        chunks = self.chunks
        if self._joins and len(chunks) > 1 and not self._start:
            run = [chunks.popleft()]
            while chunks and chunks[0].continues(run[-1]):
                run.append(chunks.popleft())
            chunks.appendleft(joined(run))
        count = self._hosted.write(chunks[0], self._start, self._published, self._retry)
        self._start += count
        if self._start == chunks[0].count:
            self._start = 0
            chunks.popleft()
        return count > 0
