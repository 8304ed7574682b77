"""Consumers that are still on one ring when the ring after it is replaced too."""

import contextlib
import gc
import os
import random
import signal
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import ringbatch as rb
from tests.support import roles, video
from tests.support.helpers import PATIENCE, freeze, numbered, wait_until

NUMBERS = {"spec": "int64[]"}
VIDEO = {"spec": video.SPEC, "convert": video.CONVERT}


def config(capacity, stream=NUMBERS, others=(), **more):
    streams = {"s": stream | {"capacity": capacity} | more, **dict(others)}
    return {"overflow": "block", "device": "cpu", "streams": streams}


def attached(cleanup, stream="s", **options):
    consumer = cleanup.enter_context(rb.Consumer("robot", stream, **options))
    consumer.connect(PATIENCE)
    return consumer


def stamps(consumer):
    return [stamp for batch in consumer for stamp in batch.stamps.tolist()]


def send(numbers, end=False, source="a"):
    with rb.Producer("robot", "s", source=source) as producer:
        for number in numbers:
            producer.push(number, stamp=number)
        if end:
            producer.end()
        producer.flush(PATIENCE)


def are_freed(rings):
    gc.collect()
    return not any(ring() for ring in rings)


def gaps():
    return sum(stream["gaps"] for stream in rb.status("robot")["streams"].values())


@pytest.mark.parametrize("stream", ["s", "derived"])
def test_a_consumer_reads_each_ring_in_turn_and_then_they_are_freed(cleanup, stream):
    others = {"derived": NUMBERS | {"from": "s", "capacity": 2}} if stream == "derived" else {}
    server = cleanup.enter_context(rb.Server(config(16, others=others)))
    consumer, rings = attached(cleanup, stream), []
    for step, frames in enumerate([range(10), range(10, 20), range(0), range(20, 30)]):
        send(frames)
        rings.append(weakref.ref(server._service.contents.streams["s"]))
        assert "lost" not in server.reload(config(17 + step, others=others))
    send(range(30, 40), end=True)
    assert (stamps(consumer), gaps()) == (list(range(40)), 0)
    wait_until(lambda: are_freed(rings))


@pytest.mark.parametrize("seed", range(12))
def test_no_mix_of_reloads_and_full_rings_costs_a_blocking_stream_a_frame(cleanup, seed):
    server, sent, got = cleanup.enter_context(rb.Server(config(capacity := 4))), 0, []
    consumer, producer = attached(cleanup), cleanup.enter_context(rb.Producer("robot", "s"))
    for step in ["push", "reload", *random.Random(seed).choices(["push", "fill", "reload", "reload", "get"], k=12)]:
        with contextlib.suppress(rb.Timeout):
            if step == "reload":
                capacity += 1
                assert "lost" not in server.reload(config(capacity))
                wait_until(lambda: producer.connect(PATIENCE) and rb.status("robot")["streams"]["s"]["producers"])
            elif step == "get":
                got += consumer.get(0).stamps.tolist()
            else:
                for _ in range(2 if step == "push" else capacity + 2):
                    producer.push(sent, stamp=sent, timeout=0.02)
                    sent += 1
                producer.flush(0.02)
    ending = ThreadPoolExecutor().submit(producer.end, PATIENCE)
    with pytest.raises(rb.EndOfStream):
        while True:
            got += consumer.get(PATIENCE).stamps.tolist()
    assert (got, gaps(), consumer.missed, ending.result(PATIENCE)) == (list(range(sent)), 0, 0, None)


