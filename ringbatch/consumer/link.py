"""What a consumer needs of its ring, whether that is in this process or in a daemon."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from ringbatch.consumer.bell import Bell
from ringbatch.ring.memory.views import Views
from ringbatch.ring.reader import Answer
from ringbatch.ring.settings import ReadOptions


class Link(ABC):
    # The memory of the ring that it is, or was last, attached to. None until it finds one.
    views: Views | None = None
    hold = 0
    # Set on attaching to a new daemon, and cleared by the consumer.
    restarted = False

    @abstractmethod
    def open(self, options: ReadOptions) -> None:
        """Attaches now, if the ring is there."""

    @abstractmethod
    def attach(self, until: float) -> bool:
        """Waits to be attached."""

    @abstractmethod
    def take(self, until: float) -> Answer:
        """The next answer. It may be "timeout" before `until`, in which case: attach and ask again."""

    @abstractmethod
    def releaser(self, lease: int) -> Callable[[], None]:
        """A call that ends a lease from the last `take`. It never blocks, and works after `close`."""

    @abstractmethod
    def interrupt(self) -> None:
        """From another thread: makes a waiting `attach` or `take` return soon."""

    @abstractmethod
    def watch(self, bell: Bell) -> None:
        """Has the bell rung when `take` is worth calling. That call ends the watch."""

    @abstractmethod
    def sibling(self) -> "Link":
        """A new link to the same ring, not yet open."""

    @abstractmethod
    def close(self, finished: bool) -> None:
        """Unless `finished`, the last batch goes back to the consumer's group."""

    @property
    @abstractmethod
    def inherited(self) -> bool:
        """Whether this is a forked child's copy of the link."""
