"""`device="pinned"`, in the rehearsal."""

import pytest
import torch

import ringbatch as rb
from ringbatch.ring.memory.gpu import gpu_at
from tests.support.helpers import PATIENCE, numbered, numbers, wait_until
from tests.support.rig import Rig

SHAPE = 4, 16, 16
SPEC = "int32[4,16,16]"


@pytest.mark.parametrize("transport", ["embedded", "lane"])
def test_an_integrated_gpu_views_the_ring_in_place_across_the_seam(driver, cleanup, transport):
    driver.integrated, uploads = 1, driver.copies_queued
    rig = Rig(cleanup, transport, "pinned", SPEC, capacity=6, hold=11)
    consumers = [rig.consumer(5, device=device) for device in (None, "cuda", "cuda")]
    for first in range(0, 40, 5):
        rig.extend(numbered(first, first + 5, SHAPE))
        for consumer in consumers:
            batch = consumer.get(PATIENCE)
            assert batch.is_view and numbers(batch.tensor) == list(range(first, first + 5))
        gpu_at(0).call("cuMemHostGetDevicePointer", batch.tensor.data_ptr(), 0)  # It fails unless that is registered.
    with pytest.raises(rb.ReadOnlyError):
        batch.tensor.zero_()
    assert driver.copies_queued == uploads


def test_a_lease_outlasts_the_work_queued_on_its_batch(driver, cleanup):
    driver.integrated = driver.kernels_running = 1
    rig = Rig(cleanup, "lane", "pinned", SPEC)
    consumer = rig.consumer(2, device="cuda")
    rig.extend(numbered(0, 2, SHAPE))
    consumer.get(PATIENCE)

    def held_after_a_get():
        with pytest.raises(rb.Timeout):
            consumer.get(0.01)
        return rig.status()["held"]

    assert held_after_a_get() == 2
    driver.kernels_running = 0
    wait_until(lambda: held_after_a_get() == 0)


@pytest.mark.parametrize(("integrated", "cause"), [(0, "memory of its own"), (1, "NOT_SUPPORTED")])
def test_any_other_gpu_gets_copies_and_a_warning(driver, integrated, cause):
    driver.integrated = driver.pinning_refused = integrated
    views = rb.Ring(SPEC, device="pinned").consumer()._link.views
    with pytest.warns(RuntimeWarning, match=f"will be copies.*{cause}"):
        assert views.from_gpu(torch.device("cuda", 0)) is None
