"""Which pixels of an image go where in a frame. No torch."""

import math
from typing import NamedTuple

from ringbatch.transform.placement import Placement
from ringbatch.transform.view import Box, Cut

Size = tuple[int, int]

# The kernels count pixels in 32 bits.
_MAX_SIDE = 1 << 28


class Geometry(NamedTuple):
    """`source` is turned upright and resized to `resized`. From `skip` on, that fills the frame's `target`."""

    source: Cut
    resized: Size
    skip: Size
    target: Box

    @property
    def resizes(self) -> bool:
        return self.source.size != self.resized

    def placement(self) -> Placement:
        (top, left, *_), transposed, mirrored = self.source
        scale, offset = [], []
        for axis, start in (1, top if transposed else left), (0, left if transposed else top):
            side = self.source.size[axis]
            factor = self.resized[axis] / side * (-1 if mirrored[axis] else 1)
            scale.append(factor)
            offset.append(self.target[axis] - self.skip[axis] - (start + side * mirrored[axis]) * factor)
        return Placement(scale, offset, transposed, self.target[1::-1])


def fitted(cut: Cut, aspect: float, frame: Size, resize: str) -> Geometry:
    """`aspect` is the width of an upright pixel over its height."""
    source = cut.part(_centred(cut.size, (frame[0], frame[1] / aspect))) if resize == "crop" else cut
    target = _centred(frame, (cut.size[0], cut.size[1] * aspect) if resize == "letterbox" else frame)
    return Geometry(source, target[2:], (0, 0), target)


def resized_then_cropped(cut: Cut, aspect: float, frame: Size, resize: str, fraction: float, rounding: str) -> Geometry:
    """As the libraries that train classifiers do it, with their rounding of sizes."""
    # A fraction such as 224 / 232 has been rounded, and must still give 232.
    height, width = (math.floor(side / fraction + 1e-4) for side in frame)
    if resize == "crop":
        high, wide = cut.size[0], cut.size[1] * aspect
        whole = round if rounding == "timm" and height != width else int
        if height * wide >= width * high:
            width = min(max(width, whole(height * wide / high)), _MAX_SIDE)
        else:
            height = min(max(height, whole(width * high / wide)), _MAX_SIDE)
    top, left = (round(rest / 2) if rounding == "timm" else rest // 2 for rest in (height - frame[0], width - frame[1]))
    return Geometry(cut, (height, width), (top, left), (0, 0, *frame))


def _centred(outer: Size, shaped_like: tuple[float, float]) -> Box:
    ratio = min(outer[0] / shaped_like[0], outer[1] / shaped_like[1])
    height, width = (max(1, round(side * ratio)) for side in shaped_like)
    return (outer[0] - height) // 2, (outer[1] - width) // 2, height, width
