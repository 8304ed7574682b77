"""A job inside a decoder process: decodes one source, and converts each picture into the slots that it is given."""

import contextlib
import functools
import logging
import os
import select
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from ringbatch import deadline
from ringbatch.errors import Error
from ringbatch.frames.chunk import Chunk, Label
from ringbatch.frames.spec import Spec
from ringbatch.ingest.cameras.decoding_loop import decode_camera
from ringbatch.ingest.cameras.settings import CameraSettings
from ringbatch.protocol.channel import Channel, Disconnected
from ringbatch.protocol.decoding import (
    Done,
    Drain,
    Fill,
    Filled,
    Open,
    Plan,
    Ready,
    Replan,
    Replanned,
    Skip,
    StreamLayout,
    ToJob,
)
from ringbatch.protocol.messages import encode
from ringbatch.ring.memory.host import Descriptors, HostMirror
from ringbatch.transform.conversion import converting, stored_spec, warm_up
from ringbatch.transform.converter import warm_up_host
from ringbatch.transform.decoding.decoder import Coded, Decoder, Loss, Outcome, Picture
from ringbatch.transform.decoding.target import Target
from ringbatch.transform.image import Image

log = logging.getLogger("ringbatch")

# Decoding a picture drives all other code out of the caches, so packets that are waiting are taken in bursts.
_BURST_PACKETS, _BURST_SECONDS = 8, 0.05

# By inode. Jobs share a ring's mapping, or each would have page tables and page faults of its own.
_host_rings = weakref.WeakValueDictionary[int, HostMirror]()
_mapping = threading.Lock()


class _Stream:
    def __init__(self, layout: StreamLayout, fds: Iterator[int]) -> None:
        spec = converting(Spec.parse(layout.spec), layout.convert)
        self.target, self._fields = Target(layout.name, spec), stored_spec(spec).fields
        self._scratch = [HostMirror(next(fds), size, writable=True) for size in layout.scratch_sizes]
        self.gpu: Any = None
        self._writer: Any = None
        self.ring: list[Any] = []
        blocks = [(next(fds), size) for size in layout.ring_sizes]
        if layout.gpu:
            self._map_gpu_ring(layout.gpu, blocks, spec)
        else:
            self.ring = [_host_ring(fd, size) for fd, size in blocks]
        warm_up_host(self.target.recipe, spec.fields[0])

    def _map_gpu_ring(self, uuid: bytes, blocks: list[tuple[int, int]], spec: Spec) -> None:
        from ringbatch.ring.memory.cuda import CudaMirror
        from ringbatch.ring.memory.gpu import gpu_with_uuid
        from ringbatch.ring.memory.gpu_writer import writer_of

        try:
            gpu = gpu_with_uuid(uuid)
            self._writer = writer_of(gpu)
            self.ring, self.gpu = [CudaMirror.imported(gpu, fd, size, writable=True) for fd, size in blocks], gpu
            warm_up(spec, str(gpu.device))
        except Error as error:
            log.warning("a decoder can't reach its ring's GPU, so the CPU decodes: %s", error)

    def fill(self, frame: Chunk, offsets: list[int] | None) -> None:
        mirrors = self.ring if offsets else self._scratch
        places = zip(mirrors, offsets or [0] * len(mirrors), self._fields, frame.bounds, strict=True)
        slots = [at.array(offset, (rows[1] if rows else 1, *f.row_shape), f.carrier) for at, offset, f, rows in places]
        assert frame.transform
        if self._writer and offsets:
            self._writer.run([functools.partial(frame.transform.fill, frame, slots)])
        else:
            frame.transform.fill(frame, slots)

    def fills_in_place(self, image: Image) -> bool:
        """A kernel waits for its turn on the model's GPU, and a copy doesn't. So the CPU converts what it decoded."""
        return bool(self.ring) and not (self.gpu and isinstance(image.planes[0], np.ndarray))


