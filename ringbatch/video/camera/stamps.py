"""Turns a camera's presentation times into wall time that rises, whatever the camera does. Times are nanoseconds."""

import logging
from collections import deque
from itertools import pairwise

import numpy as np

from ringbatch.video.camera.demuxer import Demuxed

log = logging.getLogger("ringbatch")

_SECOND = 1_000_000_000
# Stamps follow a better estimate by at most a hundredth of the time that passes, so they stay a frame period apart.
_SLEW = 100
_WINDOW = 10 * _SECOND
# So many packets in a row must be late, and not be catching up, before the camera's time counts as wrong.
_LATE_IN_A_ROW = 5
# Stamps that would go back wait for the estimate instead. A larger step back is a clock that was set.
_LEAST_RISE, _CLOCK_SET = 100_000, 30 * _SECOND
_MOST_REORDERED = 16
# A stamp may be a period ahead of its arrival, but a period by the camera's own count can be of any length.
_MOST_LEAD = _SECOND // 5


class Timeline:
    """Mends presentation times that are missing, repeat or step back."""

    def __init__(self) -> None:
        self._times: deque[int] = deque(maxlen=8)
        self.shift = self._latest = self._arrival = 0
        self._last_pts: int | None = None
        self._was_mended = False

    def time_of(self, packet: Demuxed) -> int:
        pts, times = packet.pts, self._times
        time = self._latest if pts is None else pts + self.shift
        if times and time <= self._latest:
            period = min((b - a for a, b in pairwise(sorted(times)) if b > a), default=packet.duration)
            is_alone = (
                pts in (None, self._last_pts) and not self._was_mended
            )  # As after parameter sets that came early.
            if is_alone or not packet.unit.reorders or self._latest - time > _MOST_REORDERED * period:
                pause = packet.arrival - self._arrival
                mended = self._latest + (pause if pause > 2 * period and not is_alone else period)
                self.shift += 0 if is_alone else mended - time
                time = mended
        self._was_mended = pts is not None and pts == self._last_pts
        self._latest, self._last_pts, self._arrival = max(time, self._latest) if times else time, pts, packet.arrival
        times.append(time)
        return time


class Stamps:
    """A stamp is a packet's time plus an offset. That is the one that the camera's own clock gives, or else the least
    by which any recent packet came after its time, since a network only ever adds delay."""

    def __init__(self, clock: str, name: str, last_stamp: int = 0) -> None:
        self.wanted, self._name, self.last_stamp = clock, name, last_stamp
        self.clock = "arrival"
        self._delays: deque[tuple[int, int]] = deque()  # Arrivals, with rising offsets. The first is the least.
        self._recent: deque[int] = deque(maxlen=_LATE_IN_A_ROW)  # The offsets of the last packets themselves.
        self._given: deque[tuple[int, int]] = deque(maxlen=4)  # Times and stamps, without those of B-frames.
        self._by_arrival = self._offset = self._advance = 0
        self._report: int | None = None  # The offset as the camera last gave it, from its own presentation times.
        self._reported = 0
        self._corrections: list[int] = [0, 0]  # Since that report: how many there were, and their sum.
        self._warned = False

    def observe(self, time: int, packet: Demuxed) -> None:
        delays, offset = self._delays, packet.arrival - time
        while delays and delays[-1][1] >= offset:
            delays.pop()
        delays.append((packet.arrival, offset))
        while delays[0][0] < packet.arrival - _WINDOW:
            delays.popleft()

    def note_report(self, offset: int, shift: int) -> None:
        """FFmpeg repeats the last one for each packet, give or take its rounding."""
        if self._report is None or abs(offset - self._report) > _LEAST_RISE // 10:
            self._report, self._reported, self._corrections = offset, offset - shift, [0, 0]

    def stamp(self, time: int, arrival: int) -> int:
        """For a packet that has been observed."""
        given = self._given
        if given and time <= given[-1][0]:
            times, offsets = zip(*((at - time, stamp - at - self._offset) for at, stamp in given), strict=True)
            return time + self._offset + int(np.interp(0, times, offsets))
        if not given:
            self._by_arrival = self._offset = self._delays[0][1]
        advance = time - given[-1][0] if given else 0
        period, self._advance = min(advance, self._advance or advance), advance
        self._follow_arrivals(arrival - time, advance, period)
        self._follow_clock(advance, period)
        given.append((time, stamp := self.rising(time + self._offset)))
        return stamp

    def rising(self, stamp: int) -> int:
        self.last_stamp = self.last_stamp + _LEAST_RISE if 0 <= self.last_stamp - stamp < _CLOCK_SET else stamp
        return self.last_stamp

    def _follow_arrivals(self, own: int, advance: int, period: int) -> None:
        """A camera's time may run at any rate. Only packets that catch up show that the network was to blame."""
        recent, delays = self._recent, self._delays
        recent.append(own)
        offset = slewed = _toward(self._by_arrival, delays[0][1], advance // _SLEW)
        lead = min(period, _MOST_LEAD)
        if own < offset - lead:
            offset = own + (lead if offset - own < _SECOND else 0)
        elif own > offset + period and len(recent) == _LATE_IN_A_ROW and own > recent[0] - period // 4:
            falls_behind = all(later > earlier + period // 50 for earlier, later in pairwise(recent))
            offset = max(offset, (recent[-2] if falls_behind else min(recent)) - period)
            while delays[0][1] < offset and len(delays) > 1:
                delays.popleft()
        if offset - slewed < -_SECOND:  # Its times have jumped ahead.
            self._reported += offset - slewed
        elif offset != slewed:
            self._corrections = [self._corrections[0] + 1, self._corrections[1] + offset - self._by_arrival]
        self._by_arrival = offset

    def _follow_clock(self, advance: int, period: int) -> None:
        was_following, self.clock = self.clock == "camera", "arrival"
        count, drift = self._corrections  # Many of them show a wrong rate, which also spoils the time since the report.
        target = self._reported + (drift if count >= _LATE_IN_A_ROW else 0)
        if self._report is not None and self.wanted != "arrival":
            if self.wanted == "camera" or abs(target - self._by_arrival) < _SECOND:
                self.clock, slack = "camera", period * (was_following or self.wanted == "auto")
                self._offset = _toward(target, _toward(self._offset, target, advance // _SLEW), slack)
                return
            if not self._warned:
                self._warned, off = True, (target - self._by_arrival) / _SECOND
                log.warning("the clock of %s is off by %+.1f s, so its stamps follow their arrival.", self._name, off)
        self._offset = self._by_arrival


def _toward(value: int, target: int, most: int) -> int:
    return value + max(-most, min(target - value, most))
