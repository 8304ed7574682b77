"""What is over a limit is refused by a daemon that has little memory to spare, and the next frame gets through."""

import contextlib
import functools
import resource
import socket

import msgpack
import psutil
import pytest
import zmq

import ringbatch as rb
from ringbatch.frames.chunk import Chunk, Label
from ringbatch.ingest import seq_tracker as tally
from ringbatch.protocol.address import shortened, socket_path
from tests.support import roles
from tests.support.helpers import PATIENCE, wait_until

HEADER = {"shape": [], "dtype": "uint8"}
LIES = b"\xdd\x00\x1f\x00\x00" * 1000  # Lists in lists, each claiming two million items.


def nested(depth):
    return functools.reduce(lambda inner, _: {"k": inner}, range(depth), 1)


def packed(**keys):
    return msgpack.packb(HEADER | keys)


@pytest.fixture
def capped(spawn, cleanup, tmp_path_factory):
    endpoint = f"ipc://{tmp_path_factory.mktemp('z')}/pull"
    daemon = spawn(roles.serve, {"streams": {"s": "uint8[]"}, "device": "cpu", "pull": endpoint})
    daemon.hear()
    process = psutil.Process(daemon.process.pid)
    process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + (100 << 20),) * 2)
    push = cleanup.enter_context(cleanup.enter_context(zmq.Context()).socket(zmq.PUSH))
    push.linger = 0
    push.connect(endpoint)
    return push


def stream():
    return rb.status("robot")["streams"]["s"]


def test_messages(capped):
    over = [
        ([packed(pad=bytes(3 << 20)), b"x"], "a header can be up to"),
        ([LIES.ljust(2 << 20, b"\0"), b"x"], "one msgpack map"),
        ([packed(pad=[{}] * 2_000_000), b"x"], "one msgpack map"),
        ([packed(meta={"k": bytes(70_000)}), b"x"], "meta must pack to at most"),
        ([packed(meta=nested(33)), b"x"], "nested 32 deep"),
        ([packed(source="s" * 257), b"x"], "at most 256 characters"),
        ([packed(session="s" * 257), b"x"], "at most 256 characters"),
        ([packed(shape=[1_000_001]), bytes(1_000_001)], "over the limit of 1000000"),
        ([packed(), *[b""] * 100_000], "payloads"),
        ([packed(stamps=["x" * 100_000] + [1] * 100_000), b"x"], "stamps must be whole"),
    ]
    for count, (parts, cause) in enumerate(over, 1):
        capped.send_multipart([b"s", *parts])
        capped.send_multipart([b"s", packed(meta=nested(32)), b"x"])
        wait_until(lambda count=count: stream()["frames"] == count)
        status = rb.status("robot")
        assert status["refused"] + stream()["refused"] == count and cause in stream()["last_refusal"]


@pytest.mark.parametrize("start", [LIES, b"\xdc\x10\x00"], ids=["false lengths", "no end"])
def test_control_messages(capped, start):
    with socket.socket(socket.AF_UNIX) as peer, shortened(socket_path("robot")) as path:
        peer.settimeout(PATIENCE)
        peer.connect(path)
        with pytest.raises(ConnectionError):
            peer.sendall(start)
            for _ in range(4000):
                peer.sendall(msgpack.packb(bytes(1 << 20)))
    capped.send_multipart([b"s", packed(), b"x"])
    wait_until(lambda: stream()["frames"])


def test_sources_past_the_limit_are_forgotten_but_their_totals_are_not():
    counter = tally.SeqTracker()
    for number in range(2 * tally.MAX_SESSIONS):
        for seq in (0, 2):
            counter.fresh(Chunk(1, [], (), Label(str(number), seq, 0)), counter.session(str(number), None, seq))
    assert (len(counter.sources), counter.gaps) == (tally.MAX_SOURCES, 2 * tally.MAX_SESSIONS)


def test_gaps_and_duplicates_are_counted_for_each_source_and_session(capped):
    sent = [("a", "one", 5), ("b", None, 0), ("a", "one", 8), ("a", "one", 8), ("a", "two", 100), ("b", None, 4)]
    for source, session, seq in [*sent, ("b", None, 0), ("b", None, None)]:
        capped.send_multipart([b"s", packed(source=source, session=session, seq=seq), b"x"])
    wait_until(lambda: stream()["frames"] == 7)
    counts = {row["source"]: (row["frames"], row["gaps"], row["duplicates"]) for row in stream()["sources"]}
    assert counts == {"a": (3, 2, 1), "b": (4, 3, 0)}
    with contextlib.closing(rb.Consumer("robot", "s", 7)) as consumer:
        assert consumer.get(PATIENCE).seqs.tolist() == [5, 0, 8, 100, 4, 0, 1]