class WorkerJob:
    def __init__(self, channel: Channel) -> None:
        channel.expect(ToJob)
        self._channel = channel
        self._later: deque[Any] = deque()  # Packets that have been read, and wait to be decoded.
        self._decoding_since: float | None = None  # On the thread's CPU clock.
        self._own_seconds = 0.0
        self.reading_seconds: Callable[[], float] = lambda: 0.0
        self.thread = self._clock = self.edition = 0
        self.camera: CameraSettings | None = None
        self._decoder = Decoder()
        self.ended = self.tapped = False

    @property
    def cpu_seconds(self) -> float:
        return self._own_seconds + self.reading_seconds()

    def seconds_on_this_packet(self) -> float:
        """From any thread."""
        since = self._decoding_since
        with contextlib.suppress(OSError):  # The thread has just ended.
            if since is not None and (seconds := time.clock_gettime(self._clock) - since):
                return seconds if since == self._decoding_since else 0.0
        return 0.0

    def run(self, name_thread: Callable[[], None]) -> None:
        self.thread = threading.get_ident()
        self._clock = time.pthread_getcpuclockid(self.thread)
        with contextlib.suppress(Disconnected):
            opening: Open = self._channel.receive(deadline.NEVER)
            self._open(opening)
            if self.camera:
                decode_camera(self, opening.source, self.camera, name_thread)
            with ThreadPoolExecutor(1, initializer=name_thread) as helper:
                self._decode_pushed(helper)
        self.ended = True
        self._channel.close()

    def say(self, *messages: Any) -> None:
        """They go with the next `flush`, so that the daemon wakes once for several."""
        for message in messages:
            self._channel.unsent += encode(message)

    def flush(self, listen: bool = False) -> None:
        """Raises `Disconnected` once the daemon has closed the job, if there is something to send or it `listen`s."""
        if listen:
            self._receive(0.0)
        while not self._channel.flush():
            self._channel.wait(deadline.NEVER, select.POLLOUT)

    def decode(self, packet: Coded, context: Any = None) -> None:
        self._give(self._decoded(packet, context))

    def drain(self) -> None:
        self._give(self._decoder.drain())

    def _decode_pushed(self, helper: Executor) -> None:
        """While packets are waiting, the helper converts the pictures of some during the decoding of the next."""
        giving: Future[None] | None = None
        while True:
            burst = self._decoded_burst()
            if giving:
                giving.result()
            while self._channel.inbox and (message := self._receive(0.0)):
                self._later.append(message)
            if self._later:
                giving = helper.submit(self._finish, burst)
            else:
                self._finish(burst)

    def _decoded_burst(self) -> dict[int, list[Outcome]]:
        """By number: the next packet, and a few more if they are here already."""
        burst: dict[int, list[Outcome]] = {}
        message = self._later.popleft() if self._later else self._receive(deadline.NEVER)
        until = deadline.after(_BURST_SECONDS)
        while True:
            burst[message.number] = self._decoder.drain() if type(message) is Drain else self._decoded(message)
            if not self._later or len(burst) >= self._longest_burst or deadline.passed(until):
                return burst
            message = self._later.popleft()

    def _decoded(self, packet: Coded, context: Any = None) -> list[Outcome]:
        self._decoding_since = self._own_seconds = time.thread_time()
        outcomes = self._decoder.decode(packet, context)
        self._decoding_since = None
        return outcomes

    def _finish(self, burst: dict[int, list[Outcome]]) -> None:
        done = []
        for number in list(burst):
            self._give(burst.pop(number))
            done.append(Done(number))
            # This wakes the sender. While a whole burst is waiting, once for each burst is enough.
            if not burst or len(self._later) < _BURST_PACKETS:
                self.say(*done)
                done.clear()
        self.flush()

    def _receive(self, until: float) -> Any:
        while type(message := self._channel.receive(until)) is Open:
            self._open(message)
        return message

    def _open(self, opening: Open) -> None:
        count, came = sum(len(its.scratch_sizes) + len(its.ring_sizes) for its in opening.streams), self._channel.fds
        fds, came[:count] = Descriptors(came[:count]), []
        remaining = iter(fds)
        self._streams = {layout.outlet: _Stream(layout, remaining) for layout in opening.streams}
        gpu = next((stream.gpu.index for stream in self._streams.values() if stream.gpu), None)
        self._decoder.aim([stream.target for stream in self._streams.values()], gpu)
        self.edition, self.tapped = opening.edition, opening.tapped
        self._longest_burst = _BURST_PACKETS if opening.bursts else 1
        self.camera = CameraSettings(**opening.camera) if opening.camera else None

    def _give(self, outcomes: list[Outcome]) -> None:
        for outcome in outcomes:
            if isinstance(outcome, Loss):
                self.say(outcome)
                continue
            run = [picture.number for picture in outcome] if len(outcome) > 1 else []
            for picture in outcome:
                self._place(picture, run)
                run = []

    def _place(self, picture: Picture, run: list[int]) -> None:
        frames: dict[int, Any] = dict.fromkeys(self._streams)  # Until the daemon has answered for each.

        def plan(outlet: int) -> Plan | str:
            stream = self._streams[outlet]
            try:
                frames[outlet] = frame = stream.target.planned(picture.image, picture.reduction, Label("", None, 0))
            except Error as error:
                return str(error)
            return Plan(frame.label.meta, frame.bounds, stream.fills_in_place(picture.image))

        self.say(Ready(picture.number, self.edition, {outlet: plan(outlet) for outlet in self._streams}, run))
        while frames:
            message = self._receive(deadline.NEVER)
            if type(message) is Fill:
                self.tapped = message.tapped
                self.say(Filled(message.stream, self._filled(frames.pop(message.stream), message)))
            elif type(message) is Skip:
                del frames[message.stream]
            elif type(message) is Replan:
                self.say(Replanned(message.stream, self.edition, plan(message.stream)))
            else:
                self._later.append(message)

    def _filled(self, frame: Chunk, fill: Fill) -> str | None:
        """Else what went wrong."""
        try:
            self._streams[fill.stream].fill(frame, fill.offsets)
        except Exception as error:  # Such as a GPU with no memory left.
            return repr(error)
        return None


def _host_ring(fd: int, size: int) -> HostMirror:
    with _mapping:
        if not (mirror := _host_rings.get(inode := os.fstat(fd).st_ino)):
            mirror = _host_rings[inode] = HostMirror(fd, size, writable=True, populate=True)
        return mirror
