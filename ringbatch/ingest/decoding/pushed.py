"""The decoding of packets that producers and plain senders push to a stream."""

import itertools
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from ringbatch.errors import Error
from ringbatch.frames.packet import VIDEO_ENCODINGS, Encoded, Packet, wrong_start
from ringbatch.ingest.decoding.job import Job
from ringbatch.ingest.decoding.processes import DecoderProcesses
from ringbatch.ingest.queue import IngestQueue, Sender
from ringbatch.ingest.seq_tracker import Session
from ringbatch.protocol.decoding import Drain
from ringbatch.transform.decoding.access_units import AccessUnits
from ringbatch.transform.decoding.decoder import NO_KEY_FRAME, Coded

# A source with no producer keeps its decoder for this many seconds, since it may come back between two key frames.
_IDLE = 30.0
# Past this many in a stream, a new source takes the place of one that is idle.
_KEPT_JOBS = 128
# Past this, the packets since a key frame are not kept for a new ring.
_LEAD_BYTES, _LEAD_PACKETS = 32 << 20, 1024
# In an open GOP, up to this many pictures after a key frame are still built on those before it.
_LEADING_PICTURES = 16


@dataclass
class _Bitstream:
    """How far a source's packets have come. It outlives a ring that a reload replaces."""

    units: AccessUnits = field(default_factory=lambda: AccessUnits(""))
    next_seq: int | None = None
    unshown: int = 0  # Packets that have used a seq, and stand for no frame.
    lead: list[Packet] = field(default_factory=list)  # What a new decoder needs before the next packet.
    lead_bytes: int = 0
    last_gop: list[Packet] = field(default_factory=list)  # Which comes before that.

    def note(self, packet: Packet, follows: bool) -> None:
        if packet.key or not follows or self.lead_bytes > _LEAD_BYTES or len(self.lead) >= _LEAD_PACKETS:
            self.last_gop, self.lead, self.lead_bytes = self.lead if packet.key and follows else [], [], 0
        elif self.last_gop and len(self.lead) >= _LEADING_PICTURES:
            self.last_gop = []
        if packet.encoding in VIDEO_ENCODINGS and (packet.key or self.lead):
            self.lead.append(packet)
            self.lead_bytes += len(packet.data)


