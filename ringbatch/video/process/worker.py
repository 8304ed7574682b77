"""A decoder process's loop. It works through all that is ready, and then tells the daemon of it in one message."""

import functools
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ringbatch.protocol.channel import Channel
from ringbatch.ring.memory.host import Descriptors
from ringbatch.runtime import deadline
from ringbatch.video.camera.reader import CameraReader
from ringbatch.video.camera.settings import CameraSettings
from ringbatch.video.messages import Close, Decode, Fill, Open, Release, ToProcess
from ringbatch.video.process.job import Job
from ringbatch.video.process.watchdog import Watchdog, or_exit

# Waking costs more than a small picture does. So a turn lasts this long for each further job, up to a limit, and then
# has several to do. A lone camera never waits.
_TURN_FOR_A_JOB, _LONGEST_TURN = 0.0007, 0.01
_THREADS = max(4, 2 * len(os.sched_getaffinity(0)))


class Worker:
    """Light jobs run on the main thread, and the others on a pool."""

    def __init__(self, channel: Channel, watchdog: Watchdog) -> None:
        channel.expect(list[ToProcess])
        self._channel, self._watchdog = channel, watchdog
        self.jobs: dict[int, Job] = {}
        self._ready: deque[Job] = deque()
        self._outbox: deque[Any] = deque()
        self.say = self._outbox.append
        self._scheduling, self._sending = threading.Lock(), threading.Lock()
        # A ring waits for a fill, so none queues behind decoding.
        self._decoding, self._filling = ThreadPoolExecutor(_THREADS), ThreadPoolExecutor(_THREADS)
        self._bell, self._is_asleep = os.eventfd(0), False
        self._poll = select.poll()
        for fd in self._bell, channel.socket.fileno():
            self._poll.register(fd, select.POLLIN)
        self._fills_rings = False

    def run(self) -> None:
        while True:
            self._is_asleep = True
            woken_by = [fd for fd, _ in self._poll.poll(0 if self._ready else None)]
            self._is_asleep, began = False, time.monotonic()
            if self._bell in woken_by:
                os.eventfd_read(self._bell)
            if self._channel.socket.fileno() in woken_by:
                self._take_orders()
            worked = len(self._ready)
            for _ in range(worked):
                self._step(self._ready.popleft())
            self.flush()
            if worked and len(self.jobs) > 1:
                self._rest(began + min(_TURN_FOR_A_JOB * (len(self.jobs) - 1), _LONGEST_TURN))

    def wake(self, job: Job) -> None:
        """From any thread, when the job may have work."""
        with self._scheduling:
            if job.is_scheduled or not job.has_work:
                return
            job.is_scheduled = True
        if not job.is_light:
            self._decoding.submit(or_exit, self._step_and_flush, job)
            return
        self._ready.append(job)
        if self._is_asleep:
            self._is_asleep = False
            os.eventfd_write(self._bell, 1)

    def flush(self) -> None:
        with self._sending:
            if self._outbox:
                self._channel.send([self._outbox.popleft() for _ in range(len(self._outbox))])
            while self._channel.unsent and not self._channel.flush():
                (room := select.poll()).register(self._channel.socket, select.POLLOUT)
                room.poll()

    def _rest(self, until: float) -> None:
        if not self._fills_rings:
            return time.sleep(deadline.left(until))
        while not deadline.passed(until) and self._channel.wait(until):
            self._take_orders()

    def _take_orders(self) -> None:
        fills: dict[Job, list[Callable[[], None]]] = {}
        touched: dict[Job, None] = {}
        for orders in self._channel.read():
            for order in orders:
                job = self._open(order) if type(order) is Open else self.jobs[order.job]
                if type(order) is Release:
                    job.releases.append(order)
                elif type(order) is Decode:
                    job.pushed.append(order)
                elif type(order) is Fill:
                    output = job.outputs[order.outlet]
                    _, frame = output.pictures.pop(order.number)
                    fills.setdefault(job, []).append(functools.partial(job.fill, order, output, frame))
                elif type(order) is Close:
                    self.jobs.pop(order.job).close()
                touched[job] = None
        for job in touched:
            self.wake(job)
        while len(fills) > 1:
            self._filling.submit(or_exit, self._fill, *fills.popitem())
        if fills:
            self._fill(*fills.popitem())

    def _open(self, opening: Open) -> Job:
        count, came = sum(len(its.scratch_sizes) + len(its.ring_sizes) for its in opening.streams), self._channel.fds
        fds, came[:count] = Descriptors(came[:count]), []
        job = self.jobs[opening.job] = self.jobs.get(opening.job) or Job(opening.job, self.say, self._new_reader)
        job.openings.append((opening, fds))
        self._fills_rings |= any(layout.ring_sizes for layout in opening.streams)
        return job

    def _new_reader(self, settings: CameraSettings, name: str, job: Job) -> CameraReader:
        claim = functools.partial(self._watchdog.claim_thread, job.number)
        return CameraReader(settings, name, functools.partial(self.wake, job), claim)

    def _step(self, job: Job) -> None:
        self._watchdog.watch(job.number, job.step)
        job.is_scheduled = False
        self.wake(job)

    def _step_and_flush(self, job: Job) -> None:
        self._step(job)
        self.flush()

    def _fill(self, job: Job, fills: list[Callable[[], None]]) -> None:
        for fill in fills:
            self._watchdog.watch(job.number, fill)
        self.flush()
        self.wake(job)
