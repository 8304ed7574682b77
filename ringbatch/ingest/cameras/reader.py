"""Keeps a camera open on a thread of its own, so that its packets are read and stamped whatever their decoder does."""

import contextlib
import itertools
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ringbatch.errors import Error, ResourceError
from ringbatch.ingest.cameras.demuxing import Demuxed, Demuxer, on_one_timeline
from ringbatch.ingest.cameras.settings import CameraSettings
from ringbatch.ingest.cameras.stamps import Stamps
from ringbatch.ingest.cameras.thinning import Thinning

# Seconds between attempts: the first pause, the longest, and that after a wrong password, as cameras lock accounts.
FIRST_PAUSE, LONGEST_PAUSE, _REFUSED_PAUSE = 0.25, 5.0, 30.0
_MAX_WAITING, _MAX_WAITING_BYTES = 1024, 64 << 20
# Many servers begin with a burst of old packets. No stamp is set until that is over, or has taken this long.
_SETTLING_NS, _SETTLING_PACKETS = 500_000_000, 5
_SECOND = 1_000_000_000
_LONGEST_BURST = 30 * _SECOND


class Stamped(NamedTuple):
    packet: Demuxed
    stamp: int
    clock: str
    needed: bool  # Whether it must be decoded.
    queued_at: float


class Failure(NamedTuple):
    cause: str


