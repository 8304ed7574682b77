"""Visits: frames taken from all that the ring has, by a reader with no place in the stream."""

import itertools
import random

from ringbatch.ring.rules.rule import BUDGET, Rule
from ringbatch.ring.settings import ReadOptions
from ringbatch.ring.window import Excerpt, Window

_random = random.Random()  # Not the module's, whose sequence an embedding program may rely on.


class _Visit(Rule):
    spans_segments = True

    @property
    def _oldest(self) -> int:
        return max(self.window.tail, self.edge)

    def passed(self) -> int:
        return 0


class Peek(_Visit):
    """The newest frames, or as many as there are."""

    def ready(self, stop: int, final: bool, now: float) -> bool:
        return stop > self.window.tail

    def take(self, stop: int) -> Excerpt:
        excerpt = self.window.excerpt(max(self._oldest, stop - self.options.batch_size), stop)
        excerpt.fresh = 0
        return excerpt


class Glance(_Visit):
    """The newest of the frames that have come since its last batch. With `latest`, only one of each source."""

    _seen = 0

    def ready(self, stop: int, final: bool, now: float) -> bool:
        return stop > max(self._oldest, self._seen)

    def take(self, stop: int) -> Excerpt:
        window, first, size = self.window, max(self._oldest, self._seen), self.options.batch_size
        if self.options.latest:
            heard_last = itertools.islice(reversed(window.sources.values()), size)
            frames = {stop - 1, *(source.stored[-1].stop - 1 for source in heard_last if source.stored)}
            newest = sorted(frame for frame in frames if first <= frame < stop)[-size:]
            excerpt = window.join([window.frame(window.find(frame), frame) for frame in newest])
        else:
            excerpt = window.excerpt(max(first, stop - size), stop)
        excerpt.fresh, self._seen = 0, stop
        return excerpt


class Sample(_Visit):
    """Frames drawn at random. A large sample takes several turns, and frames that leave meanwhile are replaced."""

    def __init__(self, window: Window, options: ReadOptions, start: int) -> None:
        super().__init__(window, options, start)
        self._drawn: list[Excerpt] = []
        self._frames = range(0)
        self._swapped: dict[int, int] = {}

    def ready(self, stop: int, final: bool, now: float) -> bool:
        window = self.window
        if not self._drawn:
            self._frames, self._swapped = range(self._oldest, stop), {}
        frames, drawn, size = self._frames, self._drawn, self.options.batch_size
        for _ in range(min(BUDGET, size - len(drawn)) if frames and stop > window.tail else 0):
            if size > len(frames):
                index = _random.randrange(len(frames))
            else:  # One step of a shuffle.
                at = _random.randrange(len(drawn), len(frames))
                index, self._swapped[at] = self._swapped.get(at, at), self._swapped.get(len(drawn), len(drawn))
            drawn.append(self._frame(frames[index]))
        self.busy = 0 < len(drawn) < size and stop > window.tail
        return len(drawn) == size and stop > window.tail

    def take(self, stop: int) -> Excerpt:
        drawn, self._drawn, tail = self._drawn, [], self._oldest
        excerpt = self.window.join(
            [one if one.runs[0].first >= tail else self._frame(one.runs[0].first) for one in drawn]
        )
        excerpt.fresh = 0
        return excerpt

    def _frame(self, frame: int) -> Excerpt:
        """If that frame has left the ring, this gives the one that has taken its place."""
        window, oldest = self.window, self._oldest
        frame = oldest + (frame - oldest) % (window.head - oldest)
        return window.frame(window.find(frame), frame)
