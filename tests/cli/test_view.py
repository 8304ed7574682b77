"""`ringbatch view`, by reading its .rrd file back."""

import re
import signal
import sys
import time
from collections import defaultdict

import numpy as np
import pytest
import torch

import ringbatch as rb
from ringbatch.cli.viewing import looks
from ringbatch.consumer.consumer import Glancer
from ringbatch.transform.conversion import recipe_of
from ringbatch.transform.recipe import Recipe
from tests.support import video
from tests.support.helpers import COMMAND, PATIENCE, wait_until
from tests.support.isolation import isolated
from tests.support.recordings import command

NORMALISED = {"to": "bgr", "scale": 1 / 255, "mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.25]}
STREAMS = {
    "cam": {"spec": "float32[3,96,160]", "convert": NORMALISED, "history": 60},
    "depth": {"spec": "float32[1,20,30]", "convert": {"color": "grey", "scale": 0.001}, "history": 60},
    "lidar": {"spec": "float32[<=500,4]", "history": 60},
    "joints": {"spec": "float32[2]", "history": 60},
}
DEPTH = np.arange(600, dtype=np.uint16).reshape(20, 30) * 9
CLOUD = np.random.default_rng(0).random((300, 4), np.float32)


def saved(path):
    """By entity and component, the value in each row."""
    found = defaultdict(lambda: defaultdict(list))
    for chunk in pytest.importorskip("rerun.chunk").RrdReader(path).stream():
        for name, column in zip((table := chunk.to_record_batch()).column_names, table.columns, strict=True):
            found[chunk.entity_path][name] += (
                column.cast("int64") if name.endswith("time") and ":" not in name else column
            ).to_pylist()
    return found


def send_one_of_each():
    with rb.Producer("robot", "joints", source="arm", info={"names": ["pan", "lift"]}) as producer:
        producer.extend(np.arange(40, dtype=np.float32).reshape(20, 2), stamps=time.time_ns() + np.arange(20) * 1000)
    frames = {("cam", "front"): video.picture(1), ("cam", "a/b\x1b"): video.picture(2)}
    for (stream, source), frame in (frames | {("depth", "d"): DEPTH, ("lidar", "top"): CLOUD}).items():
        with rb.Producer("robot", stream, source=source) as producer:
            producer.push(frame)


def check_has_one_of_each(found):
    ((pixels,),) = found["/frames/cam/front"]["Image:buffer"]
    assert np.array_equal(np.reshape(pixels, (96, 160, 3)), video.picture(1))
    assert len([entity for entity in found if entity.startswith("/frames/cam/")]) == 2
    ((depths,),) = found["/frames/depth/d"]["DepthImage:buffer"]
    assert np.allclose(np.frombuffer(bytes(depths), np.float32), DEPTH.ravel(), atol=0.01)
    assert np.array_equal(found["/frames/lidar/top"]["Points3D:positions"], [CLOUD[:, :3]])
    joints = found["/frames/joints/arm"]
    assert np.ravel(joints["Scalars:scalars"]).tolist() == list(range(40)) and len(set(joints["time"])) == 20
    assert joints["SeriesLines:names"] == [["pan", "lift"]]


def test_a_glance_gets_each_sources_newest_frame_once_and_holds_nothing_up(cleanup):
    cleanup.enter_context(rb.Server({"streams": {"s": "int64[]"}, "overflow": "block", "consumers": 0, "capacity": 8}))
    each, newest = (cleanup.enter_context(Glancer("robot", "s", 5, copy=True, latest=it)) for it in (False, True))
    slow, fast = (cleanup.enter_context(rb.Producer("robot", "s", source=name)) for name in ("slow", "fast"))
    each.connect(), newest.connect()
    fast.extend(range(100), timeout=PATIENCE), fast.flush(PATIENCE)
    slow.push(-1), slow.flush(PATIENCE)
    fast.extend([100, 101]), fast.flush(PATIENCE)
    assert each.get(0).tensor.tolist() == [98, 99, -1, 100, 101] and newest.get(0).tensor.tolist() == [-1, 101]
    fast.push(102), fast.flush(PATIENCE)
    assert each.get(0).tensor.tolist() == newest.get(0).tensor.tolist() == [102]
    with pytest.raises(rb.Timeout):
        newest.get(0)
    assert not rb.status("robot")["streams"]["s"]["consumers"]


def test_a_daemon_is_shown_with_the_streams_that_come_later(cleanup, launch, tmp_path):
    pytest.importorskip("rerun")
    config = {"streams": {"joints": STREAMS["joints"]}, "device": "cpu"}
    server = cleanup.enter_context(rb.Server(config))
    viewer = launch(*COMMAND, "view", "robot", "--save", path := tmp_path / "run.rrd")
    wait_until(path.exists)
    server.reload(config | {"streams": STREAMS})
    send_one_of_each()
    wait_until(lambda: all(f"/rate/{name}".encode() in path.read_bytes() for name in STREAMS))
    assert not any(stream["consumers"] for stream in rb.status("robot")["streams"].values())
    viewer.send_signal(signal.SIGINT)
    assert viewer.communicate(timeout=PATIENCE) == (f"saved 24 frames in {path}\n", "")
    check_has_one_of_each(found := saved(path))
    assert found["/lost/cam/front"]["Scalars:scalars"][-1] == [0]


@pytest.mark.parametrize("format", ["ringbatch", "ros2"])
def test_a_recording_is_shown_as_the_model_saw_it(cleanup, tmp_path, format):
    pytest.importorskip("rerun")
    cleanup.enter_context(rb.Server({"streams": STREAMS, "device": "cpu"}))
    send_one_of_each()
    rb.record_last("robot", recording := tmp_path / "run.mcap", format=format)
    result = command("view", recording, "--save", path := tmp_path / "run.rrd")
    assert "saved 24 frames" in result.stdout
    check_has_one_of_each(saved(path))


def test_mistakes_are_named(cleanup, tmp_path, monkeypatch):
    for name in "DISPLAY", "WAYLAND_DISPLAY":
        monkeypatch.delenv(name, raising=False)
    cleanup.enter_context(rb.Server({"streams": STREAMS, "device": "cpu"}))
    (taken := tmp_path / "a.rrd").write_text("mine")
    causes = {(): "no screen", ("cma",): "cam", ("--save", taken): "--force", ("--save", "a.mp4"): "end in .rrd"}
    for arguments, cause in causes.items():
        assert cause in command("view", "robot", *arguments).stderr
    assert taken.read_text() == "mine"


PAGE = """
import os, signal, subprocess, sys, threading, time, urllib.request
import numpy as np, psutil, ringbatch as rb

config = {"streams": {"cam": "uint8[3,720,1280]"}, "device": "cpu", "capacity": 4}
with rb.Server(config), rb.Producer("robot", "cam") as cam:
    view = psutil.Popen([sys.executable, "-m", "ringbatch", "view", "--web"], stdout=subprocess.PIPE, text=True)
    url = view.stdout.readline().split()[1]
    print(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).read().decode())
    (server,) = view.children()
    print("listens on", {found.laddr.ip for found in server.net_connections() if found.status == "LISTEN"})
    server.suspend()
    for number in range(150):
        cam.push(np.random.default_rng(number).integers(0, 256, (3, 720, 1280), np.uint8))
        time.sleep(0.04)
        if number == 50:
            before = view.memory_info().rss
    print("grew by", (view.memory_info().rss - before) >> 20)
    view.terminate()
    print("ended with", view.wait(30), server.is_running())
"""


@pytest.mark.slow
def test_the_page_is_on_loopback_sends_no_usage_data_and_may_freeze():
    pytest.importorskip("rerun")
    output = isolated(sys.executable, "-c", PAGE)
    assert '<meta name="rerun-analytics" content="off"' in output and "listens on {'127.0.0.1'}" in output
    assert int(re.search(r"grew by (-?\d+)", output)[1]) < 30 and "ended with 0 False" in output


@pytest.mark.slow
def test_the_demo_starts_a_viewer(monkeypatch):
    pytest.importorskip("rerun")
    for name in "DISPLAY", "WAYLAND_DISPLAY":
        monkeypatch.delenv(name, raising=False)
    output = isolated(*COMMAND, "demo", "--view", "--seconds", "1", "--device", "cpu")
    assert "open http://127.0.0.1:9090" in output and "ok: all" in output


def test_a_glance_knows_the_recipe_that_made_its_frames(cleanup):
    def config(scale):
        return {"streams": {"cam": {"spec": "float32[3,2,2]", "convert": {"scale": scale}}}, "device": "cpu"}

    server, producer = cleanup.enter_context(rb.Server(config(1))), cleanup.enter_context(rb.Producer("robot", "cam"))
    glancer = cleanup.enter_context(Glancer("robot", "cam", 5, copy=True, latest=True))
    for scale in 1, 2, 4:
        producer.push(np.ones((2, 2, 3), np.uint8), timeout=PATIENCE), producer.flush(PATIENCE)
        server.reload(config(2 * scale))
        assert glancer.get(PATIENCE).tensor.max() == recipe_of(glancer.spec).scale == scale


@pytest.mark.parametrize(
    ("value", "dtype", "recipe", "shown"),
    [(4095, torch.uint16, Recipe(bits=12), 255), (160, torch.uint16, Recipe(bits=12), 10), (1, torch.bool, None, 255)],
)
def test_a_plain_picture_keeps_its_brightness(value, dtype, recipe, shown):
    assert looks.as_bytes(torch.full((2, 2, 1), value).to(dtype), recipe).tolist() == [[[shown]] * 2] * 2
