"""What the ledger asks of a batching rule."""

import math
from abc import ABC, abstractmethod

from ringbatch.ledger.window import Excerpt, Window
from ringbatch.settings import ReadOptions


class Rule(ABC):
    # Whether a "block" stream's writer waits for this rule to pass a frame before dropping it.
    holds_back = True

    def __init__(self, window: Window, options: ReadOptions) -> None:
        self.window = window
        self.options = options
        self.position = window.head if options.start == "now" else window.tail
        self.missed = 0  # Frames passed over since the last batch.

    @abstractmethod
    def pick(self, stop: int, final: bool, now: float) -> Excerpt | None:
        """The next batch from the frames before `stop`, if one is due. `final`: the stream ends at `stop`."""

    def due(self) -> tuple[int, float]:
        """After a `pick` that found nothing: the head, or else the time, at which to try again."""
        return self.window.head + 1, math.inf

    def skip_to(self, frame: int) -> None:
        if frame > self.position:
            self.missed += frame - self.position
            self.position = frame
