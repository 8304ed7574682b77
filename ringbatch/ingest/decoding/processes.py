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
import subprocess
import sys
import time
from typing import Any, Protocol

from ringbatch.errors import ResourceError, needing_descriptors
from ringbatch.ingest.loop import Loop
from ringbatch.ingest.peer import Peer
from ringbatch.ingest.refusals import Refusals
from ringbatch.protocol.channel import Channel
from ringbatch.protocol.decoding import Beat, NewJob

log = logging.getLogger("ringbatch")

# Decoders release the GIL, so one process keeps several cores busy. More processes only make a crash matter less.
SHARED_PROCESSES = min(max(2, len(os.sched_getaffinity(0)) // 4), 8)
MAX_JOBS = 512
# Seconds, counted in ticks of the loop, so that a daemon that was itself stopped blames nobody.
_SILENCE, _START, _IDLE = 4, 60, 30
# It gets the daemon's import path, and nothing of the user's script.
_PROGRAM = "import sys; sys.path[:] = sys.argv[3:]; from ringbatch.ingest.decoding.worker import main; main()"
_CURRENT_THREAD = re.compile(rb"Current thread 0x([0-9a-f]+)")


@functools.cache
def missing_module() -> str | None:
    """Of those that decoders need. The daemon itself never loads them."""
    return next((name for name in ("av", "simplejpeg") if not importlib.util.find_spec(name)), None)


class Job(Protocol):
    alone: bool  # Whether it has brought a process down, and so must have one to itself.

    def measured(self, cpu_seconds: float) -> None: ...

    def process_ended(self, cause: str) -> None: ...


class DecoderProcess(Peer):
    def __init__(self, owner: "DecoderProcesses", shared: bool, gpu: bytes | None) -> None:
        self._owner, self.shared, self.gpu = owner, shared, gpu
        self.jobs: dict[int, Job] = {}
        self._silence, self._idle, self._excused = _SILENCE - _START, 0, 0
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as undo:
            undo.enter_context(ours)
            # Where the process names its threads' jobs, and where Python names the thread that crashed.
            self._notes = undo.enter_context(open(os.memfd_create("ringbatch decoder"), "rb"))
            fds = theirs.fileno(), self._notes.fileno()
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
        super().__init__(Channel(ours), owner.loop, owner.refusals, Beat)

    def handle(self, messages: list[Any]) -> None:
        self._silence = 0
        for beat in messages:
            for number, seconds in beat.cpu.items():
                if job := self.jobs.get(number):
                    job.measured(seconds)
            for line in beat.lines:
                log.warning("%s", line)

    def excuse(self) -> None:
        """It is about to load torch and CUDA, which may hold its GIL for long."""
        self._excused = _START

    def tick(self) -> None:
        self._silence, self._idle = self._silence + 1, 0 if self.jobs else self._idle + 1
        self._excused -= 1
        if self._silence > _SILENCE and self._excused < 0:
            self.end("its decoder's process stopped answering")
        elif self._idle > (_IDLE if self.shared else 1):
            self.end("")

    def drop(self) -> None:
        self.end("")

    def end(self, cause: str) -> None:
        """Only once the process is gone may the bytes of its tickets go to other frames."""
        if self not in self._owner.processes:
            return
        self._owner.processes.remove(self)
        super().drop()
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # A thread that is stuck in a driver runs no more code.
            self._process.wait(2)
        with self._notes as file:
            file.seek(0)
            notes = file.read()
        thread = _CURRENT_THREAD.search(notes)
        blamed = thread and re.findall(rb"^job (\d+) on 0x0*%b$" % thread[1].lstrip(b"0"), notes, re.M)
        code = self._process.returncode or 0
        how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
        for number, job in list(self.jobs.items()):
            if blamed and number == int(blamed[-1]):
                job.alone = True
                job.process_ended(f"its decoder crashed or hung ({how}), and has a process to itself from now on")
            else:
                job.process_ended(cause or f"its decoder's process ended ({how})")
        self.jobs.clear()


class DecoderProcesses:
    def __init__(self, loop: Loop, refusals: Refusals) -> None:
        self.loop, self.refusals = loop, refusals
        self.processes: list[DecoderProcess] = []
        self._numbers = itertools.count()

    def start(self, job: Job, gpu: bytes | None) -> tuple[DecoderProcess, int, socket.socket]:
        """Its process, its number there, and the daemon's end of its channel. `gpu` is the one whose NVDEC it uses."""
        if sum(len(process.jobs) for process in self.processes) >= MAX_JOBS:
            raise ResourceError(f"the daemon is decoding {MAX_JOBS} sources already, which is the limit.")
        try:
            with needing_descriptors():
                process, number = self._process_for(job, gpu), next(self._numbers)
                ours, theirs = socket.socketpair()
        except OSError as error:
            raise ResourceError(f"can't start a decoder process: {error.strerror}.") from error
        with theirs:
            process.send(NewJob(number), [theirs.fileno()])
        process.jobs[number] = job
        return process, number, ours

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
