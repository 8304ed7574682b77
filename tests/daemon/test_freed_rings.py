"""A ring that a reload removes gives its memory back, whatever used it and whenever Python collects garbage."""

import contextlib
import gc
import subprocess
import sys
import weakref

import msgpack
import numpy as np
import psutil
import pytest
import zmq

import ringbatch as rb
from tests.support.helpers import PATIENCE, run, wait_until
from tests.support.video import CONVERT, SPEC, clip, write_clip

BASE = {"device": "cpu", "capacity": 8, "listen": "*", "pull": "*", "streams": {"kept": "uint8[4]"}}
LARGE = np.zeros((96, 160, 3), np.uint8)
RAW, CONVERTED = {"spec": "uint8[96,160,3]"}, {"spec": SPEC, "convert": CONVERT}
FILL_AND_LEAVE = "import ringbatch as rb, numpy; rb.Producer('robot', 's').extend(numpy.zeros((11, 96, 160, 3), 'u1'))"


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(params=["removed", "replaced"])
def change(request):
    def changed(config):
        if request.param == "removed":
            return BASE
        return config | {"streams": {name: its | {"hold": 9} for name, its in config["streams"].items()}}

    return changed


def check_freed(config, change, use):
    """`use` has the daemon at work, and leaves its peers open until after the reload."""
    with rb.Server(config) as server:
        streams = server._service.contents.streams
        rings = [weakref.ref(served.stream.store.ring[0].mirror.owner) for served in streams.values()]
        with contextlib.ExitStack() as peers:
            consumers = [peers.enter_context(rb.Consumer("robot", name, 1)) for name in config["streams"]]
            use(server, peers)
            for consumer in consumers:
                consumer.get(PATIENCE)
            server.reload(changed := change(config))
            while changed is not BASE and any(ring() for ring in rings):  # New frames take the place of the old.
                for name, its in config["streams"].items():
                    if "from" not in its:
                        with rb.Producer("robot", name) as filler:
                            filler.extend(np.stack([LARGE] * 2), timeout=PATIENCE)
                for consumer in consumers:
                    with contextlib.suppress(rb.Timeout):
                        while True:
                            consumer.get(0.01)
        wait_until(lambda: not any(ring() for ring in rings), PATIENCE / 2)  # Before the timer of a `get` is due.


def mappings(pid=None):
    return sum("memfd" in area.path for area in psutil.Process(pid).memory_maps(grouped=False))


def producer(server, peers, transport):
    made = rb.Producer(server.listen[0] if transport == "zmq" else "robot", "s")
    peers.callback(made.__exit__, Exception)  # Without waiting for a stream that has gone.
    return made


@pytest.mark.parametrize("transport", ["lane", "zmq"])
@pytest.mark.parametrize(
    "streams",
    [
        {"s": RAW},
        {"s": RAW | {"overflow": "block", "consumer_timeout": 60}},
        {"s": RAW | {"history": 5}},
        {"s": CONVERTED},
        {"s": RAW, "derived": CONVERTED | {"from": "s"}},
    ],
    ids=["raw", "block", "history", "converted", "derived"],
)
def test_after_pushed_frames(change, streams, transport):
    def use(server, peers):
        producer(server, peers, transport).extend(np.stack([LARGE] * 3))

    check_freed(BASE | {"streams": streams}, change, use)


@pytest.mark.parametrize("transport", ["lane", "zmq"])
def test_after_pushed_video(change, transport):
    def use(server, peers):
        sender = producer(server, peers, transport)
        for _, packet in clip("h264"):
            sender.push_encoded(packet, "h264")

    check_freed(BASE | {"streams": {"s": CONVERTED}}, change, use)


def test_after_a_plain_sender(change):
    def use(server, peers):
        sender = peers.enter_context(peers.enter_context(zmq.Context()).socket(zmq.PUSH))
        sender.connect(server.pull[0])
        sender.send_multipart([b"s", msgpack.packb({"shape": LARGE.shape, "dtype": "uint8"}), LARGE])

    check_freed(BASE | {"streams": {"s": RAW}}, change, use)


@pytest.mark.parametrize("killed", [False, True])
def test_after_a_camera(change, tmp_path, killed):
    def use(*_):
        pid = wait_until(lambda: rb.status("robot")["cameras"]["door"]["pid"])
        if killed:
            psutil.Process(pid).kill()

    camera = {"url": str(write_clip(tmp_path / "clip.mp4")), "streams": ["s", "t"]}
    check_freed(BASE | {"streams": {"s": CONVERTED, "t": CONVERTED}, "cameras": {"door": camera}}, change, use)


def test_after_a_reload_that_failed():
    with rb.Server(BASE) as server:
        before = mappings()
        with pytest.raises(rb.Error):
            server.reload(BASE | {"streams": {"s": RAW, "vast": {"spec": "uint8[1000,1000,1000]", "capacity": 9999}}})
        wait_until(lambda: mappings() <= before)
        with pytest.raises(rb.Error):
            server.reload(BASE | {"streams": {"s": RAW}, "listen": server.pull[0]})
        wait_until(lambda: mappings() <= before)


def test_the_first_rings_of_the_serve_command_too(serve, tmp_path):
    config, stream = tmp_path / "robot.toml", 'device = "cpu"\n[streams.%s]\nspec = "uint8[3,48,80]"\n'
    camera = f'convert.resize = "stretch"\n[cameras.door]\nurl = "{write_clip(tmp_path / "clip.mp4")}"\nstreams = ["s"]'
    config.write_text(stream % "s" + camera)
    daemon = serve(config)
    rb.peek("robot", "s", timeout=PATIENCE)
    config.write_text(stream % "t")
    assert run("reload").returncode == 0
    fresh = serve(config, "--name", "fresh")
    wait_until(lambda: mappings(daemon.pid) == mappings(fresh.pid))


@pytest.mark.parametrize("stream", [RAW, CONVERTED])
def test_after_the_daemon_has_stopped_with_frames_waiting(stream):
    before = mappings()
    with rb.Server(BASE | {"streams": {"s": stream}, "overflow": "block"}), contextlib.ExitStack() as peers:
        subprocess.run([sys.executable, "-c", FILL_AND_LEAVE], check=True)
        peers.enter_context(rb.Producer("robot", "s")).connect(PATIENCE)
    wait_until(lambda: mappings() <= before)
