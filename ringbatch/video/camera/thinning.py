"""`fps`: which of a camera's packets give a frame."""

from collections import deque
from itertools import pairwise

from ringbatch.video.bitstream import Unit

# Key frames alone are shown once so many in a row have been evenly spaced, for so long, with one in each period.
_PROOF_INTERVALS, _PROOF = 3, 2_000_000_000


class Thinning:
    """Time is cut into periods, and the first frame of each is shown. Times are nanoseconds."""

    def __init__(self) -> None:
        self._begin(None)

    def _begin(self, fps: float | None) -> None:
        self._fps, self._period = fps, round(1e9 / fps) if fps else 0
        self._origin: int | None = None
        self._taken: deque[int] = deque(maxlen=64)
        self._times: deque[int] = deque(maxlen=20)
        self._reorders = False
        self._key_at: int | None = None
        self._interval = self._even_intervals = 0  # These describe the latest run of evenly spaced key frames.
        self.expects_keys = False

    def shows(self, fps: float | None, time: int, duration: int, unit: Unit) -> bool:
        if fps != self._fps:
            self._begin(fps)
        if not self._period:
            return True
        # Frames lie well inside their periods, so that jitter doesn't move one across an edge.
        margin, is_key = min(duration, self._period) * 2 // 5, unit.key and not (unit.refreshes or unit.disposable)
        if self._origin is None:
            self._origin = time - margin
        if is_key:
            self._note_key(time, margin)
        elif self._key_at is not None and time - self._key_at > self._period + margin:
            self.expects_keys, self._even_intervals = False, 0
        period, into = divmod(time - self._origin, self._period)
        if self.expects_keys:
            shown = is_key and (period not in self._taken or self._interval > self._period - margin)
        else:
            shown = period not in self._taken and not self._awaits_b_frame(time, into, duration)
        self._reorders |= bool(self._times) and time < self._times[-1]
        self._times.append(time)
        if shown:
            self._taken.append(period)
        return shown

    def _awaits_b_frame(self, time: int, into: int, duration: int) -> bool:
        """Whether an earlier frame of the same period has yet to come. If it never does, the next is shown."""
        times = sorted([*self._times, time])
        if len(times) > 3 and not self._reorders:
            return False
        step = duration if len(times) < 5 else min((b - a for a, b in pairwise(times) if b > a), default=duration)
        before = max((other for other in times if other < time), default=time)
        return into >= step and time - before > step * 3 // 2

    def _note_key(self, time: int, margin: int) -> None:
        interval, self._key_at = 0 if self._key_at is None else time - self._key_at, time
        if not 0 < interval <= self._period + margin:
            self._even_intervals = 0
        elif abs(interval - self._interval) <= self._interval // 10:
            self._even_intervals += 1
        else:
            self._interval, self._even_intervals = interval, 1
        self.expects_keys = self._even_intervals >= _PROOF_INTERVALS and self._even_intervals * self._interval >= _PROOF
