"""One producer's frames on their way into a ring, over however many connections it takes."""

import time
from collections.abc import Callable
from typing import Any

from ringbatch.daemon.served_stream import ServedStream
from ringbatch.errors import FrameError
from ringbatch.frames import labels
from ringbatch.frames.check import FrameCheck
from ringbatch.frames.chunk import Chunk, end_mark
from ringbatch.ingest.loop import Loop
from ringbatch.ingest.queue import Inbox
from ringbatch.ingest.seq_tracker import Sender
from ringbatch.protocol.credit import Progress

# An acknowledgement wakes the producer, so one covers several frames unless the producer says that it is waiting.
_ACKNOWLEDGE_WITHIN = 0.01


class Feed:
    def __init__(self, hosted: ServedStream, loop: Loop, sender: Sender, who: dict[str, Any]) -> None:
        self.hosted = hosted
        self.source = sender.source
        self._loop, self._sender, self._who = loop, sender, who
        self._connections: dict[object, Callable[[Progress], object]] = {}
        self._inbox = Inbox(hosted, self._published, self.pump)
        self._published_seq, self._ended_seq = sender.next_seq, -1
        self._told = self.progress
        self._awaited = self._in_flight = self._frames = 0
        hosted.join(sender.source, sender.session, self)

    @classmethod
    def of(cls, hosted: ServedStream, loop: Loop, hello: dict[str, Any], transport: str, pid: int | None) -> "Feed":
        """A producer that comes back gets the feed that it had, so that its frames stay in order."""
        source, session = labels.source(hello.get("source")), labels.session(hello.get("session"))
        seq = labels.seq(hello.get("seq")) or 0
        if session is None:
            raise FrameError("a producer's greeting must have a session.")
        if isinstance(feed := hosted.producers.get((source, session)), Feed):
            return feed
        return cls(hosted, loop, hosted.tally.sender(source, session, seq), {"transport": transport, "pid": pid})

    @property
    def progress(self) -> Progress:
        return Progress(self._sender.next_seq, self._published_seq, self._ended_seq)

    def connect(self, connection: object, tell: Callable[[Progress], object]) -> None:
        self._connections[connection] = tell

    def disconnect(self, connection: object) -> None:
        """What the producer had handed over still goes into the ring."""
        self._connections.pop(connection, None)
        self._loop.soon(self.pump)

    def welcome(self) -> dict[str, Any]:
        return {**self.hosted.welcome(), "progress": self.progress}

    def describe(self) -> dict[str, Any]:
        return {"source": self.source, **self._who, "frames": self._frames}

    def check_credit(self, count: int) -> None:
        depth = self.hosted.depth
        # Frames that a producer gave up on with its last connection may still be waiting beside those of the next.
        if type(count) is not int or not 0 < count <= min(depth, 2 * depth - self._in_flight):
            raise FrameError(f"a producer may have 1 to {depth} frames in flight, but sent {count} more.")

    def add(self, chunk: Chunk) -> None:
        chunk = self.hosted.tally.fresh(chunk, self._sender)
        if chunk.count:
            self._in_flight += chunk.count
            self._inbox.chunks.append(chunk)

    def end(self, seq: object) -> None:
        at, chunks = labels.seq(seq) or 0, self._inbox.chunks
        if at >= self._sender.next_seq:  # Else it is sent again, from before frames that have come.
            mark = self.hosted.tally.fresh(end_mark(self.source, at), self._sender)
            self._ended_seq = at
            if not chunks or chunks[-1].count:
                chunks.append(mark)
            self.acknowledge()

    def hurry(self) -> None:
        """The producer is waiting for all that it has sent."""
        self._awaited = self._sender.next_seq
        self.acknowledge()

    def acknowledge(self) -> None:
        if self._told != (progress := self.progress):
            self._told = progress
            for tell in self._connections.values():
                tell(progress)

    def pump(self) -> None:
        chunks, hosted = self._inbox.chunks, self.hosted
        if chunks and not chunks[0].count:
            chunks.popleft()
            hosted.end(self)
        elif chunks:
            hosted.resume(self)
            if not self._inbox.write():
                return self._acknowledge_soon()
        if chunks:
            self._loop.soon(self.pump)
        elif not self._connections and not self._in_flight:
            hosted.leave(self.source, self._sender.session, self)

    def _published(self, piece: Chunk) -> None:
        self._in_flight -= piece.count
        self._frames += piece.count
        self._published_seq, told = (piece.label.seq or 0) + piece.count, self._told.published
        if not self._connections:
            self._loop.soon(self.pump)
        elif self._published_seq - told >= self.hosted.depth // 4 or told < self._awaited:
            self.acknowledge()
        else:
            self._acknowledge_soon()

    def _acknowledge_soon(self) -> None:
        self._loop.no_later_than(time.monotonic() + _ACKNOWLEDGE_WITHIN, self.acknowledge)


def gate_of(hosted: ServedStream, hello: dict[str, Any]) -> FrameCheck:
    """A replay sends frames as the ring held them, which must not be converted again."""
    return hosted.stream.finished_gate if hello.get("finished") else hosted.gate
