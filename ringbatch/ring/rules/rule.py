"""What the ledger asks of a batching rule."""

import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterable

from ringbatch.ring.placement import Run
from ringbatch.ring.settings import ReadOptions
from ringbatch.ring.window import Excerpt, Source, Window

# Frames that a rule looks at one by one before it lets other work have a turn: about 2 ms.
BUDGET = 500


class Rule(ABC):
    # Whether a batch may gather its rows from several segments of one recipe. No batch has two recipes.
    spans_segments = False

    def __init__(self, window: Window, options: ReadOptions, start: int) -> None:
        self.window = window
        self.options = options
        self.start = self.position = start  # `position` is the first frame not yet looked at.
        self.edge = start  # No batch takes a frame from before this one any more.
        self.edges = window.recipe_edges if self.spans_segments else window.segment_edges
        self.busy = False  # Whether `ready` ran out of its budget.
        self.complaint: str | None = None
        self.is_waited_for = options.wants_every_frame

    def next_stop(self, stop: int, final: bool, now: float) -> int | None:
        """What `take` must be given, if there is a batch. An edge ends the frames before it, as an end would."""
        edges = self.edges
        while edges and edges[-1] > self.edge and (edge := edges[bisect_right(edges, self.edge)]) < stop:
            if self.is_waited_for and edge > self.window.tail and (self._has_fresh_batch(edge, True, now) or self.busy):
                return None if self.busy else edge
            self.give_up(edge)
            self.edge = edge
        return stop if self._has_fresh_batch(stop, final, now) else None

    def _has_fresh_batch(self, stop: int, final: bool, now: float) -> bool:
        while self.ready(stop, final, now):
            if not self.pass_over_stale(stop, final, now):
                return True
        return False

    def pass_over_stale(self, stop: int, final: bool, now: float) -> bool:
        """Before a batch is taken. Returns whether there were any such frames."""
        if self.options.max_age is None:
            return False
        first = min(self.window.first_since(self.oldest_arrival(now)), stop)
        if first <= max(self.edge, self.window.tail):
            return False
        self.give_up(first)
        self.edge = first
        return True

    def oldest_arrival(self, now: float) -> float:
        """The earliest arrival that `max_age` allows, in nanoseconds."""
        return -math.inf if self.options.max_age is None else (now - self.options.max_age) * 1e9

    def is_stale(self, source: Source, final: bool, now: float) -> bool:
        """Whether its newest frame is. At the end of a stream, the others' silence is no sign of their death."""
        then = self.window.find(self.window.head - 1).record.arrival if final else now * 1e9
        return source.stored[-1].record.arrival < self.oldest_arrival(now) or source.is_dead(then)

    def give_back(self, excerpt: Excerpt) -> None:  # noqa: B027 (only for rules that want the newest frames)
        """The last batch never reached its user. Its frames are unread again, until newer ones replace them."""

    def stop_near(self, stamp: int, stop: int) -> int:
        """For `Limit.stamp`."""
        return stop

    @abstractmethod
    def ready(self, stop: int, final: bool, now: float) -> bool:
        """Whether the frames before `stop` make a batch. `final` says that the stream ends at `stop`."""

    @abstractmethod
    def take(self, stop: int) -> Excerpt:
        """The batch that `ready` has just found."""

    def passed(self) -> int:
        """How many of its frames have been in a batch, or never will be."""
        return self.position - self.start

    def give_up(self, stop: int) -> None:
        """No frame before `stop` will be in a batch any more."""
        self.position = max(self.position, stop)

    def due(self) -> tuple[int, float]:
        """After `ready` has found nothing: the head, or else the time, at which to try again."""
        return self.window.head + 1, math.inf

    def floor(self) -> int:
        """The first frame that a "block" stream must keep for this rule."""
        return self.position

    def pinned(self) -> Iterable[Run]:
        """Frames that have left the window, but that the rule still wants. Asked whenever the writer looks for room."""
        return ()

    def forget_lapped(self) -> None:  # noqa: B027 (most rules pin nothing)
        """Nobody has asked for `pinned` for a while, so all that has left the window is gone."""

    def repair(self) -> None:  # noqa: B027 (most rules have one value to keep)
        """A call was cut short."""

    def patience_ends(self, arrival: float) -> float:
        """When a frame that arrived then has waited for `max_wait`."""
        return math.inf if self.options.max_wait is None else arrival + self.options.max_wait

    def short_batch_time(self) -> float:
        """When the oldest waiting frame has waited for `max_wait`."""
        first = max(self.position, self.window.tail)
        if self.options.max_wait is None or first >= self.window.head:
            return math.inf
        return self.window.arrival(first) + self.options.max_wait
