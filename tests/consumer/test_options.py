"""Latest, clips, groups, rows, samples and event loops, on every transport and device."""

import asyncio
import concurrent.futures
import select
import time

import pytest

import ringbatch as rb
from tests.support import roles
from tests.support.helpers import PATIENCE, numbered, numbers

SPEC = "int32[3,5,7]"


def readable(consumer, timeout=PATIENCE):
    return bool(select.select([consumer], [], [], timeout)[0])


def test_latest_skips_the_backlog_even_after_a_timeout_and_never_blocks(make):
    rig = make(SPEC, capacity=8, overflow="block")
    consumer = rig.consumer(2, latest=True)
    with pytest.raises(rb.Timeout):
        consumer.get(0.01)
    consumer.fileno()
    rig.extend(numbered(0, 100))
    batch = consumer.get(PATIENCE)
    assert (numbers(batch.tensor), batch.missed, batch.is_view) == ([98, 99], 98, True)
    rig.push(numbered(100, 101))
    assert numbers(consumer.get(PATIENCE).tensor) == [99, 100]


def test_clips_are_overlapping_views_and_gathered_when_sources_mix(make):
    rig = make("int32[3,50,70]", capacity=40)
    consumer, shape = rig.consumer(16, step=4), (3, 50, 70)
    rig.extend(numbered(0, 12, shape))
    for stop in range(16, 200, 4):
        rig.extend(numbered(stop - 4, stop, shape))
        clip = consumer.get(PATIENCE)
        assert clip.is_view and numbers(clip.tensor) == list(range(stop - 16, stop)) and not clip.missed
    rig.push(numbered(999, 1000, shape), source="other")
    rig.extend(numbered(196, 200, shape))
    clip = consumer.get(PATIENCE)
    assert not clip.is_view and numbers(clip.tensor) == list(range(184, 200))


def test_a_killed_workers_batch_goes_to_another_even_at_the_end(make_served, spawn):
    rig = make_served(SPEC, capacity=8, overflow="block")
    options = {"batch_size": 2, "group": "workers"}
    victim = spawn(roles.keep_batches, rig.name, 2, options)
    rig.extend(numbered(0, 7))
    rig.end()
    assert (victim.hear(), victim.hear()) == ("attached", [[0, 1], [2, 3]])
    worker = rig.consumer(**options)
    assert [numbers(worker.get(PATIENCE).tensor) for _ in range(2)] == [[4, 5], [6]]
    with pytest.raises(rb.Timeout):
        worker.get(0.05)
    victim.kill()
    assert [(numbers(batch.tensor), batch.redelivered) for batch in worker] == [([2, 3], True)]


def test_workers_in_several_processes_share_every_frame_beside_a_lone_consumer(make_served, spawn):
    rig = make_served(SPEC, capacity=8, overflow="block", consumers=4)
    readers = [spawn(roles.read_all, rig.name, {"batch_size": 3, "group": group}) for group in (None, "g", "g", "g")]
    for reader in readers:
        reader.hear()
    rig.extend(numbered(0, 500))
    rig.end()
    alone, *shares = ([n for _, n in reader.hear()] for reader in readers)
    assert alone == sorted(n for share in shares for n in share) == list(range(500))


def test_a_group_keeps_its_place_and_closing_acknowledges(make):
    rig = make(SPEC, capacity=8, overflow="block")
    rig.extend(numbered(0, 8))
    for start in (0, 2):
        with rig.consumer(2, group="g") as worker:
            assert numbers(worker.get(PATIENCE).tensor) == [start, start + 1]
            with pytest.raises(rb.ConfigError, match="must batch alike"):
                rig.consumer(3, group="g")


def test_rows_keep_a_slow_cameras_frame_and_go_on_without_a_silent_one(make):
    rig = make(SPEC, capacity=4)
    consumer = rig.consumer(sources=["slow", "fast"], max_wait=0.05)
    rig.push(numbered(1, 2), source="slow")
    rig.extend(numbered(2, 9000), source="fast")
    batch = consumer.get(PATIENCE)
    assert numbers(batch.tensor) == [1, 8999] and batch.present.all()
    rig.push(numbered(5, 6), source="fast")
    batch = consumer.get(PATIENCE)
    assert batch.present.tolist() == [False, True] and not batch.tensor[0].any() and numbers(batch.tensor[1:]) == [5]
    assert time.monotonic_ns() - batch.arrivals[1] >= 49_999_000 and batch.sources == ["slow", "fast"]
    for n, source in ((6, "slow"), (7, "fast")):
        rig.push(numbered(n, n + 1), source=source)
    assert numbers(consumer.get(PATIENCE).tensor) == [6, 7]


