"""A stream outlives its memory: whatever a reload changes, its frames come once and in order."""

import contextlib
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ringbatch as rb
from tests.support import roles, video
from tests.support.helpers import PATIENCE, freeze, numbered, numbers, wait_until

NUMBERS = {"spec": "int64[]"}
VIDEO = {"spec": video.SPEC, "convert": video.CONVERT}


def config(capacity, stream=NUMBERS, others=(), **more):
    streams = {"s": stream | {"capacity": capacity} | more, **dict(others)}
    return {"overflow": "block", "device": "cpu", "listen": "*", "streams": streams}


def converting(capacity=8, **convert):
    return config(capacity, {"spec": "float32[3,2,2]", "convert": convert})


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


def stream():
    return rb.status("robot")["streams"]["s"]


def gaps():
    return sum(stream["gaps"] for stream in rb.status("robot")["streams"].values())


def segments(server):
    return len(server._service.contents.streams["s"].stream.segments)


@pytest.fixture(params=["lane", "zmq"])
def producer_of(request, cleanup):
    def connected(server):
        producer = cleanup.enter_context(rb.Producer(server.listen[0] if request.param == "zmq" else "robot", "s"))
        producer.connect(PATIENCE)
        return producer

    return connected


@pytest.mark.parametrize("name", ["s", "derived"])
def test_a_consumer_reads_each_segment_in_turn_and_then_they_are_freed(cleanup, name):
    others = {"derived": NUMBERS | {"from": "s", "capacity": 2}} if name == "derived" else {}
    server = cleanup.enter_context(rb.Server(config(64, others=others)))
    consumer = attached(cleanup, name)
    for step, frames in enumerate([range(10), range(10, 20), range(0), range(20, 30)]):
        send(frames)
        assert "lost" not in server.reload(config(65 + step, others=others))
    send(range(30, 40), end=True)
    assert (stamps(consumer), gaps()) == (list(range(40)), 0)
    wait_until(lambda: segments(server) == 2)  # The last old one has frames that a peek may want.


@pytest.mark.parametrize("seed", range(8))
def test_no_mix_of_reloads_and_full_rings_costs_a_blocking_stream_a_frame(cleanup, producer_of, seed, caplog):
    dice, frames = random.Random(seed), {"spec": "int32[3,50,70]"}  # Large enough to be written into the ring.
    server, sent, got = cleanup.enter_context(rb.Server(config(capacity := 4, frames))), 0, []
    consumer, producer, kept = attached(cleanup, batch_size=2), producer_of(server), []
    for step in ["push", "reload", *dice.choices(["push", "fill", "reload", "reload", "get"], k=14)]:
        with contextlib.suppress(rb.Timeout):
            if step == "reload":
                more = {"hold": dice.randrange(20, 24), "direct": dice.random() < 0.8, "history": dice.randrange(2)}
                capacity = dice.randrange(2, 12)
                assert "lost" not in server.reload(config(capacity, frames, **more))
            elif step == "get":
                kept.append(consumer.get(0))
            else:
                for _ in range(2 if step == "push" else capacity + 2):
                    producer.push(numbered(sent, sent + 1, (3, 50, 70)), timeout=0.02)
                    sent += 1
    ending = ThreadPoolExecutor().submit(producer.end, PATIENCE)
    got = [number for batch in consumer for number in numbers(batch.tensor)]
    got[:0] = [number for batch in kept for number in numbers(batch.tensor)]
    assert (got, gaps(), consumer.missed, ending.result(PATIENCE)) == (list(range(sent)), 0, 0, None)
    assert "lost daemon" not in caplog.text and "lost the daemon" not in caplog.text


def test_a_consumer_that_is_frozen_through_reloads_loses_nothing(cleanup, spawn):
    frames = {"spec": "int32[3,5,7]"}
    server = cleanup.enter_context(rb.Server(config(8, frames)))
    (reader := spawn(roles.read_all, "robot", {})).hear()
    wait_until(lambda: stream()["consumers"][0]["idle"] == 0)
    freeze(reader.process.pid)
    with rb.Producer("robot", "s", source="a") as producer:
        for number in range(3):
            server.reload(config(9 + number, frames))
            producer.push(numbered(number, number + 1)), producer.flush(PATIENCE)
        os.kill(reader.process.pid, signal.SIGCONT)
        producer.end()
    assert (reader.hear(), gaps()) == ([("a", 0), ("a", 1), ("a", 2)], 0)


