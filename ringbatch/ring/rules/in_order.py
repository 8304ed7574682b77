"""The default rule: every frame once, oldest first."""

import math

from ringbatch.ring.rules.rule import Rule
from ringbatch.ring.window import Excerpt


class InOrder(Rule):
    def ready(self, stop: int, final: bool, now: float) -> bool:
        if self.position < self.window.tail:
            self.give_up(self._first_whole_batch(min(self.window.tail, stop), stop))
        waiting = stop - self.position
        return waiting >= self.options.batch_size or (waiting > 0 and (final or now >= self.short_batch_time()))

    def take(self, stop: int) -> Excerpt:
        first, self.position = self.position, min(self.position + self.options.batch_size, stop)
        return self.window.excerpt(first, self.position)

    def due(self) -> tuple[int, float]:
        if self.position < self.window.head:
            return self.position + self.options.batch_size, self.short_batch_time()
        return self.position + (self.options.batch_size if self.options.max_wait is None else 1), math.inf

    def _first_whole_batch(self, first: int, stop: int) -> int:
        """A consumer that was lapped has a gap already. A slightly wider one can spare it a copy."""
        size = self.options.batch_size
        runs = self.window.runs(first, min(stop, first + 2 * size))
        return next((run.first for run in runs if run.frames >= size and not run.spare), first)
