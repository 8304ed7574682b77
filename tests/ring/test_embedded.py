"""What is particular to the embedded ring."""

import concurrent.futures
import gc
import os
from pathlib import Path

import pytest
import torch

import ringbatch as rb
from tests.support.helpers import PATIENCE, numbered, numbers, wait_until


def test_shape_is_capacity_by_frame():
    assert rb.Ring("uint8[3,256,224]", capacity=128, device="cpu").shape == (128, 3, 256, 224)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_cuda_that_is_absent_is_an_error_and_auto_is_the_host():
    with pytest.raises(rb.ResourceError, match="finds no GPU"):
        rb.Ring("uint8[3]", device="cuda")
    assert rb.Ring("uint8[3]").device == torch.device("cpu")


@pytest.mark.parametrize(
    "wrong", [{"capacity": 0}, {"capacity": 1.5}, {"hold": -1}, {"overflow": "x"}, {"device": "x"}]
)
def test_a_bad_setting_is_named(wrong):
    with pytest.raises(rb.ConfigError, match=next(iter(wrong))):
        rb.Ring("uint8[3]", **wrong)


def test_threads_that_push_together_each_keep_their_order(device):
    ring = rb.Ring("int32[3,5,7]", 16, overflow="block", device=device)
    consumer = ring.consumer(7)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        reading = pool.submit(lambda: [n for batch in consumer for n in numbers(batch.tensor)])
        list(pool.map(lambda base: [ring.push(numbered(n, n + 1)) for n in range(base, base + 200)], (0, 200, 400)))
        ring.close()
        got = reading.result(PATIENCE)
    assert sorted(got, key=lambda n: n // 200) == list(range(600))


def test_closing_frees_a_blocked_writer_and_late_consumers_still_finish():
    ring = rb.Ring("int32[3,5,7]", 4, overflow="block", device="cpu")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        writing = pool.submit(ring.extend, numbered(0, 9))
        wait_until(lambda: ring._stream.ledger.window.head == 4)
        ring.close()
        assert isinstance(writing.exception(PATIENCE), rb.ClosedError)
    assert [numbers(batch.tensor) for batch in ring.consumer(3)] == [[0, 1, 2], [3]]
    assert list(ring.consumer(3, start="now")) == []


def test_a_forked_child_cannot_write_to_its_parents_ring():
    ring = rb.Ring("int32[3,5,7]", 4, device="cpu")
    if not (child := os.fork()):
        try:
            ring.push(numbered(0, 1))
        except rb.ClosedError:
            os._exit(7)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_memory_goes_with_the_last_view_and_needs_no_collector():
    def mappings():
        return Path("/proc/self/maps").read_text().count("memfd:ringbatch")

    gc.collect()
    gc.disable()
    try:
        before = mappings()
        ring = rb.Ring("int32[3,5,7]", 4, device="cpu")
        ring.extend(numbered(0, 4))
        kept = ring.consumer(4).get().tensor[2:]
        del ring
        assert numbers(kept) == [2, 3] and mappings() > before
        del kept
        assert mappings() == before
    finally:
        gc.enable()
