"""ringbatch against its peers, on a CUDA ring, the most telling cases first. `bench/gpu_check.sh` runs this."""

import os
from dataclasses import replace

import pytest
import torch

from bench import beside_a_model, gpu_ways
from bench import decoding_ways as cameras
from bench.test_conversion import in_turn
from ringbatch.cli.benchmark import by_hand, ours
from ringbatch.cli.benchmark.case import Case
from tests.rehearsal.knobs import REHEARSING
from tests.support.helpers import sensor_file

pytestmark = [pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"), pytest.mark.timeout(3600)]

# The rehearsal shows only that each way runs and delivers the right frames.
HEIGHT, WIDTH, CAMERAS = (160, 160, 1) if REHEARSING else (1080, 1920, 16)
SIZE = "REHEARSAL, not a timing:" if REHEARSING else "1080p"
CASE = Case((3, HEIGHT, WIDTH), "uint8", 16, 64, device="cuda", seconds=0.2 if REHEARSING else 0.6)
WHOLE_BATCHES = replace(CASE, chunk=CASE.batch_size)
QUEUES = {"cat_cuda_queue": (gpu_ways.CatCudaQueue, CASE), "cat_queue_cuda": (by_hand.ZmqCatQueue, CASE)}
DETECTOR = cameras.SMALL if REHEARSING else cameras.DETECTOR
NVDEC = DETECTOR | {"convert": DETECTOR["convert"] | {"decoder": "nvdec"}}


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    source = os.environ.get("RINGBATCH_TEST_VIDEO") or sensor_file("video/cup.mp4")
    return cameras.write_camera_clip(source, tmp_path_factory.mktemp("clip") / "a.mp4", "libx264", (WIDTH, HEIGHT), 60)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RINGBATCH_DIR", str(tmp_path))
    return tmp_path


def test_across_processes(compare):
    compare.run(
        loans=(gpu_ways.Loans, CASE),
        pinned_upload=(gpu_ways.PinnedUpload, WHOLE_BATCHES),
        four_producers=(ours.Lane, replace(CASE, producers=4)),
        pinned_extend=(gpu_ways.PinnedExtend, WHOLE_BATCHES),
        lane=(ours.Lane, CASE),
        staged_upload=(gpu_ways.StagedUpload, CASE),
        zmq=(ours.Zmq, CASE),
        **QUEUES,
    )
    for way in "loans", "four_producers", "pinned_extend":
        compare.ratio(f"{SIZE} uint8", way, "pinned_upload", at_least=0.85 if way == "loans" else None)
    compare.ratio(f"{SIZE} uint8", "lane", "staged_upload")
    for transport in "lane", "zmq":
        compare.ratio(f"{SIZE} uint8", transport, compare.fastest(*QUEUES), at_least=5)


@pytest.mark.parametrize("feed", ["frames copied", "frames converted", "cameras", "cameras by NVDEC"])
def test_beside_a_busy_model(compare, folder, clip, feed):
    rate = CAMERAS * cameras.RATE if "cameras" in feed else 20 if REHEARSING else 500
    stream = {"frames copied": {"spec": CASE.spec}, "cameras by NVDEC": NVDEC}.get(feed, DETECTOR)
    shape = CASE.shape if feed == "frames copied" else (HEIGHT, WIDTH, 3)
    source = {"cameras": [clip] * CAMERAS} if "cameras" in feed else {"shape": shape}
    compare.take(lambda rounds: beside_a_model.trials(folder, rounds, stream, rate, **source))
    compare.ratio(f"A model's steps, {SIZE} {feed}, {rate} a second", "beside_the_ring", "alone", at_least=0.95)


def test_cameras(compare, folder, clip):
    trials = {
        "cameras": lambda: cameras.configured_cameras(folder, clip, CAMERAS, DETECTOR, 1, "cuda"),
        "cameras_by_NVDEC": lambda: cameras.configured_cameras(folder, clip, CAMERAS, NVDEC, 1, "cuda"),
        "OpenCV_threads": lambda: cameras.thread_for_each_camera(
            [cameras.video_capture(clip) for _ in range(CAMERAS)], seconds=1, device="cuda"
        ),
    }
    compare.take(lambda rounds: in_turn(rounds, **trials))
    for way in "cameras", "cameras_by_NVDEC":
        compare.ratio(f"{SIZE} H.264, {CAMERAS} cameras", way, "OpenCV_threads", metric="frames/CPU s")


def test_latency(compare):
    case = replace(CASE, batch_size=1, rate=30)
    compare.run(lane=(ours.Lane, case), zmq=(ours.Zmq, case), zmq_cuda=(by_hand.ZmqCat, case))
    for transport in "lane", "zmq":
        compare.ratio(f"{SIZE} uint8, latency p50 at 30 Hz", transport, "zmq_cuda", metric="p50")


def test_one_model_feeding_the_next(compare):
    compare.run(from_the_GPU=(gpu_ways.FromTheGpu, CASE), by_way_of_the_host=(gpu_ways.ByWayOfTheHost, CASE))
    compare.ratio(f"{SIZE} uint8", "from_the_GPU", "by_way_of_the_host")
