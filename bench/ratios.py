"""Collects each ratio beside its goal. A goal that is missed is reported, and fails nothing."""

import statistics

from ringbatch.cli.benchmark.harness import Spread, interleaved

METRICS = {
    "frames/s": lambda trial: trial.frames_per_second,
    "CPU/frame": lambda trial: trial.cpu_seconds_per_frame,
    "frames/CPU s": lambda trial: 1 / trial.cpu_seconds_per_frame,
    "memory": lambda trial: trial.peak_bytes,
    "p50": lambda trial: statistics.median(trial.latencies),
    "p99": lambda trial: statistics.quantiles(trial.latencies, n=100, method="inclusive")[-1],
}
UNITS = {
    "frames/s": (1, "/s"),
    "CPU/frame": (1e6, " µs"),
    "frames/CPU s": (1, " a CPU second"),
    "memory": (1e-6, " MB"),
    "p50": (1e6, " µs"),
    "p99": (1e6, " µs"),
}
ROWS = []


class Comparison:
    """One pytest-benchmark round runs every way once, so its own timings are only the length of a round."""

    def __init__(self, benchmark, rounds):
        self._benchmark, self._rounds = benchmark, rounds

    def run(self, **entries):
        self._trials = {key: [] for key in entries}

        def one_round():
            for key, (trial,) in zip(entries, interleaved(list(entries.values()), 1), strict=True):
                self._trials[key].append(trial)

        self._benchmark.pedantic(one_round, rounds=self._rounds)

    def take(self, measure):
        """For ways that run their own rounds: `measure(rounds)` gives the trials of each."""
        self._trials = self._benchmark.pedantic(measure, (self._rounds,))

    def fastest(self, *keys):
        return max(keys, key=lambda key: statistics.median(trial.frames_per_second for trial in self._trials[key]))

    def ratio(self, case, ours, theirs, at_least=None, at_most=None, metric="frames/s"):
        values = [[METRICS[metric](trial) for trial in self._trials[key]] for key in (ours, theirs)]
        spread = Spread.of_ratios(*values)
        goal = ""
        if at_least or at_most:
            met = spread.median >= at_least if at_least else spread.median <= at_most
            goal = f"{'≥' if at_least else '≤'} {at_least or at_most}, {'met' if met else '**missed**'}"
        scale, unit = UNITS[metric]
        sides = [
            f"{key}, {scale * statistics.median(v):,.0f}{unit}" for key, v in zip((ours, theirs), values, strict=True)
        ]
        ROWS.append(f"| {case} | {sides[0]} | {sides[1]} | {spread} | {goal} |".replace("_", " "))
        self._benchmark.extra_info[f"{case}: {metric}, {ours} / {theirs}"] = spread._asdict()
