"""Keeps a camera open on a thread of its own, so that its packets are read and stamped whatever their decoder does."""

import contextlib
import itertools
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec import Struct

from ringbatch.errors import Error, ResourceError
from ringbatch.video.camera.demuxer import Demuxed, Demuxer, on_one_timeline
from ringbatch.video.camera.http_pictures import HttpPictures
from ringbatch.video.camera.opening import RefusedLogin, open_camera
from ringbatch.video.camera.settings import CameraSettings
from ringbatch.video.camera.stamps import Stamps, Timeline
from ringbatch.video.camera.thinning import Thinning

# Seconds between attempts: the first pause, and the longest.
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 5.0
# Cameras lock an account after a few refused logins, however far apart. So after this many, the pause is this long.
MOST_LOGINS, LOGIN_PAUSE = 3, 3600.0
_MAX_WAITING, _MAX_WAITING_BYTES = 1024, 64 << 20
# Many servers begin with a burst of old packets. No stamp is set until that is over, or has taken this long.
_SETTLING_NS, _SETTLING_PACKETS = 500_000_000, 5
_SECOND = 1_000_000_000


class Stamped(Struct, gc=False):
    packet: Demuxed
    stamp: int
    expects_keys: bool  # Whether key frames alone will probably do.
    queued_at: float
    missed: int = 0  # How many frames just before it were dropped for want of room.


class Failure(NamedTuple):
    cause: str
    is_refused_login: bool


