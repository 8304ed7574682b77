"""A stream's `convert` setting: what its images look like when they come, and what is done to them. No torch."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from ringbatch import checks
from ringbatch.errors import ConfigError, quoted
from ringbatch.transform.colors import FORMATS, MATRICES

Box = tuple[int, int, int, int]

_OTHER_NAMES = {"gray": "grey", "rgba": "rgb", "bgra": "bgr"}
# The keys that say what a sender's arrays are. The others say what is made of them.
INPUT_KEYS = "color", "layout", "max_bytes", "bits", "matrix", "range", "width"


class Geometry(NamedTuple):
    """The part `source` of an image goes to the part `target` of the frame. Each is top, left, height, width."""

    source: Box
    target: Box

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
    bits: int | None = None
    matrix: str = "bt601"
    range: str = "limited"
    interpolation: str = "linear"
    # The pixels of each row that belong to the image. The rest is padding.
    width: int | None = None
    originals: bool = False
    # What decodes H.264 and H.265 for a ring on a GPU.
    decoder: str = "cpu"

    @classmethod
    def checked(cls, table: object, channels: int) -> "Recipe":
        if not isinstance(table, Mapping):
            raise ConfigError(f'it must be a table such as {{ color = "bgr" }}, not {quoted(table)}.')
        given: dict[str, Any] = vars(cls()) | checks.keys(table, [field.name for field in fields(cls)])
        color = checks.choice("color", given["color"], [*FORMATS, *_OTHER_NAMES])
        recipe = cls(
            _OTHER_NAMES.get(color, color),
            checks.choice("layout", given["layout"], ("hwc", "chw")),
            checks.choice("to", given["to"], ("rgb", "bgr")),
            checks.choice("resize", given["resize"], ("none", "stretch", "crop", "letterbox")),
            checks.flag("antialias", given["antialias"]),
            _numbers("fill", given["fill"], 1)[0],
            _numbers("scale", given["scale"], 1)[0],
            _numbers("mean", given["mean"], channels),
            _numbers("std", given["std"], channels),
            checks.size("max_bytes", given["max_bytes"], 1 << 30),
            None if given["bits"] is None else checks.whole("bits", given["bits"], 8, 16),
            checks.choice("matrix", given["matrix"], MATRICES),
            checks.choice("range", given["range"], ("limited", "full")),
            checks.choice("interpolation", given["interpolation"], ("linear", "nearest")),
            None if given["width"] is None else checks.whole("width", given["width"], 1, 1 << 30),
            checks.flag("originals", given["originals"]),
            checks.choice("decoder", given["decoder"], ("cpu", "nvdec")),
        )
        if 0 in recipe.std:
            raise ConfigError("std can't be 0.")
        if recipe.antialias and recipe.interpolation == "nearest":
            raise ConfigError('antialias blends pixels, and interpolation = "nearest" never does. Leave one out.')
        if recipe.width and recipe.width % 2 and FORMATS[recipe.color].packing == "pairs":
            raise ConfigError(f"{recipe.color} pixels come in pairs, so width must be even, not {recipe.width}.")
        return recipe

    def table(self, whole: bool = False) -> dict[str, Any]:
        """What `checked` reads back. Without the defaults, a new key troubles no peer that doesn't use it."""
        return {key: value for key, value in vars(self).items() if whole or value != getattr(Recipe, key)}

    def takes_images_of(self, other: "Recipe") -> bool:
        """Whether it can convert, and keep, every image that the other has let in."""
        fits = not self.originals or self.max_bytes >= other.max_bytes
        return fits and (self.resize != "none" or other.resize == "none")

    @property
    def rank(self) -> int:
        return FORMATS[self.color].shape_text.count(",") + 1

    @property
    def shape_text(self) -> str:
        form = FORMATS[self.color]
        return "[3 or 4,H,W]" if self.layout == "chw" and form.packing == "pixels" else form.shape_text

    @property
    def channels_first(self) -> bool:
        return self.color == "i444" or (self.layout == "chw" and self.color in ("rgb", "bgr"))

    def is_stack(self, shape: tuple[int, ...]) -> bool:
        """Whether an array's first axis counts images. `[H,W,1]` is one grey or Bayer image."""
        return len(self._without_lone_channel(shape)) > self.rank

    def size_of(self, shape: tuple[int, ...]) -> tuple[int, int] | None:
        """The height and width of an image of this shape, or None if it isn't one."""
        form, shape = FORMATS[self.color], self._without_lone_channel(shape)
        if len(shape) != self.rank or 0 in shape:
            return None
        height, columns, *channels = (*shape[1:], shape[0]) if self.channels_first else shape
        width = self.width or columns
        if form.halved[1] and not channels:  # The rows of U and V follow those of Y.
            rows, luma_rows = (3, 2) if form.halved[0] else (2, 1)
            height = 0 if height % rows else height // rows * luma_rows
        allowed = {"pixels": ([3], [4]), "pairs": ([2],)}.get(form.packing, ([], [3]))
        fits = channels in allowed and width <= columns and not (form.halved[1] and columns % 2)
        return (height, width) if fits and min(height, width) > (form.packing == "mosaic") else None

    def misfit(self, dtype: str, shape: tuple[int, ...], frame: tuple[int, ...]) -> str | None:
        """Why an array is not one image for frames of height and width `frame`, as a sentence. None if it is."""
        form, size = FORMATS[self.color], self.size_of(shape)
        if not size:
            return f"Check the stream's convert.color and convert.{'width' if self.width else 'layout'}."
        if dtype not in form.dtypes:
            return f"Images can be {' or '.join(form.dtypes)}."
        if form.packing == "planar" and dtype == "uint16" and not self.bits:
            return "Set convert.bits to the number of bits that its samples use, such as 10."
        return self.size_misfit(size, math.prod(shape) * np.dtype(dtype).itemsize, frame)

    def size_misfit(self, size: tuple[int, int], nbytes: int, frame: tuple[int, ...]) -> str | None:
        if self.resize == "none" and size != frame:
            return 'For another size, set convert.resize to "stretch", "crop" or "letterbox".'
        if nbytes > self.max_bytes:
            return f"That is over the stream's convert.max_bytes, {self.max_bytes}."
        return None

    def geometry(self, size: tuple[int, int], frame: tuple[int, ...], crop: Box | None = None) -> Geometry:
        """With `crop`, that part of the image stands for the whole."""

        def centred(outer: tuple[int, ...], shaped_like: tuple[int, ...]) -> Box:
            ratio = min(outer[0] / shaped_like[0], outer[1] / shaped_like[1])
            height, width = (max(1, round(side * ratio)) for side in shaped_like)
            return (outer[0] - height) // 2, (outer[1] - width) // 2, height, width

        size, (top, left) = (crop[2:], crop[:2]) if crop else (size, (0, 0))
        source = centred(size, frame if self.resize == "crop" else size)
        return Geometry(
            (top + source[0], left + source[1], *source[2:]),
            centred(frame, size if self.resize == "letterbox" else frame),
        )

    def _without_lone_channel(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        lone = len(shape) > 2 and shape[-1] == 1 and FORMATS[self.color].packing in ("grey", "mosaic")
        return shape[:-1] if lone else shape


def _numbers(key: str, value: object, count: int) -> tuple[float, ...]:
    values = checks.listed(value)
    real = all(isinstance(v, numbers.Real) and not isinstance(v, bool) and math.isfinite(v) for v in values)
    if not real or len(values) not in (1, count):
        raise ConfigError(f"{key} must be a number{f' or a list of {count}' * (count > 1)}, not {quoted(value)}.")
    return tuple(map(float, values))
