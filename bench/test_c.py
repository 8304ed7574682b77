"""ringbatch.h against its peers. Run with `pytest bench/test_c.py`."""

from dataclasses import replace

import pytest

from bench import c_ways
from bench.test_host import LARGE, SMALL, on
from ringbatch.cli.benchmark import by_hand, ours

pytestmark = pytest.mark.timeout(3600)


@pytest.fixture(autouse=True)
def program(tmp_path, monkeypatch):
    monkeypatch.setenv("C_PRODUCER", str(c_ways.built("c_producer", tmp_path)))


@pytest.mark.parametrize(("batch_size", "goal"), [(256, 10), (1024, None)])
def test_small_frames_one_by_one(compare, batch_size, goal):
    case = replace(SMALL, batch_size=batch_size, capacity=4096)
    compare.run(**on(case, C_push=c_ways.Push, zmq_cat=by_hand.ZmqCat))
    compare.ratio(f"64 B, one by one, batches of {batch_size}", "C_push", "zmq_cat", at_least=goal)


@pytest.mark.parametrize("name", LARGE)
def test_large_frames(compare, name):
    compare.run(
        **on(LARGE[name], C_push=c_ways.Push, C_loan=c_ways.Loan, memory_copy=by_hand.MemoryCopy, Python_push=ours.Lane)
    )
    compare.ratio(name, "C_push", "memory_copy", at_least=1.2)
    compare.ratio(name, "C_push", "Python_push")
    compare.ratio(f"{name}, filled by memcpy", "C_loan", "memory_copy")


def test_latency(compare):
    case = replace(LARGE["uint8 1080p"], batch_size=1, rate=30, seconds=2)
    compare.run(**on(case, C_push=c_ways.Push, C_loan=c_ways.Loan, zmq_hop=by_hand.ZmqDiscard))
    for way, goal in ("C_push", 0.7), ("C_loan", 0.25):
        compare.ratio("latency p50, 1080p at 30 Hz", way, "zmq_hop", at_most=goal, metric="p50")
