"""A camera as the daemon knows it. A decoder process reads it."""

import logging
import ssl
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from ringbatch.errors import ConfigError, Error, import_extra, quoted
from ringbatch.errors.url_secrets import without_secrets
from ringbatch.frames.chunk import Chunk, Label
from ringbatch.frames.packet import Packet
from ringbatch.ingest.decoding.job import Job
from ringbatch.ingest.decoding.outlet import Outlet
from ringbatch.ingest.decoding.processes import DecoderProcesses, missing_module
from ringbatch.ingest.queue import IngestQueue
from ringbatch.ingest.seq_tracker import Session
from ringbatch.video.camera.reader import FIRST_PAUSE, LOGIN_PAUSE, LONGEST_PAUSE, MOST_LOGINS
from ringbatch.video.camera.settings import CameraSettings
from ringbatch.video.camera.urls import expanded
from ringbatch.video.decoder import NO_KEY_FRAME
from ringbatch.video.messages import Down, Measured, Read

log = logging.getLogger("ringbatch")

# Seconds over which `rate` and `cpu` are taken.
_LATELY = 5.0
_AWAITS_KEY = "it is open, and waits for a key frame. To wait less, shorten the key-frame interval in the camera"


def check_can_open(name: str, settings: CameraSettings) -> None:
    if module := missing_module():
        import_extra(module, "video")
    try:
        expanded(settings.url)
    except ConfigError as error:
        raise ConfigError(f"camera {quoted(name)}: {error}") from None
    try:
        settings.ca and ssl.create_default_context(cafile=settings.ca)
    except OSError as error:
        cause = "it has no certificate in PEM form" if isinstance(error, ssl.SSLError) else error.strerror
        raise ConfigError(f"camera {quoted(name)}: can't use {quoted(settings.ca)} as ca: {cause}.") from None


