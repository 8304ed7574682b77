"""Conversion on the way in, and an unchanged imagezmq sender."""

import pytest

from bench import c_ways, cameras, peers
from bench.test_conversion import in_turn
from ringbatch.cli.benchmark import by_hand
from ringbatch.cli.benchmark.case import Case

pytestmark = pytest.mark.timeout(3600)

BGR = Case((1080, 1920, 3), "uint8")


def test_conversion(compare):
    compare.run(
        lane=(cameras.Converting, BGR),
        opencv_stack_queue=(cameras.OpenCvQueue, BGR),
        pull=(cameras.ConvertingPull, BGR),
        zmq_discard=(by_hand.ZmqDiscard, BGR),
    )
    for transport in ("lane", "pull"):
        compare.ratio("1080p BGR to normalised float32 3x256x224", transport, "opencv_stack_queue", at_least=2)
    compare.ratio("1080p BGR to normalised float32 3x256x224", "pull", "zmq_discard")


def test_two_workers(compare, monkeypatch, tmp_path):
    monkeypatch.setenv("RINGBATCH_DIR", str(tmp_path))
    camera = c_ways.built("c_camera", tmp_path)
    trials = {
        "two_workers": lambda: cameras.on_workers(2, camera),
        "one_worker": lambda: cameras.on_workers(1, camera),
        "two_threads": lambda: cameras.on_threads(2),
        "one_thread": lambda: cameras.on_threads(1),
    }
    compare.take(lambda rounds: in_turn(rounds, **trials))
    case = "1080p Bayer to letterboxed float32 3x640x640"
    compare.ratio(f"{case}, in a daemon", "two_workers", "one_worker", at_least=1.7)
    compare.ratio(f"{case}, the kernel alone", "two_threads", "one_thread")


@pytest.mark.parametrize("shape", [(480, 640, 3), BGR.shape], ids=str)
def test_imagezmq_sender(compare, shape):
    case = Case(shape, "uint8")
    compare.run(input=(cameras.ImageZmqInput, case), its_hub_and_stack=(peers.ImageZmq, case))
    compare.ratio(f"imagezmq sender, {shape[0]}p", "input", "its_hub_and_stack", at_least=1)
