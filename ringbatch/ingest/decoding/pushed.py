"""The decoding of packets that producers and plain senders push to a stream."""

import itertools
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from ringbatch.errors import Error
from ringbatch.frames.packet import Encoded, Packet, wrong_start
from ringbatch.ingest.decoding.job import Job
from ringbatch.ingest.decoding.processes import DecoderProcesses
from ringbatch.ingest.queue import IngestQueue
from ringbatch.ingest.sender import Sender
from ringbatch.ingest.seq_tracker import Session
from ringbatch.transform.view import view_in
from ringbatch.video.bitstream import AccessUnits
from ringbatch.video.decoder import NO_KEY_FRAME, Coded
from ringbatch.video.messages import Decode

# A source with no producer keeps its decoder for this many seconds, since it may come back between two key frames.
_IDLE = 30.0
# Past this many in a stream, a new source takes the place of one that is idle.
_KEPT_JOBS = 128
_REASSURE = 0.025


class _PushedJob(Job):
    def __init__(self, source: str, queue: IngestQueue, processes: DecoderProcesses, session: Session) -> None:
        super().__init__(source, [queue], processes)
        self._queue, self._session = queue, session
        self._numbers = itertools.count()
        self._starting_for: Sender | None = None
        self._units = AccessUnits("")
        self._next_seq: int | None = None
        self._unshown = 0  # Packets that have used a seq, and stand for no frame.
        self._explained = False  # Whether the frames that are now being lost have had their refusal.
        # For each packet or drain that the process has: its number, or None if it wasn't sent, and what follows it.
        self._waiting: deque[tuple[int | None, Callable[[], None]]] = deque()
        # For each that it has done: how many pictures must be settled first, and what follows then.
        self._finishing: deque[tuple[int, Callable[[], None]]] = deque()
        self.used_at = time.monotonic()

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._finishing)

    def add(self, sender: Sender, chunk: Encoded) -> None:
        seq, self.used_at = chunk.label.seq or 0, time.monotonic()
        if chunk.encoding != self._units.encoding:
            self._units = AccessUnits(chunk.encoding)
        unit, number = self._units.read(chunk.data), next(self._numbers)
        is_rubbish = not unit.has_picture and not chunk.data.lstrip(b"\0").startswith(b"\1")
        shown, label = chunk.shown and (unit.has_picture or is_rubbish), chunk.label.part(0, 1)
        label.seq = max(0, seq - self._unshown) if chunk.frame_seq is None else chunk.frame_seq
        if not shown:
            self._unshown += 1
            self._queue.tracker.uncount(self.source)
        follows = unit.follows and seq == self._next_seq
        self._next_seq = None if is_rubbish or not (follows or unit.has_picture) else seq + 1

        def settle() -> None:
            sender.in_flight -= 1
            sender.settled(chunk, False)

        sender.in_flight += 1
        self.expect(number, Packet(chunk.encoding, unit.data * unit.has_picture, label, unit.key, shown), self.outlets)
        problem = wrong_start(chunk.data, chunk.encoding) if is_rubbish else unit.has_picture and self._started(sender)
        if problem and shown:
            self.lose(number, problem.rstrip("."))
        sent = bool(self.process and unit.has_picture)
        self._waiting.append((number if sent else None, settle))
        if self.process and sent:
            coded = Coded(number, chunk.encoding, unit.data, unit.key, shown, follows, view_in(label.meta))
            self.process.order(Decode(self.number, number, coded))
        else:
            self._queue.loop.soon(self._finish)

    def drain(self, then: Callable[[], None]) -> None:
        if not self.process or not (self.holds_packets or self.is_busy):
            return then()
        self._waiting.append((number := next(self._numbers), then))
        self.process.order(Decode(self.number, number, None))

    def take(self, message: Any) -> None:
        self._starting_for = None
        self._pass_unsent()
        self._finishing.append((self.outlets[0].pictures, self._waiting.popleft()[1]))
        self._finish()

    def process_ended(self, cause: str) -> None:
        super().process_ended(cause)
        self._waiting = deque((None, then) for _, then in self._waiting)
        self._finish()

    def frame_lost(self, cause: str) -> None:
        self._session.failed += 1
        if cause != NO_KEY_FRAME or not self._explained:
            self.refuse(cause)
        self._explained = True

    def frame_settled(self, refusal: str | None) -> None:
        self._session.failed += bool(refusal)
        self._explained = False
        self._queue.loop.soon(self._finish)

    def _started(self, sender: Sender) -> str | None:
        """Starts the decoder if it needs that. Returns the cause if it can't."""
        try:
            if not self.process:
                self.start()
                self._starting_for = sender
                self._reassure()
        except Error as error:
            return str(error)
        return None

    def _reassure(self) -> None:
        """Until the first packet is settled, so that the sender can tell a slow start from a frozen daemon."""
        if self.process and self._starting_for:
            self._starting_for.reassure()
            self._queue.loop.no_later_than(time.monotonic() + _REASSURE, self._reassure)

    def _pass_unsent(self) -> None:
        while self._waiting and self._waiting[0][0] is None:
            self._finishing.append((self.outlets[0].pictures, self._waiting.popleft()[1]))

    def _finish(self) -> None:
        self._pass_unsent()
        while self._finishing and self._finishing[0][0] <= self.outlets[0].pictures_settled:
            self._finishing.popleft()[1]()
        if not self.is_busy:
            self._queue.loop.soon(self._queue.review)


class PushedPackets:
    """A decoder for each source and session that sends packets to one queue."""

    def __init__(self, queue: IngestQueue, processes: DecoderProcesses) -> None:
        self._queue, self._processes = queue, processes
        self._jobs: dict[tuple[str, str | None], _PushedJob] = {}

    @property
    def is_busy(self) -> bool:
        return any(job.is_busy for job in self._jobs.values())

    def add(self, sender: Sender, chunk: Encoded, session: Session) -> None:
        key = chunk.label.source, session.name
        if not (job := self._jobs.get(key)):
            if len(self._jobs) >= _KEPT_JOBS:
                self._close_idle(self._idle_keys()[:1])
            job = self._jobs[key] = _PushedJob(key[0], self._queue, self._processes, session)
            self._queue.loop.no_later_than(time.monotonic() + _IDLE, self._tidy)
        job.add(sender, chunk)

    def holds_packets(self, key: tuple[str, str]) -> bool:
        job = self._jobs.get(key)
        return bool(job and job.process and (job.holds_packets or job.is_busy))

    def drain(self, key: tuple[str, str], then: Callable[[], None]) -> None:
        self._jobs[key].drain(then)

    def follow_change(self) -> None:
        for job in list(self._jobs.values()):
            job.reopen()

    def close(self) -> None:
        self._queue.loop.cancel(self._tidy)
        while self._jobs:
            self._jobs.popitem()[1].close()

    def _idle_keys(self) -> list[tuple[str, str | None]]:
        """The one that has been idle longest comes first."""
        idle = [key for key, job in self._jobs.items() if not job.is_busy and key not in self._queue.producers]
        return sorted(idle, key=lambda key: self._jobs[key].used_at)

    def _close_idle(self, keys: list[tuple[str, str | None]]) -> None:
        for job in [self._jobs.pop(key) for key in keys]:
            job.drain(job.close)

    def _tidy(self) -> None:
        now = time.monotonic()
        self._close_idle([key for key in self._idle_keys() if now - self._jobs[key].used_at >= _IDLE])
        if self._jobs:
            self._queue.loop.no_later_than(now + _IDLE / 4, self._tidy)
