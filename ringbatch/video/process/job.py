"""One source inside a decoder process: decodes its packets while its streams have room, and offers the pictures."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

from ringbatch.frames.chunk import Chunk
from ringbatch.ring.memory.host import Descriptors
from ringbatch.transform.view import as_meta
from ringbatch.video.camera.backlog import Backlog
from ringbatch.video.camera.reader import CameraReader, Failure
from ringbatch.video.camera.settings import CameraSettings
from ringbatch.video.decoder import NO_KEY_FRAME, Decoder, Loss, Outcome, Picture
from ringbatch.video.messages import (
    SLOTS,
    Decode,
    Done,
    Down,
    Fill,
    Filled,
    Lost,
    Measured,
    Open,
    Read,
    Ready,
    Release,
    Replanned,
)
from ringbatch.video.process.output import Output

# The pictures that may wait for a job's quickest stream. A camera's backlog waits as packets, which can be skipped.
_AHEAD, _AHEAD_OF_A_CAMERA = SLOTS, 2
# Decoding a picture drives all other code out of the caches, so packets that are waiting are taken in bursts.
_BURST_PACKETS, _BURST_SECONDS = 8, 0.04
# CPU seconds for a packet. Above this, it is worth a thread of its own.
_LIGHT = 0.001


class Job:
    """One thread at a time calls `step`. The process's main thread may meanwhile add work, and fill."""

    def __init__(self, number: int, say: Callable[[Any], None], new_reader: Callable[..., CameraReader]) -> None:
        self.number, self._say, self._new_reader = number, say, new_reader
        self.openings: deque[tuple[Open, Descriptors]] = deque()
        self.pushed: deque[Decode] = deque()
        self.releases: deque[Release] = deque()
        self.outputs: dict[int, Output] = {}
        self.is_scheduled = self.is_closed = False
        self._decoder, self._backlog = Decoder(), Backlog()
        self._reader: CameraReader | None = None
        self._results: deque[tuple[Picture, list[int]] | Lost | Done | Down] = deque()  # In order, behind a picture.
        self._edition = self._read = 0
        self._awaits_key = False
        self._size: tuple[tuple[int, ...], int] = (), 1  # The last picture's size and reduction.
        self._cpu_seconds, self._cost = 0.0, 2 * _LIGHT

    @property
    def is_light(self) -> bool:
        return self._cost < _LIGHT and not self.openings

    @property
    def has_work(self) -> bool:
        is_waiting = self._results or self.pushed or (self._reader and self._reader.waiting)
        return not self.is_closed and bool(self.openings or (is_waiting and (self.releases or self._has_room())))

    def step(self) -> None:
        while self.openings:
            self._open(*self.openings.popleft())
        while self.releases:
            release = self.releases.popleft()
            if output := self.outputs.get(release.outlet):
                output.release(release.number)
        began, until, packets = time.thread_time(), time.monotonic() + _BURST_SECONDS, 0
        while self._has_room():
            if self._results:
                result = self._results.popleft()
                self._say(self._offer(*result) if type(result) is tuple else result)
            elif packets == _BURST_PACKETS or (packets and time.monotonic() > until) or not self._take_packet():
                break
            else:
                packets += 1
        self._cpu_seconds += (seconds := time.thread_time() - began)
        if packets:
            self._cost += (seconds / packets - self._cost) / 8

    def fill(self, order: Fill, output: Output, frame: Chunk) -> None:
        began, failure = time.thread_time(), None
        try:
            output.fill(frame, order.number, order.offsets)
        except Exception as error:  # Such as a GPU with no memory left.
            failure = repr(error)
        if order.offsets:
            output.release(order.number)
        self._say(Filled(self.number, order.outlet, order.number, failure))
        self._cpu_seconds += time.thread_time() - began

    def measure(self) -> Measured | None:
        if not (reader := self._reader):
            return None
        size = "x".join(str(side * self._size[1]) for side in reversed(self._size[0])) or None
        awaits_key = reader.is_open and (reader.awaits_key or self._awaits_key)
        about = reader.is_open, awaits_key, reader.clock, reader.codec, size, reader.key_interval
        return Measured(self.number, self._cpu_seconds + reader.cpu_seconds(), reader.bytes_read, *about)

    def close(self) -> None:
        self.is_closed = True
        if self._reader:
            self._reader.close()

    def _has_room(self) -> bool:
        """One stream with room is enough, so that a full one starves no other."""
        ahead = _AHEAD_OF_A_CAMERA if self._reader else _AHEAD
        for output in self.outputs.values():  # noqa: SIM110 (a generator costs more than the rest of the call)
            if len(output.slots) < ahead:
                return True
        return False

    def _open(self, opening: Open, fds: Descriptors) -> None:
        remaining, old, self._edition = iter(fds), self.outputs, opening.edition
        self.outputs = {layout.outlet: Output(layout, remaining) for layout in opening.streams}
        gpu = next((output.gpu.index for output in self.outputs.values() if output.gpu), None)
        self._decoder.aim([output.target for output in self.outputs.values()], gpu)
        for outlet in old.keys() & self.outputs.keys():
            held = old[outlet].pictures.copy()
            offers = {number: self.outputs[outlet].offer(picture) for number, (picture, _) in held.items()}
            self._say(Replanned(self.number, self._edition, outlet, offers))
        if opening.camera:
            settings = CameraSettings(**opening.camera)
            self._reader = self._reader or self._new_reader(settings, f'camera "{opening.source}"', self)
            self._reader.settings = settings
        if self.is_closed:
            self.close()

    def _take_packet(self) -> bool:
        if self.pushed:
            order = self.pushed.popleft()
            self._note(self._decoder.decode(order.packet) if order.packet else self._decoder.drain())
            self._results.append(Done(self.number, order.number))
        elif not self._reader or not (event := self._reader.take()):
            return False
        elif isinstance(event, Failure):
            self._note(self._decoder.drain())
            self._results.append(Down(self.number, *event))
        else:
            packet, self._read = event.packet, self._read + 1
            data = packet.unit.data if packet.encoding else b""
            about = packet.encoding, data, event.stamp, packet.unit.key, packet.shown
            meta = as_meta(self._reader.settings.view_of(packet.view))
            self._say(Read(self.number, self._read, self._edition, *about, event.missed, meta))
            self._note(self._backlog.decode(event, self._read, self._decoder, self._reader))
        return True

    def _note(self, outcomes: list[Outcome]) -> None:
        for outcome in outcomes:
            if isinstance(outcome, Loss):
                self._awaits_key = outcome.cause == NO_KEY_FRAME
                self._results.append(Lost(self.number, outcome.token, outcome.cause))
                continue
            run, self._awaits_key = [picture.token for picture in outcome] if len(outcome) > 1 else [], False
            for picture in outcome:
                self._results.append((picture, run))
                run = []
            self._size = picture.image.planes[0].shape[:2], picture.reduction

    def _offer(self, picture: Picture, run: list[int]) -> Ready:
        offers = {outlet: output.offer(picture) for outlet, output in self.outputs.items()}
        return Ready(self.number, picture.token, self._edition, offers, run)
