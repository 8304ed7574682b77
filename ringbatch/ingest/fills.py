"""The pieces that have left their senders, until they are settled. That happens in the order of their tickets."""

import functools
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from ringbatch.frames.chunk import Chunk
from ringbatch.ingest.loop import Loop, Task
from ringbatch.ingest.sender import Sender
from ringbatch.ring.placement import Ticket

if TYPE_CHECKING:
    from ringbatch.ring.memory.gpu_writer import GpuWriter


class Fill(Struct, eq=False):
    """It says how far a piece has come, so that the queue can finish with it after an exception at any point."""

    sender: Sender
    piece: Chunk
    ticket: Ticket | None
    failure: BaseException | None = None
    job: "Future[Any] | None" = None  # If a worker, a decoder or a GPU writes it.
    is_written: bool = False  # If the loop does.
    committed_at: int | None = None  # The ring's head when its commit began.
    is_counted: bool = False


class Fills:
    def __init__(self, loop: Loop, pool: Executor, on_filled: Task) -> None:
        self._loop, self._pool, self._on_filled = loop, pool, on_filled
        self.pending: deque[Fill] = deque()
        self._for_gpus: dict[GpuWriter, dict[Future[None], Callable[..., None]]] = {}

    def has_any_of(self, sender: Sender) -> bool:
        return any(fill.sender is sender for fill in self.pending)

    def on_a_worker(self, fill: Fill, work: Task) -> None:
        job, once = Future[None](), [work]
        job.add_done_callback(lambda _: self._loop.post(self._on_filled))
        try:
            fill.job, _ = job, self._pool.submit(_run, once, job)
        except RuntimeError:  # No thread can be started. The pool may still run it later, and then finds it done.
            fill.job = job
            _run(once, job)

    def on_gpu(self, writer: "GpuWriter", work: Callable[..., None], job: "Future[None]") -> "Future[None]":
        """The fills of one turn of the loop go to their GPU's writer together."""
        self._loop.soon(self._hand_to_gpus)
        self._for_gpus.setdefault(writer, {})[job] = work
        return job

    def new_job(self) -> "Future[None]":
        """For work that is completed on the loop."""
        (job := Future[None]()).add_done_callback(lambda _: self._loop.soon(self._on_filled))
        return job

    def _hand_to_gpus(self) -> None:
        while self._for_gpus:
            writer, fills = self._for_gpus.popitem()
            writer.submit(list(fills.values()), functools.partial(self._complete_on_the_loop, list(fills)))

    def _complete_on_the_loop(self, jobs: list["Future[None]"], failures: list[Exception | None]) -> None:
        self._loop.post(functools.partial(_complete, jobs, failures))


def _run(once: list[Task], job: "Future[None]") -> None:
    try:
        work = once.pop()
    except IndexError:
        return
    try:
        work()
    except Exception as failure:
        return job.set_exception(failure)
    job.set_result(None)


def _complete(jobs: list["Future[None]"], failures: list[Exception | None]) -> None:
    for job, failure in zip(jobs, failures, strict=True):
        job.set_exception(failure) if failure else job.set_result(None)
