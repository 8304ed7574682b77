"""Sends frames at the pace at which they were recorded, at a set rate, or at once."""

import math
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from ringbatch.errors import ConfigError, quoted

Frame = TypeVar("Frame")

# Held up for longer than this, as by a consumer that starts late, the pace starts afresh instead of rushing.
_MAX_CATCH_UP = 0.5


def parse_rate(text: str) -> float | None:
    """Frames a second, infinite for "max", and None for "recorded"."""
    word = text.strip().lower()
    if word == "recorded":
        return None
    try:
        if (rate := math.inf if word == "max" else float(word)) >= 1e-3:
            return rate
    except ValueError:
        pass
    raise ConfigError(f'rate must be "recorded", "max" or frames a second, not {quoted(text)}.')


def paced(frames: Iterable[tuple[float, Frame]], rate: float | None) -> Iterator[Frame]:
    """`frames` come with their recorded times, in seconds from the first."""
    origin = -math.inf
    for index, (recorded, frame) in enumerate(frames):
        due, now = recorded if rate is None else index / rate, time.monotonic()
        if now - (origin + due) > _MAX_CATCH_UP:
            origin = now - due
        if origin + due > now:
            time.sleep(origin + due - now)
        yield frame
