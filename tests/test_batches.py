"""The promises about batches, on every transport and device."""

import concurrent.futures
import threading
import time
import tracemalloc
import warnings

import numpy as np
import pytest
import torch

import ringbatch as rb
from ringbatch.frames.spec import CARRIERS
from tests.support.helpers import PATIENCE, numbered, numbers, wait_until

SPEC = "int32[3,5,7]"


def test_batches_equal_cat_in_bits_and_strides_across_the_wrap(make):
    rig = make("float32[3,256,224]", capacity=75)
    consumer = rig.consumer(32)
    model = torch.nn.Conv2d(3, 2, 5, 4).to(consumer.device)
    for _ in range(6):
        frames = [torch.rand(1, 256, 224, 3).permute(0, 3, 1, 2) for _ in range(32)]
        for frame in frames:
            rig.push(frame)
        batch = consumer.get(PATIENCE)
        expected = torch.cat([frame.contiguous() for frame in frames]).to(consumer.device)
        assert batch.is_view and len(batch) == 32 and batch.tensor.device == consumer.device
        assert batch.tensor.shape == (32, 3, 256, 224) and batch.tensor.stride() == expected.stride()
        assert torch.equal(batch.tensor, expected) and batch.tensor.mean() == expected.mean()
        assert torch.equal(model(batch.tensor), model(expected))


@pytest.mark.parametrize(("capacity", "size"), [(32, 32), (50, 32), (10, 7), (1, 1)])
def test_a_plain_loop_gets_views_for_any_batch_size(make, capacity, size):
    rig = make("int32[3,50,70]", capacity=capacity, overflow="block")
    consumer = rig.consumer(size)
    batch = None
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for start in range(0, 12 * size, size):
            if consumer.device.type == "cuda" or consumer._link.views.fences:
                batch = None  # On a GPU a dropped batch comes free only in the next `get`.
                with pytest.raises(TimeoutError):
                    consumer.get(0)
            rig.extend(numbered(start, start + size, (3, 50, 70)))
            batch = consumer.get(PATIENCE)
            assert batch.is_view and numbers(batch.tensor) == list(range(start, start + size))


def test_every_dtype_comes_out_as_it_went_in(make):
    rig = make({name: f"{name}[2,3]" for name in CARRIERS}, capacity=4)
    frame = {name: (torch.rand(3, 2) * 100).to(getattr(torch, name)).T for name in CARRIERS}
    rig.push(frame)
    rig.push({name: value if name == "bfloat16" else value.numpy() for name, value in frame.items()})
    batch = rig.consumer(2).get(PATIENCE)
    for name, value in frame.items():
        assert batch[name].dtype == value.dtype and batch[name].tolist() == [value.tolist()] * 2


def test_frames_may_have_any_strides_byte_order_or_grad(make):
    rig = make("float32[2,3]", capacity=16)
    values = torch.arange(6.0).reshape(2, 3)
    frames = [
        values.clone().requires_grad_() * 1,
        values.T.contiguous().T[None],
        values.flip(0).numpy()[::-1],
        values.numpy().astype(">f4"),
        np.asfortranarray(values.numpy()),
        values.tolist(),
        torch.complex(values, -values).conj().imag,
    ]
    for frame in frames:
        rig.push(frame)
    rig.extend(values.expand(3, 2, 3))
    assert torch.equal(rig.consumer(10).get(PATIENCE).tensor.cpu(), values.expand(10, 2, 3))


def test_python_numbers_fill_a_scalar_stream_unless_they_would_change(make):
    rig = make("uint8[]", capacity=8)
    rig.push(7)
    rig.extend([8, 9])
    for wrong in (256, -1, 1.5, "7", None):
        with pytest.raises(rb.FrameError):
            rig.push(wrong)
    assert rig.consumer(3).get(PATIENCE).tensor.tolist() == [7, 8, 9]


def test_changing_a_frame_after_push_changes_nothing(make):
    rig = make("int32[3,100,100]", capacity=32)
    push = rig.ring.push if rig.embedded else rig.producer().push
    buffer, meta = numbered(0, 1, (3, 100, 100)), {"n": 0}
    for _ in range(32):
        push(buffer, meta=meta)
        buffer += buffer.numel()
        meta["n"] += 1
    batch = rig.consumer(32).get(PATIENCE)
    assert numbers(batch.tensor) == [meta["n"] for meta in batch.meta] == list(range(32))


