"""A ring is memory that only its own GPU may touch, with peer access or without."""

import pytest
import torch

import ringbatch as rb
from tests.support.helpers import numbered, numbers

SPEC = "int32[3,5,7]"
SLOW = 300_000_000  # GPU cycles: about a fifth of a second.

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def two_gpus():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")


def strided(tensor):
    return tensor.transpose(-1, -2).contiguous().transpose(-1, -2)


def push_from_another_gpu():
    ring = rb.Ring(SPEC, device="cuda:0")
    ring.extend(numbered(0, 2).to("cuda:1"))
    ring.extend(strided(numbered(2, 4).to("cuda:1")))
    other = rb.Ring(SPEC, device="cuda:1")
    other.extend(ring.consumer(4).get().tensor)
    return numbers(other.consumer(4).get().tensor)


def consume_on_another_gpu():
    ring, out = rb.Ring(SPEC, device="cuda:0"), torch.zeros(2, 3, 5, 7, dtype=torch.int32, device="cuda:1")
    ring.extend(numbered(0, 4))
    consumer = ring.consumer(2, device="cuda:1")
    first, second = consumer.get().tensor, consumer.get(out=out).tensor
    assert first.device == second.device == out.device
    return numbers(first) + numbers(second)


def move_a_view_to_another_gpu():
    ring = rb.Ring(SPEC, device="cuda:0")
    ring.extend(numbered(0, 4))
    view, like = ring.consumer(4).get().tensor, torch.zeros(4, 3, 5, 7, dtype=torch.int32, device="cuda:1")
    assigned = like.clone()
    assigned[:] = view
    with torch.cuda.device(1):
        moved = [view.cuda(), view.to("cuda")]
    moved += [view.to("cuda:1"), view.to(device=1), view.cuda(1), view.to(like), view.type_as(like), assigned]
    moved += [like.clone().copy_(view), view.to("cuda:1", torch.int64).int(), view.mT.to("cuda:1").mT]
    assert all(tensor.device == like.device and torch.equal(tensor, moved[0]) for tensor in moved)
    assert view.to("cuda:0").data_ptr() == view.cuda().data_ptr() == view.data_ptr()
    return numbers(moved[0])


COPIES = [push_from_another_gpu, consume_on_another_gpu, move_a_view_to_another_gpu]


@pytest.mark.parametrize("copy", COPIES)
def test_frames_cross_between_gpus(copy):
    assert copy() == [0, 1, 2, 3]


def report_all_copies(pipe):
    pipe.send((torch.cuda.can_device_access_peer(0, 1), [copy() for copy in COPIES]))


def test_frames_cross_between_gpus_that_have_peer_access(driver, spawn, monkeypatch):
    monkeypatch.setenv("REHEARSAL_PEER_ACCESS", "1")
    assert spawn(report_all_copies).hear() == (True, [[0, 1, 2, 3]] * len(COPIES))


@pytest.mark.parametrize("ring_device", ["cpu", "cuda:0", "cuda:1"])
def test_a_pinned_push_waits_for_a_download_from_any_gpu(ring_device):
    ring, source = rb.Ring(SPEC, device=ring_device), numbered(7, 8).to("cuda:1")
    frame = torch.zeros_like(source, device="cpu").pin_memory()
    with torch.cuda.device(1):
        torch.cuda._sleep(SLOW)
        frame.copy_(source, non_blocking=True)
    ring.push(frame)
    assert numbers(ring.consumer(1).get().tensor) == [7]


def test_the_rehearsal_refuses_access_from_a_gpu_that_has_none(driver):
    ring, before = rb.Ring(SPEC, device="cuda:0"), driver.broken_rules
    ring.push(numbered(0, 1))
    unguarded = ring.consumer(1).get().tensor.as_subclass(torch.Tensor)
    with pytest.raises(RuntimeError, match="invalid argument"):
        unguarded.to("cuda:1")
    driver._variable("broken_rules").value = before
