"""Counts the messages of one topic that did not become frames, and logs why."""

import math
import threading
import time
from collections.abc import Callable
from typing import Literal, get_args

Cause = Literal["lost_in_middleware", "lost_in_queue", "refused", "undelivered", "dropped_by_daemon"]
# Seconds between two lines about one topic.
LOG_PERIOD = 5.0


class Losses:
    """Any thread may add to it."""

    def __init__(self, topic: str, warn: Callable[[str], object]) -> None:
        self.counts = dict.fromkeys(get_args(Cause), 0)
        self.reason, self.last_time = "", -math.inf
        self._topic, self._warn = topic, warn
        self._logged_total, self._logged_time = 0, -math.inf
        self._lock = threading.Lock()

    def add(self, cause: Cause, reason: str, count: int = 1) -> None:
        if count > 0:
            with self._lock:
                self.counts[cause] += count
                self.reason, self.last_time = reason, time.monotonic()
            self.log()

    def log(self, period: float = LOG_PERIOD) -> None:
        with self._lock:
            total, now = sum(self.counts.values()), time.monotonic()
            if total > self._logged_total and now - self._logged_time >= period:
                self._logged_total, self._logged_time = total, now
                self._warn(f"{self._topic} has lost {total} messages: {self.reason}")
