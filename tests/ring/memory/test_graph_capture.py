"""`torch.cuda.graph` forbids most CUDA calls in every thread of the process, and any such call spoils the graph."""

import concurrent.futures
import contextlib
import gc

import numpy as np
import pytest
import torch

import ringbatch as rb
from tests.support.helpers import PATIENCE, numbered, numbers, wait_until
from tests.support.rig import Rig

SPEC = "int32[3,5,7]"

pytestmark = pytest.mark.cuda


@contextlib.contextmanager
def capture_that_must_survive():
    value, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = value + 1
        yield
        result = result * 2
    value.fill_(2)
    graph.replay()
    assert result.tolist() == [6] * 4


def on_another_thread(function, *arguments):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        return pool.submit(function, *arguments).result(PATIENCE)


@pytest.mark.parametrize("transport", ["embedded", "lane", "zmq"])
def test_a_camera_thread_and_a_server_go_on_during_a_capture(cleanup, transport, device):
    rig = Rig(cleanup, transport, device, SPEC)
    frames = [numbered(0, 1).numpy(), numbered(1, 2).pin_memory(), numbered(2, 3).cuda()]
    frames.append(numbered(3, 4).cuda().mT.contiguous().mT)
    with capture_that_must_survive():
        for frame in frames:
            on_another_thread(rig.push, frame)
    assert numbers(rig.consumer(4).get(PATIENCE).tensor) == [0, 1, 2, 3]


@pytest.mark.parametrize("transport", ["embedded", "lane"])
def test_conversion_goes_on_during_a_capture(cleanup, transport):
    rig = Rig(cleanup, transport, "cuda", "float32[3,8,8]", convert={"resize": "stretch"})
    with capture_that_must_survive():
        on_another_thread(rig.push, np.full((900, 900, 3), 7, np.uint8))
    assert rig.consumer(1).get(PATIENCE).tensor.round().unique().tolist() == [7]


def test_a_server_starts_and_stops_during_a_capture():
    def serve_a_frame():
        with rb.Server({"streams": {"s": SPEC}, "device": "cuda"}), rb.Producer("robot", "s") as producer:
            producer.push(numbered(0, 1))
            return numbers(rb.peek("robot", "s").tensor)

    with capture_that_must_survive():
        assert on_another_thread(serve_a_frame) == [0]


@pytest.mark.parametrize("ring_device", ["cuda", "pinned"])
@pytest.mark.parametrize("run", [on_another_thread, lambda function: function()], ids=["other thread", "same thread"])
def test_rings_and_batches_can_be_collected_during_a_capture(run, ring_device, monkeypatch):
    monkeypatch.setattr("ringbatch.ring.memory.gpu.Gpu.integrated", True)
    rings = [rb.Ring(SPEC, device=ring_device) for _ in range(2)]
    for ring in rings:
        ring.extend(numbered(0, 2))
    rings[0].consumer(2, device="cuda").close()
    garbage = [rings, rings[1].consumer(2, device="cuda").get()]
    del rings, ring
    with capture_that_must_survive():
        run(garbage.clear)
        run(gc.collect)


def test_leases_end_after_a_fence_has_failed(driver, cleanup):
    rig = Rig(cleanup, "lane", "cuda", SPEC)
    consumer = rig.consumer(4)
    rig.extend(numbered(0, 8))
    consumer.get(PATIENCE)
    driver.fences_failing = 1
    with pytest.raises(rb.ResourceError, match="cuCtxRecordEvent"):
        consumer.get(PATIENCE)
    driver.fences_failing = 0
    kept = consumer.get(PATIENCE)

    def held_after_a_get():
        with pytest.raises(rb.Timeout):
            consumer.get(0.01)
        return rig.status()["held"]

    wait_until(lambda: held_after_a_get() == 4)
    assert numbers(kept.tensor) == [4, 5, 6, 7]


def spoil_a_capture(pipe, name):
    """In a process of its own, since torch doesn't tidy up after a capture that failed."""
    ring = rb.Ring(SPEC, device="cuda")
    ring.push(numbered(0, 1))
    consumer = ring.consumer(1)
    consumer.get()
    call = {"get": lambda: consumer.get(0), "wait": torch.cuda.current_stream().synchronize}[name]
    try:
        with capture_that_must_survive(), pytest.raises(RuntimeError) as refusal:
            on_another_thread(call)
    except RuntimeError as spoiled:
        pipe.send((str(refusal.value), str(spoiled)))


@pytest.mark.parametrize(("call", "cause"), [("get", "while a CUDA graph"), ("wait", "when stream is capturing")])
def test_an_unsafe_call_is_refused_and_spoils_the_capture(spawn, call, cause):
    refusal, spoiled = spawn(spoil_a_capture, call).hear()
    assert cause in refusal and "previous error during capture" in spoiled
