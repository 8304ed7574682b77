"""The daemon's one thread: descriptors to watch, tasks that take turns, and timers."""

import math
import os
import select
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from io import FileIO
from typing import TypeVar

from ringbatch.runtime import deadline

Task = Callable[[], None]
Result = TypeVar("Result")


class Loop:
    """A task does a little and asks for another turn, so a flood of work for one never starves the others."""

    def __init__(self, on_failure: Callable[[Exception], None]) -> None:
        """A task that raises costs only its own work."""
        self._on_failure = on_failure
        self._epoll = select.epoll()
        self._watchers: dict[int, Task] = {}
        self._files: dict[int, FileIO] = {}
        self._ready: dict[Task, None] = {}
        self._timers: dict[Task, float] = {}
        self._next_timer = math.inf
        self._posted: deque[Task] = deque()
        self._bell = os.eventfd(0)
        weakref.finalize(self, os.close, self._bell).atexit = False  # Other threads may post until they have ended.
        self.watch(self._bell, self._run_posted)

    def post(self, task: Task) -> None:
        """From any thread."""
        self._posted.append(task)
        os.eventfd_write(self._bell, 1)

    def call(self, task: Callable[[], Result]) -> "Future[Result]":
        """As `post`, for a task whose result or error the other thread wants."""
        future: Future[Result] = Future()

        def run() -> None:
            try:
                future.set_result(task())
            except Exception as error:
                future.set_exception(error)

        self.post(run)
        return future

    def watch(self, fd: int, task: Task, events: int = select.EPOLLIN) -> None:
        (self._epoll.modify if fd in self._watchers else self._epoll.register)(fd, events)
        self._watchers[fd] = task

    def watch_file(self, file: FileIO, task: Task) -> None:
        """As `watch`. If the file is still watched when the loop closes, the loop closes it."""
        self.watch(file.fileno(), task)
        self._files[file.fileno()] = file

    def unwatch(self, fd: int) -> None:
        self._files.pop(fd, None)
        if task := self._watchers.pop(fd, None):
            self._epoll.unregister(fd)
            self._ready.pop(task, None)

    def soon(self, task: Task) -> None:
        self._ready[task] = None

    def no_later_than(self, when: float, task: Task) -> None:
        if when < self._timers.get(task, math.inf):
            self._timers[task] = when
            self._next_timer = min(self._next_timer, when)

    def at(self, when: float, task: Task) -> None:
        """In place of any other time that it has."""
        self._timers[task] = when
        self._next_timer = min(self._timers.values())

    def cancel(self, task: Task) -> None:
        """A timer keeps its task's owner alive, and with it perhaps a ring."""
        self._timers.pop(task, None)

    def turn(self) -> None:
        ready = self._ready
        for fd, _ in self._epoll.poll(0 if ready else deadline.left(self._next_timer) if self._timers else None):
            ready[self._watchers[fd]] = None
        if (now := time.monotonic()) >= self._next_timer:
            for task in [task for task, when in self._timers.items() if when <= now]:
                del self._timers[task]
                ready[task] = None
            self._next_timer = min(self._timers.values(), default=math.inf)
        for task in list(ready):
            if task in ready:
                del ready[task]
                try:
                    task()
                except Exception as error:
                    self._on_failure(error)

    def close(self) -> None:
        self._epoll.close()
        while self._files:
            self._files.popitem()[1].close()
        self._watchers.clear()
        self._ready.clear()
        self._timers.clear()
        self._posted.clear()

    def _run_posted(self) -> None:
        os.eventfd_read(self._bell)
        for _ in range(len(self._posted)):
            try:
                self._posted.popleft()()
            except Exception as error:
                self._on_failure(error)
