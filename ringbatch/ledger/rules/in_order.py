"""The default rule: every frame once, oldest first."""

import math

from ringbatch.ledger.rules.rule import Rule
from ringbatch.ledger.window import Excerpt


class InOrder(Rule):
    def pick(self, stop: int, final: bool, now: float) -> Excerpt | None:
        size = self.options.batch_size
        if self.position < self.window.tail:
            self.skip_to(self._first_whole_batch(min(self.window.tail, stop), stop))
        count = min(size, stop - self.position)
        if not count or (count < size and not final and now < self._short_batch_time()):
            return None
        self.position += count
        return self.window.excerpt(self.position - count, self.position)

    def due(self) -> tuple[int, float]:
        if self.options.max_wait is not None and self.position == self.window.head:
            return self.position + 1, math.inf
        return self.position + self.options.batch_size, self._short_batch_time()

    def _short_batch_time(self) -> float:
        max_wait = self.options.max_wait
        return math.inf if max_wait is None else self.window.arrival(self.position) + max_wait

    def _first_whole_batch(self, first: int, stop: int) -> int:
        """A consumer that was lapped has a gap already. A slightly wider one can spare it a copy."""
        size = self.options.batch_size
        runs = self.window.placement.runs(first, min(stop, first + 2 * size))
        return next((run.first for run in runs if run.frames >= size and not run.spare), first)
