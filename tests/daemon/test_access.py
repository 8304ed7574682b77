"""Keys on the network, and users on the host."""

import contextlib
import os
import socket
import stat
import tempfile
from pathlib import Path

import msgpack
import pytest
import zmq

import ringbatch as rb
from ringbatch.daemon import unix_listener
from ringbatch.daemon.config import Config
from ringbatch.ingest import zmq_auth
from ringbatch.protocol import keys
from tests.support.helpers import PATIENCE, run, wait_until
from tests.support.relay import Relay

BASE = {"streams": {"s": "uint8[16]"}, "device": "cpu"}
SECRET = list(b"a secret picture")
MESSAGE = [b"s", msgpack.packb({"shape": [16], "dtype": "uint8"}), bytes(SECRET)]


@pytest.fixture
def keyed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("robot", "allowed/cam", "stranger"):
        keys.generate(Path(name))
    return {**BASE, "key": "robot.key_secret", "allow": "allowed"}


@pytest.fixture
def zmq_socket(cleanup):
    context = zmq.Context()
    cleanup.callback(context.destroy, 0)

    def make(kind, key=None):
        made = cleanup.enter_context(context.socket(kind))
        made.linger = 0
        if key:
            keys.present(made, *keys.client(f"{key}.key_secret", "robot.key"))
        return made

    return make


def frames():
    return rb.status("robot")["streams"]["s"]["frames"]


@pytest.mark.parametrize(
    "endpoint", ["tcp://*:5555", "0.0.0.0:5555", "[::]:5555", "eth0:5555", "127.0.0.1.example:1", "ipc://@x"]
)
@pytest.mark.parametrize("place", ["listen", "pull", "stream", "input"])
def test_binding_beyond_loopback_needs_a_key_or_insecure(keyed, endpoint, place):
    bind = {
        "stream": {"streams": {"s": {"spec": "uint8[1]", "pull": endpoint}}},
        "input": {"inputs": [{"bind": endpoint}]},
    }.get(place, {place: endpoint})
    with pytest.raises(rb.ConfigError, match=r"beyond loopback.*keygen.*--insecure"):
        Config.load(BASE | bind)
    assert Config.load(keyed | bind).access.key and Config.load(BASE | bind, {"insecure": True}).access.insecure


def test_no_key_opens_the_metrics_to_the_network(keyed):
    with pytest.raises(rb.ConfigError, match="--insecure"):
        Config.load(keyed | {"metrics": "0.0.0.0:9100"})


def test_an_allowed_producer_gets_through_and_nothing_is_in_the_clear(keyed):
    with rb.Server(keyed | {"listen": "*"}) as server, Relay(server.listen[0]) as relay:
        relay.overheard = bytearray()
        with rb.Producer(relay.endpoint, "s", key="allowed/cam.key_secret", server_key="robot.key") as producer:
            producer.push(SECRET)
        assert rb.peek("robot", "s").tensor.tolist() == [SECRET]
        assert b"CURVE" in relay.overheard and bytes(SECRET) not in relay.overheard


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        (
            {"key": "stranger.key_secret", "server_key": "robot.key"},
            rb.ConfigError,
            "doesn't allow this producer's key",
        ),
        ({"key": "allowed/cam.key_secret", "server_key": "stranger.key"}, rb.Timeout, "is server_key its key"),
        ({}, rb.Timeout, "give key and server_key"),
    ],
)
def test_other_producers_are_told_why_not(keyed, options, error, cause):
    with rb.Server(keyed | {"listen": "*"}) as server, rb.Producer(server.listen[0], "s", **options) as producer:

        def complaint():
            with pytest.raises(rb.Error) as caught:
                producer.connect(0.2)
            return caught.type is error and cause in str(caught.value)

        wait_until(complaint)
        wait_until(lambda: rb.status("robot")["refused"])
        assert not rb.status("robot")["streams"]["s"]["producers"]


@pytest.mark.parametrize("bind", [{"pull": "*"}, {"inputs": [{"socket": "pull", "bind": "*"}]}])
def test_every_bound_socket_takes_only_allowed_keys(keyed, zmq_socket, bind):
    with rb.Server(keyed | bind) as server:
        for key in (None, "stranger", "allowed/cam"):
            push = zmq_socket(zmq.PUSH, key)
            with push.get_monitor_socket(zmq.EVENT_DISCONNECTED) as cut_off:
                push.connect((server.pull + server.inputs)[0])
                with contextlib.suppress(zmq.Again):
                    push.send_multipart(MESSAGE, zmq.NOBLOCK)
                wait_until(frames if key == "allowed/cam" else lambda: cut_off.poll(0))
                push.disable_monitor()
        assert keys.public(Path("stranger.key")).decode() in rb.status("robot")["last_refusal"]
        assert frames() == 1


def test_an_input_can_connect_to_a_publisher_with_a_key(keyed, zmq_socket):
    push = zmq_socket(zmq.PUSH)
    push.curve_secretkey, push.curve_server = keys.secret(Path("stranger.key_secret")).secret, True
    port = push.bind_to_random_port("tcp://127.0.0.1")
    with rb.Server(
        BASE
        | {"inputs": [{"socket": "pull", "connect": port, "key": "robot.key_secret", "server_key": "stranger.key"}]}
    ):
        push.send_multipart(MESSAGE)
        wait_until(frames)


