"""Counts of overlapping claims along a line of integers."""

from bisect import bisect_right
from collections.abc import Iterator


class Coverage:
    """A step function. Neighbouring steps of equal height are merged, so adjacent claims cost as much as one."""

    def __init__(self) -> None:
        self._edges = [0]
        self._claims = [0]  # From each edge to the next. The last step is endless, and unclaimed.
        self.covered = 0

    def add(self, start: int, stop: int, change: int) -> None:
        if start >= stop:
            return
        edges, claims = self._edges, self._claims
        first, last = self._split(start), self._split(stop)
        for step in range(first, last):
            before = claims[step]
            claims[step] = before + change
            if not before or before == -change:
                self.covered += change * (edges[step + 1] - edges[step])
        if claims[last] == claims[last - 1]:
            del edges[last], claims[last]
        if first and claims[first] == claims[first - 1]:
            del edges[first], claims[first]

    def gaps(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """The unclaimed stretches between `start` and `stop`, in order."""
        edges, claims = self._edges, self._claims
        step = bisect_right(edges, start) - 1
        while start < stop:
            end = min(edges[step + 1], stop) if step + 1 < len(edges) else stop
            if not claims[step]:
                yield start, end
            start, step = end, step + 1

    def _split(self, at: int) -> int:
        step = bisect_right(self._edges, at)
        if self._edges[step - 1] == at:
            return step - 1
        self._edges.insert(step, at)
        self._claims.insert(step, self._claims[step - 1])
        return step
