"""Robots that share a model over TCP, against a ZeroMQ REP server that takes one request at a time."""

import pytest

from bench.reply_ways import trial
from bench.test_conversion import in_turn

pytestmark = pytest.mark.timeout(3600)


@pytest.mark.parametrize("shape", [(224, 224, 3), (480, 640, 3)], ids=["224x224", "640x480"])
def test_a_dozen_robots(compare, tmp_path, monkeypatch, shape):
    monkeypatch.setenv("RINGBATCH_DIR", str(tmp_path))
    compare.take(
        lambda rounds: in_turn(
            rounds, replies=lambda: trial(True, 12, shape, 0.02), REP_server=lambda: trial(False, 12, shape, 0.02)
        )
    )
    compare.ratio(f"12 robots with {shape[1]}x{shape[0]} frames, a model of 20 ms", "replies", "REP_server", at_least=8)


@pytest.mark.parametrize("pause", [0, 0.03])
def test_one_robots_round_trip(compare, tmp_path, monkeypatch, pause):
    monkeypatch.setenv("RINGBATCH_DIR", str(tmp_path))
    case = 1, (480, 640, 3), 0, pause
    compare.take(
        lambda rounds: in_turn(rounds, replies=lambda: trial(True, *case), REP_server=lambda: trial(False, *case))
    )
    compare.ratio(
        f"a round trip with a 640x480 frame, {pause * 1e3:g} ms after the last", "replies", "REP_server", metric="p50"
    )
