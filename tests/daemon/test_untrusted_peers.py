"""Peers on the Unix socket that don't keep to the protocol."""

import msgpack
import pytest

import ringbatch as rb
from tests.support.helpers import PATIENCE, wait_until
from tests.support.raw_peers import PRODUCE, connected, note, write_notes

CONSUME = {"protocol": 3, "op": "consume", "stream": "s", "options": {}}
CONVERSATIONS = [
    [b"GET / HTTP/1.1\r\n\r\n"],
    [{**PRODUCE, "lane": 99}],
    [{**PRODUCE, "stream": ["s"]}],
    [{**PRODUCE, "source": None}],
    [{**CONSUME, "options": {"batch_size": "1"}}],
    [{**CONSUME, "options": {"colour": 1}}],
    [CONSUME, "soon"],
    [CONSUME, ["ask", float("nan")]],
    [PRODUCE, 5],
    [PRODUCE, {"a": 1}],
]
NOTES = [
    note(),
    note(9, lengths=[[1] * 9]),
    note(lengths=[[11]]),
    note(lengths=[[-1]]),
    note(2, lengths=[[1]]),
    note(lengths=[]),
    note(lengths=[[1]], stamps=b"123"),
    note(lengths=[[1]], meta=b"\xc1"),
    note(lengths=[[1]], meta="meta"),
    note(lengths=[[1]], seq=-1),
    note(lengths=[[1]], flags=2),
    note(lengths=[[1]])[:-1],
    note()[:20],
]


def test_a_peer_that_lies_is_dropped_and_the_rest_go_on():
    config = {"streams": {"s": "int64[<=10]"}, "capacity": 8, "device": "cpu"}
    with rb.Server(config), rb.Producer("robot", "s") as producer, rb.Consumer("robot", "s") as consumer:
        for index, conversation in enumerate([*CONVERSATIONS, *NOTES]):
            with connected("robot") as liar:
                if isinstance(conversation, bytes):
                    write_notes(liar, PRODUCE, conversation)
                for message in conversation if isinstance(conversation, list) else ():
                    liar.sendall(message if isinstance(message, bytes) else msgpack.packb(message))
                    liar.recv(9999)
                if isinstance(conversation, bytes):
                    assert msgpack.unpackb(liar.recv(9999))["error"] == "FrameError"
                assert not liar.recv(9999), conversation
            producer.push([index])
            assert consumer.get(PATIENCE).tensor.values.tolist() == [index]
        status = rb.status("robot")
        assert status["refused"] + status["streams"]["s"]["refused"] == len(CONVERSATIONS) + len(NOTES)
        assert "unforeseen" not in str(status)
        wait_until(lambda: len(rb.status("robot")["streams"]["s"]["producers"]) == 1)


@pytest.mark.parametrize("op", ["status", "consume", "produce"])
def test_a_peer_of_the_first_release_is_told_both_versions(op):
    with rb.Server({"streams": {"s": "uint8[1]"}, "device": "cpu"}), connected("robot") as old:
        old.sendall(msgpack.packb({"protocol": 1, "op": op, "stream": "s"}))
        reply = msgpack.unpackb(old.recv(9999))
    assert (
        reply["error"] == "ConfigError"
        and f"{rb.__version__}, speaks protocol 3, not 1, as ringbatch 0.1.0" in reply["message"]
    )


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
