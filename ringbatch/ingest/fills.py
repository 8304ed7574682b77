"""The pieces that workers, decoders or a GPU are writing. They are settled in the order of their tickets."""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from typing import TYPE_CHECKING, Any

from ringbatch.frames.chunk import Chunk
from ringbatch.ingest.loop import Loop, Task
from ringbatch.ingest.sender import Sender
from ringbatch.ring.placement import Ticket

if TYPE_CHECKING:
    from ringbatch.ring.memory.gpu_writer import GpuWriter


class Fills:
    def __init__(self, loop: Loop, pool: Executor, on_filled: Task) -> None:
        self._loop, self._pool, self._on_filled = loop, pool, on_filled
        self.pending: deque[tuple[Sender, Ticket | None, Chunk, Future[Any]]] = deque()
        self._for_gpus: dict[GpuWriter, dict[Future[None], Callable[..., None]]] = {}

    def add(self, sender: Sender, ticket: Ticket | None, piece: Chunk, work: Any, failure: Exception | None) -> None:
        """`work` is a call for the pool, or a future that is completed on the loop. With none, it only waits."""
        job: Future[Any] = work if isinstance(work, Future) else self._pool.submit(work) if work else Future()
        if not work:
            _complete([job], [failure])
        sender.filling += 1
        self.pending.append((sender, ticket, piece, job))
        wake = self._loop.soon if job is work else self._loop.post
        job.add_done_callback(lambda _: wake(self._on_filled))

    def on_gpu(self, writer: "GpuWriter", fill: Callable[..., None], future: "Future[None]") -> "Future[None]":
        """The fills of one turn of the loop go to their GPU's writer together."""
        self._for_gpus.setdefault(writer, {})[future] = fill
        self._loop.soon(self._hand_to_gpus)
        return future

    def finished(self) -> Iterator[tuple[Sender, Ticket | None, Chunk, BaseException | None]]:
        while self.pending and self.pending[0][3].done():
            sender, ticket, piece, job = self.pending.popleft()
            sender.filling -= 1
            yield sender, ticket, piece, job.exception()

    def _hand_to_gpus(self) -> None:
        while self._for_gpus:
            writer, fills = self._for_gpus.popitem()
            writer.submit(list(fills.values()), functools.partial(self._complete_on_the_loop, list(fills)))

    def _complete_on_the_loop(self, futures: list["Future[None]"], failures: list[Exception | None]) -> None:
        self._loop.post(functools.partial(_complete, futures, failures))


def _complete(futures: list["Future[None]"], failures: list[Exception | None]) -> None:
    for future, failure in zip(futures, failures, strict=True):
        future.set_exception(failure) if failure else future.set_result(None)
