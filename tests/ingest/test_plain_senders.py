import logging
import pickle

import msgpack
import numpy as np
import psutil
import pytest
import zmq

import ringbatch as rb
from tests.support import roles
from tests.support.helpers import PATIENCE, numbered, numbers, wait_until

HEADER = {"shape": [3, 5, 7], "dtype": "int32"}


def message(start, stop=None, stream=b"s", **keys):
    frames = numbered(start, stop or start + 1).numpy()
    return [stream, msgpack.packb({**HEADER, **({"shape": frames.shape} if stop else {}), **keys}), frames.tobytes()]


@pytest.fixture
def connect(cleanup):
    context = zmq.Context()
    cleanup.callback(context.destroy, 0)

    def connect(endpoint):
        socket = context.socket(zmq.PUSH)
        socket.sndhwm, socket.linger = 4, 0
        socket.connect(endpoint)
        return cleanup.enter_context(socket)

    return connect


@pytest.fixture
def send(device, cleanup, connect):
    server = cleanup.enter_context(rb.Server({"streams": {"s": "int32[3,5,7]"}, "device": device, "pull": "*"}))
    assert server.pull[0].startswith("tcp://127.0.0.1:")
    return connect(server.pull[0]).send_multipart


def test_frames_and_chunks_arrive_with_their_labels(send):
    send(message(0, unknown_key=1, v=1, session="a"))
    send(message(1, 3, source="front", seq=40, stamps=[7, 8], meta={"gain": 2}))
    send(message(3, source="front", stamp=9))
    with rb.Consumer("robot", "s", 4) as consumer:
        batch = consumer.get(PATIENCE)
    assert numbers(batch.tensor) == [0, 1, 2, 3] and batch.sources == ["", "front", "front", "front"]
    assert batch.seqs.tolist() == [0, 40, 41, 42] and batch.stamps[1:].tolist() == [7, 8, 9]
    assert batch.meta == [{}, {"gain": 2}, {"gain": 2}, {}]


BROKEN = [
    (message(0, shape=[5, 7, 3]), "takes int32[3,5,7], but was sent int32[5,7,3]. That looks like HWC"),
    (message(0, dtype="float32"), "was sent float32[3,5,7]"),
    (message(0, dtype="object"), 'the dtype "object"'),
    (message(0, dtype=["int32"]), "the dtype ['int32']"),
    (message(0, shape=[3, -5, -7]), "not a list of sizes"),
    (message(0, shape=None), "the shape None"),
    ([*message(0)[:2], b"short"], "5 bytes as int32[3,5,7], which is 420 bytes"),
    ([*message(0, shape=[2**63, 2**63, 0])[:2], b""], "over the limit"),
    (message(0)[:2], "0 payloads"),
    ([*message(0), *[b""] * 200], "payloads"),
    (message(0, v=2), "v 2"),
    (message(0, seq=-1), "seq must"),
    (message(0, stamp=2**63), "stamp must"),
    (message(0, source=5), "source must"),
    (message(0, meta=[1]), "meta must"),
    (message(0, 2, stamps=[1]), "2 frames with 1 stamps"),
    (message(0, fields=[]), "describes 0"),
    (message(0, fields=[{"name": []}]), "the fields"),
    ([b"s", b"\xc1", b""], "one msgpack map"),
    ([b"s", b"\x91" * 5000, b""], "one msgpack map"),
    ([b"s", pickle.dumps(HEADER), b""], "one msgpack map"),
    (message(0, stream=b"\x1b[2Jlidar"), r'no stream "\x1b[2Jlidar" here, only "s"'),
    ([b"s"], "three parts"),
]


def test_broken_messages_are_counted_explained_and_harm_no_others(send, caplog):
    def refusals():
        status = rb.status("robot")
        return [(part["refused"], part["last_refusal"]) for part in (status, status["streams"]["s"])]

    for index, (broken, cause) in enumerate(BROKEN):
        before = refusals()
        send(broken)
        send(message(index))
        wait_until(lambda index=index: rb.status("robot")["streams"]["s"]["frames"] == index + 1)
        (changed,) = [now for now, then in zip(refusals(), before, strict=True) if now != then]
        assert cause in changed[1]
    assert sum(count for count, _ in refusals()) == len(BROKEN)
    assert 0 < sum(record.levelno == logging.WARNING for record in caplog.records) < len(BROKEN) / 2
    with rb.Consumer("robot", "s", len(BROKEN)) as consumer:
        assert numbers(consumer.get(PATIENCE).tensor) == list(range(len(BROKEN)))


def test_a_sender_that_runs_ahead_is_made_to_wait_and_the_daemons_memory_stays_flat(spawn, connect, tmp_path_factory):
    endpoint = f"ipc://{tmp_path_factory.mktemp('z')}/pull"
    stream = {"spec": "uint8[4000000]", "capacity": 4, "overflow": "block", "device": "cpu", "pull": endpoint}
    daemon = spawn(roles.serve, {"streams": {"s": stream}})
    daemon.hear()
    process, socket, sent = psutil.Process(daemon.process.pid), connect(endpoint), 0
    before = process.memory_info().rss
    while socket.poll(500, zmq.POLLOUT) and sent < 100:
        socket.send_multipart(
            [b"s", msgpack.packb({"shape": [4000000], "dtype": "uint8"}), np.full(4000000, sent, "u1")]
        )
        sent += 1
    assert sent < 30 and process.memory_info().rss - before < 60e6
    with rb.Consumer("robot", "s") as consumer:
        assert [consumer.get(PATIENCE).tensor[0, -1].item() for _ in range(sent)] == list(range(sent))


def test_a_shared_endpoint_with_a_blocking_stream_is_warned_of(caplog):
    rb.Server(
        {"streams": {"a": "uint8[1]", "b": "uint8[1]"}, "overflow": "block", "pull": "*", "device": "cpu"}
    ).close()
    assert "will stall the others" in caplog.text
