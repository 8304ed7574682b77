"""From a camera's 1080p frames to batches, with and without ringbatch."""

import json
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import cv2
import imagezmq
import msgpack
import numpy as np
import torch

import ringbatch as rb
from bench.conversion_ways import Job, lap, ringbatch
from ringbatch.cli.benchmark.by_hand import ZmqCatQueue
from ringbatch.cli.benchmark.harness import Trial
from ringbatch.cli.benchmark.ours import Lane, Pull
from ringbatch.cli.benchmark.way import Frame
from ringbatch.daemon import registry
from tests.support.helpers import wait_until

HEIGHT, WIDTH = 256, 224
MEAN, STD = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])


def by_opencv(bgr: Frame) -> Frame:
    rgb = cv2.cvtColor(cv2.resize(bgr, (WIDTH, HEIGHT)), cv2.COLOR_BGR2RGB)
    return (rgb.astype(np.float32).transpose(2, 0, 1) / 255 - MEAN[:, None, None]) / STD[:, None, None]


class Normalised:
    """Checks a few pixels of each frame against OpenCV's result, to within two grey levels."""

    def checker(self, sent: Frame) -> Callable[[torch.Tensor], None]:
        expected = np.stack([by_opencv(frame) for frame in sent])[..., ::97, ::89]
        turns = iter(range(1 << 62))

        def check(batch: torch.Tensor) -> None:
            got = batch[..., ::97, ::89].cpu().numpy()
            np.testing.assert_allclose(got, expected[[next(turns) % len(sent) for _ in got]], atol=2 / 255 / STD.min())

        return check


class OpenCvQueue(Normalised, ZmqCatQueue):
    name = "OpenCV + stack + queue"

    def batcher(self, index: int) -> Callable[[], torch.Tensor]:
        socket = self.pull(index)
        cv2.setNumThreads(1)

        def frame() -> torch.Tensor:
            header = msgpack.unpackb(socket.recv())
            return torch.from_numpy(
                by_opencv(np.frombuffer(socket.recv(copy=False), np.uint8).reshape(header["shape"]))
            )

        return lambda: torch.stack([frame() for _ in range(self.case.batch_size)])


class Converting(Normalised, Lane):
    name = "ringbatch lane, converting"

    def spec(self) -> str:
        return f"float32[3,{HEIGHT},{WIDTH}]"

    def config(self) -> str:
        recipe = {"color": "bgr", "resize": "stretch", "scale": 1 / 255, "mean": MEAN.tolist(), "std": STD.tolist()}
        return super().config() + "".join(f"convert.{key} = {json.dumps(value)}\n" for key, value in recipe.items())


class ConvertingPull(Converting, Pull):
    name = "ringbatch pull, converting"


def on_workers(workers: int, camera: Path, seconds: float = 1.0) -> Trial:
    """One stream in a daemon whose pool has this many threads. `camera` is c_camera.c, built."""
    job = Job("bayer_rggb", (640, 640), "letterbox")
    (image := job.images(1)[0]).tofile(pixels := camera.with_suffix(".raw"))
    stream = {"spec": str(job.field), "convert": job.recipe.table() | {"max_bytes": image.nbytes}, "capacity": 16}

    def progress() -> np.ndarray:
        return np.array([rb.status("robot")["streams"]["cam"]["frames"], time.perf_counter(), time.process_time()])

    with (
        mock.patch.object(registry, "worker_pool", lambda: ThreadPoolExecutor(workers)),
        rb.Server({"device": "cpu", "streams": {"cam": stream}}),
        subprocess.Popen([camera, pixels]) as sender,
    ):
        try:
            wait_until(lambda: progress()[0] > 200)
            before = progress()
            time.sleep(seconds)
            frames, elapsed, cpu = progress() - before
        finally:
            sender.kill()
        expected = np.empty(job.field.shape, np.float32)
        ringbatch(job)(image, expected)
        np.testing.assert_array_equal(rb.peek("robot", "cam").tensor[0], expected)
    return Trial(frames / elapsed, cpu / frames, 0, [])


def on_threads(threads: int, laps: int = 20) -> Trial:
    """The same work with no daemon around it, which is the most that this many cores can do."""
    job = Job("bayer_rggb", (640, 640), "letterbox")
    convert, images, slots = ringbatch(job), job.images(), np.split(job.slots(32), threads)
    with ThreadPoolExecutor(threads) as pool:
        began = time.perf_counter()
        list(pool.map(lambda own: [lap(convert, images, own) for _ in range(laps)], slots))
        return Trial(32 * laps / (time.perf_counter() - began), 0, 0, [])


class ImageZmqInput(Lane):
    name = "ringbatch as an imagezmq hub"

    def config(self) -> str:
        return super().config() + f'[[inputs]]\nsocket = "rep"\nformat = "imagezmq"\nbind = "ipc://{self.folder}/hub"\n'

    def sender(self) -> Callable[[Frame], Any]:
        sender = imagezmq.ImageSender(f"ipc://{self.folder}/hub")
        return lambda frame: sender.send_image("cam", frame)