def test_rows_match_by_stamp_in_order_or_newest_first(make):
    rig = make(SPEC, capacity=16)
    rig.extend(numbered(0, 7), source="front", stamps=[33_000_000 * n for n in range(7)])
    rig.extend(numbered(10, 13), source="rear", stamps=[100_000_000 * n + 2_000_000 for n in range(3)])
    rig.end()
    options = {"sources": ["rear", "front"], "tolerance": 0.01}
    assert [(numbers(b.tensor), b.missed) for b in rig.consumer(**options)] == [
        ([10, 0], 0),
        ([11, 3], 2),
        ([12, 6], 2),
    ]
    assert [(numbers(b.tensor), b.missed) for b in rig.consumer(**options, latest=True)] == [([12, 6], 8)]


def test_sampling_copies_random_frames_and_consumes_none(make):
    rig = make(SPEC, capacity=8, overflow="block")
    consumer = rig.consumer(8)
    with pytest.raises(rb.Timeout):
        consumer.sample(3, timeout=0.01)
    rig.extend(numbered(0, 8))
    samples = [consumer.sample(3) for _ in range(40)]
    assert {n for batch in samples for n in numbers(batch.tensor)} == set(range(8))
    assert all(numbers(batch.tensor) == batch.seqs.tolist() and not batch.is_view for batch in samples)
    assert numbers(consumer.get(PATIENCE).tensor) == list(range(8))
    rig.extend(numbered(8, 16))


def test_the_descriptor_is_readable_while_a_batch_is_due(make):
    rig = make(SPEC, capacity=8)
    consumer, hasty = rig.consumer(2), rig.consumer(2, max_wait=0.02)
    assert not readable(consumer, 0) and not readable(hasty, 0)
    rig.push(numbered(0, 1))
    assert readable(hasty) and numbers(hasty.get(0).tensor) == [0] and not readable(consumer, 0.02)
    rig.extend(numbered(1, 4))
    for expected in ([0, 1], [2, 3]):
        assert readable(consumer) and readable(consumer, 0) and numbers(consumer.get(0).tensor) == expected
    assert not readable(consumer, 0.02)


def test_async_for_leaves_the_loop_free_and_loses_nothing_when_cancelled(make):
    rig = make(SPEC, capacity=8, overflow="block")
    consumer = rig.consumer(3)

    async def main():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(anext(consumer), 0.01)
        writing = asyncio.create_task(asyncio.to_thread(lambda: (rig.extend(numbered(0, 50)), rig.end())))
        got = [n async for batch in consumer for n in numbers(batch.tensor)]
        await writing
        return got

    assert asyncio.run(main()) == list(range(50))


def test_an_event_loop_finds_a_daemon_that_starts_later():
    async def first(consumer):
        return await anext(consumer)

    with rb.Consumer("robot", "s") as consumer, concurrent.futures.ThreadPoolExecutor() as pool:
        consumer.fileno()
        reading = pool.submit(asyncio.run, first(consumer))
        with rb.Server({"streams": {"s": SPEC}, "device": "cpu"}), rb.Producer("robot", "s") as producer:
            producer.push(numbered(4, 5))
            assert numbers(reading.result(PATIENCE).tensor) == [4]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sources": "front"}, "list of"),
        ({"sources": ["a", "a"]}, "different names"),
        ({"sources": ["a", "b"], "batch_size": 3}, "leave batch_size out"),
        ({"tolerance": 0.1}, "needs sources"),
        ({"step": 0}, "step must"),
        ({"step": 1, "latest": True}, "can't go with"),
        ({"max_wait": -1}, "max_wait must"),
    ],
)
def test_options_that_make_no_sense_are_refused(options, cause):
    with pytest.raises(rb.ConfigError, match=cause):
        rb.Consumer("robot", "s", **options)
