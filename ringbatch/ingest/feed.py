"""An `rb.Producer` as the daemon knows it, over however many connections it takes."""

import logging
import math
import time
from collections.abc import Callable
from typing import Any, Protocol

from ringbatch.errors import ConfigError, FrameError, ResourceError, quoted
from ringbatch.frames import labels
from ringbatch.frames.check import FrameCheck
from ringbatch.frames.chunk import Chunk, end_mark
from ringbatch.frames.packet import PACKETS_IN_FLIGHT, Encoded
from ringbatch.ingest.queue import IngestQueue
from ringbatch.ingest.sender import Sender
from ringbatch.protocol.messages import AskTime, Produce, Progress

# Each may have a lane's worth of frames waiting in the daemon's memory.
MAX_PRODUCERS = 1024
# Between two connections a producer looks like one that has left. If it was told to come again, it has this long.
_RETURN = 2.0
# Seconds, which are a third of a camera's frame.
_CLEARLY_OFF = 0.01

log = logging.getLogger("ringbatch")


class Connection(Protocol):
    def report(self) -> None:
        """The feed's progress has changed."""

    def reassure(self) -> None:
        """Shows the producer that the daemon is at work."""

    def dismiss_if_outdated(self) -> bool:
        """Tells the producer to connect again, if its welcome no longer holds. What it sends until then is taken."""

    def hang_up(self) -> None: ...


