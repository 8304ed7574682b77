"""What only a real GPU can settle. The rehearsal shows that these tests themselves work."""

import os
import subprocess
import sys

import pytest
import torch

import ringbatch as rb
from ringbatch.ring.memory.gpu import gpu_at
from ringbatch.ring.memory.host import HostBlock
from ringbatch.ring.memory.page_locks import PageLocks
from tests.support import roles
from tests.support.helpers import PATIENCE, numbered, numbers
from tests.support.rig import Rig

pytestmark = pytest.mark.cuda

SHAPE = (3, 301, 301)  # An odd size: frames straddle the seam, and most views are unaligned.
SPEC = "int32[3,301,301]"
SLOW = 500_000_000  # GPU cycles: about a third of a second.


def test_cuda_kernels_read_across_the_seam_while_another_process_writes(spawn):
    stream = {"spec": SPEC, "capacity": 12, "device": "cuda", "overflow": "block"}
    spawn(roles.serve, {"streams": {"s": stream}}).hear()
    with rb.Producer("robot", "s") as producer, rb.Consumer("robot", "s", 3) as consumer:
        producer.extend(numbered(0, 6, SHAPE))
        for start in range(0, 300, 3):
            producer.extend(numbered(start + 6, start + 9, SHAPE))
            batch = consumer.get(PATIENCE)
            assert batch.is_view and torch.equal(batch.tensor, numbered(start, start + 3, SHAPE).cuda())


def test_cuda_reductions_on_an_unaligned_view_equal_those_on_a_fresh_tensor():
    ring = rb.Ring("float32[3,301,301]", 8, device="cuda")
    consumer = ring.consumer(1)
    ring.extend(torch.rand(4, *SHAPE))
    views = [consumer.get().tensor for _ in range(4)]
    assert any(view.data_ptr() % 16 for view in views)
    for view in views:  # torch adds unaligned values up in another order, so the last bits may differ.
        assert view.max() == view.clone().max() and view.mean().item() == pytest.approx(
            view.clone().mean().item(), 1e-5
        )


def test_cuda_work_queued_on_a_dropped_batch_sees_it_unchanged():
    ring = rb.Ring(SPEC, 4, device="cuda")
    consumer, stream, laps = ring.consumer(2), torch.cuda.Stream(), numbered(2, 50, SHAPE)
    ring.extend(numbered(0, 2, SHAPE))
    with torch.cuda.stream(stream):
        torch.cuda._sleep(SLOW)
        late_copy = consumer.get().tensor.clone()
    with pytest.raises(rb.Timeout):
        consumer.get(0)
    ring.extend(laps)
    stream.synchronize()
    assert numbers(late_copy) == [0, 1]


@pytest.mark.parametrize("ring_device", ["cpu", "cuda"])
@pytest.mark.parametrize("pinned", [False, True])
def test_cuda_push_waits_for_the_work_that_makes_its_frame(ring_device, pinned):
    ring, source = rb.Ring(SPEC, 4, device=ring_device), numbered(7, 8, SHAPE).cuda()
    frame = torch.zeros_like(source, device="cpu").pin_memory() if pinned else torch.zeros_like(source)
    torch.cuda._sleep(SLOW)
    frame.copy_(source, non_blocking=True)
    ring.push(frame)
    frame.zero_()
    assert numbers(ring.consumer(1).get().tensor) == [7]


def test_cuda_graph_capture_survives_the_end_of_a_lease():
    ring = rb.Ring(SPEC, 4, device="cuda")
    consumer, out = ring.consumer(1), torch.zeros(1, *SHAPE, dtype=torch.int32, device="cuda")
    ring.extend(numbered(0, 2, SHAPE))
    batch, graph = consumer.get(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        del batch
        result = out + 0
    consumer.get(out=out)
    graph.replay()
    assert numbers(result) == [1]


def test_cuda_lanes_can_be_pinned_piece_by_piece_and_across_their_seam():
    mirror, locks = HostBlock(1 << 23, False, "anyone").mirror, PageLocks(gpu_at(0), lambda task: task())
    for offset, nbytes, count in (2 << 20, 10, 1), (100, 4 << 20, 3), (mirror.size - 8, 16, 1), (0, 2 * mirror.size, 6):
        parts = locks.parts(mirror.owner, mirror.address + offset, nbytes)
        assert (len(parts), sum(size for _, size in parts)) == (count, nbytes)


def test_cuda_consumer_of_a_host_ring_gets_batches_on_its_gpu(cleanup):
    rig = Rig(cleanup, "lane", "cpu", SPEC, capacity=4)
    rig.extend(numbered(0, 4, SHAPE))
    batch = rig.consumer(4, device="cuda").get(PATIENCE)
    assert batch.tensor.is_cuda and not batch.is_view and numbers(batch.tensor) == [0, 1, 2, 3]


def test_cuda_ring_is_found_however_the_consumer_numbers_its_gpus(cleanup):
    last = torch.cuda.device_count() - 1
    rig = Rig(cleanup, "lane", f"cuda:{last}", "int32[]", capacity=4)
    rig.push(41)
    code = f"import ringbatch as rb; t = rb.Consumer('{rig.name}', 's').get().tensor; print(t.device, (t + 1).item())"
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": f"GPU-{torch.cuda.get_device_properties(last).uuid}"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "cuda:0 42\n"


def test_a_pinned_ring_is_read_in_place_across_its_seam(monkeypatch):
    """A GPU with memory of its own can do this too, over the bus."""
    monkeypatch.setattr("ringbatch.ring.memory.gpu.Gpu.integrated", True)
    ring = rb.Ring("int32[100003]", capacity=8, hold=21, device="pinned")
    consumer = ring.consumer(7, device="cuda")
    for first in range(0, 70, 7):
        ring.extend(numbered(first, first + 7, (100003,)))
        batch = consumer.get(0)
        assert batch.is_view and batch.tensor.is_cuda and numbers(batch.tensor + 0) == list(range(first, first + 7))