def test_labels_travel_with_their_frames(make):
    rig = make(SPEC, capacity=8)
    before = time.monotonic_ns(), time.time_ns()
    rig.push(numbered(0, 1), source="front", stamp=-5, meta={"exposure": np.int32(8), 1: [2.5]})
    rig.extend(numbered(1, 4), source="rear", stamps=[10, 20, 30])
    rig.push(numbered(4, 5), source="front")
    consumer = rig.consumer(3, max_wait=0)
    first, second = consumer.get(PATIENCE), consumer.get(PATIENCE)
    assert first.sources + second.sources == ["front", "rear", "rear", "rear", "front"]
    assert [*first.seqs, *second.seqs] == [0, 0, 1, 2, 1]
    assert [*first.stamps, second.stamps[0]] == [-5, 10, 20, 30] and before[1] < second.stamps[1] < time.time_ns()
    assert first.meta == [{"exposure": 8, 1: [2.5]}, {}, {}] and first.present.all()
    assert before[0] < first.arrivals[0] <= second.arrivals[-1] < time.monotonic_ns()


def test_kept_parts_of_batches_survive_laps_and_the_closing_of_their_consumer(make):
    shape = (3, 150, 150)  # Large enough that a GPU's 2 MB granularity doesn't save the ring from being lapped.
    rig = make("int32[3,150,150]", capacity=8, hold=8)
    consumer = rig.consumer(2)
    rig.extend(numbered(0, 8, shape))
    kept = [consumer.get().tensor[1:], torch.from_dlpack(consumer.get().tensor), consumer.get().tensor.cpu().numpy()]
    weight = torch.ones(1, device=consumer.device, requires_grad=True)
    product = (consumer.get().tensor.view(torch.float32) * weight).flatten()
    consumer.close()
    other = rig.consumer(4, start="now")
    for start in range(8, 168, 4):
        rig.extend(numbered(start, start + 4, shape))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            assert numbers(other.get(PATIENCE).tensor) == list(range(start, start + 4))
    assert [numbers(kept[0]), numbers(kept[1]), numbers(torch.tensor(kept[2]))] == [[1], [2, 3], [4, 5]]
    product[-1].backward()
    assert weight.grad.view(torch.int32).item() in (0, numbered(7, 8, shape).max())  # A GPU may flush denormals.


@pytest.mark.parametrize("size", [3, 8])
def test_listing_a_consumer_is_right_and_warns_once(make, size):
    rig = make("int32[3,150,150]", capacity=8, overflow="block")
    consumer = rig.consumer(size)
    writer = threading.Thread(target=lambda: (rig.extend(numbered(0, 100, (3, 150, 150))), rig.end()))
    writer.start()
    with pytest.warns(RuntimeWarning, match="hold=8") as caught:
        batches = list(consumer)
    writer.join()
    assert [n for batch in batches for n in numbers(batch.tensor)] == list(range(100))
    # The collector may meanwhile warn of an earlier test's leftovers.
    assert [warning.category for warning in caught].count(RuntimeWarning) == 1
    assert batches[0].is_view and not batches[-2].is_view and len(batches[-1]) == 100 % size


def test_views_return_once_kept_batches_are_dropped(make):
    rig = make(SPEC, capacity=8, hold=4)
    consumer = rig.consumer(2)
    rig.extend(numbered(0, 8))
    with pytest.warns(RuntimeWarning):
        kept = [consumer.get() for _ in range(3)]
    assert [batch.is_view for batch in kept] == [True, True, False]
    del kept
    assert consumer.get().is_view


def test_overwrite_accounts_for_every_frame(make):
    rig = make(SPEC, capacity=16)
    consumer = rig.consumer(5)
    writer = threading.Thread(target=lambda: ([rig.extend(numbered(n, n + 25)) for n in range(0, 2000, 25)], rig.end()))
    writer.start()
    position = missed = 0
    for batch in consumer:
        position, missed = position + batch.missed + len(batch), missed + batch.missed
        assert numbers(batch.tensor) == list(range(position - len(batch), position))
    writer.join()
    assert position == 2000 and missed


def test_block_keeps_frames_until_enough_consumers_have_attached(make):
    rig = make(SPEC, capacity=4, overflow="block", consumers=2)
    first = rig.consumer(4)
    rig.extend(numbered(0, 4))
    assert numbers(first.get(PATIENCE).tensor) == [0, 1, 2, 3]
    with pytest.raises(TimeoutError, match="consumer is slow or absent"):
        rig.push(numbered(4, 5), timeout=0.05)
    assert numbers(rig.consumer(4).get(PATIENCE).tensor) == [0, 1, 2, 3]


def test_a_consumer_that_is_dropped_no_longer_blocks_the_ring(make):
    rig = make(SPEC, capacity=4, overflow="block")
    reader = rig.consumer(4)
    idle = rig.ring.consumer(4) if rig.embedded else rb.Consumer(rig.name, "s", 4)
    rig.extend(numbered(0, 4))
    reader.get(PATIENCE)
    del idle
    rig.extend(numbered(4, 8))
    assert numbers(reader.get(PATIENCE).tensor) == [4, 5, 6, 7]


