"""What a frame's way into a CUDA ring may cost, as the rehearsal's driver counts it."""

import contextlib
import threading

import numpy as np
import pytest
import torch

import ringbatch as rb
from ringbatch.ring.memory.gpu import gpu_at
from ringbatch.ring.memory.gpu_writer import writer_of
from tests.support.helpers import PATIENCE, numbered, numbers, wait_until
from tests.support.rig import Rig
from tests.support.video import CONVERT, SPEC, is_whole, picture, write_clip

COUNTERS = "pageable_uploads default_stream_uses watched_waits bytes_uploaded bytes_downloaded launches waits"
IMAGES = np.stack([picture(number) for number in range(16)])
RAW = f"uint8{list(IMAGES.shape[1:])}"
# The kernel is told of each image with some hundred bytes.
JOB_BYTES = 512


@contextlib.contextmanager
def counting(driver, server=None):
    """Gives the rise of each counter, and holds the part of the budget that is the same for every way in."""
    driver.watched_thread = server._service._thread.native_id if server else 0
    before, spent = {name: getattr(driver, name) for name in COUNTERS.split()}, {}
    yield spent
    spent |= {name: getattr(driver, name) - count for name, count in before.items()}
    assert (spent["pageable_uploads"], spent["default_stream_uses"], spent["watched_waits"]) == (0, 0, 0)


def hold_up_writer(cleanup):
    """Frames wait for the GPU's writer until the call that this returns."""
    began, may_end = threading.Event(), threading.Event()
    cleanup.callback(may_end.set)
    writer_of(gpu_at(0)).submit([], lambda _: (began.set(), may_end.wait()))
    assert began.wait(PATIENCE)
    return may_end.set


def frames_at_writer(server):
    def count():
        fills = server._service.stream("s").queue.fills
        return 0 if fills._for_gpus else sum(fill.piece.count for fill in fills.pending)

    return server._service.loop.call(count).result()


@pytest.mark.parametrize("transport", ["embedded", "lane", "zmq"])
@pytest.mark.parametrize("converts", [False, True])
def test_16_waiting_frames_cross_the_bus_once_with_one_launch_and_one_wait(driver, cleanup, transport, converts):
    settings = {"convert": CONVERT | {"max_bytes": IMAGES[0].nbytes}} if converts else {}
    rig = Rig(cleanup, transport, "cuda", SPEC if converts else RAW, capacity=16, **settings)
    for _ in range(3):  # The first lap pins the lane.
        rig.extend(IMAGES)
    let_go = hold_up_writer(cleanup)
    with counting(driver, None if rig.embedded else rig.server) as spent:
        if rig.embedded:
            let_go()
            rig.extend(IMAGES)
        else:
            for image in IMAGES:
                rig.producer().push(image)
            wait_until(lambda: frames_at_writer(rig.server) == 16)
            let_go()
            rig.producer().flush(PATIENCE)
    assert (spent["launches"], spent["waits"], spent["bytes_downloaded"]) == (converts, 1, 0)
    assert 0 <= spent["bytes_uploaded"] - IMAGES.nbytes <= 16 * JOB_BYTES * converts
    frames = rig.consumer(16).get(PATIENCE).tensor.cpu()
    assert all(map(is_whole, frames)) if converts else np.array_equal(frames, IMAGES)


def test_16_cameras_are_converted_on_the_cpu_and_share_one_wait(driver, cleanup, tmp_path):
    cameras = dict.fromkeys("abcdefghijklmnop", str(write_clip(tmp_path / "clip.mp4", rate=10)))
    stream = {"spec": SPEC, "convert": CONVERT, "device": "cuda", "capacity": 32, "overflow": "block"}
    server = cleanup.enter_context(rb.Server({"streams": {"s": stream}, "cameras": cameras}))
    consumer, seen = cleanup.enter_context(rb.Consumer("robot", "s", 16)), set()
    while len(seen) < 16:  # A camera's first frame pins its memory.
        seen |= {*consumer.get(PATIENCE).sources}

    def all_wait_for_room():
        return len(server._service.stream("s").queue.turns) == 16 and is_full()

    def is_full():
        return rb.status("robot")["streams"]["s"]["unread"] == 32

    wait_until(all_wait_for_room)
    let_go = hold_up_writer(cleanup)
    with counting(driver, server) as spent:
        consumer.get(PATIENCE)
        wait_until(lambda: frames_at_writer(server) == 16)
        let_go()
        wait_until(is_full)
    assert (spent["launches"], spent["waits"], spent["bytes_uploaded"]) == (0, 1, 16 * 3 * 48 * 80)
    assert all(map(is_whole, consumer.get(PATIENCE).tensor))


@pytest.mark.parametrize("history", [None, 5])
def test_a_pushed_cuda_tensor_stays_on_the_gpu_and_the_loop_never_waits(driver, cleanup, history):
    rig = Rig(cleanup, "lane", "cuda", "int32[3,5,7]", **{"history": history} if history else {})
    frames = numbered(0, 2).cuda()
    rig.push(frames[0])
    with torch.cuda.stream(torch.cuda.Stream()), counting(driver, rig.server) as spent:
        rig.push(frames[1])
    assert (spent["bytes_uploaded"], spent["bytes_downloaded"]) == (0, frames[1].nbytes if history else 0)
    assert numbers(rig.consumer(2).get(PATIENCE).tensor) == [0, 1]


@pytest.mark.parametrize("convert", [{"originals": True, "max_bytes": 1 << 16}, {"antialias": True}])
def test_originals_and_torchs_own_resizing_take_one_upload(driver, cleanup, convert):
    rig = Rig(cleanup, "lane", "cuda", SPEC, convert=CONVERT | convert)
    with counting(driver, rig.server) as spent:
        rig.push(IMAGES[3])
    assert 0 <= spent["bytes_uploaded"] - IMAGES[3].nbytes <= JOB_BYTES


@pytest.mark.cuda
@pytest.mark.parametrize("converts", [False, True])
def test_a_push_does_not_wait_for_the_model(converts):
    ring = rb.Ring(SPEC, device="cuda", convert=CONVERT) if converts else rb.Ring(RAW, device="cuda")
    ring.push(IMAGES[0])
    torch.cuda._sleep(3_000_000_000)
    ring.push(IMAGES[1])
    assert len(ring.consumer(2).get(0)) == 2 and not torch.cuda.current_stream().query()
    torch.cuda.synchronize()
