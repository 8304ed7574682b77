"""A stream's `convert` setting: what its images look like when they come, and what is done to them. No torch."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from ringbatch.errors import ConfigError, FrameError, checks, quoted
from ringbatch.transform.colors import FORMATS, MATRICES
from ringbatch.transform.geometry import Geometry, fitted, resized_then_cropped
from ringbatch.transform.view import WHOLE, Box, Cut, View

_OTHER_NAMES = {"gray": "grey", "rgba": "rgb", "bgra": "bgr"}
# The keys that say what a sender's arrays are. The others say what is made of them.
INPUT_KEYS = "color", "layout", "max_bytes", "bits", "matrix", "range", "width"
_INTERPOLATIONS = {name: name for name in ("auto", "linear", "cubic", "nearest")} | {
    "bilinear": "linear",
    "bicubic": "cubic",
}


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
    interpolation: str = "auto"
    # The pixels of each row that belong to the image. The rest is padding.
    width: int | None = None
    originals: bool = False
    # What decodes H.264 and H.265 for a ring on a GPU.
    decoder: str = "cpu"
    crop_fraction: float | None = None
    # The library whose rounding `crop_fraction` follows. They can differ by a pixel.
    crop_rounding: str = "transformers"
    region: Box | None = None
    rotate: int = 0
    flip: str = "none"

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
            _INTERPOLATIONS[checks.choice("interpolation", given["interpolation"], _INTERPOLATIONS)],
            None if given["width"] is None else checks.whole("width", given["width"], 1, 1 << 30),
            checks.flag("originals", given["originals"]),
            checks.choice("decoder", given["decoder"], ("cpu", "nvdec")),
            None if given["crop_fraction"] is None else _numbers("crop_fraction", given["crop_fraction"], 1)[0],
            checks.choice("crop_rounding", given["crop_rounding"], ("transformers", "timm")),
            *View.checked(given)[:3],
        )
        if recipe.crop_fraction is not None and not 0.01 <= recipe.crop_fraction <= 1:
            raise ConfigError(f"crop_fraction must be from 0.01 to 1, such as 0.875, not {recipe.crop_fraction:g}.")
        if recipe.crop_fraction and recipe.resize not in ("crop", "stretch"):
            raise ConfigError(f'crop_fraction needs resize = "crop" or "stretch", not "{recipe.resize}".')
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
        if self.resize == "none":
            return (
                fits
                and other.resize == "none"
                and (self.region, self.rotate % 180) == (other.region, other.rotate % 180)
            )
        return fits and self.region in (None, other.region)

    @property
    def view(self) -> View:
        return View(self.region, self.rotate, self.flip)

    @property
    def lacks_scale(self) -> bool:
        """Whether its `mean` and `std` are made for pixels from 0 to 1, as ImageNet's are, which it doesn't give."""
        return self.scale == 1 and all(0.1 < value < 0.7 for value in (*self.mean, *self.std)) and self.color != "grey"

    def interpolation_for(self, is_depth: bool) -> str:
        """Between two depths lies one that nobody measured."""
        if self.interpolation != "auto":
            return self.interpolation
        return "nearest" if is_depth and not self.antialias else "linear"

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

    def size_misfit(self, size: tuple[int, int], nbytes: int, frame: tuple[int, ...], view: View = WHOLE) -> str | None:
        try:
            if self.region or self.rotate or view != WHOLE:
                size = Cut.of(size, view, self.view).size
        except FrameError as error:
            return str(error)
        if self.resize == "none" and size != frame:
            return 'For another size, set convert.resize to "stretch", "crop" or "letterbox".'
        if nbytes > self.max_bytes:
            return f"That is over the stream's convert.max_bytes, {self.max_bytes}."
        return None

    def geometry(
        self, size: tuple[int, int], frame: tuple[int, ...], crop: Box | None = None, view: View = WHOLE
    ) -> Geometry:
        """`view` is the image's own, which comes before the recipe's. With `crop`, that part stands for the whole."""
        cut, sides = Cut.of(size, view, self.view), (frame[0], frame[1])
        cut, aspect = cut._replace(box=crop or cut.box), (view.aspect or 1) ** (-1 if cut.transposed else 1)
        if self.crop_fraction:
            return resized_then_cropped(cut, aspect, sides, self.resize, self.crop_fraction, self.crop_rounding)
        return fitted(cut, aspect, sides, self.resize)

    def _without_lone_channel(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        lone = len(shape) > 2 and shape[-1] == 1 and FORMATS[self.color].packing in ("grey", "mosaic")
        return shape[:-1] if lone else shape


def _numbers(key: str, value: object, count: int) -> tuple[float, ...]:
    values = [checks.unquoted(each) for each in checks.listed(value)]
    real = all(isinstance(v, numbers.Real) and not isinstance(v, bool) and math.isfinite(v) for v in values)
    if not real or len(values) not in (1, count):
        raise ConfigError(f"{key} must be a number{f' or a list of {count}' * (count > 1)}, not {quoted(value)}.")
    return tuple(map(float, values))
