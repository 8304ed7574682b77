"""What goes wrong with one frame, one stream or one peer stays there, and is counted."""

import resource
import socket
import time

import msgpack
import numpy as np
import psutil
import pytest
import zmq
from PIL import Image

import ringbatch as rb
from ringbatch.frames.check import FrameCheck
from ringbatch.frames.spec import Spec
from ringbatch.ingest import formats
from ringbatch.ring.memory.store import Store
from tests.support import roles
from tests.support.helpers import PATIENCE, numbered, numbers, wait_until
from tests.support.rig import Rig


def stream(name="s"):
    return rb.status("robot")["streams"][name]


@pytest.fixture
def zmq_socket(cleanup):
    context = zmq.Context()
    cleanup.callback(context.destroy, 0)
    return context.socket


@pytest.mark.parametrize("transport", ["embedded", "lane", "zmq"])
def test_a_copy_that_fails_costs_its_own_frame(cleanup, monkeypatch, transport):
    rig = Rig(cleanup, transport, "cpu", "int32[3,5,7]", overflow="block")
    rig.push(numbered(0, 1))
    with monkeypatch.context() as patch, pytest.raises(MemoryError if rig.embedded else rb.ResourceError):
        patch.setattr(Store, "write", lambda *_: bytearray(1 << 60))
        rig.push(numbered(1, 2))
    rig.push(numbered(2, 3))
    batch = rig.consumer(2).get(PATIENCE)
    assert numbers(batch.tensor) == [0, 2] and batch.is_view
    if not rig.embedded:
        assert (batch.seqs.tolist(), rig.producer().dropped, rig.status()["gaps"]) == ([0, 2], 1, 1)
        assert "MemoryError" in rig.status()["last_refusal"]


@pytest.mark.parametrize("bind", [{"pull": "*"}, {"inputs": [{"socket": "pull", "bind": "*"}]}])
def test_an_unforeseen_error_costs_its_own_message(zmq_socket, monkeypatch, bind):
    monkeypatch.setattr("ringbatch.frames.labels.seq", lambda seq: 1 // seq)
    with rb.Server({"streams": {"s": "uint8[]"}, "device": "cpu", **bind}) as server:
        (push := zmq_socket(zmq.PUSH)).connect((server.pull + server.inputs)[0])
        for seq in (0, 1):
            push.send_multipart([b"s", msgpack.packb({"shape": [], "dtype": "uint8", "seq": seq}), b"x"])
        wait_until(lambda: stream()["frames"] == 1)
        assert "ZeroDivisionError" in str(rb.status("robot"))


def test_seqs_that_jump_to_and_fro_leave_the_status_readable(zmq_socket):
    with rb.Server({"streams": {"s": "uint8[]"}, "device": "cpu", "pull": "*"}) as server:
        (push := zmq_socket(zmq.PUSH)).connect(server.pull[0])
        for seq in [0, 1 << 62] * 6:
            push.send_multipart([b"s", msgpack.packb({"shape": [], "dtype": "uint8", "seq": seq}), b"x"])
        wait_until(lambda: stream()["frames"] == 12)
        assert stream()["gaps"] == 2**63 - 1


def test_a_full_stream_starves_no_other_on_its_subscriber_and_counts_its_own_loss(zmq_socket, caplog):
    streams = {"full": {"spec": "uint8[4]", "overflow": "block"}, "live": "uint8[4]"}
    config = {"device": "cpu", "capacity": 4, "streams": streams}
    given = {"bind": "*", "format": "raw", "streams": list(streams)}
    with rb.Server(config | {"inputs": [given]}) as server:
        (publisher := zmq_socket(zmq.XPUB)).connect(server.inputs[0])
        publisher.recv()
        for count in range(100, 600, 100):
            for _ in range(100):
                publisher.send(bytes(4))
            wait_until(lambda count=count: stream("live")["frames"] == count)
        wait_until(lambda: stream("full")["gaps"] + stream("full")["sources"][0]["frames"] == 500)
        assert stream("full")["gaps"] > 200 and "will stall" not in caplog.text
        server.reload(config | {"inputs": [given | {"socket": "rep"}]})
        assert "will stall the others" in caplog.text


@pytest.mark.parametrize(("kind", "curve"), [(zmq.PUSH, False), (zmq.PUB, True)], ids=["wrong socket", "needs a key"])
def test_an_input_whose_handshake_fails_backs_off_and_says_why(zmq_socket, kind, curve):
    peer = zmq_socket(kind)
    if curve:
        peer.curve_secretkey, peer.curve_server = zmq.curve_keypair()[1], True
    given = {"connect": peer.bind_to_random_port("tcp://127.0.0.1"), "format": "raw"}
    with rb.Server({"streams": {"s": "uint8[4]"}, "device": "cpu", "inputs": [given]}):
        wait_until(lambda: peer.poll(0) or stream()["refused"] >= 3)
        assert rb.status("robot")["uptime"] > 0.6
        assert "Is it a PUB socket, and does it need key and server_key?" in stream()["last_refusal"]


def test_binding_ipc_takes_neither_a_file_nor_a_running_daemons_socket(tmp_path_factory):
    path = tmp_path_factory.mktemp("z") / "x"
    config = {"streams": {"s": "uint8[]"}, "device": "cpu", "listen": f"ipc://{path}"}
    path.write_text("data")
    with pytest.raises(rb.ResourceError, match="not a socket"):
        rb.Server(config)
    assert path.read_text() == "data"
    path.unlink()
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(path))
    with rb.Server(config), pytest.raises(rb.ResourceError, match="already in use"):
        rb.Server(config | {"name": "other"})