class _PushedJob(Job):
    def __init__(
        self, source: str, queue: IngestQueue, processes: DecoderProcesses, session: Session, bitstream: _Bitstream
    ) -> None:
        super().__init__(source, [queue], processes)
        self._queue, self._session = queue, session
        self._numbers = itertools.count()
        self.bitstream = bitstream
        self._explained = False  # Whether the frames that are now being lost have had their refusal.
        # For each packet or drain that the process has: its number, or None if it wasn't sent, and what follows it.
        self._waiting: deque[tuple[int | None, Callable[[], None]]] = deque()
        self.used_at = time.monotonic()

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting)

    def add(self, sender: Sender, chunk: Encoded) -> None:
        seq, bits, self.used_at = chunk.label.seq or 0, self.bitstream, time.monotonic()
        if chunk.encoding != bits.units.encoding:
            bits.units = AccessUnits(chunk.encoding)
        unit, number = bits.units.read(chunk.data), next(self._numbers)
        is_rubbish = not unit.has_picture and not chunk.data.lstrip(b"\0").startswith(b"\1")
        shown, label = chunk.shown and (unit.has_picture or is_rubbish), chunk.label.part(0, 1)
        label.seq = max(0, seq - bits.unshown) if chunk.frame_seq is None else chunk.frame_seq
        if not shown:
            bits.unshown += 1
            self._queue.tracker.uncount(self.source)
        follows = unit.follows and seq == bits.next_seq
        bits.next_seq = None if is_rubbish or not (follows or unit.has_picture) else seq + 1

        def settle() -> None:
            sender.in_flight -= 1
            sender.settled(chunk, False)

        sender.in_flight, sender.ended = sender.in_flight + 1, False
        self.expect(number, packet := Packet(chunk.encoding, unit.data * unit.has_picture, label, unit.key, shown))
        if unit.has_picture:
            bits.note(packet, follows)
        problem = wrong_start(chunk.data, chunk.encoding) if is_rubbish else unit.has_picture and self._started()
        if problem and shown:
            self.lose(number, problem.rstrip("."))
        sent = bool(self.peer and unit.has_picture)
        self._waiting.append((number if sent else None, settle))
        if self.peer and sent:
            self.peer.send(Coded(number, chunk.encoding, unit.data, unit.key, shown, follows))
        else:
            self._queue.loop.soon(self._finish_unsent)

    def catch_up(self) -> None:
        """Decodes again, for no frame, the packets that the last ring had and that the next ones are built on."""
        packets = self.bitstream.last_gop + self.bitstream.lead
        for packet in packets if packets and not self._started() else ():
            assert self.peer
            self.expect(number := next(self._numbers), replace(packet, shown=False, repeated=True))
            self._waiting.append((number, lambda: None))
            self.peer.send(Coded(number, packet.encoding, packet.data, packet.key, False, True))

    def drain(self, then: Callable[[], None]) -> None:
        if not self.peer or not (self.holds_packets or self._waiting):
            return then()
        self._waiting.append((number := next(self._numbers), then))
        self.peer.send(Drain(number))

    def take(self, message: Any) -> None:
        self._finish_unsent()
        self._waiting.popleft()[1]()
        self._finish_unsent()

    def process_ended(self, cause: str) -> None:
        super().process_ended(cause)
        self._waiting = deque((None, then) for _, then in self._waiting)
        self._finish_unsent()

    def frame_lost(self, cause: str) -> None:
        self._session.failed += 1
        if cause != NO_KEY_FRAME or not self._explained:
            self.refuse(cause)
        self._explained = True

    def frame_settled(self, refusal: str | None) -> None:
        self._session.failed += bool(refusal)
        self._explained = False

    def _started(self) -> str | None:
        """Else why not."""
        try:
            if not self.peer:
                self.start()
        except Error as error:
            return str(error)
        return None

    def _finish_unsent(self) -> None:
        while self._waiting and self._waiting[0][0] is None:
            self._waiting.popleft()[1]()
        if not self._waiting:
            self._queue.loop.soon(self._queue.end_if_agreed)


class PushedPackets:
    """A decoder for each source and session that sends packets to one queue."""

    def __init__(self, queue: IngestQueue, processes: DecoderProcesses) -> None:
        self._queue, self._processes = queue, processes
        self._jobs: dict[tuple[str, str | None], _PushedJob] = {}
        self._inherited: dict[tuple[str, str | None], _Bitstream] = {}

    def follow(self, old: "PushedPackets") -> None:
        """Takes over from a ring that is replaced, so that video goes on without waiting for a key frame."""
        self._inherited = old._inherited | {key: job.bitstream for key, job in old._jobs.items()}
        self._queue.loop.no_later_than(time.monotonic() + _IDLE, self._inherited.clear)

    @property
    def is_busy(self) -> bool:
        return any(job.is_busy for job in self._jobs.values())

    def add(self, sender: Sender, chunk: Encoded, session: Session) -> None:
        key = chunk.label.source, session.name
        if not (job := self._jobs.get(key)):
            if len(self._jobs) >= _KEPT_JOBS:
                self._close_idle(self._idle_keys()[:1])
            bitstream = self._inherited.pop(key, _Bitstream())
            job = self._jobs[key] = _PushedJob(key[0], self._queue, self._processes, session, bitstream)
            job.catch_up()
            self._queue.loop.no_later_than(time.monotonic() + _IDLE, self._tidy)
        job.add(sender, chunk)

    def holds_packets(self, key: tuple[str, str]) -> bool:
        job = self._jobs.get(key)
        return bool(job and job.peer and (job.holds_packets or job.is_busy))

    def drain(self, key: tuple[str, str], then: Callable[[], None]) -> None:
        self._jobs[key].drain(then)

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