class Camera(Job):
    def __init__(
        self, name: str, settings: CameraSettings, queues: Sequence[IngestQueue], processes: DecoderProcesses
    ) -> None:
        super().__init__(name, queues, processes)
        self._take_settings(settings)
        self._loop = processes.loop
        # After a reload it carries on from the camera that it replaces, and skips one, as after any other break.
        counts = [queue.tracker.sources.get(name) for queue in queues]
        self._seq = max((known.next_seq + 1 for known in counts if known), default=0)
        pairs = zip(self.outlets, counts, strict=True)
        self._sessions = {outlet: Session(None, self._seq - bool(known)) for outlet, known in pairs}
        self._lost = self._reconnects = 0
        self._frames = 0.0  # Each of its streams adds its share of a picture.
        self._state, self._refused_logins = "connecting", 0
        self._measured = Measured(0, 0.0, 0, False, False, None, None, None, None)
        self._last_error: str | None = None
        self._logged = ""  # The cause of the present outage.
        self._shown_at = self._opened_at = time.monotonic()
        self._pause = FIRST_PAUSE
        self._samples: deque[tuple[float, ...]] = deque()  # Times, with the CPU seconds, frames and bytes until then.
        self._key = name, f"camera {id(self)}"
        for outlet in self.outlets:
            outlet.queue.join(self._key, outlet)
        self._loop.soon(self._open)

    @property
    def queues(self) -> list[IngestQueue]:
        return [outlet.queue for outlet in self.outlets]

    def change(self, settings: CameraSettings, queues: Sequence[IngestQueue]) -> None:
        """To settings that need no new connection."""
        self._take_settings(settings)
        old = {outlet.queue: outlet for outlet in self.outlets}
        self.outlets = [old.pop(queue) if queue in old else Outlet(queue, self) for queue in queues]
        for outlet in self.outlets:
            outlet.queue.join(self._key, outlet)
        for queue, outlet in old.items():
            self._sessions.pop(outlet, None)
            outlet.hang_up()
            self._leave(queue)
        self.reopen()

    def allow_logins(self) -> None:
        """At each reload, since the password may have been mended in the camera."""
        if self._refused_logins >= MOST_LOGINS:
            self._loop.at(time.monotonic(), self._open)

    def describe(self) -> dict[str, Any]:
        rate = cpu = size = 0.0
        if len(self._samples) > 1:
            seconds, *totals = (last - first for first, last in zip(self._samples[0], self._samples[-1], strict=True))
            cpu, rate, size = (max(0.0, total / seconds) for total in totals)
        measured, now, patience = self._measured, time.monotonic(), self.settings.timeout + 1 / (self.settings.fps or 1)
        stalled = measured.is_open and now - max(self._shown_at, self._opened_at) > patience
        awaits_key = measured.awaits_key and (stalled or self._state != "live")
        return {
            "url": without_secrets(self.settings.url),
            "streams": list(self.settings.streams),
            "state": "stalled" if stalled else self._state,
            "rate": rate,
            "frames": round(self._frames),
            "lost": self._lost,
            "reconnects": self._reconnects,
            "last_error": _AWAITS_KEY if awaits_key else self._last_error,
            "age": now - self._shown_at,
            "cpu": cpu,
            "codec": measured.codec,
            "size": measured.size,
            "bit_rate": 8 * size,
            "key_interval": measured.key_interval,
            "clock": measured.clock,
            "pid": self.process and self.process.pid,
        }

    def close(self) -> None:
        if not self.closed:
            self._loop.cancel(self._open)
            self._sessions.clear()
            for queue in self.queues:
                if self._key in queue.producers:
                    self._leave(queue)
        super().close()

    def take(self, message: Read | Down | Measured) -> None:
        if isinstance(message, Down):
            return self._take_failure(message)
        if isinstance(message, Measured):
            return self._take_measures(message)
        self._seq, self._lost, self._refused_logins = self._seq + message.missed, self._lost + message.missed, 0
        stamp = message.stamp - round(self.settings.latency * 1e9)
        label = Label(self.source, self._seq, stamp, message.meta, False, self.settings.info)
        outlets = [outlet for outlet in self.outlets if outlet.first_edition <= message.edition]
        for outlet in outlets if message.shown else ():
            session = self._sessions.get(outlet) or self._sessions.setdefault(outlet, Session(None, self._seq))
            outlet.queue.tracker.fresh(Chunk(1, [], (), label), session)
        self._seq += message.shown
        self.expect(message.number, Packet(message.encoding, message.data, label, message.key, message.shown), outlets)

    def process_ended(self, cause: str) -> None:
        super().process_ended(cause)
        if not self.closed:
            self._try_again(cause)

    def frame_lost(self, cause: str) -> None:
        self._lost += 1
        if cause != NO_KEY_FRAME:
            self._note_refusal()
            if cause != self._last_error:
                self.refuse(cause)
        if cause != NO_KEY_FRAME or not self._last_error:
            self._last_error = cause

    def frame_settled(self, refusal: str | None) -> None:
        if refusal:
            self._lost, self._last_error = self._lost + 1, refusal
            return self._note_refusal()
        if self._logged:
            log.warning("camera %s is back.", quoted(self.source))
        self._frames, self._shown_at = self._frames + 1 / len(self.settings.streams), time.monotonic()
        self._state, self._logged, self._pause = "live", "", FIRST_PAUSE

    def _note_refusal(self) -> None:
        if self._state != "live":
            self._state = "stalled"

    def _take_measures(self, measured: Measured) -> None:
        now = time.monotonic()
        if not self._measured.is_open:
            self._opened_at = now
        self._measured = measured
        self._samples.append((now, measured.cpu_seconds, self._frames, measured.bytes_read))
        while self._samples[0][0] < now - _LATELY:
            self._samples.popleft()

    def _take_failure(self, down: Down) -> None:
        """Logins are counted here too, since a reader that is started again would have three more."""
        self._refused_logins += down.is_refused_login
        if self._refused_logins < MOST_LOGINS:
            return self._went_down(down.cause)
        self.leave_process(down.cause)
        self._went_down(f"{down.cause}. So that it doesn't lock the account, the next try is at a reload or in an hour")
        self._loop.at(time.monotonic() + LOGIN_PAUSE, self._open)

    def _leave(self, queue: IngestQueue) -> None:
        queue.leave(self._key)
        if not any(source == self.source for source, _ in queue.producers):
            queue.tracker.retire(self.source)

    def _take_settings(self, settings: CameraSettings) -> None:
        self.settings, self.camera = settings, vars(settings) | {"url": expanded(settings.url)}

    def _open(self) -> None:
        try:
            self._samples.clear()
            self._refused_logins %= MOST_LOGINS
            if not self.closed and not self.process:
                self.start()
        except Error as error:
            self._try_again(str(error).rstrip("."))

    def _try_again(self, cause: str) -> None:
        self._went_down(cause)
        self._loop.no_later_than(time.monotonic() + self._pause, self._open)
        self._pause = min(2 * self._pause, LONGEST_PAUSE)

    def _went_down(self, cause: str) -> None:
        if cause != self._logged:
            then = " Trying again until it is back." * (self._refused_logins < MOST_LOGINS)
            log.warning("camera %s: %s.%s", quoted(self.source), cause, then)
        self._measured.is_open = self._measured.awaits_key = False
        self._seq += self._state == "live"  # Nobody knows how many frames are missing. A gap shows that some are.
        self._state, self._reconnects = "reconnecting", self._reconnects + 1
        self._last_error = self._logged = cause
