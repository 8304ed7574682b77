"""Runs ways in turn, each in fresh processes, and compares them round by round."""

import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from ringbatch.cli.benchmark import roles
from ringbatch.cli.benchmark.case import Case
from ringbatch.cli.benchmark.way import Way
from ringbatch.cli.children import Children
from ringbatch.ring.memory.host import meminfo

Entry: TypeAlias = tuple[type[Way], Case]


class Trial(NamedTuple):
    frames_per_second: float  # Each consumer gets every frame, and this is the slowest one's rate.
    cpu_seconds_per_frame: float  # All processes count.
    peak_bytes: int
    latencies: list[float]  # From the planned send time of each batch's last frame. Only at a set rate.


class Spread(NamedTuple):
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(statistics.median(values), min(values), max(values))

    @classmethod
    def of_ratios(cls, ours: Sequence[float], theirs: Sequence[float]) -> "Spread":
        return cls.of([a / b for a, b in zip(ours, theirs, strict=True)])

    def __str__(self) -> str:
        return f"{self.median:.2f} ({self.low:.2f} to {self.high:.2f})"


def interleaved(entries: Sequence[Entry], rounds: int, done: Callable[[], None] = lambda: None) -> list[list[Trial]]:
    """The trials of each entry. Every round runs them all, so that a machine that drifts is fair to each."""
    trials: list[list[Trial]] = [[] for _ in entries]
    for _ in range(rounds):
        for results, entry in zip(trials, entries, strict=True):
            results.append(run_trial(*entry))
            done()
    return trials


def run_trial(kind: type[Way], case: Case) -> Trial:
    with tempfile.TemporaryDirectory(prefix="ringbatch-") as folder:
        way, children = kind(case, Path(folder)), Children({"RINGBATCH_DIR": folder})
        try:
            with children:
                return _measure(way, children)
        finally:
            way.tidy(children.pids)


def _measure(way: Way, children: Children) -> Trial:
    case = way.case
    service = children.start(f"{way.name} service", roles.serve, way)
    children.receive(service)  # The first child also loads torch for the rest, which is not to be counted.
    with _MemoryWatch() as memory:
        service.send("go")
        children.receive(service)
        producers, consumers = (0, 1) if way.one_process else (case.producers, case.consumers)
        readers = [children.start(f"{way.name} consumer", roles.consume, way, index) for index in range(consumers)]
        for pipe in readers:
            children.receive(pipe)
        writers = [children.start(f"{way.name} producer", roles.produce, way, index) for index in range(producers)]
        for pipe in writers:
            children.receive(pipe)
        start = time.monotonic() + 0.05
        for pipe in readers + writers:
            pipe.send(start)
        patience = 120 + 2 * case.seconds + (4 * case.batch_size / case.rate if case.rate else 0)
        children.receive(readers[0], patience)
        cpu_before = _cpu_seconds(children.pids)
        results = [children.receive(readers[0], patience)]
        cpu = _cpu_seconds(children.pids) - cpu_before
    for pipe in readers[1:]:
        children.receive(pipe, patience)
        results.append(children.receive(pipe, patience))
    for pipe in readers:
        children.receive(pipe, patience)
    return Trial(
        min(frames / seconds for frames, seconds, _ in results),
        cpu / results[0][0],
        memory.peak,
        [latency for *_, latencies in results for latency in latencies],
    )


def _cpu_seconds(pids: list[int]) -> float:
    # The clock that clock_getcpuclockid(3) gives for each process.
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


class _MemoryWatch:
    """The rise in the machine's anonymous and shared memory, which counts a page that processes share once."""

    def __enter__(self) -> "_MemoryWatch":
        self.peak = 0
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, args=(self._used(),))
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    def _watch(self, before: int) -> None:
        while not self._stop.wait(0.05):
            self.peak = max(self.peak, self._used() - before)

    @staticmethod
    def _used() -> int:
        return meminfo("AnonPages", "Shmem")
