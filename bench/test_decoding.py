"""Compressed cameras to a detector's batches in another process."""

import os

import pytest

from bench import conftest
from bench import decoding_ways as ways
from bench.test_conversion import in_turn
from tests.support.helpers import sensor_file

pytestmark = pytest.mark.timeout(3600)

CASE = "1080p {} to letterboxed float32 3x640x640"
CAMERAS = 3
conftest.METRICS |= {"frames/CPU s": lambda trial: 1 / trial.cpu_seconds_per_frame, "memory": lambda t: t.peak_bytes}
conftest.UNITS |= {"frames/CPU s": (1, " a CPU second"), "memory": (1e-6, " MB")}


@pytest.fixture
def clip(tmp_path, monkeypatch):
    monkeypatch.setenv("RINGBATCH_DIR", str(tmp_path))
    source = os.environ.get("RINGBATCH_TEST_VIDEO") or sensor_file("video/vtest.avi")
    return lambda name, codec, size=(1920, 1080): ways.write_camera_clip(source, tmp_path / name, codec, size)


def test_h264_against_decoding_alone(compare, clip, tmp_path):
    packets = ways.packets_in(clip("a.h264", "libx264"))
    trials = {
        "push_encoded": lambda: ways.pushed(tmp_path, packets, "h264"),
        "decoding_alone": lambda: ways.decoding_alone(packets),
    }
    compare.take(lambda rounds: in_turn(rounds, **trials))
    for metric in ("frames/s", "frames/CPU s"):
        compare.ratio(CASE.format("H.264"), *trials, at_least=0.8, metric=metric)


def test_h264_cameras_against_opencv(compare, clip, tmp_path):
    path = clip("a.mp4", "libx264")
    trials = {
        "cameras": lambda: ways.configured_cameras(tmp_path, path, CAMERAS),
        "VideoCapture_threads": lambda: ways.thread_for_each_camera([ways.video_capture(path) for _ in range(CAMERAS)]),
    }
    compare.take(lambda rounds: in_turn(rounds, **trials))
    compare.ratio(f"{CAMERAS} cameras, {CASE.format('H.264')}", *trials, at_least=1.9, metric="frames/CPU s")


def test_mjpeg_cameras_against_opencv(compare, clip, tmp_path):
    packets = ways.packets_in(path := clip("a.avi", "mjpeg"))
    trials = {
        "cameras": lambda: ways.configured_cameras(tmp_path, path, CAMERAS),
        "imdecode_threads": lambda: ways.thread_for_each_camera([ways.imdecode(packets) for _ in range(CAMERAS)]),
    }
    compare.take(lambda rounds: in_turn(rounds, **trials))
    compare.ratio(f"{CAMERAS} cameras, {CASE.format('MJPEG')}", *trials, at_least=2, metric="frames/CPU s")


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
