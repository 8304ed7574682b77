"""The job of bringing 1080p images into the slots of a preallocated batch, on one thread."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ringbatch.cli.benchmark.harness import Trial
from ringbatch.frames.spec import Field
from ringbatch.transform.converter import Converter
from ringbatch.transform.recipe import Recipe

SHAPES = {
    "bgr": (1080, 1920, 3),
    "nv12": (1620, 1920),
    "i420": (1620, 1920),
    "yuyv": (1080, 1920, 2),
    "bayer_rggb": (1080, 1920),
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
        return np.random.default_rng(0).integers(96, 160, (count, *SHAPES[self.color]), np.uint8)

    def slots(self, count: int = 128) -> np.ndarray:
        """On a page's edge, as a ring is. The bars are written here, once, which spares OpenCV that work."""
        memory = np.empty(count * self.field.max_bytes + 4096, np.uint8)
        slots = np.ndarray((count, *self.field.shape), np.float32, memory, -memory.ctypes.data % 4096)
        slots[:] = ((114 / 255 - np.array(self.mean)) / self.std)[:, None, None]
        return slots


def ringbatch(job: Job) -> Convert:
    return Converter(job.recipe, job.field).convert


def lap(convert: Convert, images: np.ndarray, slots: np.ndarray) -> Trial:
    """Fills each slot once. It counts this thread's CPU time, so other programs matter little."""
    began = time.thread_time()
    for number, slot in enumerate(slots):
        convert(images[number % len(images)], slot)
    seconds = (time.thread_time() - began) / len(slots)
    return Trial(1 / seconds, seconds, 0, [])