def test_rings_wait_for_a_consumer_that_is_frozen_as_it_waits_for_a_batch(cleanup, spawn, monkeypatch):
    monkeypatch.setattr("ringbatch.daemon.move._PATIENCE", patience := 0.5)
    frames = {"spec": "int32[3,5,7]"}
    server = cleanup.enter_context(rb.Server(config(8, frames)))
    (reader := spawn(roles.read_all, "robot", {})).hear()
    wait_until(lambda: rb.status("robot")["streams"]["s"]["consumers"][0]["idle"] == 0)
    freeze(reader.process.pid)
    with rb.Producer("robot", "s", source="a") as producer:
        for number in range(2):
            server.reload(config(9 + number, frames))
            producer.push(numbered(number, number + 1)), producer.flush(PATIENCE)
        time.sleep(1.5 * patience)  # In which nothing may happen.
        os.kill(reader.process.pid, signal.SIGCONT)
        producer.end()
    assert (reader.hear(), gaps()) == ([("a", 0), ("a", 1)], 0)


def test_a_consumer_that_polls_seldom_reaches_the_next_ring_in_the_call_that_leaves_the_last(cleanup):
    server = cleanup.enter_context(rb.Server(config(8)))
    consumer = attached(cleanup)
    server.reload(config(9))
    with pytest.raises(rb.Timeout):
        consumer.get(0)
    wait_until(lambda: rb.status("robot")["streams"]["s"]["consumers"])


@pytest.mark.parametrize("overflow", ["block", "overwrite"])
def test_an_end_between_two_reloads_reaches_a_consumer_that_is_behind(cleanup, overflow):
    server = cleanup.enter_context(rb.Server(config(8, overflow=overflow)))
    consumer = attached(cleanup)
    send([0])
    server.reload(config(9, overflow=overflow))
    send([], end=True)
    server.reload(config(10, overflow=overflow))
    assert consumer.get(PATIENCE).stamps.tolist() == [0]
    with pytest.raises(rb.EndOfStream):
        consumer.get(PATIENCE)


@pytest.mark.parametrize("slow_one_leaves", [False, True])
def test_a_full_ring_that_waits_for_two_consumers_holds_up_neither_for_ever(cleanup, slow_one_leaves):
    server, pool = cleanup.enter_context(rb.Server(config(8, consumers=2))), ThreadPoolExecutor()
    fast, slow = attached(cleanup), attached(cleanup)
    producer, reading = cleanup.enter_context(rb.Producer("robot", "s")), pool.submit(stamps, fast)
    server.reload(config(2, consumers=2))
    producer.extend(list(range(4)), stamps=list(range(4)), timeout=PATIENCE)

    def middle_ring_is_full():
        stream = rb.status("robot")["streams"]["s"]
        return stream["consumers"] and [row["frames"] for row in stream["sources"]] == [4]

    wait_until(middle_ring_is_full)
    server.reload(config(8, consumers=2))
    producer.push(4, stamp=4), producer.end()
    if slow_one_leaves:
        slow.close()
    else:
        assert stamps(slow) == list(range(5))
    assert reading.result(PATIENCE) == list(range(5))


def test_what_a_ring_kept_for_a_consumer_that_never_comes_is_counted(cleanup):
    server = cleanup.enter_context(rb.Server(config(8)))
    consumer = attached(cleanup)
    server.reload(config(9))
    send(range(5))
    server.reload(config(10))
    consumer.close()
    wait_until(lambda: gaps() == 5)


@pytest.mark.parametrize(("options", "missed"), [({}, 3), ({"sources": ["a"]}, 1)])
def test_under_overwrite_a_ring_is_skipped_and_freed_and_its_frames_are_missed(cleanup, options, missed):
    server = cleanup.enter_context(rb.Server(config(8, overflow="overwrite")))
    consumer = attached(cleanup, **options)
    server.reload(config(9, overflow="overwrite"))
    send([0]), send([0, 1], source="b")
    middle = weakref.ref(server._service.contents.streams["s"])
    server.reload(config(10, overflow="overwrite"))
    wait_until(lambda: are_freed([middle]))
    send([1], end=True)
    assert (stamps(consumer), consumer.missed) == ([1], missed)


