"""The descriptor behind `Consumer.fileno`. It stays the same while connections come and go."""

import contextlib
import math
import os
import select
import socket
import threading
import weakref

from ringbatch.errors import needing_descriptors
from ringbatch.runtime import deadline


class Bell:
    def __init__(self) -> None:
        with needing_descriptors():
            self._epoll = select.epoll()
            self._event = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        weakref.finalize(self, os.close, self._event)
        self._epoll.register(self._event, select.EPOLLIN)
        self._timer: threading.Timer | None = None

    def fileno(self) -> int:
        return self._epoll.fileno()

    def ring(self) -> None:
        os.eventfd_write(self._event, 1)

    def ring_at(self, when: float) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if when < math.inf:
            self._timer = threading.Timer(deadline.left(when), self.ring)
            self._timer.daemon = True
            self._timer.start()

    def ring_with(self, sock: socket.socket) -> None:
        """Whenever the socket can be read, until it is closed."""
        with contextlib.suppress(FileExistsError):
            self._epoll.register(sock, select.EPOLLIN)

    def hush(self) -> None:
        self.ring_at(math.inf)
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._event)
