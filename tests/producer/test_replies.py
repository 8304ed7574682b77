"""A reply reaches the session that sent the frame, and no other."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import pytest
import torch
import zmq

import ringbatch as rb
from ringbatch.protocol import messages
from ringbatch.protocol.replies import MAX_REPLY_BYTES, WINDOW_BYTES
from tests.support import video
from tests.support.helpers import PATIENCE, run, wait_until
from tests.support.relay import Relay


def counts(rig):
    status = rig.status()
    return status["replies"], status["replies_dropped"]


def test_each_row_goes_to_the_producer_of_its_frame(make_served, device):
    rig = make_served("int64[]")
    for number in range(6):
        rig.push(number, source="ab"[number % 2], stamp=100 + number)
    batch = rig.consumer(6).get(PATIENCE)
    batch.reply(batch.tensor * 2)
    batch.reply(
        {"half": (batch.tensor / 2).bfloat16().requires_grad_(), "boxes": [np.ones((n, 4), "u1") for n in range(6)]}
    )
    batch.reply([None] * 5 + [{"on": torch.tensor([True], device=device)}])
    for first, source in enumerate("ab"):
        plain, named = ([rig.producer(source).receive(PATIENCE) for _ in range(3)] for _ in range(2))
        numbers = range(first, 6, 2)
        assert [(it.value.tolist(), it.seq, it.stamp) for it in plain] == [(2 * n, n // 2, 100 + n) for n in numbers]
        assert [(float(it.value["half"]), it.value["boxes"].shape) for it in named] == [
            (n / 2, (n, 4)) for n in numbers
        ]
    assert rig.producer("b").receive(PATIENCE).value["on"].tolist() == [True] and counts(rig) == (13, 0)
    with pytest.raises(rb.Timeout):
        rig.producer("a").receive(0)


def test_no_reply_reaches_a_later_life_or_a_namesake(make_served):
    rig = make_served("int64[]")
    consumer = rig.consumer(3)
    with contextlib.ExitStack() as stack:
        producers = [stack.enter_context(rb.Producer(rig.address, "s", source="robot")) for _ in range(3)]
        for number, producer in enumerate(producers):
            producer.push(number, stamp=7, timeout=PATIENCE), producer.flush(PATIENCE)
        producers[0].close()
        wait_until(lambda: len(rig.status()["producers"]) == 2)
        (batch := consumer.get(PATIENCE)).reply(batch.tensor)
        assert [int(producer.receive(PATIENCE).value) for producer in producers[1:]] == [1, 2]
        assert counts(rig) == (2, 1)


def test_a_producer_that_does_not_read_costs_a_bounded_amount_and_holds_nobody_up(make_served):
    rig, large = make_served("int64[]"), np.zeros(MAX_REPLY_BYTES // 2, np.uint8)
    rig.push(0, source="deaf"), rig.push(1, source="other")
    batch = rig.consumer(2).get(PATIENCE)
    for _ in range(20):
        batch.reply([large, large])
        assert rig.producer("other").receive(PATIENCE).value.shape == large.shape
    kept = counts(rig)[0] - 20
    assert 0 < kept <= WINDOW_BYTES // len(large) and counts(rig)[1] == 20 - kept
    rig.push(2, source="deaf")
    assert [rig.producer("deaf").receive(PATIENCE).seq for _ in range(kept)] == [0] * kept
    rig.push(3, source="deaf")
    batch.reply([large, None])
    assert rig.producer("deaf").receive(PATIENCE).seq == 0


def test_one_thread_receives_while_another_pushes_and_close_ends_its_wait(make_served):
    rig = make_served("int64[]", overflow="block", capacity=4)
    producer, consumer = rig.producer(), rig.consumer(4, max_wait=0)

    def model():
        for batch in consumer:
            batch.reply(batch.tensor)

    with ThreadPoolExecutor(2) as pool:
        pool.submit(model)
        values = pool.submit(lambda: [int(producer.receive(PATIENCE).value) for _ in range(300)])
        for number in range(300):
            producer.push(number)
        assert values.result(PATIENCE) == list(range(300))
        waiting = pool.submit(producer.receive)
        producer.close(), consumer.close()
        assert isinstance(waiting.exception(PATIENCE), rb.ClosedError)


def test_replies_follow_a_frame_through_decoding_a_derived_stream_an_observer_and_a_reload(cleanup):
    camera = {"spec": video.SPEC, "convert": video.CONVERT | {"originals": True, "max_bytes": 1 << 16}}
    config = {
        "streams": {
            "cam": camera,
            "small": {"from": "cam", "spec": "uint8[3,8,8]", "convert": {"resize": "crop", "layout": "chw"}},
        }
    }
    server = cleanup.enter_context(rb.Server(config := config | {"device": "cpu"}))
    producer = cleanup.enter_context(rb.Producer("robot", "cam"))
    for number, packet in video.clip("h264", 3):
        producer.push_encoded(packet, "h264", stamp=number, timeout=PATIENCE)
    batch = cleanup.enter_context(rb.Consumer("robot", "small", 3)).get(PATIENCE)
    seen = cleanup.enter_context(rb.Observer("robot", {"cam": rb.At(steps=[0, -1])}, max_age=None)).get(PATIENCE)
    server.reload(config | {"overflow": "block"})
    producer.push(video.picture(0), timeout=PATIENCE), producer.flush(PATIENCE)
    wait_until(lambda: producer.connect(PATIENCE) and producer._link.blocking)
    batch.reply([5, 6, 7]), seen.reply({"speed": torch.ones(2)}, to="cam")
    assert [producer.receive(PATIENCE)[1:] for _ in range(4)] == [(0, 0), (1, 1), (2, 2), (2, 2)]


def test_replies_with_no_way_back_are_counted_and_a_ring_refuses_them(cleanup):
    server = cleanup.enter_context(rb.Server({"streams": {"s": "uint8[1]"}, "device": "cpu", "pull": "*"}))
    with zmq.Context() as context, context.socket(zmq.PUSH) as socket:
        socket.connect(server.pull[0])
        socket.send_multipart([b"s", msgpack.packb({"shape": [1], "dtype": "uint8"}), b"x"])
        (batch := rb.peek("robot", "s", timeout=PATIENCE)).reply([1])
    wait_until(lambda: rb.status("robot")["streams"]["s"]["replies_dropped"] == 1)
    assert "replies dropped" in run("status").stdout.replace("_", " ")
    for rows, cause in (
        ([1, 2], "not 2 rows"),
        (torch.tensor(1), "a row for each"),
        (["go"], "numbers"),
        ([np.zeros(1 << 20)], "bytes"),
    ):
        with pytest.raises(rb.FrameError, match=cause):
            batch.reply(rows)
    server.close()
    batch.reply([1])
    (ring := rb.Ring("int64[]", device="cpu")).push(1)
    with pytest.raises(rb.ConfigError, match="Ring"):
        ring.consumer().get(0).reply([1])


def test_a_reply_is_encrypted_with_the_producers_keys(cleanup, tmp_path):
    for name in "daemon", "robot":
        assert run("keygen", tmp_path / name).returncode == 0
    access = {"key": tmp_path / "daemon.key_secret", "allow": [tmp_path / "robot.key"], "listen": "*"}
    server = cleanup.enter_context(rb.Server({"streams": {"s": "int64[]"}, "device": "cpu", **access}))
    (relay := cleanup.enter_context(Relay(server.listen[0]))).overheard = bytearray()
    own = {"key": tmp_path / "robot.key_secret", "server_key": tmp_path / "daemon.key", "clock": "daemon"}
    producer, secret = cleanup.enter_context(rb.Producer(relay.endpoint, "s", **own)), b"turn left at the door"
    producer.push(1, timeout=PATIENCE)
    rb.peek("robot", "s", timeout=PATIENCE).reply([np.frombuffer(secret, np.uint8)])
    assert producer.receive(PATIENCE).value.tobytes() == secret and secret not in relay.overheard


def test_a_daemon_of_the_last_release_is_named(cleanup, monkeypatch):
    monkeypatch.setattr("ringbatch.ingest.queue.__version__", messages.UNNAMED_VERSION)
    server = cleanup.enter_context(rb.Server({"streams": {"s": "int64[]"}, "device": "cpu", "listen": "*"}))
    with rb.Producer(server.listen[0], "s", clock="daemon") as producer:
        for call in producer.connect, producer.receive:
            with pytest.raises(rb.ConfigError, match=f"0.1.0, and this producer of {rb.__version__}"):
                call(PATIENCE)
