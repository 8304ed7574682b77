"""What the ledger asks of a batching rule."""

import math
from abc import ABC, abstractmethod

from ringbatch.ring.settings import ReadOptions
from ringbatch.ring.window import Excerpt, Window


class Rule(ABC):
    def __init__(self, window: Window, options: ReadOptions) -> None:
        self.window = window
        self.options = options
        # The first frame not yet looked at.
        self.position = {"now": window.head, "oldest": window.tail, "first": 0}[options.start]
        self.missed = 0  # Frames passed over since the last batch.

    @abstractmethod
    def ready(self, stop: int, final: bool, now: float) -> bool:
        """Whether the frames before `stop` make a batch. `final` says that the stream ends at `stop`."""

    @abstractmethod
    def take(self, stop: int) -> Excerpt:
        """The batch that `ready` has just found."""

    def due(self) -> tuple[int, float]:
        """After `ready` has found nothing: the head, or else the time, at which to try again."""
        return self.window.head + 1, math.inf

    def floor(self) -> int:
        """The first frame that a "block" stream must keep for this rule."""
        return self.position

    def close(self) -> None:  # noqa: B027 (most rules pin nothing)
        """Lets go of the frames that the rule has pinned."""

    def skip_to(self, frame: int) -> None:
        if frame > self.position:
            self.missed += frame - self.position
            self.position = frame

    def patience_ends(self, arrival: float) -> float:
        """When a frame that arrived then has waited for `max_wait`."""
        return math.inf if self.options.max_wait is None else arrival + self.options.max_wait

    def short_batch_time(self) -> float:
        """When the oldest waiting frame has waited for `max_wait`."""
        return self.patience_ends(self.window.arrival(max(self.position, self.window.tail)))
