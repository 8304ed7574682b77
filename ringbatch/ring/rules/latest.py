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

    def give_back(self, excerpt: Excerpt) -> None:
        if self.position == excerpt.runs[0].first + excerpt.frames:
            self.position -= excerpt.fresh

    def stop_near(self, stamp: int, stop: int) -> int:
        least = max(self.position + 1, max(self.window.tail, self.edge) + self.options.batch_size)
        while stop > least and self.window.stamp(stop - 1) > stamp:
            stop -= 1
        return stop

    def due(self) -> tuple[int, float]:
        return self.window.head + 1, self.short_batch_time()

    def floor(self) -> int:
        return self.window.head

    def _first(self, stop: int) -> int:
        return max(stop - self.options.batch_size, self.window.tail, self.edge)
