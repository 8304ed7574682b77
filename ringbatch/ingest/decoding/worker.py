"""A decoder process. Each job has a thread, and the main one shows the daemon that the process is alive."""

import contextlib
import ctypes
import faulthandler
import logging
import os
import resource
import signal
import socket
import sys
import threading
import time
from collections import deque

from ringbatch import deadline
from ringbatch.errors import Error
from ringbatch.ingest.cameras.demuxing import notice_lost_rtp_packets
from ringbatch.ingest.decoding.worker_job import WorkerJob
from ringbatch.protocol.channel import Channel, Disconnected
from ringbatch.protocol.decoding import Beat, NewJob

_BEAT = 0.5
# CPU seconds. No picture within the limit on pixels takes a tenth of this.
_HUNG = 10.0
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class _Lines(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.lines: deque[str] = deque(maxlen=8)

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(record.getMessage())


def main() -> None:
    control, notes = Channel(socket.socket(fileno=int(sys.argv[1])), takes_fds=True), int(sys.argv[2])
    control.expect(NewJob)
    faulthandler.enable(notes, all_threads=True)
    logging.getLogger("ringbatch").addHandler(logged := _Lines())
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    libc = ctypes.CDLL(None)  # Else each JPEG's pixels would be new pages from the kernel.
    libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20), libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
    with contextlib.suppress(Error):  # PyAV is missing. A job that needs it says so.
        notice_lost_rtp_packets()
    jobs: dict[int, WorkerJob] = {}
    with contextlib.suppress(Disconnected):
        while True:
            lines = [logged.lines.popleft() for _ in range(len(logged.lines))]
            control.send(Beat({number: job.cpu_seconds for number, job in jobs.items()}, lines))
            until = deadline.after(_BEAT)
            while message := control.receive(until):
                jobs[message.job] = job = WorkerJob(Channel(socket.socket(fileno=control.fds.pop(0)), takes_fds=True))
                threading.Thread(target=_run, args=(job, message.job, notes), daemon=True).start()
            jobs = {number: job for number, job in jobs.items() if not job.ended}
            for job in jobs.values():
                if job.seconds_on_this_packet() > _HUNG:
                    signal.pthread_kill(job.thread, signal.SIGABRT)  # The daemon then learns which job it was.
                    time.sleep(_BEAT)
    os._exit(0)  # Threads may be inside FFmpeg.


def _run(job: WorkerJob, number: int, notes: int) -> None:
    def name_thread() -> None:
        os.write(notes, b"job %d on 0x%x\n" % (number, threading.get_ident()))

    name_thread()
    try:
        job.run(name_thread)
    except Exception:
        sys.excepthook(*sys.exc_info())
        os.abort()
