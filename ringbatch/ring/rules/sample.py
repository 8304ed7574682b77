"""Visits: frames taken from all that the ring has, by a reader with no place in the stream."""

import random

from ringbatch.ring.rules.rule import Rule
from ringbatch.ring.window import Excerpt


class Peek(Rule):
    """The newest frames, or as many as there are."""

    def ready(self, stop: int, final: bool, now: float) -> bool:
        return stop > self.window.tail

    def take(self, stop: int) -> Excerpt:
        return self.window.excerpt(max(self.window.tail, stop - self.options.batch_size), stop)


class Sample(Peek):
    """Frames drawn at random."""

    _random = random.Random()  # Not the module's, whose sequence an embedding program may rely on.

    def take(self, stop: int) -> Excerpt:
        frames, count = range(self.window.tail, stop), self.options.batch_size
        drawn = self._random.sample(frames, count) if count <= len(frames) else self._random.choices(frames, k=count)
        return self.window.join([self.window.excerpt(frame, frame + 1) for frame in drawn])
