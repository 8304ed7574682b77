"""One way to get frames from producers to consumers, as the harness drives it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

import torch
from numpy.typing import NDArray

from ringbatch.cli.benchmark.case import Case

Frame: TypeAlias = NDArray[Any]


class Way(ABC):
    """Made in the harness, and copied to each process. Nothing may be dropped: a full queue makes its sender wait."""

    name: ClassVar[str]
    takes_chunks: ClassVar[bool] = False
    # In one process, `batches` draws frames from `source` itself.
    one_process: ClassVar[bool] = False
    source: Iterator[Frame]

    def __init__(self, case: Case, folder: Path) -> None:
        self.case = case
        self.folder = folder

    def service(self) -> Callable[[], object] | None:
        """Sets up a process between producers and consumers, if there is one, and returns its loop."""
        return None

    def sender(self) -> Callable[[Frame], object]:
        raise NotImplementedError

    @abstractmethod
    def receiver(self, index: int) -> Callable[[], torch.Tensor | None]:
        """Sets up a consumer, and returns its call for the next batch. A way that only counts frames returns None."""

    def checker(self, sent: Frame) -> Callable[[torch.Tensor], None] | None:
        """For a way that changes the frames: its own check of a batch, given the frames that are sent in turn."""
        return None

    def latency_from(self, planned: float) -> float:
        """When the clock started for the batch just received, whose last frame was to be sent at `planned`."""
        return planned

    def tidy(self, pids: list[int]) -> None:  # noqa: B027 (most ways leave nothing behind)
        """Removes what the killed processes have left outside `folder`."""
