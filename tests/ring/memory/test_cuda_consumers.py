"""The ways in which programs read a CUDA ring: event loops, queues and DataLoader workers."""

import asyncio
import warnings

import pytest
import torch
from torch.utils.data import DataLoader

import ringbatch as rb
from tests.support.helpers import PATIENCE, ROOT, blocks, context, numbered, numbers, wait_until
from tests.support.rig import Rig

SPEC = "int32[3,5,7]"

pytestmark = pytest.mark.cuda


def by_async_for(consumer, model):
    async def read():
        return [model(batch) async for batch in consumer]

    return asyncio.run(read())


def by_sync(consumer, model):
    return [model(match["a"]) for match in rb.Sync({"a": consumer}, "a", 0)]


@pytest.mark.parametrize("transport", ["embedded", "lane"])
@pytest.mark.parametrize("read", [by_async_for, by_sync])
@pytest.mark.parametrize("cycles", [0, 30_000_000])
def test_loops_that_never_block_get_views_while_the_gpu_is_behind(cleanup, transport, read, cycles):
    def model(batch):
        torch.cuda._sleep(cycles)
        return batch.is_view, batch.tensor.clone()

    rig = Rig(cleanup, transport, "cuda", SPEC, capacity=40, hold=8)
    consumer = rig.consumer(4)
    rig.extend(numbered(0, 40))
    rig.end()
    views, results = zip(*read(consumer, model), strict=True)
    assert all(views) and numbers(torch.cat(results)) == list(range(40))


def test_async_for_ends_its_leases_while_it_waits_for_frames(cleanup):
    rig = Rig(cleanup, "lane", "cuda", SPEC)
    consumer = rig.consumer(4)
    rig.extend(numbered(0, 4))

    async def read():
        batch = await anext(consumer)
        torch.cuda._sleep(30_000_000)
        del batch
        waiting = asyncio.ensure_future(anext(consumer))
        await asyncio.to_thread(wait_until, lambda: rig.status()["held"] == 0)
        waiting.cancel()

    asyncio.run(read())


def report_from_queue(pipe, queue):
    batch, part = queue.get(timeout=PATIENCE)
    pipe.send([(str(tensor.device), numbers(tensor.add_(0))) for tensor in (batch.tensor, part)])


def test_a_view_goes_through_a_queue_as_a_writable_copy_on_its_gpu(spawn):
    ring, queue = rb.Ring(SPEC, device="cuda"), context.Queue()
    ring.extend(numbered(0, 4))
    batch = ring.consumer(4).get()
    queue.put((batch, batch.tensor[2:]))
    assert spawn(report_from_queue, queue).hear() == [("cuda:0", [0, 1, 2, 3]), ("cuda:0", [2, 3])]


def test_the_manuals_data_loader_reads_a_default_daemon_after_the_model_has_gone_to_the_gpu():
    torch.nn.Linear(2, 2).cuda()
    (example,) = [block for block in blocks(ROOT / "docs/training.md", "py") if "DataLoader" in block]
    with rb.Server({"streams": {"cam": SPEC}}), rb.Producer("robot", "cam") as producer, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of more workers than cores.
        assert rb.status("robot")["streams"]["cam"]["device"] == "cuda:0"
        producer.extend(numbered(0, 100))
        producer.end()
        seen = []
        exec(example, {"rb": rb, "DataLoader": DataLoader, "train": seen.append, "device": "cuda"})
    assert all(tensor.is_cuda for tensor in seen) and sorted(numbers(torch.cat(seen))) == list(range(100))


def read_without_a_gpu(pipe, name):
    assert not torch.cuda.is_available()
    with rb.Consumer(name, "s", device="cpu", sources=["a", "silent", "b"], max_wait=0) as consumer:
        batch = consumer.get(PATIENCE)
    pipe.send((batch["label"].tolist(), [cloud.tolist() for cloud in batch["points"]]))


def test_a_process_that_sees_no_gpu_can_read_a_cuda_ring_on_the_cpu(cleanup, spawn, monkeypatch):
    rig = Rig(cleanup, "lane", "cuda", {"points": "int32[<=4]", "label": "int64[]"})
    rig.push({"points": [1, 2, 3], "label": 7}, source="b")
    rig.push({"points": [4], "label": 8}, source="a")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert spawn(read_without_a_gpu, rig.name).hear() == ([8, 0, 7], [[4], [], [1, 2, 3]])


def test_a_forked_process_is_told_why_it_cannot_map_the_ring(cleanup):
    rig = Rig(cleanup, "lane", "cuda", SPEC)
    with pytest.raises(rb.ResourceError, match=r'forked.*device="cpu"'):
        next(iter(DataLoader(rb.Dataset(rig.name, "s", device=None), None, num_workers=1, timeout=PATIENCE)))
