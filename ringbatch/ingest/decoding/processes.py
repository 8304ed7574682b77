"""The daemon's few decoder processes: starts them, shares jobs among them, and finds the job that brought one down."""

import contextlib
import functools
import importlib.util
import itertools
import logging
import os
import re
import signal
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

from ringbatch.errors import ResourceError, needing_descriptors
from ringbatch.ingest.loop import Loop, Task
from ringbatch.ingest.peer import Peer
from ringbatch.ingest.refusals import Refusals
from ringbatch.protocol.channel import Channel
from ringbatch.video.messages import TABLE_ROWS, Beat, Close, Fill, Filled, FromProcess, ToProcess

log = logging.getLogger("ringbatch")

# Large pictures keep several cores of one process busy. Small ones are mostly Python's work, and keep one busy.
SHARED_PROCESSES = min(max(2, len(os.sched_getaffinity(0)) // 2), 16)
MAX_JOBS = 512
# Seconds, counted in ticks of the loop, so that a daemon that was itself stopped blames nobody. A process that is at
# work gets longer, since it may be loading its libraries.
_SILENCE, _SILENCE_AT_WORK, _IDLE = 4, 60, 30
# It gets the daemon's import path, and nothing of the user's script.
_PROGRAM = "import sys; sys.path[:] = sys.argv[4:]; from ringbatch.video.process.main import main; main()"
_CURRENT_THREAD = re.compile(rb"Current thread 0x([0-9a-f]+)")


@functools.cache
def missing_module() -> str | None:
    """A module that decoders need, if one is missing. The daemon itself never loads them."""
    return next((name for name in ("av", "simplejpeg") if not importlib.util.find_spec(name)), None)


class Job(Protocol):
    alone: bool  # Whether it has brought a process down, and so must have one to itself.

    def handle(self, message: Any) -> None: ...

    def process_ended(self, cause: str) -> None: ...


class DecoderProcess(Peer):
    max_backlog = 1 << 62  # Senders have a bounded number of packets in flight.

    def __init__(self, owner: "DecoderProcesses", shared: bool, gpu: bytes | None) -> None:
        self._owner, self.shared, self.gpu = owner, shared, gpu
        self.jobs: dict[int, Job] = {}
        self.pumps: dict[Task, None] = {}  # One for each queue that the current message has given frames to.
        self._orders: list[ToProcess] = []
        self._fills: dict[tuple[int, int], Callable[[str | None], None]] = {}  # By outlet and number.
        self._silence = self._stillness = self._idle = self._cpu_ticks = 0
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as undo:
            undo.enter_context(ours)
            # Where Python names the thread that crashed, and where the process names its threads' jobs.
            self._traces, self._table = (undo.enter_context(open(os.memfd_create("ringbatch"), "r+b")) for _ in "ab")
            self._table.truncate(16 * TABLE_ROWS)
            fds = theirs.fileno(), self._traces.fileno(), self._table.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *map(str, fds), *(os.path.abspath(path) for path in sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=fds,
                start_new_session=True,  # Ctrl-C is the daemon's to handle.
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
            )
            undo.pop_all()
        self.pid = self._process.pid
        super().__init__(Channel(ours), owner.loop, owner.refusals, list[FromProcess])

    def order(self, order: ToProcess, fds: Sequence[int] = ()) -> None:
        """The orders of one turn of the loop go together."""
        self._orders.append(order)
        self._send_orders(fds) if fds else self.loop.soon(self._send_orders)

    def fill(self, order: Fill, then: Callable[[str | None], None]) -> None:
        """`then` gets the failure, if there is one. Only after that may the ticket's bytes go to another frame."""
        self._fills[order.outlet, order.number] = then
        self.order(order)

    def close_job(self, number: int) -> None:
        if self.jobs.pop(number, None):
            self.order(Close(number))

    def handle(self, messages: list[Any]) -> None:
        self._silence = self._stillness = 0
        for message in itertools.chain.from_iterable(messages):
            if type(message) is Filled:
                self._fills.pop((message.outlet, message.number))(message.error)
            elif type(message) is Beat:
                for line in message.lines:
                    log.warning("%s", line)
            elif job := self.jobs.get(message.job):
                job.handle(message)
        while self.pumps:
            self.pumps.popitem()[0]()
        self._send_orders()

    def tick(self) -> None:
        self._silence, self._idle = self._silence + 1, 0 if self.jobs else self._idle + 1
        self._stillness = 0 if self._is_at_work() else self._stillness + 1
        if self._stillness > _SILENCE or self._silence > _SILENCE_AT_WORK:
            self.end("its decoder's process stopped answering")
        elif self._idle > (_IDLE if self.shared else 1):
            self.end("")

    def drop(self) -> None:
        self.end("")

    def end(self, cause: str) -> None:
        if self not in self._owner.processes:
            return
        self._owner.processes.remove(self)
        super().drop()
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # A thread that is stuck in a driver runs no more code.
            self._process.wait(2)
        blamed, code = self._job_that_crashed(), self._process.returncode or 0
        how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
        cause, jobs, self.jobs = cause or f"its decoder's process ended ({how})", self.jobs, {}
        while self._fills:
            self._fills.popitem()[1](cause)
        for number, job in jobs.items():
            job.alone |= number == blamed
            crash = f"its decoder crashed or hung ({how}), and has a process to itself from now on"
            job.process_ended(crash if number == blamed else cause)

    def _send_orders(self, fds: Sequence[int] = ()) -> None:
        if self._orders:
            orders, self._orders = self._orders, []
            self.send(orders, fds)

    def _is_at_work(self) -> bool:
        """Whether it has used the CPU since the last look, or waits for a disk."""
        with contextlib.suppress(OSError):
            state, *fields = Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b")")[2].split()
            before, self._cpu_ticks = self._cpu_ticks, int(fields[10]) + int(fields[11])
            return state == b"D" or self._cpu_ticks > before
        return False

    def _job_that_crashed(self) -> int | None:
        with self._traces as traces, self._table as table:
            traces.seek(0)
            thread, jobs = _CURRENT_THREAD.search(traces.read()), dict(struct.iter_unpack("qq", table.read()))
        return jobs.get(int(thread[1], 16)) if thread else None


class DecoderProcesses:
    def __init__(self, loop: Loop, refusals: Refusals) -> None:
        self.loop, self.refusals = loop, refusals
        self.processes: list[DecoderProcess] = []
        self._numbers = itertools.count()

    def start(self, job: Job, gpu: bytes | None) -> tuple[DecoderProcess, int]:
        """Its process, and its number there. `gpu` is the one whose NVDEC it uses."""
        if sum(len(process.jobs) for process in self.processes) >= MAX_JOBS:
            raise ResourceError(f"the daemon is decoding {MAX_JOBS} sources already, which is the limit.")
        try:
            with needing_descriptors():
                process, number = self._process_for(job, gpu), next(self._numbers)
        except OSError as error:
            raise ResourceError(f"can't start a decoder process: {error.strerror}.") from error
        process.jobs[number] = job
        return process, number

    def close(self) -> None:
        for process in list(self.processes):
            process.jobs.clear()
            process.end("")

    def _process_for(self, job: Job, gpu: bytes | None) -> DecoderProcess:
        """A GPU has one, since each CUDA context costs memory, and takes turns with the models'."""
        shared = [process for process in self.processes if process.shared and process.gpu == gpu]
        best = min(shared, key=lambda process: len(process.jobs), default=None)
        if best and not job.alone and (gpu or not best.jobs or len(shared) >= SHARED_PROCESSES):
            return best
        self.processes.append(process := DecoderProcess(self, not job.alone, gpu))
        self.loop.no_later_than(time.monotonic() + 1, self._tick)
        return process

    def _tick(self) -> None:
        for process in list(self.processes):
            process.tick()
        if self.processes:
            self.loop.no_later_than(time.monotonic() + 1, self._tick)
