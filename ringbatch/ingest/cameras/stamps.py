"""Turns a camera's presentation times into wall time. All times are nanoseconds."""

import logging
from collections import deque

log = logging.getLogger("ringbatch")

_SECOND = 1_000_000_000
# Stamps follow a better estimate by at most a hundredth of the time that passes, so they stay a frame period apart.
_SLEW = 100
# A larger correction is a clock that was set, or a stream that started afresh. It is made at once.
_STEP = _SECOND
_WINDOW = 10 * _SECOND


class Stamps:
    """A stamp is the presentation time plus an offset. That is the one that the camera's own clock gives, or else the
    least by which any recent packet came after its presentation time, since a network only ever adds delay."""

    def __init__(self, clock: str, name: str) -> None:
        self.wanted, self._name = clock, name
        self.clock = "arrival"
        self._delays: deque[tuple[int, int]] = deque()  # Arrivals, with rising offsets. The first is the least.
        self._reported: int | None = None
        self._offset: int | None = None
        self._latest = 0
        self._warned = False

    def observe(self, pts: int, arrival: int, camera_time: int | None) -> None:
        delays, offset = self._delays, arrival - pts
        if self._offset is not None and pts < self._latest - 2 * _STEP:
            delays.clear()
            self._offset = self._reported = None
        while delays and delays[-1][1] >= offset:
            delays.pop()
        delays.append((arrival, offset))
        while delays[0][0] < arrival - _WINDOW:
            delays.popleft()
        if camera_time is not None:
            self._reported = camera_time - pts

    def stamp(self, pts: int) -> int:
        """For a packet that has been observed."""
        target, self.clock = self._delays[0][1], "arrival"
        if self._reported is not None and self.wanted != "arrival":
            if self.wanted == "camera" or abs(self._reported - target) < _STEP:
                target, self.clock = self._reported, "camera"
            elif not self._warned:
                self._warned, off = True, (self._reported - target) / _SECOND
                log.warning("the clock of %s is off by %+.1f s, so its stamps follow their arrival.", self._name, off)
        if self._offset is None:
            self._offset, self._latest = target, pts
        most = max(0, pts - self._latest) // _SLEW
        change = target - self._offset
        self._offset += change if abs(change) > _STEP + most else max(-most, min(change, most))
        self._latest = max(self._latest, pts)
        return pts + self._offset
