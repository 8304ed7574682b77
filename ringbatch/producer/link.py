"""What a producer's two transports have in common: a lane of frames in flight, freed by acknowledgements.

Frames stay in the lane until the ring has them. So after a break, those of a "block" stream can be sent again.
"""

import logging
import time
import uuid
from abc import ABC, abstractmethod
from collections import deque
from typing import Any, NamedTuple

from ringbatch.errors import ConfigError
from ringbatch.frames.arrays import as_array, copy_into
from ringbatch.frames.check import FrameCheck
from ringbatch.frames.chunk import Chunk, Label, end_mark
from ringbatch.frames.spec import Spec
from ringbatch.protocol.credit import Progress
from ringbatch.protocol.lane import Lane
from ringbatch.transform.image_check import check_for

log = logging.getLogger("ringbatch")

# The daemon can start on one piece of a long chunk while the next is being filled.
_PIECE_BYTES = 1 << 20
# Under "overwrite", a burst may wait for a daemon that is keeping up: one that is less than this far behind,
_LATE = 0.1
# or that has just confirmed frames, as it does every 10 ms while it takes any.
_BUSY = 0.02
_LOG_PAUSE = 10.0


class Sender(NamedTuple):
    stream: str
    source: str
    first_seq: int
    finished: bool  # Whether its frames are as the ring holds them, and skip the stream's conversion.


