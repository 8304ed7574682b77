"""Starts a decoder process, and shows the daemon that it is alive."""

import contextlib
import ctypes
import faulthandler
import logging
import resource
import socket
import sys
import threading
import time
from collections import deque

from ringbatch.errors import Error
from ringbatch.protocol.channel import Channel
from ringbatch.video.camera.ffmpeg_log import take_over_ffmpeg_log
from ringbatch.video.messages import Beat
from ringbatch.video.process.watchdog import Watchdog, or_exit
from ringbatch.video.process.worker import Worker

_BEAT = 0.5
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class _Lines(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.lines: deque[str] = deque(maxlen=8)

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(record.getMessage())


def main() -> None:
    channel_fd, traces_fd, table_fd = map(int, sys.argv[1:4])
    faulthandler.enable(traces_fd, all_threads=True)
    logging.getLogger("ringbatch").addHandler(logged := _Lines())
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    libc = ctypes.CDLL(None)  # Else each JPEG's pixels would be new pages from the kernel.
    libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20), libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
    with contextlib.suppress(Error):  # PyAV is missing. A job that needs it says so.
        take_over_ffmpeg_log()
    watchdog = Watchdog(table_fd)
    worker = Worker(Channel(socket.socket(fileno=channel_fd), takes_fds=True), watchdog)
    threading.Thread(target=or_exit, args=(_beat, worker, watchdog, logged.lines), daemon=True).start()
    or_exit(worker.run)


def _beat(worker: Worker, watchdog: Watchdog, lines: deque[str]) -> None:
    while True:
        worker.say(Beat([lines.popleft() for _ in range(len(lines))]))
        for job in list(worker.jobs.values()):
            if measured := job.measure():
                worker.say(measured)
        worker.flush()
        watchdog.end_process_if_hung()
        time.sleep(_BEAT)
