"""`fps`: which of a camera's packets give a frame, and which need not even be decoded."""

from collections import deque

# Else rounding would decide on which side of a period's edge an evenly spaced frame lies.
_MARGIN = 1_000_000
# Skipping to a key frame that then doesn't come loses frames. So key frames must first have been evenly spaced for this
# long, and this many times. A camera that has ever left a period without one needs far longer.
_PROOF, _PROOF_INTERVALS, _PROOF_AFTER_A_LAPSE = 2_000_000_000, 3, 600_000_000_000


class Thinning:
    """Time is cut into periods, and the first packet of each is shown. Times are nanoseconds."""

    def __init__(self) -> None:
        self._begin(None)

    def _begin(self, fps: float | None) -> None:
        self._fps, self._period = fps, round(1e9 / fps) if fps else 0
        self._origin: int | None = None
        self._taken: deque[int] = deque(maxlen=64)  # B-frames come out of order.
        self._key_at: int | None = None
        self._interval = self._even_intervals = 0  # Of the latest run of evenly spaced key frames.
        self._proof = _PROOF
        self._keys_suffice = False

    def choose(self, fps: float | None, time: int, key: bool, disposable: bool) -> tuple[bool, bool]:
        """Whether it is shown, and whether it must be decoded."""
        if fps != self._fps and (key or not self._keys_suffice):  # Else it is built on packets that were skipped.
            self._begin(fps)
        if not self._period:
            return True, True
        if key:
            self._note_key(time)
        elif self._key_at is not None and time - self._key_at > self._period + _MARGIN:
            self._keys_suffice, self._even_intervals, self._proof = False, 0, _PROOF_AFTER_A_LAPSE
        if self._origin is None:
            self._origin = time - _MARGIN
        period = (time - self._origin) // self._period
        shown = period not in self._taken and (key or not self._keys_suffice)
        if shown:
            self._taken.append(period)
        return shown, shown or not (self._keys_suffice or disposable)

    def _note_key(self, time: int) -> None:
        interval, self._key_at = 0 if self._key_at is None else time - self._key_at, time
        if not 0 < interval <= self._period + _MARGIN:
            self._keys_suffice, self._even_intervals = False, 0
        elif abs(interval - self._interval) <= self._interval // 10:
            self._even_intervals += 1
        else:
            self._interval, self._even_intervals = interval, 1
        if self._even_intervals >= _PROOF_INTERVALS and self._even_intervals * self._interval >= self._proof:
            self._keys_suffice = True
