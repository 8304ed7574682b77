"""Compares the stamps of several sensors, for rows and for `Sync`. No I/O, and all times are nanoseconds.

Stamps don't always rise. A recording loops, a clock is corrected, or one stamp is simply wrong. Each step back
begins a new *lap* of that sensor's stamps.
"""

import math
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec import Struct

from ringbatch.errors import quoted

SECOND = 1_000_000_000
# Only a frame that is this far ahead, past the tolerance, can be taken for a stray.
_SUSPICIOUS = SECOND // 4
# A frame is not waited for if it is this far ahead of a sensor that is still sending,
_HOPELESS_LEAD = 1800 * SECOND
# or if that sensor would need this long to catch up.
_HOPELESS_WAIT = 30 * SECOND
# After so many frames without a match, it is no accident.
_COMPLAIN_AFTER = 10


class Lap(Struct, array_like=True, gc=False, frozen=True):
    """Begins with the frame that has this arrival, seq and stamp, which is `jump` below the stamp before it."""

    number: int = 0
    arrival: int = -1
    seq: int = 0
    stamp: int = 0
    jump: int = 0


FIRST_LAP = Lap()


def last_lap(lap: Lap, stamps: bytes, arrival: int, seq: int) -> Lap:
    """The lap of a chunk's last frame, given that of its first."""
    values = np.frombuffer(stamps, "<i8")
    (steps,) = (values[1:] < values[:-1]).nonzero()
    if not len(steps):
        return lap
    at = int(steps[-1]) + 1
    return Lap(lap.number + len(steps), arrival, seq + at, int(values[at]), int(values[at - 1]) - int(values[at]))


class Clock(Struct, array_like=True, tag="clock", gc=False):
    """Of a sensor's newest frame, which may be far behind the frames that are being matched in its ring."""

    stamp: int
    arrival: int
    lap: Lap


class Item(Struct):
    """A frame, or a batch, that waits for its partners. `load` is its owner's."""

    stamp: int
    arrival: int
    seq: int
    lap: Lap
    load: Any
    frames: int = 1
    used: bool = False


class Track:
    """One sensor's items, oldest first. `clock` gives None if it can't tell."""

    def __init__(self, name: str, clock: Callable[[], Clock | None]) -> None:
        self.name, self.clock = name, clock
        self.items: deque[Item] = deque()
        self.lap_at_match = 0
        self.passed = 0  # Items since the last match,
        self.first_passed: tuple[int, int] | None = None  # and the stamp and arrival of the first.

    def drop(self) -> None:
        self.note_passed(self.items.popleft())

    def note_passed(self, item: Item) -> None:
        self.passed += 1
        self.first_passed = self.first_passed or (item.stamp, item.arrival)

    def matched(self, lap: int) -> None:
        self.lap_at_match, self.passed, self.first_passed = lap, 0, None


class Matcher:
    """Sensors that step back within `together` of each other, by arrival, are taken to have done so together."""

    def __init__(self, tolerance: float, together: int) -> None:
        self.tolerance = round(min(tolerance * 1e9, 2.0**64))
        self._together = together
        self._complained = False

    def distance(self, track: Track, item: Item, other_track: Track, other: Item) -> float:
        """How long after `other` an item is. Across the laps of a recording, that is infinite."""
        laps = item.lap.number - track.lap_at_match - other.lap.number + other_track.lap_at_match
        if laps:
            new, old = (item, other) if laps > 0 else (other, item)
            # A clock that was corrected lands beside the other sensor's stamps.
            corrected = abs(new.stamp - old.stamp) <= max(self.tolerance, new.lap.jump // 16)
            if not corrected and old.arrival - new.lap.arrival <= self._together:
                new_track, old_track = (track, other_track) if laps > 0 else (other_track, track)
                if not _stepped_back_alone(new_track, new.lap, old_track, old):
                    return laps * math.inf
        return item.stamp - other.stamp

    def is_stray(self, track: Track, item: Item, behind: Track, other: Item) -> bool:
        """Whether an item is ahead of another sensor's by mistake, so that waiting for its partner would stall both."""
        if item.stamp - other.stamp <= self.tolerance + _SUSPICIOUS:
            return False
        own, theirs = track.clock(), behind.clock()
        if not own or not theirs:
            return False
        if _begins_after(own.lap, item) and own.lap.stamp < item.stamp and not _begins_after(theirs.lap, other):
            return True
        lead = item.stamp - theirs.stamp - self.tolerance
        if lead <= 0 or other.arrival <= item.arrival or behind.passed < 2 or not behind.first_passed:
            return False
        stamp, arrival = behind.first_passed
        gained, spent = theirs.stamp - stamp, theirs.arrival - arrival
        return lead > _HOPELESS_LEAD or (spent > _SUSPICIOUS and lead * spent > _HOPELESS_WAIT * max(0, gained))

    def complaint(self, track: Track, other: Track) -> str | None:
        """Why two sensors that both send find no match. It is given once."""
        fewest, most = sorted((track.passed, other.passed))
        if self._complained or most < _COMPLAIN_AFTER or (fewest < _COMPLAIN_AFTER and most % _COMPLAIN_AFTER):
            return None
        own, theirs = track.clock(), other.clock()
        if not own or not theirs:
            return None
        offset = own.stamp - theirs.stamp
        silence = abs(own.arrival - theirs.arrival)  # A silence explains an offset of the same size.
        if fewest < _COMPLAIN_AFTER and abs(offset) <= SECOND + self.tolerance + 2 * silence:
            return None
        self._complained = True
        return (
            f"{quoted(track.name)} and {quoted(other.name)} both have frames, but none match: the newest stamp of "
            f"{quoted(track.name)} is {abs(offset) / 1e9:.6g} s {'ahead of' if offset > 0 else 'behind'} the other's, "
            f"and the tolerance is {self.tolerance / 1e9:g} s. Stamps must be nanoseconds on one clock."
        )


def _stepped_back_alone(track: Track, lap: Lap, other_track: Track, other: Item) -> bool:
    """Whether both sensors are past the stamp before a lap, which never happens in a recording that loops."""
    own, theirs = track.clock(), other_track.clock()
    if not own or not theirs or _begins_after(theirs.lap, other):
        return False
    return min(own.stamp, theirs.stamp) > lap.stamp + lap.jump


def _begins_after(lap: Lap, item: Item) -> bool:
    return (lap.arrival, lap.seq) > (item.arrival, item.seq)
