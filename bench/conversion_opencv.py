"""The conversion job done with OpenCV, which a GPU's machine may lack."""

from collections.abc import Callable

import cv2
import numpy as np

from bench.conversion_ways import Convert, Job

cv2.setNumThreads(1)

TO_BGR = {
    "nv12": cv2.COLOR_YUV2BGR_NV12,
    "i420": cv2.COLOR_YUV2BGR_I420,
    "yuyv": cv2.COLOR_YUV2BGR_YUYV,
    "bayer_rggb": cv2.COLOR_BayerRGGB2BGR,
}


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
    code, (_, _, height, width) = TO_BGR.get(job.color), job.target
    full, small = np.empty((1080, 1920, 3), np.uint8), np.empty((height, width, 3), np.uint8)
    return lambda image: cv2.resize(image if code is None else cv2.cvtColor(image, code, full), (width, height), small)