class CameraReader:
    """`on_event` and `on_start` are called on its thread."""

    def __init__(
        self, settings: CameraSettings, name: str, on_event: Callable[[], None], on_start: Callable[[], object] = tuple
    ) -> None:
        self.settings, self._name, self._on_event, self._on_start = settings, name, on_event, on_start
        self.waiting: deque[Stamped | Failure] = deque()
        self._waiting_bytes = self._missed = 0
        self._overflowed = False
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._last_stamp = 0
        self._file_time = 0  # The stamp at which a file's next lap begins.
        self.is_open = self.awaits_key = False
        self.clock: str | None = None
        self.codec: str | None = None
        self.key_interval: float | None = None
        self.bytes_read = 0
        (thread := threading.Thread(target=self._run, name="ringbatch camera", daemon=True)).start()
        self._cpu_clock = time.pthread_getcpuclockid(thread.ident or 0)

    def take(self) -> Stamped | Failure | None:
        with self._lock:
            event = self._pop() if self.waiting else None
            if self._overflowed and isinstance(event, Stamped):
                event.missed, self._missed = self._missed, 0
                event.packet.unit.follows = self._overflowed = False
            return event

    def has_key_waiting(self) -> bool:
        with self._lock:
            units = (event.packet.unit for event in self.waiting if isinstance(event, Stamped))
            return any(unit.key and not unit.refreshes for unit in units)

    def cpu_seconds(self) -> float:
        with contextlib.suppress(OSError):  # It has ended.
            return time.clock_gettime(self._cpu_clock)
        return 0.0

    def close(self) -> None:
        """The thread ends once FFmpeg returns."""
        self._closed.set()

    def _run(self) -> None:
        self._on_start()
        pause, thinning, refusals, is_first = FIRST_PAUSE, Thinning(), 0, True
        while not self._closed.is_set():
            began, explains_login, is_first = time.monotonic(), is_first or refusals > 0, False
            try:
                self._read(thinning, explains_login)
                continue
            except Error as error:
                failure = Failure(str(error).rstrip("."), isinstance(error, RefusedLogin))
            except Exception as error:  # Its text might have the URL.
                failure = Failure(f"it caused an unforeseen {type(error).__name__}", False)
            refusals, self.is_open = (0 if self.is_open else refusals) + failure.is_refused_login, False
            self._put(failure)
            pause = FIRST_PAUSE if time.monotonic() - began > 2 * self.settings.timeout else pause
            if failure.is_refused_login:
                self._closed.wait(LONGEST_PAUSE / 2 if refusals % MOST_LOGINS else LOGIN_PAUSE)
            else:
                self._closed.wait(pause * random.uniform(0.8, 1))
            pause = min(2 * pause, LONGEST_PAUSE)

    def _open(self, explains_login: bool) -> Demuxer | HttpPictures:
        if self.settings.url.lower().startswith("http"):
            if (pictures := HttpPictures(lambda: self.settings, self._closed, explains_login)).has_pictures:
                return pictures
            pictures.close()
            if pictures.is_web_page:
                raise ResourceError("it gave a web page. Check that the URL is that of a video stream or a picture")
        return Demuxer(self.settings, open_camera(self.settings, explains_login=explains_login))

    def _read(self, thinning: Thinning, explains_login: bool) -> None:
        """Returns only at the end of a file, or once it is closed."""
        key_at = None
        with contextlib.closing(self._open(explains_login)) as source, contextlib.closing(source.packets()) as packets:
            self.is_open, self.awaits_key = True, isinstance(source, Demuxer)
            begun = itertools.dropwhile(lambda packet: not (packet.unit.key or self._closed.is_set()), packets)
            for packet, stamp in self._paced(begun) if source.is_file else self._stamped(begun, source.is_timed):
                if self._closed.is_set():
                    return
                unit = packet.unit
                if key_at is None:
                    self.codec, self.awaits_key, unit.follows = source.codec, False, False
                if unit.key:
                    self.key_interval, key_at = (stamp - key_at) / _SECOND if key_at else self.key_interval, stamp
                packet.shown = packet.shown and thinning.shows(self.settings.fps, stamp, packet.duration, unit)
                self.bytes_read += packet.size
                self._put(Stamped(packet, stamp, thinning.expects_keys, time.monotonic()))
        if key_at is None or not source.is_file:
            raise ResourceError("it has no key frame" if key_at is None else "it has ended")

    def _paced(self, packets: Iterator[Demuxed]) -> Iterator[tuple[Demuxed, int]]:
        """A file's packets, each at the time at which a camera would have sent it."""
        offset, self.clock = None, "file"
        for packet, pts, latest in on_one_timeline(packets):
            now = time.time_ns()
            if offset is None:
                offset = (self._file_time if abs(self._file_time - now) < _SECOND else now) - pts
            elif not -_SECOND < latest + offset - now < 60 * _SECOND:  # The process was stopped, or a clock was set.
                offset = now - latest
            self._file_time = latest + offset + max(packet.duration, _SECOND // 1000)
            if latest + offset > now:
                time.sleep((latest + offset - now) / _SECOND)
            yield packet, pts + offset

    def _stamped(self, packets: Iterator[Demuxed], is_timed: bool) -> Iterator[tuple[Demuxed, int]]:
        stamps, timeline = Stamps(self.settings.clock, self._name, self._last_stamp), Timeline()
        first, failure = list[Demuxed](), None
        try:
            _gather_first_packets(packets if is_timed else iter(()), first)
        except Error as error:  # The packets that came before the error still count.
            failure = error
        known = sorted(packet.pts for packet in first if packet.pts is not None)
        if known and first[0].pts is None:  # FFmpeg leaves out the time of the very first packet over RTSP.
            first[0].pts = known[0] - (known[1] - known[0] if known[1:] else first[0].duration)

        def observed(packet: Demuxed) -> tuple[Demuxed, int]:
            stamps.observe(at := timeline.time_of(packet), packet)
            if packet.camera_time is not None and packet.pts is not None:
                stamps.note_report(packet.camera_time - packet.pts, timeline.shift)
            return packet, at

        for packet, at in itertools.chain(list(map(observed, first)), map(observed, packets)):
            stamps.wanted = self.settings.clock
            stamp = stamps.stamp(at, packet.arrival) if known else stamps.rising(packet.arrival)
            self.clock, self._last_stamp = stamps.clock, stamps.last_stamp
            yield packet, stamp
        if failure:
            raise failure

    def _put(self, event: Stamped | Failure) -> None:
        with self._lock:
            self.waiting.append(event)
            self._waiting_bytes += event.packet.size if isinstance(event, Stamped) else 0
            while len(self.waiting) > _MAX_WAITING or (
                self._waiting_bytes > _MAX_WAITING_BYTES and self.waiting[0] is not event
            ):
                if isinstance(oldest := self._pop(), Stamped):
                    self._missed, self._overflowed = self._missed + oldest.packet.shown, True
        self._on_event()

    def _pop(self) -> Stamped | Failure:
        event = self.waiting.popleft()
        self._waiting_bytes -= event.packet.size if isinstance(event, Stamped) else 0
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
