"""Sends frames at the pace at which they were recorded, at a set rate, or at once."""

import math
import time

from ringbatch.errors import ConfigError, quoted

# For frames that have no stamps, such as a folder's.
UNSTAMPED_RATE = 10
# Held up for longer than this, as by a consumer that starts late, the pace starts afresh instead of rushing.
_MAX_CATCH_UP = 0.5
# A longer step between stamps is taken for a clock that was set.
_MAX_PAUSE = 60.0


class Pace:
    def __init__(self, rate: str) -> None:
        word = rate.strip().lower()
        try:
            self._rate = None if word == "recorded" else math.inf if word == "max" else float(word)
        except ValueError:
            self._rate = 0.0
        if self._rate is not None and not self._rate >= 1e-3:
            raise ConfigError(f'rate must be "recorded", "max" or frames a second, not {quoted(rate)}.')
        self._due = -math.inf
        self.stamp: int | None = None
        self._step = 1 / UNSTAMPED_RATE

    def wait(self, stamp: int | None) -> None:
        """Until it is time for the frame with this stamp. Where stamps jump, the last step is used again."""
        if self._rate:
            self._step = 1 / self._rate
        elif stamp is not None and self.stamp is not None and 0 <= stamp - self.stamp <= _MAX_PAUSE * 1e9:
            self._step = (stamp - self.stamp) / 1e9
        self.stamp, self._due, now = stamp, self._due + self._step, time.monotonic()
        if now - self._due > _MAX_CATCH_UP:
            self._due = now
        elif self._due > now:
            time.sleep(self._due - now)
