"""Keeps the table of which job each thread works on, from which the daemon learns who brought a process down."""

import mmap
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from ringbatch.protocol.channel import Disconnected
from ringbatch.video.messages import TABLE_ROWS

# CPU seconds for one step. No picture within the limit on pixels takes a tenth of this.
_HUNG = 10.0
NO_JOB = -1


def or_exit(task: Callable[..., None], *arguments: Any) -> None:
    """Threads may be inside FFmpeg, so the process can't end in the usual way."""
    try:
        task(*arguments)
    except Disconnected:
        os._exit(0)
    except Exception:
        sys.excepthook(*sys.exc_info())
        os.abort()


class Watchdog:
    def __init__(self, table_fd: int) -> None:
        self._table = memoryview(mmap.mmap(table_fd, 16 * TABLE_ROWS)).cast("q")
        self._rows: dict[int, int] = {}  # By thread. A thread's id is used again once it has ended.
        self._steps: dict[int, int] = {}  # How many each watched thread has begun.
        self._seen: dict[int, tuple[int, float]] = {}  # The step that each was in at a look, and its CPU time then.
        self._adding = threading.Lock()

    def claim_thread(self, job: int) -> None:
        """The calling thread works for this job from now on."""
        if (row := self._rows.get(thread := threading.get_ident())) is None:
            with self._adding:
                row = self._rows[thread] = 2 * (len(self._rows) % TABLE_ROWS)
            self._table[row] = thread
        self._table[row + 1] = job

    def watch(self, job: int, step: Callable[[], None]) -> None:
        self.claim_thread(job)
        thread = threading.get_ident()
        self._steps[thread] = self._steps.get(thread, 0) + 1
        step()
        self._table[self._rows[thread] + 1] = NO_JOB

    def end_process_if_hung(self) -> None:
        for thread, step in self._steps.copy().items():
            seconds = time.clock_gettime(time.pthread_getcpuclockid(thread))
            if self._seen.get(thread, (0, 0.0))[0] != step or self._table[self._rows[thread] + 1] == NO_JOB:
                self._seen[thread] = step, seconds
            elif seconds - self._seen[thread][1] > _HUNG:
                signal.pthread_kill(thread, signal.SIGABRT)