def test_only_max_wait_and_the_end_give_short_batches(make):
    rig = make(SPEC, capacity=8)
    patient, hasty = rig.consumer(4), rig.consumer(4, max_wait=0.05)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        waiting = pool.submit(hasty.get, PATIENCE * 2)
        rig.extend(numbered(0, 3))
        batch = waiting.result(PATIENCE)
    assert numbers(batch.tensor) == [0, 1, 2] and time.monotonic_ns() - batch.arrivals[0] >= 49_999_000
    with pytest.raises(rb.Timeout):
        patient.get(0.02)
    rig.end()
    assert [numbers(batch.tensor) for batch in patient] == [[0, 1, 2]] and list(hasty) == []
    with pytest.raises(rb.EndOfStream):
        patient.get(PATIENCE)


def test_start_chooses_between_the_oldest_frame_and_the_next(make):
    rig = make(SPEC, capacity=4)
    rig.extend(numbered(0, 6))
    oldest, now = rig.consumer(1), rig.consumer(1, start="now")
    assert numbers(oldest.get(0).tensor) == [2]
    rig.push(numbered(6, 7))
    assert numbers(now.get(0).tensor) == [6]


def test_copy_and_out_give_writable_tensors(make):
    rig = make(SPEC, capacity=8)
    rig.extend(numbered(0, 6))
    copied = rig.consumer(4, copy=True).get(PATIENCE)
    assert not copied.is_view and type(copied.tensor) is torch.Tensor
    copied.tensor.zero_()
    consumer = rig.consumer(4, max_wait=0)
    out = torch.empty(4, 3, 5, 7, dtype=torch.int32, device=consumer.device)
    with pytest.raises(ValueError, match=r"out must be int32\[4,3,5,7\], not float32\[4,3,5,7\]"):
        consumer.get(out=out.float())
    assert consumer.get(out=out).tensor is out and numbers(out) == [0, 1, 2, 3]
    short = consumer.get(out=out)
    assert numbers(short.tensor) == [4, 5] and short.tensor.data_ptr() == out.data_ptr() and not out[2:].any()


def test_a_refusal_names_what_came_and_harms_nothing(make):
    rig = make(SPEC, capacity=2)
    rig.extend(numbered(0, 2))
    frame = numbered(9, 10)[0]
    for send, wrong, options, cause in [
        (rig.push, frame.permute(1, 2, 0), {}, r"takes int32\[3,5,7\], but .* int32\[5,7,3\].*HWC"),
        (rig.push, frame.long(), {"source": "front"}, r'source "front" sent int64\[3,5,7\]'),
        (rig.push, numbered(0, 2), {}, "Use extend"),
        (rig.push, frame.to_sparse(), {}, "sparse"),
        (rig.push, frame, {"stamp": time.time()}, "whole nanoseconds"),
        (rig.push, frame, {"meta": {"a": object()}}, "meta can hold"),
        (rig.push, frame, {"meta": {(1, 2): 3}}, "keys"),
        (rig.push, frame, {"meta": {"a": bytes(70_000)}}, "at most 65536 bytes"),
        (rig.extend, frame, {}, "use push"),
        (rig.extend, [frame, frame[0]], {}, r"int32\[5,7\]"),
        (rig.extend, numbered(0, 2), {"stamps": [1]}, "2 frames with 1 stamps"),
    ]:
        with pytest.raises(rb.FrameError, match=cause):
            send(wrong, **options)
    rig.extend(numbered(0, 0))
    assert numbers(rig.consumer(2).get(PATIENCE).tensor) == [0, 1]


def test_a_batch_larger_than_the_ring_is_refused(make):
    with pytest.raises(ValueError, match="batch_size 9 is more than the ring's capacity, 8"):
        make(SPEC, capacity=8).consumer(9)


def test_a_ring_too_large_for_memory_is_refused_at_start(make):
    with pytest.raises(MemoryError, match="Lower capacity or hold"):
        make("float32[3,4096,4096]", capacity=1_000_000)


def test_closing_a_consumer_ends_a_loop_in_another_thread(make):
    consumer = make(SPEC).consumer(4)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        loop = pool.submit(list, consumer)
        wait_until(lambda: consumer._turn.cut_short)
        consumer.close()
        assert loop.result(PATIENCE) == []
    with pytest.raises(rb.ClosedError):
        consumer.get()


def test_nothing_frame_sized_is_allocated_after_warm_up(make):
    rig = make("uint8[3,512,512]", capacity=8)
    consumer, frame = rig.consumer(4), torch.ones(3, 512, 512, dtype=torch.uint8)
    rig.push(frame)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        tracemalloc.start()
        for _ in range(6):
            for _ in range(4):
                rig.push(frame)
            assert consumer.get(PATIENCE).is_view
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < frame.nbytes / 2
    assert all(event.cpu_memory_usage < frame.nbytes / 2 for event in profile.events())
