"""The one thread of a process that writes into the rings of a GPU."""

import atexit
import contextlib
import threading
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from typing import TypeAlias

from ringbatch.ring.memory.gpu import Gpu
from ringbatch.ring.memory.upload import Uploads

# It only queues its work, and must not wait for the GPU.
Fill: TypeAlias = Callable[[Uploads], object]
Failures: TypeAlias = list[Exception | None]

_EXIT_PATIENCE = 5.0

_writers: dict[int, "GpuWriter"] = {}
_starting = threading.Lock()


def writer_of(gpu: Gpu) -> "GpuWriter":
    with _starting:
        if gpu.index not in _writers:
            _writers[gpu.index] = GpuWriter(gpu)
        return _writers[gpu.index]


class GpuWriter:
    """It takes all the fills that are waiting, queues them on a stream of its own, and sleeps until they are done."""

    def __init__(self, gpu: Gpu) -> None:
        self._waiting: SimpleQueue[tuple[Sequence[Fill], Callable[[Failures], object]]] = SimpleQueue()
        self._uploads = Uploads(gpu, lambda task: self.submit([lambda _: task()], lambda _: None))
        self._thread = threading.Thread(target=self._run, name="ringbatch GPU writer", daemon=True)
        self._thread.start()
        atexit.register(self._finish_before_exit)

    def submit(self, fills: Sequence[Fill], done: Callable[[Failures], object]) -> None:
        """Takes no lock. Once the GPU has finished, the writer's thread gives `done` the failure of each, or None."""
        self._waiting.put((fills, done))

    def run(self, fills: Sequence[Fill], timeout: float | None = None) -> None:
        """Waits for these and all earlier fills. Unlike a future's, this wait leaves no lock held after Ctrl-C."""
        outcome: SimpleQueue[Failures] = SimpleQueue()
        self.submit(fills, outcome.put)
        for failure in filter(None, outcome.get(timeout=timeout)):
            raise failure

    def _run(self) -> None:
        self._uploads.take_thread()
        while True:
            self._write_waiting()

    def _write_waiting(self) -> None:
        taken = [self._waiting.get()]
        taken += [self._waiting.get() for _ in range(self._waiting.qsize())]
        outcomes = [(done, [self._queue(fill) for fill in fills]) for fills, done in taken]
        try:
            self._uploads.finish()
        except Exception as failure:
            outcomes = [(done, [failure] * len(failures)) for done, failures in outcomes]
        taken.clear()  # Whoever is told may count on their memory being let go.
        for done, failures in outcomes:
            done(failures)

    def _queue(self, fill: Fill) -> Exception | None:
        try:
            fill(self._uploads)
        except Exception as failure:  # Such as a GPU with no memory left.
            return failure
        return None

    def _finish_before_exit(self) -> None:
        """Python ends a daemon thread wherever it is, and inside torch that aborts the process."""
        if self._thread.is_alive():
            with contextlib.suppress(Empty):
                self.run([], _EXIT_PATIENCE)
