"""Peers on the Unix socket that don't keep to the protocol."""

import socket

import msgpack
import pytest

import ringbatch as rb
from ringbatch.protocol.address import shortened, socket_path
from tests.support.helpers import PATIENCE, wait_until

PRODUCE = {"protocol": 1, "op": "produce", "stream": "s", "source": "liar", "session": "a", "seq": 0}
CONSUME = {"protocol": 1, "op": "consume", "stream": "s", "options": {}}
CONVERSATIONS = [
    [b"GET / HTTP/1.1\r\n\r\n"],
    [{**PRODUCE, "protocol": 99}],
    [{**PRODUCE, "stream": ["s"]}],
    [{**PRODUCE, "source": None}],
    [{**CONSUME, "options": {"batch_size": "1"}}],
    [{**CONSUME, "options": {"colour": 1}}],
    [CONSUME, "soon"],
    [CONSUME, float("nan")],
    [PRODUCE, 5],
    [PRODUCE, {"a": 1}],
    [PRODUCE, [0, 1, None, [[]]]],
    [PRODUCE, [9, 1, None, [[1] * 9]]],
    [PRODUCE, [1, 1, None, [[11]]]],
    [PRODUCE, [1, 1, None, [[-1]]]],
    [PRODUCE, [2, 1, None, [[1]]]],
    [PRODUCE, [1, 1, None, []]],
    [PRODUCE, [1, b"123", None, [[1]]]],
    [PRODUCE, [1, 2**63, None, [[1]]]],
    [PRODUCE, [1, 1, b"\xc1", [[1]]]],
    [PRODUCE, [1, 1, "meta", [[1]]]],
]


def test_a_peer_that_lies_is_dropped_and_the_rest_go_on():
    config = {"streams": {"s": "int64[<=10]"}, "capacity": 8, "device": "cpu"}
    with rb.Server(config), rb.Producer("robot", "s") as producer, rb.Consumer("robot", "s") as consumer:
        for index, conversation in enumerate(CONVERSATIONS):
            with socket.socket(socket.AF_UNIX) as liar, shortened(socket_path("robot")) as path:
                liar.settimeout(PATIENCE)
                liar.connect(path)
                for message in conversation:
                    liar.sendall(message if isinstance(message, bytes) else msgpack.packb(message))
                    reply = liar.recv(9999)
                assert not reply or not liar.recv(9999), conversation
            producer.push([index])
            assert consumer.get(PATIENCE).tensor.values.tolist() == [index]
        status = rb.status("robot")
        assert status["refused"] + status["streams"]["s"]["refused"] == len(CONVERSATIONS)
        wait_until(lambda: len(rb.status("robot")["streams"]["s"]["producers"]) == 1)


def test_a_second_daemon_of_the_same_name_or_address_is_refused():
    config = {"streams": {"s": "uint8[1]"}, "device": "cpu", "listen": "*"}
    with rb.Server(config) as server:
        with pytest.raises(rb.ResourceError, match="already running"):
            rb.Server(config)
        with pytest.raises(rb.ResourceError, match="Address already in use"):
            rb.Server({**config, "name": "other", "listen": server.listen})
        assert rb.status("robot")["listen"] == server.listen
    rb.Server(config).close()


def test_the_socket_is_private_and_its_folder_may_be_deep(monkeypatch, tmp_path):
    folder = tmp_path / ("deep" * 40)
    monkeypatch.setenv("RINGBATCH_DIR", str(folder))
    with rb.Server({"streams": {"s": "uint8[1]"}, "device": "cpu"}):
        assert rb.status("robot")["name"] == "robot"
        assert not (folder.stat().st_mode | (folder / "robot.sock").stat().st_mode) & 0o077
    assert not (folder / "robot.sock").exists()
