"""A cluster against frames sent through Ray's object store."""

import json
import sys

import pytest

from ringbatch.cli.benchmark.harness import Trial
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