@pytest.mark.parametrize("overflow", ["block", "overwrite"])
def test_an_end_between_two_reloads_reaches_a_consumer_that_is_behind(cleanup, overflow):
    server = cleanup.enter_context(rb.Server(config(8, overflow=overflow)))
    consumer = attached(cleanup)
    send([0])
    server.reload(config(9, overflow=overflow))
    send([], end=True)
    server.reload(config(10, overflow=overflow))
    send([1], end=True)
    assert (stamps(consumer), stamps(consumer)) == ([0], [1])


def test_a_dead_workers_batch_comes_again_from_an_old_segment(cleanup):
    server = cleanup.enter_context(rb.Server(config(8)))
    dying, living = attached(cleanup, group="g"), attached(cleanup, group="g")
    send([0])
    dying.get(PATIENCE)
    server.reload(config(2))
    for number in range(1, 6):
        send([number])
        assert living.get(PATIENCE).tensor.tolist() == [number]
    dying.__exit__(RuntimeError)
    batch = living.get(PATIENCE)
    assert (batch.tensor.tolist(), batch.redelivered) == ([0], True)


@pytest.mark.parametrize("options", [{}, {"tolerance": 0}])
def test_a_row_for_each_source_finds_its_partner_in_the_next_segment(cleanup, options):
    server = cleanup.enter_context(rb.Server(config(8)))
    consumer = attached(cleanup, sources=["a", "b"], **options)
    send([5], source="a")
    server.reload(config(9))
    send([5], source="b")
    batch = consumer.get(PATIENCE)
    assert (batch.tensor.tolist(), batch.restarted, batch.missed) == ([5, 5], True, 0)


def test_no_clip_spans_two_segments_and_latest_gives_the_newest(cleanup):
    server = cleanup.enter_context(rb.Server(config(16)))
    clips, latest = attached(cleanup, batch_size=3, step=1), attached(cleanup, batch_size=2, latest=True)
    send(range(4))
    server.reload(config(17))
    send(range(4, 8), end=True)
    assert [batch.tensor.tolist() for batch in clips] == [[0, 1, 2], [1, 2, 3], [4, 5, 6], [5, 6, 7]]
    assert (stamps(latest), latest.missed) == ([6, 7], 6)


def test_a_peek_and_a_sample_see_frames_from_before_a_reload(cleanup):
    server = cleanup.enter_context(rb.Server(config(8, overflow="overwrite")))
    send(range(3))
    server.reload(config(9, overflow="overwrite"))
    send(range(3, 5))
    assert rb.peek("robot", "s", 9).tensor.tolist() == [0, 1, 2, 3, 4]
    assert sorted(attached(cleanup).sample(5, PATIENCE).tensor.tolist()) == [0, 1, 2, 3, 4]


def test_a_stream_that_nobody_reads_keeps_one_old_segment_at_most(cleanup):
    server = cleanup.enter_context(rb.Server(config(20, overflow="overwrite")))
    for number in range(5):
        send([number])
        server.reload(config(21 + number, overflow="overwrite"))
    wait_until(lambda: segments(server) == 2)
    assert rb.peek("robot", "s", 9).tensor.tolist() == [4]


def test_the_policy_changes_in_place(cleanup, producer_of):
    server = cleanup.enter_context(rb.Server(config(4, overflow="overwrite")))
    consumer, producer = attached(cleanup), producer_of(server)
    server.reload(config(4))
    wait_until(lambda: producer.connect(PATIENCE) and producer._link.blocking)
    sending = ThreadPoolExecutor().submit(producer.extend, list(range(30)))
    wait_until(lambda: stream()["consumers"][0]["blocking"])
    assert [(int((batch := consumer.get(PATIENCE)).tensor), batch.restarted) for _ in range(2)] == [(0, 0), (1, 0)]
    server.reload(config(4, overflow="overwrite"))
    sending.result(PATIENCE)
    assert segments(server) == 1


