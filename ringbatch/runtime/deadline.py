"""Timeouts as moments on the monotonic clock, so that several waits can share one."""

import math
import threading
import time

from ringbatch.errors import checks

NEVER = math.inf
# poll() and lock waits overflow on very long timeouts, so callers wait in a loop of at most this much.
LONGEST_WAIT = 3600.0


def after(timeout: float | None) -> float:
    return NEVER if timeout is None else time.monotonic() + checks.seconds("timeout", timeout)


def left(deadline: float, at_most: float = LONGEST_WAIT) -> float:
    return max(0.0, min(deadline - time.monotonic(), at_most))


def passed(deadline: float) -> bool:
    return time.monotonic() >= deadline


def acquire(lock: threading.Lock, deadline: float) -> bool:
    while not lock.acquire(timeout=left(deadline)):
        if passed(deadline):
            return False
    return True