class CameraReader:
    def __init__(self, settings: CameraSettings, name: str, on_start: Callable[[], None] = lambda: None) -> None:
        self.settings, self._name, self._on_start = settings, name, on_start
        self._waiting: deque[Stamped | Failure] = deque()
        self._waiting_bytes = self._missed = 0
        self._overflowed = False
        self._changed = threading.Condition(threading.Lock())
        self._closed = threading.Event()
        self._last_stamp = 0
        self._file_time = 0  # The stamp at which a file's next lap begins.
        self.cpu_seconds = 0.0
        threading.Thread(target=self._run, name="ringbatch camera", daemon=True).start()

    def take(self, timeout: float) -> tuple[Stamped | Failure | None, int]:
        """The next event, if one comes in time, and how many frames before it were dropped for want of room."""
        with self._changed:
            if not self._waiting and not (self._changed.wait(timeout) and self._waiting):
                return None, 0
            event, missed, self._missed = self._pop(), self._missed, 0
            if isinstance(event, Stamped) and self._overflowed:
                event.packet.follows = self._overflowed = False
            return event, missed

    def has_key_waiting(self) -> bool:
        with self._changed:
            return any(isinstance(event, Stamped) and event.packet.key and event.needed for event in self._waiting)

    def close(self) -> None:
        """The thread ends once FFmpeg returns."""
        self._closed.set()

    def _run(self) -> None:
        self._on_start()
        pause, thinning = FIRST_PAUSE, Thinning()
        while not self._closed.is_set():
            began = time.monotonic()
            try:
                self._read(thinning)
                continue
            except Error as error:
                cause = str(error).rstrip(".")
            except Exception as error:  # Its text might have the URL.
                cause = f"it caused an unforeseen {type(error).__name__}"
            self._put(Failure(cause))
            pause = FIRST_PAUSE if time.monotonic() - began > 2 * self.settings.timeout else pause
            refused = "401" in cause or "403" in cause
            self._closed.wait(_REFUSED_PAUSE if refused else pause * random.uniform(0.8, 1))
            pause = min(2 * pause, LONGEST_PAUSE)

    def _read(self, thinning: Thinning) -> None:
        """Returns only at the end of a file, or once it is closed."""
        count, floor = 0, self._last_stamp
        with contextlib.closing(Demuxer(self.settings)) as demuxer, contextlib.closing(demuxer.packets()) as packets:
            for packet, stamp, clock in self._paced(packets) if demuxer.is_file else self._stamped(packets):
                if self._closed.is_set():
                    return
                # A burst of old packets after a reconnection must not take the stamps back.
                floor = floor if 0 <= floor - stamp < _LONGEST_BURST else 0
                self._last_stamp = stamp = max(stamp, floor and floor + count + 1)
                needed, packet.follows = True, packet.follows and count > 0
                if packet.shown:
                    disposable = packet.disposable or packet.encoding in ("jpeg", "png")
                    packet.shown, needed = thinning.choose(self.settings.fps, stamp, packet.key, disposable)
                self._put(Stamped(packet, stamp, clock, needed, time.monotonic()))
                count += 1
        if not count or not demuxer.is_file:
            raise ResourceError("it has ended" if count else "it has no key frame")

    def _paced(self, packets: Iterator[Demuxed]) -> Iterator[tuple[Demuxed, int, str]]:
        """A file's packets, each at the time at which a camera would have sent it."""
        offset = None
        for packet, pts, latest in on_one_timeline(packets):
            now = time.time_ns()
            if offset is None:
                offset = (self._file_time if abs(self._file_time - now) < _SECOND else now) - pts
            elif not -_SECOND < latest + offset - now < 60 * _SECOND:  # The process was stopped, or a clock was set.
                offset = now - latest
            self._file_time = latest + offset + max(packet.duration, _SECOND // 1000)
            self._closed.wait((latest + offset - now) / _SECOND)
            yield packet, pts + offset, "file"

    def _stamped(self, packets: Iterator[Demuxed]) -> Iterator[tuple[Demuxed, int, str]]:
        stamps, first, latest, failure = Stamps(self.settings.clock, self._name), list[Demuxed](), 0, None
        try:
            _gather_first_packets(packets, first)
        except Error as error:  # Those that came before it still count.
            failure = error
        if known := sorted(packet.pts for packet in first if packet.pts is not None):
            if first[0].pts is None:  # FFmpeg leaves out the time of the very first packet over RTSP.
                first[0].pts = known[0] - (known[1] - known[0] if known[1:] else first[0].duration)
            for packet in first:
                if packet.pts is not None:
                    stamps.observe(packet.pts, packet.arrival, packet.camera_time)
        for index, packet in enumerate(itertools.chain(first, packets)):
            if not known:
                yield packet, packet.arrival, "arrival"
                continue
            pts = latest + packet.duration if packet.pts is None else packet.pts
            if index >= len(first):
                stamps.observe(pts, packet.arrival, packet.camera_time)
            latest, stamps.wanted = pts, self.settings.clock
            yield packet, stamps.stamp(pts), stamps.clock
        if failure:
            raise failure

    def _put(self, event: Stamped | Failure) -> None:
        with self._changed:
            self._waiting.append(event)
            self._waiting_bytes += len(event.packet.data) if isinstance(event, Stamped) else 0
            while len(self._waiting) > _MAX_WAITING or (
                self._waiting_bytes > _MAX_WAITING_BYTES and self._waiting[0] is not event
            ):
                if isinstance(oldest := self._pop(), Stamped):
                    self._missed, self._overflowed = self._missed + oldest.packet.shown, True
            self._changed.notify()
        self.cpu_seconds = time.thread_time()

    def _pop(self) -> Stamped | Failure:
        event = self._waiting.popleft()
        self._waiting_bytes -= len(event.packet.data) if isinstance(event, Stamped) else 0
        return event


def _gather_first_packets(packets: Iterator[Demuxed], first: list[Demuxed]) -> None:
    for packet in packets:
        first.append(packet)
        if len(first) > 1:
            waited, before = packet.arrival - first[-2].arrival, first[-2].pts
            step = packet.duration if packet.pts is None or before is None else abs(packet.pts - before)
            paced = len(first) >= _SETTLING_PACKETS and waited > step // 4
            if paced or packet.arrival - first[0].arrival > _SETTLING_NS or len(first) >= _MAX_WAITING // 2:
                return