class Feed(Sender):
    def __init__(self, queue: IngestQueue, hello: Produce, who: dict[str, Any]) -> None:
        super().__init__()
        if len(queue.producers) >= MAX_PRODUCERS:
            raise ResourceError(f"the stream has {MAX_PRODUCERS} producers already, which is the limit.")
        self.queue, self.source, self._who = queue, hello.source, who
        self.session = queue.tracker.session(hello.source, hello.session, hello.seq)
        self.published, self._frames = self.session.next_seq, 0
        self.end_received = self.ended_seq = -1  # They differ while a decoder gives up its last pictures.
        self.connections: dict[Connection, None] = {}
        self.listeners: dict[Connection, None] = {}  # A closed connection stays here while its frames do.
        self._sent_packets = self._has_warned = False
        self._clock: AskTime | None = None
        self._key = hello.source, hello.session
        self._dismissed = set[Connection]()
        self._is_returning, self._depth = False, 0
        queue.join(self._key, self)

    @classmethod
    def of(cls, queue: IngestQueue, hello: Produce, transport: str, pid: int | None) -> "Feed":
        """A producer that comes back gets the feed that it had, so that its frames stay in order."""
        labels.source(hello.source), labels.session(hello.session)
        if not isinstance(feed := queue.producers.get((hello.source, hello.session)), Feed):
            feed = cls(queue, hello, {"transport": transport, "pid": pid})
        if hello.seq > feed.session.next_seq and not feed.in_flight:  # Another daemon took those between: no gap.
            feed.published = feed.session.next_seq = hello.seq
        return feed

    @property
    def progress(self) -> Progress:
        return Progress(self.session.next_seq, self.published, self.ended_seq, self.session.failed, self.end_received)

    def describe(self) -> dict[str, Any]:
        clock = self._clock
        return {
            "source": self.source,
            **self._who,
            "frames": self._frames,
            "clock": "daemon" if clock and clock.is_corrected else "own",
            "clock_offset": clock.offset if clock else None,
            "clock_uncertainty": clock.uncertainty if clock else None,
        }

    def note_clock(self, clock: AskTime) -> None:
        if clock.offset is None or clock.uncertainty is None or not math.isfinite(clock.offset + clock.uncertainty):
            return
        self._clock = clock
        if abs(clock.offset) > clock.uncertainty + _CLEARLY_OFF and not (clock.is_corrected or self._has_warned):
            self._has_warned, way = True, "ahead of" if clock.offset > 0 else "behind"
            advice = 'Synchronise the clocks, or make its Producer with clock="daemon".'
            log.warning(
                "the clock of %s is %.3f s %s the daemon's. %s", quoted(self.source), abs(clock.offset), way, advice
            )

    def connect(self, connection: Connection) -> None:
        self.connections[connection] = self.listeners[connection] = None
        self._depth = max(self._depth, self.queue.depth)
        for old in list(self._dismissed):
            old.hang_up()
        self.stop_waiting()

    def disconnect(self, connection: Connection) -> None:
        """What the producer had handed over still goes into the ring."""
        self.connections.pop(connection, None)
        if connection in self._dismissed:
            self._dismissed.remove(connection)
            self._is_returning = True
            self.queue.loop.at(time.monotonic() + _RETURN, self.stop_waiting)
        self._leave_if_done()

    def stop_waiting(self) -> None:
        self._is_returning = False
        self.queue.loop.cancel(self.stop_waiting)
        self._leave_if_done()

    def follow_change(self) -> None:
        self._dismissed.update([connection for connection in self.connections if connection.dismiss_if_outdated()])

    def add(self, chunk: Chunk) -> int:
        depth = max(self._depth, PACKETS_IN_FLIGHT) if type(chunk) is Encoded else self._depth
        # Frames that a producer gave up on with its last connection may still be waiting beside those of the next.
        repeated = max(0, self.session.next_seq - (chunk.label.seq or 0))
        if not 0 < chunk.count <= min(depth, 2 * depth - self.in_flight + repeated):
            raise FrameError(f"a producer may have 1 to {depth} frames in flight, but sent {chunk.count} more.")
        if type(chunk) is Encoded:
            self._sent_packets = True
            self.queue.life.sending.add(self)
        elif self._sent_packets and self.queue.decoders and self.queue.decoders.holds_packets(self._key):
            if (fresh := self.queue.tracker.fresh(chunk, self.session)).count:
                self._drain_decoder(lambda: self.queue.enqueue(self, fresh))
            return fresh.count
        return self.queue.add(self, chunk, self.session)

    def skip_to(self, seq: int) -> None:
        if seq > self.session.next_seq:
            self.queue.tracker.skip(self.source, self.session, seq - self.session.next_seq)

    def reassure(self) -> None:
        for connection in self.connections:
            connection.reassure()

    def end(self, seq: int) -> None:
        if seq < self.session.next_seq:  # It is sent again, from before frames that have come.
            return
        self.end_received, mark = seq, self.queue.tracker.fresh(end_mark(self.source, seq), self.session)

        def confirm() -> None:
            self.ended_seq = max(self.ended_seq, seq)
            self.queue.add_end(self, mark)

        if not self._drain_decoder(confirm):
            confirm()

    def settled(self, piece: Chunk, failed: bool) -> None:
        if piece.count:
            self.queue.life.sending.add(self)
            self.published = (piece.label.seq or 0) + piece.count
            self._frames += 0 if failed else piece.count
            self.session.failed += piece.count if failed else 0
        for listener in tuple(self.listeners):
            listener.report()
        if len(self.listeners) != len(self.connections) or not self.connections:
            self._leave_if_done()

    def hang_up(self) -> None:
        for connection in list(self.connections):
            connection.hang_up()
        self.listeners = {}
        self.stop_waiting()

    def _leave_if_done(self) -> None:
        if not self.chunks and not self.in_flight:
            self.listeners = self.connections.copy()
            gone = not self.connections and not self._is_returning and self.queue.producers.get(self._key) is self
            if gone and not self._drain_decoder(self._leave_if_done):
                self.queue.leave(self._key)

    def _drain_decoder(self, then: Callable[[], None]) -> bool:
        """A decoder holds some pictures back, to put them in order. False, and nothing is called, if it has none."""

        def drained() -> None:
            self.in_flight -= 1
            then()
            self.queue.pump()

        if not (decoders := self.queue.decoders) or not decoders.holds_packets(self._key):
            return False
        self.in_flight += 1
        decoders.drain(self._key, drained)
        return True


def check_of(queue: IngestQueue, hello: Produce) -> FrameCheck:
    """A replay sends frames as the ring held them, which must not be converted again."""
    return queue.finished_check if hello.finished else plain_check(queue)


def plain_check(queue: IngestQueue) -> FrameCheck:
    if queue.derived_from:
        raise ConfigError(f"this stream is made from {quoted(queue.derived_from)}. Send frames to that one.")
    return queue.check
