"""`fps`: which of a camera's packets give a frame, and which need not even be decoded."""

from collections import deque

# Else rounding would decide on which side of a period's edge an evenly spaced frame lies.
_MARGIN = 1_000_000


class Thinning:
    """Time is cut into periods, and the first packet of each is shown. Times are nanoseconds."""

    def __init__(self, fps: float | None) -> None:
        self._period = round(1e9 / fps) if fps else 0
        self._origin: int | None = None
        self._taken: deque[int] = deque(maxlen=64)  # B-frames come out of order.
        self._key_at: int | None = None
        self._keys_suffice = False

    def choose(self, time: int, key: bool, disposable: bool) -> tuple[bool, bool]:
        """Whether it is shown, and whether it must be decoded."""
        if not self._period:
            return True, True
        if key:
            self._keys_suffice = self._key_at is not None and 0 < time - self._key_at <= self._period + _MARGIN
            self._key_at = time
        if self._origin is None:
            self._origin = time - _MARGIN
        period = (time - self._origin) // self._period
        shown = period not in self._taken and (key or not self._keys_suffice)
        if shown:
            self._taken.append(period)
        return shown, shown or not (self._keys_suffice or disposable)