def test_keygen_keeps_the_secret_private_and_overwrites_nothing(tmp_path, serve):
    for name in ("robot", "cam"):
        assert run("keygen", tmp_path / name).returncode == 0
    secret = tmp_path / "robot.key_secret"
    before, again = secret.read_text(), run("keygen", tmp_path / "robot")
    assert again.returncode == 1 and "exists already" in again.stderr and secret.read_text() == before
    assert stat.S_IMODE(secret.stat().st_mode) == 0o600
    (tmp_path / "robot.toml").write_text('key = "robot.key_secret"\nallow = ["cam.key"]\nstreams.s = "uint8[16]"')
    endpoint = serve(str(tmp_path / "robot.toml"), "--listen", "*").banner[1].split()[1]
    with rb.Producer(endpoint, "s", key=tmp_path / "cam.key_secret", server_key=tmp_path / "robot.key") as producer:
        assert str(producer.connect(PATIENCE)) == "uint8[16]"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"key": "robot.key"}, "only a public key"),
        ({"key": "absent"}, "No such file"),
        ({"key": __file__}, "not a key file"),
        ({"allow": []}, "go together"),
        ({"allow": "."} | {"key": 5}, "path of a file"),
        ({"insecure": "perhaps"}, '"true" or "false"'),
        ({"unix_group": "no such group"}, "no such group"),
    ],
)
def test_a_mistake_in_the_settings_is_named(keyed, change, cause):
    with pytest.raises(rb.ConfigError, match=cause):
        Config.load(keyed | change)


def ask_as(pipe, folder, uid, groups):
    ask = rb.status
    os.environ["RINGBATCH_DIR"] = folder
    os.setgroups(groups)
    os.setgid(uid)
    os.setuid(uid)
    try:
        pipe.send(ask("robot")["name"])
    except rb.Error as error:
        pipe.send(str(error))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")
def test_local_peers_must_be_the_same_user_or_in_the_group(spawn, monkeypatch, cleanup):
    parent = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
    parent.chmod(0o755)
    folder = parent / "sockets"
    monkeypatch.setenv("RINGBATCH_DIR", str(folder))
    with rb.Server(BASE | {"unix_group": 54321, "pull": f"ipc://{parent}/pull"}):
        assert stat.S_IMODE((parent / "pull").stat().st_mode) == 0o660 and (parent / "pull").stat().st_gid == 54321
        assert spawn(ask_as, str(folder), 60001, [54321]).hear() == "robot"
        assert "Permission denied. Run as its user" in spawn(ask_as, str(folder), 60001, [7]).hear()
        for path in (folder, folder / "robot.sock"):
            path.chmod(0o777)
        assert "neither the daemon's user nor" in spawn(ask_as, str(folder), 60001, [7]).hear()


def test_an_endpoint_takes_a_limited_number_of_connections_at_once(monkeypatch, zmq_socket):
    monkeypatch.setattr(zmq_auth, "MAX_CONNECTIONS", 1)
    with rb.Server(BASE | {"listen": "*"}) as server:
        first = rb.Producer(server.listen[0], "s")
        first.connect(PATIENCE)
        with rb.Producer(server.listen[0], "s") as second:
            wait_until(lambda: "over the limit of 1" in (rb.status("robot")["last_refusal"] or ""))
            first.push(SECRET)
            first.close()
            second.connect(PATIENCE)
        assert frames() == 1


def test_local_connections_are_limited_and_silent_ones_are_dropped(monkeypatch, socket_folder, cleanup):
    monkeypatch.setattr(unix_listener, "MAX_CONNECTIONS", 3)
    monkeypatch.setattr(unix_listener, "_GREETING", 1.0)
    monkeypatch.chdir(socket_folder.parent)
    with rb.Server(BASE):
        callers = [cleanup.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(4)]
        for caller in callers:
            caller.connect("sockets/robot.sock")
        assert b"which is the limit" in callers[3].recv(999) and not any(caller.recv(1) for caller in callers[:3])
        assert frames() == 0


@pytest.mark.parametrize("bind", [{"listen": "*"}, {"pull": "*"}, {"inputs": [{"socket": "pull", "bind": "*"}]}])
def test_a_key_that_is_removed_stops_working_for_a_sender_that_is_connected(keyed, zmq_socket, cleanup, bind):
    keys.generate(Path("allowed/old"))
    Path("allowed/._old.key").write_bytes(b"\0\5\26\7")  # As macOS leaves.
    server = cleanup.enter_context(rb.Server(keyed | bind))

    def sender(key):
        if "listen" in bind:
            producer = rb.Producer(server.listen[0], "s", key=f"{key}.key_secret", server_key="robot.key")
            cleanup.callback(producer.__exit__, Exception)
            return lambda: (producer.push(SECRET, timeout=PATIENCE), producer.flush(PATIENCE))
        (push := zmq_socket(zmq.PUSH, key)).connect((server.pull + server.inputs)[0])
        return lambda: push.send_multipart(MESSAGE)

    kept, removed = sender("allowed/cam"), sender("allowed/old")
    kept(), removed()
    wait_until(lambda: frames() == 2)
    Path("allowed/old.key").unlink()
    server.reload(keyed | bind)
    with pytest.raises(rb.ConfigError, match="this producer's key") if "listen" in bind else contextlib.nullcontext():
        removed()
    wait_until(lambda: rb.status("robot")["refused"])
    kept()
    wait_until(lambda: frames() == 3)
