"""What every reader has in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ringbatch.errors import Error, FrameError, quoted
from ringbatch.frames.spec import Spec

OnError = Callable[[Error], None]


class Reading(NamedTuple):
    """A frame, ready for `push`. `stamp` is the source's own nanoseconds, or None if it has none."""

    frame: Any
    stamp: int | None


class Source(ABC):
    frames: int | None = None
    live = False

    def __init__(self, name: str) -> None:
        self.name = name

    @abstractmethod
    def natural_spec(self) -> Spec:
        """A spec that takes the frames as they are."""

    @abstractmethod
    def read(self, spec: Spec, on_error: OnError) -> Iterator[Reading]:
        """Frames that fit `spec`. One that can't be read goes to `on_error`, and the rest follow if that returns."""


def unreadable(name: str, cause: object) -> FrameError:
    return FrameError(f"can't read {quoted(name)}: {str(cause).rstrip('.') or repr(cause)}.")


def fail(error: Error) -> None:
    raise error
