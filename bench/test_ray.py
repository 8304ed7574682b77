"""A cluster against frames sent through Ray's object store, and the figures for sizing one."""

import json
import sys

import pytest

from ringbatch.cli.benchmark.harness import Trial
from tests.support.helpers import sensor_file
from tests.support.isolation import isolated

pytestmark = pytest.mark.timeout(3600)


def test_against_the_object_store(compare):
    def trials(rounds):
        measured = json.loads(isolated(sys.executable, "-m", "bench.ray_trials", rounds).splitlines()[-1])
        return {way: [Trial(rate, cpu, 0, []) for rate, cpu in results] for way, results in measured.items()}

    compare.take(trials)
    for node in ("other", "same"):
        for peer in ("stack", "stack out"):
            goal = 3 if peer == "stack" else None
            compare.ratio(
                f"Ray, 1080p, camera on the {node} node", f"{node} ringbatch", f"{node} {peer}", at_least=goal
            )
    compare.ratio("Ray, 1080p, the daemon's CPU per frame", "other ringbatch", "same ringbatch", metric="CPU/frame")


def fleet_trials(*arguments):
    return json.loads(isolated(sys.executable, "-m", "bench.fleet_trials", *arguments).splitlines()[-1])


def test_cost_of_a_camera(compare):
    """CPU time is given for each second of a camera, so 100,000 µs are a tenth of a core."""
    video, cases = sensor_file("video/vtest.avi"), []

    def trials(rounds):
        measured = fleet_trials("costs", rounds, video)
        cases.extend((case, rows[0]["bits"] / 1e6) for case, rows in measured.items())
        return {
            f"{case}, {key}": [Trial(row["rate"], row[key], 0, []) for row in rows]
            for case, rows in measured.items()
            for key in ("reported", "daemon", "cores")
        }

    compare.take(trials)
    for case, megabits in cases:
        title = f"CPU for each second of a camera, {megabits:.1f} Mbit/s"
        for part in ("reported", "daemon"):
            compare.ratio(title, f"{case}, {part}", f"{case}, cores", metric="CPU/frame")


def test_a_nodes_death(compare):
    def trials(rounds):
        measured = fleet_trials("deaths", rounds)
        ways = {"its cameras reach other models": "flowing", "Ray gives up on it": "ray"}
        return {way: [Trial(0, 0, 0, [row[key]]) for row in measured] for way, key in ways.items()}

    compare.take(trials)
    compare.ratio("After a node loses power", "its cameras reach other models", "Ray gives up on it", metric="p50")
