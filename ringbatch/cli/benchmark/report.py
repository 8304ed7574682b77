"""The figures of `ringbatch bench`, in the form that `--json` prints."""

import dataclasses
import os
import platform
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import zmq

from ringbatch.cli.benchmark import by_hand, ours
from ringbatch.cli.benchmark.case import Case
from ringbatch.cli.benchmark.harness import Spread, Trial, interleaved
from ringbatch.cli.benchmark.way import Way

TRANSPORTS: dict[str, type[Way]] = {"lane": ours.Lane, "zmq": ours.Zmq, "pull": ours.Pull, "embedded": ours.Embedded}
_ACROSS_PROCESSES = by_hand.MemoryCopy, by_hand.ZmqDiscard, by_hand.ZmqCat, by_hand.ZmqCatQueue
_IN_ONE_PROCESS = by_hand.MemoryCopy, by_hand.ClonesAndCat, by_hand.GrowingCat
_LEAST_LATENCY_SAMPLES = 50


def machine() -> dict[str, Any]:
    with open("/proc/cpuinfo") as info:
        names = [line.partition(":")[2].strip() for line in info if line.startswith("model name")]
    return {
        "cpu": names[0] if names else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "libzmq": zmq.zmq_version(),
    }


def peers_of(way: type[Way]) -> Sequence[type[Way]]:
    return _IN_ONE_PROCESS if way.one_process else _ACROSS_PROCESSES


def measure(
    case: Case, transports: Sequence[str], rate: float, rounds: int, progress: Callable[[int], None]
) -> dict[str, Any]:
    """`progress` is called after each trial, with how many there are."""
    own = [TRANSPORTS[name] for name in transports]
    ways = list(dict.fromkeys([*own, *(peer for way in own for peer in peers_of(way))]))
    hops = [way for way in ways if not way.one_process]
    seconds = max(case.seconds, _LEAST_LATENCY_SAMPLES / rate)
    paced = dataclasses.replace(case, batch_size=1, chunk=1, rate=rate, seconds=seconds)

    def done() -> None:
        progress(rounds * len(ways) + len(hops))

    trials = dict(zip(ways, interleaved([(way, case) for way in ways], rounds, done), strict=True))
    latencies = dict(zip(hops, interleaved([(way, paced) for way in hops], 1, done), strict=True))
    rates = {way: [trial.frames_per_second for trial in trials[way]] for way in ways}
    return {
        "machine": machine(),
        "case": {**dataclasses.asdict(case), "rate": rate, "rounds": rounds},
        "ways": {way.name: _figures(case, trials[way], latencies.get(way, [])) for way in ways},
        "ratios": {
            way.name: {peer.name: Spread.of_ratios(rates[way], rates[peer])._asdict() for peer in peers_of(way)}
            for way in own
        },
    }


def _figures(case: Case, trials: list[Trial], paced: list[Trial]) -> dict[str, Any]:
    rate = Spread.of([trial.frames_per_second for trial in trials])
    latencies = [1000 * latency for trial in paced for latency in trial.latencies]
    return {
        "frames_per_second": rate._asdict(),
        "gigabytes_per_second": rate.median * case.field.max_bytes / 1e9,
        "latency_p50_ms": float(np.percentile(latencies, 50)) if latencies else None,
        "latency_p99_ms": float(np.percentile(latencies, 99)) if latencies else None,
        "cpu_us_per_frame": 1e6 * statistics.median(trial.cpu_seconds_per_frame for trial in trials),
        "peak_memory_bytes": max(trial.peak_bytes for trial in trials),
    }
