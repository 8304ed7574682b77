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


def read_elsewhere(tensor):
    with torch.cuda.stream(torch.cuda.Stream()):
        return numbers(tensor.clone())


COPIES = {
    "out": lambda rig: rig.consumer(2).get(PATIENCE, out=torch.zeros(2, 3, 5, 7, dtype=torch.int32, device="cuda")),
    "copy": lambda rig: rig.consumer(2, copy=True).get(PATIENCE),
    "sample": lambda rig: rig.consumer().sample(2, PATIENCE),
    "sources": lambda rig: rig.consumer(sources=["b", "a"], tolerance=60).get(PATIENCE),
    "past hold": lambda rig: rig.consumer(2).get(PATIENCE),
}


@pytest.mark.filterwarnings("ignore:consumers keep more than hold")
@pytest.mark.parametrize("way", COPIES)
def test_a_batch_that_is_a_copy_is_ready_on_any_stream(cleanup, way):
    rig = Rig(cleanup, "lane", "cuda", SPEC, hold=0)
    rig.push(numbered(1, 2), source="a")
    rig.push(numbered(2, 3), source="b")
    read_elsewhere(numbered(0, 2).cuda())  # A first launch would wait for the whole GPU, to load its kernel.
    torch.cuda._sleep(1_500_000_000)
    batch = COPIES[way](rig)
    assert not batch.is_view and sorted(read_elsewhere(batch.tensor)) == [1, 2]
    assert way == "out" or not torch.cuda.current_stream().query(), "a new tensor needn't wait for the model"
    torch.cuda.synchronize()


@pytest.mark.filterwarnings("error")
def test_a_consumer_whose_gpu_is_behind_leaves_the_others_their_share_of_hold(driver, cleanup):
    rig = Rig(cleanup, "lane", "cuda", SPEC, capacity=64, hold=24)
    hasty, other = rig.consumer(4), rig.consumer(4)
    other.connect(PATIENCE)
    rig.extend(numbered(0, 64))
    driver.kernels_running = 1
    for _ in range(3):
        assert hasty.get(PATIENCE).is_view
    assert hasty._gpu_is_behind() and not other._gpu_is_behind() and rig.status()["held"] == 12
    driver.kernels_running = 0
    assert hasty.get(PATIENCE).is_view


@pytest.mark.parametrize(("options", "hold"), [({}, 12), ({"step": 1}, 6)])
def test_the_cpu_runs_ahead_of_the_gpu_for_as_long_as_hold_has_room(driver, cleanup, options, hold):
    rigs = [Rig(cleanup, "embedded", "cuda", SPEC, hold=hold) for _ in range(3)]
    consumers = [rig.consumer(4, **options) for rig in rigs]
    for rig in rigs:
        rig.extend(numbered(0, 64))
    driver.kernels_running = 1
    for consumer in consumers * 3:
        assert not consumer._gpu_is_behind() and consumer.get(PATIENCE).is_view
    assert all(consumer._gpu_is_behind() for consumer in consumers)
    driver.kernels_running = 0
