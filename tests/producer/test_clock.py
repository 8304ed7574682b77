"""A remote producer's clock, measured and corrected."""

from pathlib import Path

import numpy as np
import pytest

import ringbatch as rb
from ringbatch.producer.clock import DaemonClock, Estimate, RoundTrip, estimate_from
from tests.support.helpers import PATIENCE, run, wait_until
from tests.support.isolation import pass_in_isolation
from tests.support.slow_link import wrong_clock_sender


@pytest.mark.parametrize("drift", [0, 5e-5, -5e-4, 2e-3])
@pytest.mark.parametrize("seed", range(5))
def test_the_estimate_is_within_2_ms_on_a_link_of_5_with_2_of_jitter(drift, seed):
    random, trips, now = np.random.default_rng(seed), [], 10**12

    def daemons(time):
        return 17 * 10**17 + round(time * (1 + drift))

    for number in range(200):
        there, back = random.uniform(3e6, 7e6, 2).astype(int).tolist()
        back += 50_000_000 * (random.random() < 0.1)
        trips.append(RoundTrip(now, now + there + back, daemons(now + there)))
        now += there + back + 200_000_000 * (number >= 16)
        if number >= 15:
            assert abs(now + estimate_from(trips[-80:]).ahead_at(now) - daemons(now)) < 2e6 * (1 + (abs(drift) > 1e-3))


def test_stamps_rise_when_a_better_estimate_comes():
    clock, found = DaemonClock("s", "a", "b", True), []
    for number, ahead in enumerate([0, -5_000_000, -5_000_000, 0]):
        clock.estimate = Estimate(0, ahead, 0, 0)
        found += clock.corrected(np.array([2 * number, 2 * number + 1]) * 1_000_000).tolist()
    assert (np.diff(found) > 0).all() and found[-1] - found[0] == pytest.approx(7e6, abs=1e5)


@pytest.mark.parametrize("clock", ["own", "daemon"])
def test_status_shows_the_offset_and_only_an_uncorrected_one_is_warned_of(cleanup, spawn, caplog, clock):
    server = cleanup.enter_context(rb.Server({"streams": {"s": "int64[]"}, "device": "cpu", "listen": "*"}))
    spawn(wrong_clock_sender, server.listen[0], clock, 300.0)
    batch = cleanup.enter_context(rb.Consumer("robot", "s", 5)).get(PATIENCE)
    status = wait_until(lambda: (it := rb.status("robot")["streams"]["s"]["producers"][0])["clock_offset"] and it)
    slack = status["clock_uncertainty"] + 0.002
    assert status["clock"] == clock and status["clock_offset"] == pytest.approx(300, abs=slack)
    assert np.median(batch.stamps - batch.tensor.numpy()) / 1e9 == pytest.approx(
        300 * (clock == "own"), abs=slack + 0.01
    )
    assert ("s ahead of the daemon's" in caplog.text) == (clock == "own")
    assert ("corrected" in run("status").stdout) == (clock == "daemon")


@pytest.mark.slow
def test_between_network_namespaces(tmp_path):
    pass_in_isolation(Path(__file__).with_name("isolated_clock.py"), tmp_path / "inner")
