"""`latest=True`: the newest frames, at least one of them new."""

from ringbatch.ring.rules.rule import Rule
from ringbatch.ring.window import Excerpt


class Latest(Rule):
    def ready(self, stop: int, final: bool, now: float) -> bool:
        first = self._first(stop)
        self.give_up(min(first, stop))
        if self.position >= stop:
            return False
        return stop - first == self.options.batch_size or final or now >= self.short_batch_time()

    def take(self, stop: int) -> Excerpt:
        excerpt = self.window.excerpt(self._first(stop), stop)
        excerpt.fresh, self.position = stop - self.position, stop
        return excerpt

    def due(self) -> tuple[int, float]:
        return self.window.head + 1, self.short_batch_time()

    def floor(self) -> int:
        return self.window.head

    def _first(self, stop: int) -> int:
        return max(stop - self.options.batch_size, self.window.tail, self.edge)