@pytest.mark.parametrize("has_consumer", [True, False])
def test_pictures_that_are_inside_a_decoder_are_delivered_or_counted(cleanup, has_consumer):
    server = cleanup.enter_context(rb.Server(config(64, VIDEO)))
    consumer = has_consumer and attached(cleanup)
    with rb.Producer("robot", "s") as producer:
        for index, (number, packet) in enumerate(video.clip("h264", 30, 2)):
            if index in (13, 15):
                producer.flush(PATIENCE)
                server.reload(config(64 + index, VIDEO))
            producer.push_encoded(packet, "h264", stamp=number)
        producer.end(), producer.flush(PATIENCE)
    if consumer:
        assert (sorted(stamps(consumer)), gaps()) == (list(range(30)), 0)
    else:
        assert (rb.status("robot")["streams"]["s"]["stored"], gaps()) == (15, 15)


def test_frames_that_a_consumer_missed_are_told_even_if_it_leaves_the_next_ring_without_a_batch(cleanup):
    server = cleanup.enter_context(rb.Server(config(8, overflow="overwrite")))
    consumer = attached(cleanup)
    server.reload(config(9, overflow="overwrite"))
    send(range(3))
    server.reload(config(10, overflow="overwrite"))
    with pytest.raises(rb.Timeout):
        consumer.get(0.05)
    server.reload(config(11, overflow="overwrite"))
    send([3], end=True)
    assert (stamps(consumer), consumer.missed) == ([3], 3)


def test_a_consumer_that_is_timed_out_learns_how_many_frames_the_skipped_rings_had(cleanup):
    server, sent = cleanup.enter_context(rb.Server(config(4, consumer_timeout=0.1))), 0
    fast, slow = attached(cleanup), attached(cleanup)
    reading = ThreadPoolExecutor().submit(lambda: (len(stamps(fast)), fast.missed))
    for step in range(3):
        send(range(sent, sent := sent + 12))
        server.reload(config(5 + step, consumer_timeout=0.1))
    send(range(sent, sent := sent + 12), end=True)
    assert sum(reading.result(PATIENCE)) == sent
    assert len(got := stamps(slow)) + slow.missed == sent and len(got) < 24


def test_frames_that_one_consumer_read_are_no_gaps_when_another_never_comes(cleanup, monkeypatch):
    monkeypatch.setattr("ringbatch.daemon.move._PATIENCE", 0.2)
    server = cleanup.enter_context(rb.Server(config(8)))
    fast, slow = attached(cleanup), attached(cleanup)
    server.reload(config(9))
    send(range(5))
    middle = weakref.ref(server._service.contents.streams["s"])
    server.reload(config(10))
    send([5], end=True)
    assert stamps(fast) == list(range(6))
    slow.close()
    wait_until(lambda: are_freed([middle]))
    assert gaps() == 0


@pytest.mark.parametrize("encoding", ["h264", "h265"])
def test_pictures_that_follow_an_open_gops_key_frame_survive_a_reload(cleanup, encoding):
    clip = video.clip(encoding, 30, 3, more=":open-gop=1")
    server, consumer = cleanup.enter_context(rb.Server(config(64, VIDEO))), attached(cleanup)
    after_key = [number for number, _ in clip].index(10) + 1
    assert clip[after_key][0] < 10
    with rb.Producer("robot", "s") as producer:
        for index, (number, packet) in enumerate(clip):
            if index == after_key:
                producer.flush(PATIENCE)
                server.reload(config(65, VIDEO))
            producer.push_encoded(packet, encoding, stamp=number)
        producer.end(), producer.flush(PATIENCE)
    assert sorted(stamps(consumer)) == list(range(30))


def test_a_worker_has_not_missed_the_ring_that_another_read(cleanup):
    server = cleanup.enter_context(rb.Server(config(8, overflow="overwrite")))
    fast, slow = attached(cleanup, group="g"), attached(cleanup, group="g")
    server.reload(config(9, overflow="overwrite"))
    send(range(3))
    assert [fast.get(PATIENCE).stamps.tolist() for _ in range(3)] == [[0], [1], [2]]
    server.reload(config(10, overflow="overwrite"))
    fast.close(), send([3], end=True)
    assert (stamps(slow), slow.missed) == ([3], 0)
