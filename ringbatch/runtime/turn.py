"""A lock whose holder can be interrupted at any point, by Ctrl-C for instance."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from ringbatch.errors import ConfigError, Error, Timeout
from ringbatch.runtime import deadline

Result = TypeVar("Result")


class Turn:
    """The lock is never leaked. If work was cut short, `repair` is called before the next work begins."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._lock: Any = threading.RLock()  # Unlike a plain lock, it knows whether this thread got it.
        self.is_mine: Callable[[], bool] = self._lock._is_owned  # type: ignore[attr-defined]
        self.cut_short = False

    def run(self, until: float, repair: Callable[[], None], work: Callable[..., Result], *arguments: Any) -> Result:
        lock, began = self._lock, False
        if self.is_mine():
            raise ConfigError(f"{self._subject} can't be used from a handler that interrupts one of its own calls.")
        try:
            try:
                if not lock.acquire(False) and not deadline.acquire(lock, until):
                    raise Timeout(f"another thread was still using {self._subject} when the time ran out.")
                if self.cut_short:
                    repair()
                self.cut_short = began = True
                result = work(*arguments)
                self.cut_short = False
                lock.release()
            except Error:
                if began:  # Work that raises one of ringbatch's own errors leaves all in order.
                    self.cut_short = False
                    lock.release()
                raise
        except BaseException:  # The handler above can be interrupted too.
            if self.is_mine():
                lock.release()
            raise
        return result
