"""A camera as the daemon knows it. A decoder process reads it."""

import logging
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from ringbatch.errors import ConfigError, Error, import_extra, quoted
from ringbatch.frames.chunk import Chunk, Label
from ringbatch.frames.packet import Packet
from ringbatch.ingest.cameras.reader import FIRST_PAUSE, LONGEST_PAUSE
from ringbatch.ingest.cameras.settings import CameraSettings
from ringbatch.ingest.cameras.urls import expanded
from ringbatch.ingest.decoding.job import Job
from ringbatch.ingest.decoding.outlet import Outlet
from ringbatch.ingest.decoding.processes import DecoderProcesses, missing_module
from ringbatch.ingest.queue import IngestQueue
from ringbatch.ingest.seq_tracker import Session
from ringbatch.protocol.decoding import Down, Read
from ringbatch.transform.decoding.decoder import NO_KEY_FRAME
from ringbatch.url_secrets import without_secrets

log = logging.getLogger("ringbatch")

# Seconds over which `rate` and `cpu` are taken.
_LATELY = 5.0


def check_can_open(name: str, settings: CameraSettings) -> None:
    if module := missing_module():
        import_extra(module, "video")
    try:
        expanded(settings.url)
    except ConfigError as error:
        raise ConfigError(f"camera {quoted(name)}: {error}") from None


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
        self._state, self._clock = "connecting", ""
        self._last_error: str | None = None
        self._logged = ""  # The cause of the present outage.
        self._shown_at = time.monotonic()
        self._pause = FIRST_PAUSE
        self._samples: deque[tuple[float, float, float]] = deque()  # Times, with the CPU seconds and frames until then.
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
            queue.leave(self._key)
        self.reopen()

    def describe(self) -> dict[str, Any]:
        rate = cpu = 0.0
        if len(self._samples) > 1:
            seconds, cpu, frames = (
                last - first for first, last in zip(self._samples[0], self._samples[-1], strict=True)
            )
            rate, cpu = frames / seconds, cpu / seconds
        patience = self.settings.timeout + 1 / (self.settings.fps or 1)
        stalled = self._state == "live" and time.monotonic() - self._shown_at > patience
        return {
            "url": without_secrets(self.settings.url),
            "streams": list(self.settings.streams),
            "state": "stalled" if stalled else self._state,
            "rate": rate,
            "frames": round(self._frames),
            "lost": self._lost,
            "reconnects": self._reconnects,
            "last_error": self._last_error,
            "cpu": cpu,
            "clock": self._clock or None,
            "pid": self.peer and self.peer.process.pid,
        }

    def close(self) -> None:
        if not self.closed:
            self._loop.cancel(self._open)
            self._sessions.clear()
            for queue in self.queues:
                if self._key in queue.producers:
                    queue.leave(self._key)
        super().close()

    def take(self, message: Read | Down) -> None:
        if isinstance(message, Down):
            return self._went_down(message.cause)
        self._clock, self._seq, self._lost = message.clock, self._seq + message.missed, self._lost + message.missed
        label = Label(self.source, self._seq, message.stamp, None, False, self.settings.info)
        outlets = [outlet for outlet in self.outlets if outlet.first_edition <= message.edition]
        for outlet in outlets if message.shown else ():
            outlet.queue.tracker.fresh(
                Chunk(1, [], (), label), self._sessions.setdefault(outlet, Session(None, self._seq))
            )
        self._seq += message.shown
        self.expect(message.number, Packet(message.encoding, message.data, label, message.key, message.shown), outlets)

    def measured(self, cpu_seconds: float) -> None:
        self._samples.append((now := time.monotonic(), cpu_seconds, self._frames))
        while self._samples[0][0] < now - _LATELY:
            self._samples.popleft()

    def process_ended(self, cause: str) -> None:
        super().process_ended(cause)
        self._samples.clear()
        if not self.closed:
            self._try_again(cause)

    def frame_lost(self, cause: str) -> None:
        self._lost += 1
        if cause != NO_KEY_FRAME and cause != self._last_error:
            self.refuse(cause)
        if cause != NO_KEY_FRAME or not self._last_error:
            self._last_error = cause

    def frame_settled(self, refusal: str | None) -> None:
        if refusal:
            self._lost, self._last_error = self._lost + 1, refusal
            return
        if self._logged:
            log.warning("camera %s is back.", quoted(self.source))
        self._frames, self._shown_at = self._frames + 1 / len(self.settings.streams), time.monotonic()
        self._state, self._logged, self._pause = "live", "", FIRST_PAUSE

    def _take_settings(self, settings: CameraSettings) -> None:
        self.settings, self.camera = settings, vars(settings) | {"url": expanded(settings.url)}

    def _open(self) -> None:
        try:
            if not self.closed:
                self.start()
        except Error as error:
            self._try_again(str(error).rstrip("."))

    def _try_again(self, cause: str) -> None:
        self._went_down(cause)
        self._loop.no_later_than(time.monotonic() + self._pause, self._open)
        self._pause = min(2 * self._pause, LONGEST_PAUSE)

    def _went_down(self, cause: str) -> None:
        if cause != self._logged:
            log.warning("camera %s: %s. Trying again until it is back.", quoted(self.source), cause)
        self._seq += self._state == "live"  # Nobody knows how many frames are missing. A gap shows that some are.
        self._state, self._reconnects = "reconnecting", self._reconnects + 1
        self._last_error = self._logged = cause
