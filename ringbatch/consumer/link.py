"""What a consumer needs of its ring, whether that is in this process or in a daemon."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch

from ringbatch.consumer.batch.replying import Route
from ringbatch.consumer.bell import Bell
from ringbatch.frames.matching import Clock
from ringbatch.ring.events import Answer
from ringbatch.ring.memory.views import Views
from ringbatch.ring.settings import Limit, ReadOptions


class Link(ABC):
    # The memory of the segment that it reads, or read last. None until it finds one.
    views: Views | None = None
    device: torch.device | None = None  # Where batches belong by default, if that is not where the views are.
    hold = 0
    life = 0  # How many streams it has been attached to.
    segment = first_segment = 0  # The number of the one that `views` has, and of the newest when it attached.
    route: Route | None = None
    can_restart = True  # Whether frames may follow an end.

    def __init__(self) -> None:
        self.complaints: list[str] = []  # For the consumer to pass on.
        self.segments: dict[int, Views] = {}  # With any others that the last grant names.

    @abstractmethod
    def open(self, options: ReadOptions) -> None:
        """Attaches now, if the ring is there."""

    @abstractmethod
    def attach(self, until: float) -> bool:
        """Waits to be attached."""

    @abstractmethod
    def take(self, until: float, past_end: bool, limit: Limit | None) -> Answer:
        """The next answer. It may be `TimedOut` before `until`, in which case: attach and ask again."""

    def was_revoked(self, lease: int) -> bool:
        """Once a batch has been copied: whether the writer may have changed its bytes meanwhile."""
        return False

    @abstractmethod
    def releaser(self, lease: int) -> Callable[[], object]:
        """A call that ends a lease from the last `take`. It runs no Python, never blocks, and works after `close`."""

    @abstractmethod
    def resync(self, delivered: int) -> None:
        """After an interrupt. A batch with a later lease than `delivered` never reached the user."""

    @abstractmethod
    def clock(self, source: str | None) -> Clock | None: ...

    @abstractmethod
    def interrupt(self) -> None:
        """From another thread: makes a waiting `attach` or `take` return soon."""

    @abstractmethod
    def watch(self, bell: Bell) -> None:
        """Has the bell rung when `take` is worth calling. That call ends the watch and sets the next one's limit."""

    @abstractmethod
    def sibling(self) -> "Link":
        """A new link to the same ring, not yet open."""

    @abstractmethod
    def close(self, delivered: int, finished: bool) -> None:
        """Unless `finished`, the last batch goes back to the consumer's group."""

    @property
    @abstractmethod
    def inherited(self) -> bool:
        """Whether this is a forked child's copy of the link."""
