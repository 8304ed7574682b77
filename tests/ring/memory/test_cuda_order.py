"""The order of events on a GPU, with the rehearsal's driver, whose copies and kernels the tests can hold up."""

import concurrent.futures
import gc

import numpy as np
import pytest

import ringbatch as rb
from ringbatch.ring.memory.gpu import gpu_at
from ringbatch.ring.memory.upload import STAGING_BYTES
from tests.support.helpers import PATIENCE, numbered, numbers, wait_until
from tests.support.rig import Rig

SPEC = "int32[3,5,7]"


@pytest.mark.parametrize("transport", ["embedded", "lane", "zmq"])
def test_nothing_is_published_or_acknowledged_before_its_copy_completes(driver, cleanup, transport):
    rig = Rig(cleanup, transport, "cuda", SPEC)
    consumer, queued = rig.consumer(1), driver.copies_queued
    driver.copies_stalled = 1
    with concurrent.futures.ThreadPoolExecutor() as pool:
        try:
            pushing = pool.submit(rig.push, numbered(3, 4))
            wait_until(lambda: driver.copies_queued > queued)
            with pytest.raises(rb.Timeout):
                consumer.get(0.05)
            assert not pushing.done()
        finally:
            driver.copies_stalled = 0
    assert numbers(consumer.get(PATIENCE).tensor) == [3]


@pytest.mark.parametrize("closed", [False, True])
def test_a_lease_outlasts_the_work_queued_on_its_batch(driver, cleanup, closed):
    rig = Rig(cleanup, "lane", "cuda", SPEC)
    consumer = rig.consumer(4)
    rig.extend(numbered(0, 4))
    other, batch = rig.consumer(4, start="now"), consumer.get(PATIENCE)
    if closed:
        consumer.close()
    driver.kernels_running = 1
    del batch
    with pytest.raises(rb.Timeout):
        other.get(0.02)
    assert rig.status()["held"] == 4
    with concurrent.futures.ThreadPoolExecutor() as pool:
        waiting = pool.submit(list, other)
        wait_until(lambda: other._turn.cut_short)
        driver.kernels_running = 0
        wait_until(lambda: rig.status()["held"] == 0)
        rig.end()
        assert waiting.result(PATIENCE) == []


def test_an_old_driver_synchronises_instead(driver, monkeypatch):
    monkeypatch.setattr(gpu_at(0), "version", 12020)
    ring = rb.Ring(SPEC, device="cuda")
    consumer = ring.consumer(1)
    ring.extend(numbered(0, 2))
    consumer.get()
    before = driver.context_syncs
    consumer.get()
    assert driver.context_syncs == before + 1


def test_frames_larger_than_the_staging_buffers_arrive_whole(driver):
    frames = np.random.default_rng(0).integers(0, 256, (2, STAGING_BYTES + 77, 3), np.uint8).transpose(0, 2, 1)
    ring = rb.Ring(f"uint8[3,{STAGING_BYTES + 77}]", 2, device="cuda")
    ring.extend(frames)
    assert np.array_equal(ring.consumer(2).get().tensor.cpu().numpy(), frames)


@pytest.mark.parametrize("refused", [0, 1])
def test_a_lane_is_uploaded_in_place_if_it_can_be_pinned(driver, cleanup, refused):
    driver.pinning_refused = refused
    rig = Rig(cleanup, "lane", "cuda", SPEC)
    rig.push(numbered(5, 6))
    with open("/proc/self/maps") as maps:
        shared = [line.split()[0].split("-") for line in maps if "memfd:ringbatch" in line]
    assert any(int(low, 16) <= driver.last_copy_source < int(high, 16) for low, high in shared) != refused
    assert numbers(rig.consumer(1).get(PATIENCE).tensor) == [5]


def test_where_memory_cannot_be_shared_only_a_daemon_fails_and_names_the_way_out(driver, cleanup):
    driver.export_refused = 1
    rb.Ring(SPEC, device="cuda").push(numbered(0, 1))
    with pytest.raises(rb.ResourceError, match=r"CUDA_ERROR_NOT_SUPPORTED.*--device cpu"):
        Rig(cleanup, "lane", "cuda", SPEC)


def train_as_one_of_a_group(pipe, name):
    with pytest.warns(RuntimeWarning, match="CUDA_VISIBLE_DEVICES"), rb.Consumer(name, "s", 2, group="g") as consumer:
        batch = consumer.get(PATIENCE)
        pipe.send((str(consumer.device), str(batch.tensor.device), numbers(batch.tensor)))


@pytest.mark.parametrize(("visible", "device"), [("1", "cuda:0"), ("", "cpu")])
def test_a_rank_that_sees_only_its_own_gpu_gets_copies_there(driver, cleanup, spawn, monkeypatch, visible, device):
    rig = Rig(cleanup, "lane", "cuda", SPEC)
    rig.extend(numbered(0, 2))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert spawn(train_as_one_of_a_group, rig.name).hear() == (device, device, [0, 1])


def test_every_handle_and_mapping_is_given_back(driver):
    rb.Ring(SPEC, device="cuda").consumer().close()
    gc.collect()
    before = driver.live_handles, driver.live_mappings
    with rb.Server({"streams": {"s": SPEC}, "device": "cuda"}), rb.Producer("robot", "s") as producer:
        producer.push(numbered(0, 1))
        with rb.Consumer("robot", "s") as consumer:
            kept = consumer.get(PATIENCE).tensor
    del consumer
    assert numbers(kept) == [0] and driver.live_mappings > before[1]
    del kept
    rb.Ring(SPEC, device="cuda").consumer().close()  # Any consumer notices that the GPU has finished with it.
    gc.collect()
    assert (driver.live_handles, driver.live_mappings) == before
