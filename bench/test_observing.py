"""What an observation costs, live and from recordings."""

import gc
import shutil
import time

import numpy as np
import pytest

import ringbatch as rb
from bench import observing_ways as ways
from bench.test_conversion import in_turn
from ringbatch.cli.benchmark.harness import Trial
from tests.support import video

pytestmark = pytest.mark.timeout(3600)


@pytest.fixture(autouse=True)
def socket_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RINGBATCH_DIR", str(tmp_path))


def test_a_step_against_threads_and_deques(compare, tmp_path):
    def measure(rounds):
        rows = [
            (*ways.step_costs(tmp_path, ways.observing), *ways.step_costs(tmp_path, ways.threads_and_deques))
            for _ in range(rounds)
        ]
        return dict(
            zip(("observer", "observer_in_all", "by_hand", "by_hand_in_all"), zip(*rows, strict=True), strict=True)
        )

    compare.take(measure)
    compare.ratio("a step, in the policy's process", "observer", "by_hand", at_most=0.5, metric="CPU/frame")
    compare.ratio("a step, in all processes", "observer_in_all", "by_hand_in_all", metric="CPU/frame")


def test_get_with_ten_times_the_capacity(compare):
    def trial(capacity):
        with (
            rb.Ring("float32[7]", capacity, device="cpu") as ring,
            rb.Observer({"x": ring}, {"x": rb.At([-0.1, 0])}) as observer,
        ):
            spent = 0.0
            for tick in range(capacity + 2000):
                ring.push(np.zeros(7, np.float32), stamp=tick * 5_000_000)
                if tick >= capacity:
                    began = time.thread_time()
                    observer.get(0)
                    spent += time.thread_time() - began
        return Trial(0, spent / 2000, 0, [])

    compare.take(
        lambda rounds: in_turn(rounds, capacity_10000=lambda: trial(10_000), capacity_1000=lambda: trial(1000))
    )
    compare.ratio("a get", "capacity_10000", "capacity_1000", at_most=1.2, metric="CPU/frame")


def test_opening_ten_times_the_episodes(compare, tmp_path):
    streams = {"cam": {"spec": video.SPEC, "convert": video.CONVERT, "capacity": 512}, "action": "float32[7]"}
    with (
        rb.Server({"streams": streams, "device": "cpu", "overflow": "block"}),
        rb.record("robot", first := tmp_path / "0.mcap"),
        rb.Producer("robot", "cam") as camera,
        rb.Producer("robot", "action") as action,
    ):
        for number, packet in video.clip("h264", 300):
            camera.push_encoded(packet, "h264", stamp=number), action.push(np.zeros(7, np.float32), stamp=number)
        camera.flush(), action.flush()
    files = [shutil.copy(first, tmp_path / f"{number}.mcap") for number in range(1, 501)]

    def trial(count):
        gc.collect()
        began = time.perf_counter()
        assert (
            len(rb.Observations(files[:count], {"cam": rb.At([0]), "action": rb.At(steps=range(16))}, "action"))
            == 300 * count
        )
        return Trial(0, 0, 0, [time.perf_counter() - began])

    compare.take(lambda rounds: in_turn(rounds, episodes_500=lambda: trial(500), episodes_50=lambda: trial(50)))
    compare.ratio("opening a dataset", "episodes_500", "episodes_50", at_most=10, metric="p50")
