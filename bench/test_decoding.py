"""Compressed cameras to a detector's batches in another process."""

import contextlib
import os
from functools import partial

import pytest

from bench import decoding_ways as ways
from bench.test_conversion import in_turn
from tests.support.helpers import Child, sensor_file
from tests.support.odd_cameras import serve_rtsp

pytestmark = pytest.mark.timeout(3600)

CASE = "1080p {} to letterboxed float32 3x640x640"
CAMERAS = 3


@pytest.fixture
def clip(tmp_path, monkeypatch):
    monkeypatch.setenv("RINGBATCH_DIR", str(tmp_path))
    source = os.environ.get("RINGBATCH_TEST_VIDEO") or sensor_file("video/vtest.avi")

    def write(name, codec, size=(1920, 1080), **more):
        return ways.write_camera_clip(source, tmp_path / name, codec, size, **more)

    return write


def test_h264_against_decoding_alone(compare, clip, tmp_path):
    packets = ways.packets_in(clip("a.h264", "libx264"))
    trials = {
        "push_encoded": lambda: ways.pushed(tmp_path, packets, "h264"),
        "decoding_alone": lambda: ways.decoding_alone(packets),
    }
    compare.take(lambda rounds: in_turn(rounds, **trials))
    for metric in ("frames/s", "frames/CPU s"):
        compare.ratio(CASE.format("H.264"), *trials, at_least=0.75, metric=metric)


@pytest.mark.parametrize(("codec", "goal"), [("H.264", 1.9), ("MJPEG", 2)])
def test_cameras_against_opencv(compare, clip, tmp_path, codec, goal):
    """Decoding alone, at the same pace, shows the most that any way could reach."""
    if codec == "H.264":
        path = clip("a.mp4", "libx264")
        theirs, alone = partial(ways.video_capture, path), partial(ways.pyav, path)
    else:
        packets = ways.packets_in(path := clip("a.avi", "mjpeg"))
        theirs, alone = partial(ways.imdecode, packets), partial(ways.half_size_jpegs, packets)
    trials = {
        "cameras": lambda: ways.configured_cameras(tmp_path, path, CAMERAS),
        "OpenCV_threads": lambda: ways.thread_for_each_camera([theirs() for _ in range(CAMERAS)]),
        "decoding_alone": lambda: ways.thread_for_each_camera([alone() for _ in range(CAMERAS)], makes_batches=False),
    }
    compare.take(lambda rounds: in_turn(rounds, **trials))
    case = f"{CAMERAS} cameras, {CASE.format(codec)}"
    compare.ratio(case, "cameras", "OpenCV_threads", at_least=goal, metric="frames/CPU s")
    compare.ratio(case, "cameras", "decoding_alone", metric="frames/CPU s")
    compare.ratio(case, "decoding_alone", "OpenCV_threads", metric="frames/CPU s")


@pytest.mark.parametrize("over", ["files", "RTSP"])
def test_small_cameras_against_opencv(compare, clip, tmp_path, over):
    """The server's own CPU time is left out."""
    url, count, rate = clip("a.mp4", "libx264", (320, 240), frames=250, rate=25), 32, 25

    def measure(rounds):
        pairs = [
            (*ways.small_cameras(tmp_path, url, count, rate), ways.small_opencv_threads(url, count, rate))
            for _ in range(rounds)
        ]
        return dict(zip(("cameras", "the_daemon_alone", "OpenCV_threads"), zip(*pairs, strict=True), strict=True))

    with contextlib.ExitStack() as stack:
        if over == "RTSP":
            stack.callback(
                (server := Child(serve_rtsp, clip("a.h264", "libx264", (320, 240), frames=250, rate=25))).kill
            )
            url = server.hear()
        compare.take(measure)
    case = f"{count} cameras of 320x240 H.264, {over}"
    compare.ratio(case, "cameras", "OpenCV_threads", at_least=0.8, metric="frames/CPU s")
    compare.ratio(case, "the_daemon_alone", "OpenCV_threads", at_most=0.15, metric="CPU/frame")


def test_latency_of_a_lone_camera(compare, clip, tmp_path):
    small, large = clip("a.mp4", "libx264", (320, 240)), clip("b.mp4", "libx264")
    trials = {
        "320x240": lambda: ways.lone_camera_latency(tmp_path, small, ways.TINY),
        "1080p": lambda: ways.lone_camera_latency(tmp_path, large, ways.DETECTOR),
    }
    compare.take(lambda rounds: in_turn(rounds, **trials))
    compare.ratio("a lone camera, from its packet to the batch", *trials, metric="p50")


def test_memory_of_many_cameras(compare, clip, tmp_path):
    path = clip("a.mp4", "libx264", (320, 240))
    trials = {
        "daemon_and_decoders": lambda: ways.configured_cameras(tmp_path, path, 16, ways.SMALL, 0.5),
        "16_publish_processes": lambda: ways.publish_processes(tmp_path, path, 16),
    }
    compare.take(lambda rounds: in_turn(rounds, **trials))
    compare.ratio("16 cameras of 320x240", *trials, at_most=0.5, metric="memory")


def test_cost_of_a_frame_with_many_cameras(compare, clip, tmp_path):
    path = clip("a.mp4", "libx264", (320, 240))
    trials = {f"{n}_cameras": lambda n=n: ways.configured_cameras(tmp_path, path, n, ways.SMALL) for n in (20, 2)}
    compare.take(lambda rounds: in_turn(rounds, **trials))
    compare.ratio("cameras of 320x240 to uint8 3x128x128", *trials, at_most=1.1, metric="CPU/frame")
