"""Counts what was refused, and logs it at a rate that a broken sender can't raise."""

import logging
import threading
import time

from ringbatch.errors import Error, ResourceError, quoted

log = logging.getLogger("ringbatch")

_BURST = 5
_LINES_A_SECOND = 0.2


class Refusals:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.count = 0
        self.last: str | None = None
        self._unlogged = 0
        self._traced = False
        self._allowance = float(_BURST)
        self._updated = time.monotonic()

    def add(self, error: Exception) -> None:
        with self._lock:  # Inputs have threads of their own.
            self._add(error)

    def add_any(self, error: Exception) -> None:
        """An error that nobody foresaw is a fault of ringbatch's. The first is traced."""
        if not isinstance(error, Error):
            if not self._traced:
                self._traced = True
                log.error("an unforeseen error. The daemon goes on. Please report it.", exc_info=error)
            error = ResourceError(f"there was an unforeseen error: {quoted(error)}.")
        self.add(error)

    def _add(self, error: Exception) -> None:
        self.last = (
            str(error).encode(errors="backslashreplace").decode()
        )  # First, so that whoever sees the new count sees its cause.
        self.count += 1
        now = time.monotonic()
        self._allowance = min(_BURST, self._allowance + (now - self._updated) * _LINES_A_SECOND)
        self._updated = now
        if self._allowance < 1:
            self._unlogged += 1
            return
        log.warning("refused: %s%s", error, f" ({self._unlogged} more since the last line)" if self._unlogged else "")
        self._allowance -= 1
        self._unlogged = 0
