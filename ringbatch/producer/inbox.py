"""The replies that have come for a producer."""

import contextlib
import os
import select
import weakref
from collections import deque

from ringbatch.errors import needing_descriptors
from ringbatch.protocol.replies import WINDOW_BYTES, Answer
from ringbatch.runtime import deadline


class Inbox:
    """The daemon sends no more than a window ahead of what the program has taken."""

    def __init__(self) -> None:
        self._answers: deque[Answer] = deque()
        self._left_over: deque[Answer] = deque()  # From the last connection that brought any.
        self._taken = self._told = 0
        self._bell: int | None = None  # From the first `receive` on.

    def __bool__(self) -> bool:
        return bool(self._left_over or self._answers)

    @property
    def is_awaited(self) -> bool:
        return self._bell is not None

    def connected(self) -> None:
        self._left_over, self._answers, self._taken, self._told = self._answers or self._left_over, deque(), 0, 0

    def add(self, answer: Answer) -> None:
        self._answers.append(answer)
        self.ring()

    def take(self) -> tuple[Answer, int | None]:
        """With the cost that has been taken, if it is time to tell the daemon."""
        if self._left_over:
            return self._left_over.popleft(), None
        self._taken += self._answers[0].cost
        answer = self._answers.popleft()
        if self._taken - self._told < WINDOW_BYTES // 16:
            return answer, None
        self._told = self._taken
        return answer, self._told

    def ring(self) -> None:
        if self._bell is not None:
            os.eventfd_write(self._bell, 1)

    def hush(self) -> None:
        if self._bell is None:
            with needing_descriptors():
                self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            weakref.finalize(self, os.close, self._bell).atexit = False
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._bell)

    def wait(self, descriptor: int | None, until: float) -> None:
        """For the link's descriptor, or for another thread that has read from it. It needs no turn."""
        poll = select.poll()
        for watched in descriptor, self._bell:
            if watched is not None:
                poll.register(watched, select.POLLIN)
        poll.poll(deadline.left(until) * 1000)
