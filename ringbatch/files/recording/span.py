"""Which frames belong to a recording that begins and ends by their arrival. Times are monotonic nanoseconds."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator

from ringbatch.files.recording.entry import Entry
from ringbatch.files.recording.input_link import WallClock

# A span that is made within this long after the last was closed may follow on from it.
_BACK_TO_BACK = 100_000_000
# No push can be confirmed in less.
_NO_TIME = 50_000
_LAST_FRAMES = 256


class Span:
    """Closing a file takes time. What comes meanwhile goes to the next span, unless a frame comes between the two."""

    def __init__(self, before: "Span | None" = None) -> None:
        self._made, self.clock = time.monotonic_ns(), WallClock()
        self.start, self.end, self.closed = self._made, math.inf, -math.inf
        self.follows = bool(before and self._made - before.closed < _BACK_TO_BACK)
        self._gap: tuple[float, float] = 0, 0
        self._undecided: dict[str, list[Entry]] = defaultdict(list)
        # A frame arrives as input, and a moment later in its ring. The end may lie between the two.
        self._last: dict[str, deque[object]] = defaultdict(lambda: deque(maxlen=_LAST_FRAMES))
        self._had = set[object]()
        if before and self.follows:
            self.clock, self.start = before.clock, int(before.end)
            self._gap = self.clock.at(int(before.closed)) + _NO_TIME, self.clock.at(self._made)
            self._had = set().union(*before._last.values())

    def begin(self) -> None:
        """Once the recorder gets all new input."""
        self.start = self.start if self.follows else time.monotonic_ns()

    def is_past(self, arrival: int) -> bool:
        return self.end < math.inf and arrival >= self.clock.at(int(self.end))

    def chosen(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        """Earlier packets of video come too, as unshown ones. Entries that it holds back must own their bytes."""
        for entry in entries:
            if entry.arrival < self._gap[1]:
                self._undecided[entry.stream].append(entry.owned())
                continue
            yield from self._decided(entry.stream)
            yield from self._within(entry, self.clock.at(self.start))

    def rest(self) -> Iterator[Entry]:
        for stream in list(self._undecided):
            yield from self._decided(stream)

    def _decided(self, stream: str) -> Iterator[Entry]:
        early = self._undecided.pop(stream, ())
        is_broken = any(entry.arrival >= self._gap[0] for entry in early)
        for entry in early:
            yield from self._within(entry, self._gap[1] if is_broken else self.clock.at(self.start))

    def _within(self, entry: Entry, start: float) -> Iterator[Entry]:
        if self.is_past(entry.arrival):
            return
        if entry.arrival >= start and entry.identity not in self._had:
            self._last[entry.stream].append(entry.identity)
            yield entry
        elif entry.is_video:
            yield entry.unshown()
