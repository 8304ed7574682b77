"""From a camera's 1080p frames to batches, with and without ringbatch."""

import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import cv2
import imagezmq
import msgpack
import numpy as np
import torch

import ringbatch as rb
from bench.conversion_ways import Job, ringbatch
from ringbatch.cli.benchmark.by_hand import ZmqCatQueue
from ringbatch.cli.benchmark.harness import Trial
from ringbatch.cli.benchmark.ours import Lane, Pull
from ringbatch.cli.benchmark.way import Frame
from ringbatch.daemon import registry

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


def on_workers(workers: int, frames: int = 600) -> Trial:
    """One stream in a daemon whose pool has this many threads.

    The producer fills its lane during a first lap, and then only hands over loans, as for a camera that writes by DMA.
    So the cores are left to the workers.
    """
    job = Job("bayer_rggb", (640, 640), "letterbox")
    image = job.images(1)[0]
    stream = {"spec": str(job.field), "convert": job.recipe.table() | {"max_bytes": image.nbytes}, "capacity": 16}
    with (
        mock.patch.object(registry, "worker_pool", lambda: ThreadPoolExecutor(workers)),
        rb.Server({"device": "cpu", "streams": {"cam": stream}}),
        rb.Producer("robot", "cam") as producer,
    ):
        producer.extend([image] * 32, timeout=60)
        producer.flush(60)
        began, cpu_began = time.perf_counter(), time.process_time()
        for left in reversed(range(frames)):
            with producer.loan(image.shape, timeout=60) as lent:
                if not left:  # The frame that is checked.
                    lent[...] = image
        producer.flush(60)
        trial = Trial(frames / (time.perf_counter() - began), (time.process_time() - cpu_began) / frames, 0, [])
        expected = np.empty(job.field.shape, np.float32)
        ringbatch(job)(image, expected)
        np.testing.assert_array_equal(rb.peek("robot", "cam").tensor[0], expected)
    return trial


class ImageZmqInput(Lane):
    name = "ringbatch as an imagezmq hub"

    def config(self) -> str:
        return super().config() + f'[[inputs]]\nsocket = "rep"\nformat = "imagezmq"\nbind = "ipc://{self.folder}/hub"\n'

    def sender(self) -> Callable[[Frame], Any]:
        sender = imagezmq.ImageSender(f"ipc://{self.folder}/hub")
        return lambda frame: sender.send_image("cam", frame)
