"""A reload neither ends a stream nor forgets that a producer has ended."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import ringbatch as rb
from tests.support.helpers import PATIENCE, freeze, wait_until


def config(capacity):
    return {"overflow": "block", "device": "cpu", "streams": {"s": {"spec": "int64[]", "capacity": capacity}}}


def until_the_end(consumer):
    got = []
    with contextlib.suppress(rb.EndOfStream):
        while True:
            got += consumer.get(PATIENCE).stamps.tolist()
    return got


def push_when_told(pipe):
    with rb.Producer("robot", "s") as producer:
        pipe.send(str(producer.connect(PATIENCE)))
        producer.push(number := pipe.recv(), stamp=number)


@pytest.fixture
def rig(cleanup):
    server = cleanup.enter_context(rb.Server(config(64)))
    consumer = cleanup.enter_context(rb.Consumer("robot", "s"))
    producers = [cleanup.enter_context(rb.Producer("robot", "s", source=source)) for source in "ab"]
    for peer in (consumer, *producers):
        peer.connect(PATIENCE)
    return server, consumer, *producers


def test_frames_that_are_still_in_the_second_producers_lane_come_after_no_end(rig):
    server, consumer, first, second = rig
    contents = server._service.contents
    apply = contents.apply

    def with_a_frame_just_sent(*arguments):
        second.push(0, stamp=0)
        return apply(*arguments)

    contents.apply = with_a_frame_just_sent
    server.reload(config(65))
    second.push(1, stamp=1), second.end(), first.end()
    assert until_the_end(consumer) == [0, 1]


@pytest.mark.parametrize("steps", ["end reload", "reload end", "reload end reload", "end reload reload"])
def test_the_stream_ends_when_the_last_producer_does(rig, steps):
    server, consumer, first, second = rig
    for number, step in enumerate(steps.split()):
        if step == "end":
            first.end(), first.flush(PATIENCE)
        else:
            server.reload(config(65 + number))
    with pytest.raises(rb.Timeout):
        consumer.get(0.1)
    second.push(0, stamp=0), second.end()
    assert until_the_end(consumer) == [0]


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGCONT])
def test_the_end_waits_for_a_producer_that_is_frozen_during_a_reload_until_it_is_dead(rig, spawn, monkeypatch, fate):
    monkeypatch.setattr("ringbatch.ingest.feed._RETURN", 0.5)
    server, consumer, *producers = rig
    (frozen := spawn(push_when_told)).hear()
    freeze(frozen.process.pid)
    server.reload(config(65))
    for producer in producers:
        producer.end()
    with pytest.raises(rb.Timeout):
        consumer.get(0.7)
    frozen.pipe.send(7)
    os.kill(frozen.process.pid, fate)
    assert until_the_end(consumer) == [7] * (fate == signal.SIGCONT)


@pytest.mark.parametrize("has_consumer", [True, False])
def test_an_end_that_waits_behind_a_full_ring_comes_after_its_frames(cleanup, has_consumer):
    server = cleanup.enter_context(rb.Server(config(3)))
    consumer = has_consumer and cleanup.enter_context(rb.Consumer("robot", "s"))
    server.reload(config(4))
    producer = cleanup.enter_context(rb.Producer("robot", "s"))
    for number in range(6):
        producer.push(number, stamp=number, timeout=PATIENCE)
    ending = ThreadPoolExecutor().submit(producer.end, PATIENCE)
    (feed,) = server._service.contents.streams["s"].queue.producers.values()
    wait_until(lambda: feed.ended_seq == 6)
    server.reload(config(5))
    got = until_the_end(consumer or cleanup.enter_context(rb.Consumer("robot", "s")))
    assert (got, ending.result(PATIENCE)) == (list(range(6)), None)