@pytest.mark.parametrize(
    ("change", "then", "waiting"),
    [
        ({"mean": 10}, (1, 2, 3), [-9, -8, -7]),
        ({"color": "bgr", "originals": True}, (3, 2, 1), [1, 2, 3]),
        ({"resize": "none", "mean": 1}, (2, 3, 4), [1, 2, 3]),  # It can't take them, so they are made as before.
    ],
)
def test_frames_that_wait_during_a_new_recipe_are_read_as_they_were_sent(cleanup, producer_of, change, then, waiting):
    server = cleanup.enter_context(rb.Server(converting(2, resize="stretch")))
    consumer, producer = attached(cleanup, batch_size=2), producer_of(server)
    producer.extend(np.full((4, 4, 4, 3), (1, 2, 3), np.uint8))
    wait_until(lambda: [row["frames"] for row in stream()["sources"]] == [4] and stream()["frames"] == 2)
    server.reload(converting(2, **{"resize": "stretch"} | change))
    batches = [consumer.get(PATIENCE) for _ in range(2)]
    assert [(b.tensor[:, :, 0, 0].tolist(), b.restarted) for b in batches] == [([[1, 2, 3]] * 2, 0), ([waiting] * 2, 1)]
    del batches
    if "mean" not in change or "resize" in change:
        wait_until(lambda: producer.connect(PATIENCE) and producer._link.convert != {"resize": "stretch"})
    producer.extend(np.full((2, 2, 2, 3), then, np.uint8), timeout=PATIENCE)
    assert consumer.get(PATIENCE).tensor[:, :, 0, 0].tolist() == [waiting] * 2 and not gaps()


def test_a_producer_goes_on_when_convert_is_added_and_removed(cleanup, producer_of):
    plain, image = config(8, {"spec": "uint8[3,2,2]"}), np.arange(12, dtype=np.uint8).reshape(3, 2, 2)
    server = cleanup.enter_context(rb.Server(plain))
    consumer, producer = attached(cleanup), producer_of(server)
    for table in None, {"layout": "chw", "to": "bgr"}, None:
        server.reload(config(8, {"spec": "uint8[3,2,2]", "convert": table}))
        wait_until(lambda table=table: producer.connect(PATIENCE) and producer._link.convert == table)
        producer.push(image)
        assert np.array_equal(consumer.get(PATIENCE).tensor[0], image[::-1] if table else image)


def test_a_producer_needs_to_understand_only_the_keys_that_it_applies(cleanup, producer_of, monkeypatch):
    later = {"color": "bgr", "resize": "squeeze", "interpolation": "sinc", "sharpen": 2}
    monkeypatch.setattr("ringbatch.ingest.queue.table_of", lambda spec: later)
    producer_of(cleanup.enter_context(rb.Server(converting(color="bgr", resize="stretch")))).push(
        np.full((5, 7, 3), (1, 2, 3), np.uint8)
    )
    assert rb.peek("robot", "s", timeout=PATIENCE).tensor[0, :, 0, 0].tolist() == [3, 2, 1]


@pytest.mark.parametrize("capacity", [2, 64], ids=["full", "roomy"])
@pytest.mark.parametrize(("encoding", "more"), [("h264", ""), ("h264", ":open-gop=1"), ("h265", ":open-gop=1")])
def test_video_keeps_every_picture_and_their_order(cleanup, producer_of, encoding, more, capacity):
    server = cleanup.enter_context(rb.Server(config(capacity, VIDEO)))
    consumer, producer = attached(cleanup), producer_of(server)
    for index, (number, packet) in enumerate(video.clip(encoding, 30, 3, more=more)):
        if index in (9, 10, 13, 15):
            wait_until(lambda: stream()["frames"] >= 2)
            stream_now = VIDEO | {"convert": video.CONVERT | {"originals": index % 2 == 1, "max_bytes": 50_000 + index}}
            server.reload(config(capacity + index % 3, stream_now))
        producer.push_encoded(packet, encoding, stamp=number, timeout=PATIENCE)
    producer.end()
    got = [(int(batch.stamps[0]), video.number_of(batch.tensor[0])) for batch in consumer]
    assert (got, gaps()) == ([(number, number) for number in range(30)], 0)


@pytest.mark.parametrize("consumer_device", [None, "cpu"])
@pytest.mark.cuda
def test_a_stream_moves_between_the_host_and_a_gpu(cleanup, producer_of, consumer_device):
    frames = {"spec": "int32[3,50,70]"}
    server = cleanup.enter_context(rb.Server(config(8, frames)))
    consumer, producer = attached(cleanup, device=consumer_device), producer_of(server)
    for number, device in enumerate(["cuda", "cpu", "cuda"]):
        server.reload(config(8, frames, device=device))
        producer.push(numbered(number, number + 1, (3, 50, 70))), producer.flush(PATIENCE)
    for number, device in enumerate(["cuda", "cpu", "cuda"]):
        tensor = consumer.get(PATIENCE).tensor
        assert (numbers(tensor), tensor.device.type) == ([number], consumer_device or device)
    while segments(server) > 2:
        with pytest.raises(rb.Timeout):
            consumer.get(0.01)