def test_input_that_would_swell_is_refused_under_a_memory_cap(spawn, zmq_socket, tmp_path):
    inputs = [{"socket": "pull", "bind": "*", "format": kind} for kind in ("msgpack-numpy", "image")]
    (daemon := spawn(roles.serve, {"streams": {"s": "uint8[4,4,3]"}, "device": "cpu", "inputs": inputs})).hear()
    process = psutil.Process(daemon.process.pid)
    process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + (150 << 20),) * 2)
    Image.new("1", (8000, 8000)).save(tmp_path / "large.png")
    payloads = [
        (0, b"\xdd" + (30_000_000).to_bytes(4, "big") + b"\x80" * 30_000_000, "one array packed by"),
        (0, b"\x99" + (b"\x99" + (b"\x99" + b"\x90" * 9) * 9) * 9, "one array packed by"),
        (1, (tmp_path / "large.png").read_bytes(), "8000x8000 pixels"),
    ]
    for count, (index, payload, cause) in enumerate(payloads, 1):
        (push := zmq_socket(zmq.PUSH)).connect(rb.status("robot")["inputs"][index])
        push.send(payload)
        wait_until(lambda count=count: stream()["refused"] == count)
        assert cause in stream()["last_refusal"]


def test_a_daemon_out_of_descriptors_says_so_rests_and_recovers(spawn, cleanup):
    daemon = spawn(roles.serve, {"streams": {"s": "uint8[]"}, "device": "cpu", "listen": "*"})
    port, process = int(daemon.hear()[0].rpartition(":")[2]), psutil.Process(daemon.process.pid)
    process.rlimit(resource.RLIMIT_NOFILE, (process.num_fds() + 30,) * 2)
    peers = [cleanup.enter_context(socket.create_connection(("127.0.0.1", port))) for _ in range(60)]
    # A call of `status` among these would leave a low descriptor free. So it first waits for the last to be refused.
    peers[-1].settimeout(PATIENCE)
    while peers[-1].recv(64):
        pass
    wait_until(lambda: rb.status("robot")["refused"] >= 30)
    with pytest.raises(rb.ResourceError, match="too many open files"):
        rb.Consumer("robot", "s")

    def rests():
        before = sum(process.cpu_times()[:2])
        time.sleep(0.2)
        return sum(process.cpu_times()[:2]) == before

    wait_until(rests, 3)
    for peer in peers:
        peer.close()
    wait_until(lambda: process.num_fds() + 25 < process.rlimit(resource.RLIMIT_NOFILE)[0])
    rb.Consumer("robot", "s").close()


def connect_with_few_descriptors(pipe):
    outcomes, used = [], psutil.Process().num_fds()
    for spare in range(12):
        for connect in (lambda: rb.Consumer("robot", "s").fileno(), lambda: rb.Producer("robot", "s").connect(5)):
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (used + spare - 1, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
            )
            try:
                outcomes.append(connect() and "connected")
            except rb.ResourceError as error:
                outcomes.append("too many open files" in str(error) or str(error))
    pipe.send(outcomes)


def test_a_client_out_of_descriptors_says_so(spawn):
    with rb.Server({"streams": {"s": "uint8[]"}, "device": "cpu"}):
        assert set(spawn(connect_with_few_descriptors).hear()) == {True, "connected"}


@pytest.mark.cuda
def test_the_loop_sleeps_while_an_upload_is_in_flight(driver, cleanup, monkeypatch):
    rig = Rig(cleanup, "lane", "cuda", "int64[]")
    producer, loop, turns, queued = rig.producer(), rig.server._service.loop, [], driver.copies_queued
    monkeypatch.setattr(loop, "turn", lambda turn=loop.turn: turns.append(turn()))
    driver.copies_stalled = 1
    try:
        producer.push(np.int64(1))
        wait_until(lambda: driver.copies_queued > queued)
        with pytest.raises(rb.Timeout):
            producer.flush(0.2)
    finally:
        driver.copies_stalled = 0
    assert len(turns) < 10


def test_a_billion_empty_frames_in_one_short_message_are_refused():
    parts = [memoryview(b'{"dtype": "u1", "shape": [1000000000, 0]}'), memoryview(b"")]
    check = FrameCheck("s", Spec.parse("uint8[<=10]"))
    decoded = formats.FORMATS["send_array"].decode(parts, formats.Wanted(None, [check]))
    with pytest.raises(rb.FrameError, match="1000000000 frames, over the limit of 100000"):
        formats.chunk_of(decoded, "", check)
