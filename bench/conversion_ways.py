"""Ways to bring 1080p images into the slots of a preallocated batch, on one thread."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

from ringbatch.cli.benchmark.harness import Trial
from ringbatch.frames.spec import Field
from ringbatch.transform.converter import Converter
from ringbatch.transform.recipe import Recipe

# The shape of each format's array, and OpenCV's way from it to BGR, which calls a Bayer pattern by its second row.
SOURCES = {
    "bgr": ((1080, 1920, 3), None),
    "nv12": ((1620, 1920), cv2.COLOR_YUV2BGR_NV12),
    "i420": ((1620, 1920), cv2.COLOR_YUV2BGR_I420),
    "yuyv": ((1080, 1920, 2), cv2.COLOR_YUV2BGR_YUYV),
    "bayer_rggb": ((1080, 1920), cv2.COLOR_BayerBG2BGR),
}
Convert = Callable[[np.ndarray, np.ndarray], None]


@dataclass(frozen=True)
class Job:
    color: str
    size: tuple[int, int]
    resize: str
    mean: tuple[float, ...] = (0, 0, 0)
    std: tuple[float, ...] = (1, 1, 1)

    @property
    def recipe(self) -> Recipe:
        return Recipe(self.color, resize=self.resize, fill=114, scale=1 / 255, mean=self.mean, std=self.std)

    @property
    def field(self) -> Field:
        return Field("", "float32", (3, *self.size))

    @property
    def target(self) -> tuple[int, int, int, int]:
        return self.recipe.geometry((1080, 1920), self.size).target

    def images(self, count: int = 8) -> np.ndarray:
        """Mid-range noise, since OpenCV clamps YUV before it resizes, and ringbatch after."""
        return np.random.default_rng(0).integers(96, 160, (count, *SOURCES[self.color][0]), np.uint8)

    def slots(self, count: int = 128) -> np.ndarray:
        """On a page's edge, as a ring is. The bars are written here, once, which spares OpenCV that work."""
        memory = np.empty(count * self.field.max_bytes + 4096, np.uint8)
        slots = np.ndarray((count, *self.field.shape), np.float32, memory, -memory.ctypes.data % 4096)
        slots[:] = ((114 / 255 - np.array(self.mean)) / self.std)[:, None, None]
        return slots


def ringbatch(job: Job) -> Convert:
    return Converter(job.recipe, job.field).convert


def opencv(job: Job, shrink: Callable[[np.ndarray], np.ndarray] | None = None) -> Convert:
    """Nothing is allocated, and each channel is normalised straight into its place."""
    top, left, height, width = job.target
    shrink, planes = shrink or _to_bgr_then_resize(job), list(np.empty((3, height, width), np.uint8))

    def convert(image: np.ndarray, slot: np.ndarray) -> None:
        cv2.split(shrink(image), planes)
        for plane, out, mean, std in zip(planes[::-1], slot, job.mean, job.std, strict=True):
            out = out[top : top + height, left : left + width]
            cv2.addWeighted(plane, 1 / 255 / std, plane, 0, -mean / std, out, cv2.CV_32F)

    return convert


def opencv_and_numpy(job: Job) -> Convert:
    top, left, height, width = job.target
    shrink, planes = _to_bgr_then_resize(job), list(np.empty((3, height, width), np.uint8))

    def convert(image: np.ndarray, slot: np.ndarray) -> None:
        cv2.split(shrink(image), planes)
        for plane, out, mean, std in zip(planes[::-1], slot, job.mean, job.std, strict=True):
            out = np.multiply(plane, np.float32(1 / 255 / std), out=out[top : top + height, left : left + width])
            if mean:
                out -= np.float32(mean / std)

    return convert


def opencv_resizing_nv12_first(job: Job) -> Convert:
    """Faster than what most users write, but the frame has colour at only half its resolution."""
    _, _, height, width = job.target
    luma, chroma, small = (
        np.empty(shape, np.uint8) for shape in ((height, width), (height // 2, width // 2, 2), (height, width, 3))
    )

    def shrink(image: np.ndarray) -> np.ndarray:
        cv2.resize(image[:1080], (width, height), luma)
        cv2.resize(image[1080:].reshape(540, 960, 2), (width // 2, height // 2), chroma)
        return cv2.cvtColorTwoPlane(luma, chroma, cv2.COLOR_YUV2BGR_NV12, small)

    return opencv(job, shrink)


def _to_bgr_then_resize(job: Job) -> Callable[[np.ndarray], np.ndarray]:
    code, (_, _, height, width) = SOURCES[job.color][1], job.target
    full, small = np.empty((1080, 1920, 3), np.uint8), np.empty((height, width, 3), np.uint8)
    return lambda image: cv2.resize(image if code is None else cv2.cvtColor(image, code, full), (width, height), small)


def lap(convert: Convert, images: np.ndarray, slots: np.ndarray) -> Trial:
    """Fills each slot once. It counts this thread's CPU time, so other programs matter little."""
    began = time.thread_time()
    for number, slot in enumerate(slots):
        convert(images[number % len(images)], slot)
    seconds = (time.thread_time() - began) / len(slots)
    return Trial(1 / seconds, seconds, 0, [])
