"""A stream's `convert` setting: what its images look like when they come, and what is done to them. No torch."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from ringbatch import checks
from ringbatch.errors import ConfigError, quoted

# How one image of each colour format is shaped, if its layout is "hwc".
SHAPES = {"rgb": "[H,W,3 or 4]", "bgr": "[H,W,3 or 4]", "grey": "[H,W]", "nv12": "[H*3/2,W]", "yuyv": "[H,W,2]"}
DTYPES = "uint8", "uint16", "float32"


class Geometry(NamedTuple):
    """The part `source` of an image goes to the part `target` of the frame. Each is top, left, height, width."""

    source: tuple[int, int, int, int]
    target: tuple[int, int, int, int]

    def describe(self) -> dict[str, list[float]]:
        """A point of the image lies at `point * scale + offset` in the frame. Both are x, y."""
        scale = [self.target[axis] / self.source[axis] for axis in (3, 2)]
        return {"scale": scale, "offset": [self.target[at] - self.source[at] * scale[1 - at] for at in (1, 0)]}


@dataclass(frozen=True)
class Recipe:
    color: str = "rgb"
    layout: str = "hwc"
    to: str = "rgb"
    resize: str = "none"
    antialias: bool = False
    fill: float = 0.0
    scale: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    # A 4K RGB image. Each producer's lane has room for a few of this size.
    max_bytes: int = 3840 * 2160 * 3

    @classmethod
    def checked(cls, table: object, channels: int) -> "Recipe":
        if not isinstance(table, Mapping):
            raise ConfigError(f'it must be a table such as {{ color = "bgr" }}, not {quoted(table)}.')
        given: dict[str, Any] = vars(cls()) | checks.keys(table, [field.name for field in fields(cls)])
        if not isinstance(given["antialias"], bool):
            raise ConfigError(f"antialias must be true or false, not {quoted(given['antialias'])}.")
        recipe = cls(
            checks.choice("color", given["color"], [*SHAPES, "gray"]).replace("gray", "grey"),
            checks.choice("layout", given["layout"], ("hwc", "chw")),
            checks.choice("to", given["to"], ("rgb", "bgr")),
            checks.choice("resize", given["resize"], ("none", "stretch", "crop", "letterbox")),
            given["antialias"],
            _numbers("fill", given["fill"], 1)[0],
            _numbers("scale", given["scale"], 1)[0],
            _numbers("mean", given["mean"], channels),
            _numbers("std", given["std"], channels),
            checks.whole("max_bytes", given["max_bytes"], 1, 1 << 30),
        )
        if 0 in recipe.std:
            raise ConfigError("std can't be 0.")
        return recipe

    @property
    def rank(self) -> int:
        return 2 if self.color in ("grey", "nv12") else 3

    @property
    def shape_text(self) -> str:
        return "[3 or 4,H,W]" if self.channels_first else SHAPES[self.color]

    @property
    def channels_first(self) -> bool:
        return self.layout == "chw" and self.color in ("rgb", "bgr")

    def size_of(self, shape: tuple[int, ...]) -> tuple[int, int] | None:
        """The height and width of an image of this shape, or None if it isn't one."""
        if len(shape) != self.rank or 0 in shape:
            return None
        height, width, *channels = (*shape[1:], shape[0]) if self.channels_first else shape
        if self.color == "nv12":
            return None if height % 3 or width % 2 else (height // 3 * 2, width)
        if self.color == "yuyv":
            return (height, width) if channels == [2] and not width % 2 else None
        return (height, width) if channels in ([], [3], [4]) else None

    def geometry(self, size: tuple[int, int], frame: tuple[int, ...]) -> Geometry:
        def centred(outer: tuple[int, ...], shaped_like: tuple[int, ...]) -> tuple[int, int, int, int]:
            ratio = min(outer[0] / shaped_like[0], outer[1] / shaped_like[1])
            height, width = (max(1, round(side * ratio)) for side in shaped_like)
            return (outer[0] - height) // 2, (outer[1] - width) // 2, height, width

        return Geometry(
            centred(size, frame if self.resize == "crop" else size),
            centred(frame, size if self.resize == "letterbox" else frame),
        )


def _numbers(key: str, value: object, count: int) -> tuple[float, ...]:
    values = checks.listed(value)
    real = all(isinstance(v, numbers.Real) and not isinstance(v, bool) and math.isfinite(v) for v in values)
    if not real or len(values) not in (1, count):
        raise ConfigError(f"{key} must be a number{f' or a list of {count}' * (count > 1)}, not {quoted(value)}.")
    return tuple(map(float, values))