class Link(ABC):
    def __init__(self, sender: Sender) -> None:
        self.stream, self.source, self.seq, self._finished = sender  # `seq` is that of the next frame.
        self.gate: FrameCheck | None = None  # From the first welcome on.
        self.lane: Lane | None = None  # While connected.
        self.blocking = False
        self.in_flight = self.dropped = 0
        self._session = uuid.uuid4().hex
        self._life = ""  # Of the daemon that last welcomed it.
        # For each chunk or end mark: the seq after it, its frames, when it was sent, and the rest of it. Plain tuples,
        # which the garbage collector stops following: there can be thousands.
        self._flying: deque[tuple[int, int, float, tuple[Any, ...]]] = deque()
        self._again: deque[Chunk] = deque()
        self._progress = Progress(self.seq, self.seq, -1)
        self._confirmed_at = self._dialled_at = self._lost_at = self._quiet_until = 0.0

    def room(self) -> int:
        return self.lane.depth - self.in_flight if self.lane and not self._again else 0

    def send(self, chunk: Chunk, start: int) -> int:
        """Sends some of a chunk from frame `start` on, without waiting, and returns how many frames."""
        if self._again or not (sent := self._transmit(chunk, start, self.seq)):
            return 0
        self.seq += sent
        return sent

    def drop(self, count: int) -> None:
        """Gives up on frames. They use up their seqs, so that the daemon counts the gap."""
        self.seq += count
        self.dropped += count
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + _LOG_PAUSE
            log.warning("%s is slow or out of reach: source %r has dropped %d frames.", self, self.source, self.dropped)

    def end(self) -> None:
        if not self._again or self._again[-1].count or self._again[-1].label.seq != self.seq:
            self._again.append(end_mark(self.source, self.seq))
        self._send_again()

    def pump(self, until: float) -> None:
        """Connects if need be, and waits for news. It may return early, with none."""
        self._listen(until)
        if self._again:
            self._send_again()

    def overdue(self, patience: float | None) -> float:
        """When to stop waiting for room under "overwrite"."""
        since = self._flying[0][2] if self._flying else self._dialled_at
        if patience is None:
            return max(since + _LATE, self._confirmed_at + _BUSY)
        return max(since, self._lost_at) + patience

    def published(self) -> bool:
        """Whether the ring has all that was sent."""
        return not self._flying and not self._again

    def handed_over(self) -> bool:
        """Whether the daemon needs nothing more from this producer."""
        return not self._again and (not self._flying or self._reached(*self._flying[-1][:2], self._progress.received))

    @property
    def has_unsent(self) -> bool:
        """Whether messages wait for a `pump`."""
        return False

    def trouble(self) -> str:
        """Why there may be no connection."""
        return "Is `ringbatch serve` running?"

    @abstractmethod
    def first_patience(self) -> float:
        """Until when a first `push` should wait for the welcome, so that it can refuse a wrong frame itself."""

    @abstractmethod
    def hurry(self) -> None:
        """Asks for acknowledgements without delay."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _listen(self, until: float) -> None: ...

    @abstractmethod
    def _announce(self, chunk: Chunk, arrays: list[Any], seq: int) -> bool:
        """Hands over frames that are in the lane, or an end mark. If False, the daemon will see nothing of them."""

    def _transmit(self, chunk: Chunk, start: int, seq: int) -> int:
        lane = self.lane
        if not lane or not (room := lane.depth - self.in_flight):
            return 0
        if chunk.count > 1:
            chunk = chunk.part(start, start + min(room, max(1, _PIECE_BYTES // lane.spec.sent_bytes)))
        if lane.spec.convert:
            chunk = chunk.part(0, 1)
            arrays = lane.next_image(chunk.arrays[0].shape[1:], as_array(chunk.arrays[0], lane.spec.fields[0])[0])
        else:
            arrays = lane.next_arrays([len(array) for array in chunk.arrays])
        for index, array in enumerate(arrays):
            copy_into(array, chunk.arrays[index])  # NumPy skips this for a loan, which is in place already.
        if not self._announce(chunk, arrays, seq):
            return 0
        lane.advance(arrays)
        self._flying.append(
            (seq + chunk.count, chunk.count, time.monotonic(), (chunk.bounds, chunk.label[2:5], *arrays))
        )
        self.in_flight += chunk.count
        return chunk.count

    def _send_again(self) -> None:
        while self._again and self.lane:
            chunk = self._again[0]
            seq, sent = chunk.label.seq or 0, 0
            if not self._reached(seq + chunk.count, chunk.count, self._progress.published):
                if chunk.count and not (sent := self._transmit(chunk, 0, seq)):
                    return
                if not chunk.count:
                    if not self._announce(chunk, [], seq):
                        return
                    self._flying.append((seq, 0, time.monotonic(), ((), chunk.label[2:5])))
            self._again.popleft()
            if 0 < sent < chunk.count:
                self._again.appendleft(chunk.part(sent, chunk.count))

    def _reached(self, stop: int, count: int, seq: int) -> bool:
        return stop <= seq if count else stop < seq or stop <= self._progress.ended

    def _acknowledged(self, progress: list[int]) -> None:
        before, self._progress = self._progress, Progress(*progress)
        flying, published = self._flying, self._progress.published
        if published > before.published:
            self._confirmed_at = time.monotonic()
        while flying and (flying[0][0] < published or self._reached(*flying[0][:2], published)):
            self.in_flight -= flying.popleft()[1]

    def _hello(self) -> dict[str, Any]:
        seq = self._progress.published  # So a new daemon counts as a gap all that no daemon is known to have had.
        sender = {"source": self.source, "session": self._session, "seq": seq, "finished": self._finished}
        return {"op": "produce", "stream": self.stream, **sender}

    def _welcomed(self, welcome: dict[str, Any]) -> Spec:
        spec = Spec.parse(welcome["spec"]).converting(None if self._finished else welcome["convert"])
        if self.gate and spec != self.gate.spec:
            came = spec if str(spec) != str(self.gate.spec) else "another convert setting"
            raise ConfigError(f"{self} came back with {came}, where it had {self.gate.spec}. Make a new producer.")
        self.gate = check_for(self.stream, spec)
        self.blocking = welcome["overflow"] == "block"
        if welcome["life"] != self._life:  # The last daemon may have passed these on, and this one can't tell.
            self._life = welcome["life"]
            for chunk in self._again:
                chunk.label = chunk.label._replace(redelivered=True)
        self._progress, self._dialled_at = Progress(*welcome["progress"]), time.monotonic()
        return spec

    def _lost(self) -> None:
        fate = "will be sent again" if self.blocking else "count as dropped"
        log.warning("lost %s; waiting for it to come back. %d unconfirmed frames %s.", self, self.in_flight, fate)
        unconfirmed = [
            Chunk(count, arrays, bounds, Label(self.source, stop - count, *label))
            for stop, count, _, (bounds, label, *arrays) in self._flying
        ]
        if not self.blocking:  # They would be stale by then.
            self.dropped += self.in_flight
            unconfirmed = [chunk for chunk in unconfirmed if not chunk.count]
        self._again.extendleft(reversed(unconfirmed))
        self._flying.clear()
        self.in_flight, self.lane, self._lost_at = 0, None, time.monotonic()
