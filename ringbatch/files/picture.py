"""Fits decoded images to a stream.

A picture has 8 bits, or says how many it has. Any other image holds measurements, which keep their values.
"""

import functools
import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ringbatch.errors import ConfigError, FrameError
from ringbatch.frames.spec import Field, Spec, notation
from ringbatch.transform.colors import DTYPES, FORMATS
from ringbatch.transform.conversion import recipe_of
from ringbatch.transform.converter import Converter
from ringbatch.transform.image import Image
from ringbatch.transform.images import as_declared, with_channels
from ringbatch.transform.recipe import Recipe
from ringbatch.transform.view import WHOLE, Cut
from ringbatch.video import decoder
from ringbatch.video.frames import image_of

# An array is RGB `[H,W,3]` or grey `[H,W]`, of any dtype.
Pixels: TypeAlias = Image | NDArray[Any]
Size: TypeAlias = tuple[int, int]


def natural_spec(pixels: Pixels) -> Spec:
    dtype = "uint8" if _is_picture(pixels) else str(pixels.dtype)
    return Spec.parse(notation(dtype, (1 if _is_grey(pixels) else 3, *_size(pixels))))


def as_seen(image: Image, with_square_pixels: bool) -> Image:
    """With its view applied, since an array can't carry one."""
    cut, aspect = Cut.of(image.size, image.view), image.view.aspect if with_square_pixels else None
    (height, width), wider = cut.size, (aspect or 1) ** (-1 if cut.transposed else 1)
    size = round(height / min(wider, 1)), round(width * max(wider, 1))
    if cut == Cut.of(size):
        return image.with_view(WHOLE)
    planes = _converted(image, Field("", image.dtype, (1 if _is_grey(image) else 3, *size)), 1)
    return Image("rgb" if len(planes) == 3 else "grey", tuple(planes), image.bits)


class Picture:
    """The size and layout that a stream wants its images in. One that converts them itself takes any size."""

    def __init__(self, spec: Spec) -> None:
        self._recipe, self._field = recipe_of(spec), spec.fields[0]
        shape = self._field.shape
        self._channels_first = len(shape) == 3 and shape[0] in (1, 3)
        channels, *size = shape if self._channels_first else (*(shape[2:] or (1,)), *shape[:2])
        number = (self._field.carrier.kind in "iuf" and self._field.dtype != "bfloat16") or self._recipe
        if len(spec.fields) > 1 or self._field.ragged or len(size) != 2 or channels not in (1, 3) or not number:
            raise ConfigError(
                f"images can't be sent to a stream of {spec}. It needs integers or floats, "
                "shaped [3,H,W] or [H,W,3] for RGB, or [1,H,W], [H,W,1] or [H,W] for grey."
            )
        self._size, self._channels = (size[0], size[1]), channels

    def fit_video(self, decoded: decoder.Picture) -> NDArray[Any]:
        """Where ordinary video is wanted as RGB of its own size, the bytes are those that PyAV's users get."""
        image, recipe = decoded.image, self._recipe
        if decoded.frame and FORMATS[image.color].is_yuv and image.dtype == "uint8":
            keeps_size = image.size == self._size or (recipe and recipe.resize != "none")
            if keeps_size and (recipe.color in ("rgb", "bgr") if recipe else self._channels == 3):
                image = image_of(decoded.frame, as_rgb=True).with_view(image.view)
        return self.fit(image)

    def fit(self, pixels: Pixels) -> NDArray[Any]:
        """A picture becomes 0 to 1 in a stream of floats."""
        if isinstance(pixels, Image) and pixels.view != WHOLE:
            pixels = as_seen(pixels, bool(self._recipe and self._recipe.resize in ("crop", "letterbox")))
        if self._recipe:
            return self._for_conversion(pixels, self._recipe)
        wanted = self._field.carrier
        if not _is_picture(pixels):
            plain = self._unchanged(_plain(pixels, self._channels, self._size, str(pixels.dtype)))
        elif wanted.kind == "f":
            plain = _plain(pixels, self._channels, self._size, wanted.name)
        else:  # A uint16 or wider stream has room for all the bits of a deep video.
            dtype = "uint8" if wanted.itemsize == 1 else str(pixels.dtype)
            plain = self._unchanged(_plain(pixels, self._channels, self._size, dtype))
        if plain.ndim == 2:
            return plain.reshape(self._field.shape)
        return plain.transpose(2, 0, 1) if self._channels_first else plain

    def _for_conversion(self, pixels: Pixels, recipe: Recipe) -> NDArray[Any]:
        size = _size(pixels)
        if recipe.resize == "none" and not recipe.region:
            size = self._size[::-1] if recipe.rotate % 180 else self._size
        array = _as_it_came(pixels, recipe) if isinstance(pixels, Image) and size == pixels.size else None
        if array is not None:
            return array if _is_picture(pixels) else self._checked(array, pixels, recipe)
        channels = 1 if recipe.color == "grey" or _is_grey(pixels) else 3
        if _is_picture(pixels):
            return as_declared(_plain(pixels, channels, size, "uint8"), recipe)
        return as_declared(self._checked(_plain(pixels, channels, size, str(pixels.dtype)), pixels, recipe), recipe)

    def _checked(self, values: NDArray[Any], pixels: Pixels, recipe: Recipe) -> NDArray[Any]:
        """Measurements, unless the stream's conversion would blend or clamp them."""
        if recipe.bits and values.dtype == np.uint16:  # The stream says that they are a picture.
            if (most := int(values.max())) >> recipe.bits:
                raise FrameError(f"it has values up to {most}, but the stream's convert.bits is {recipe.bits}.")
            return values
        resizes = recipe.geometry((values.shape[0], values.shape[1]), self._size).resizes
        is_depth = _is_grey(pixels) and FORMATS[recipe.color].packing != "mosaic"
        takes_nearest = recipe.interpolation_for(recipe.color == "grey" and values.dtype == np.uint16) == "nearest"
        if is_depth and resizes and recipe.interpolation == "auto" and not takes_nearest:
            raise FrameError(
                f"its pixels are {values.dtype}, as in a depth map, and the stream's resizing would blend them into "
                'values that nobody measured. Set convert.interpolation = "nearest", or convert.bits for a picture.'
            )
        if self._field.carrier.kind in "iu" and self._field.dtype != "bfloat16":
            if (recipe.scale, set(recipe.mean), set(recipe.std)) == (1, {0}, {1}):
                self._unchanged(values)
            elif len(finite := values[np.isfinite(values)]):
                ends = np.array([[finite.min()], [finite.max()]], float)
                results, limits = (ends * recipe.scale - recipe.mean) / recipe.std, np.iinfo(self._field.carrier)
                if results.min() < limits.min - 1 or results.max() > limits.max + 1:
                    raise FrameError(
                        f"its values, {finite.min()} to {finite.max()}, would be clamped in {self._field}. "
                        "Change convert.scale, or give the stream a wider dtype."
                    )
        if values.dtype.name in DTYPES:
            return values
        if not _keeps(values, np.dtype("float32")):
            raise FrameError(f"conversion works in float32, which would change its {values.dtype}. Leave convert out.")
        return values.astype(np.float32)

    def _unchanged(self, values: NDArray[Any]) -> NDArray[Any]:
        if not _keeps(values, self._field.carrier):
            raise FrameError(
                f"its pixels are {values.dtype.name}, which a stream of {self._field} would spoil. Make the stream "
                f"{values.dtype.name}, or to scale a picture down, give it convert with bits or scale."
            )
        return values.astype(self._field.carrier, copy=False)


def _keeps(values: NDArray[Any], dtype: np.dtype[Any]) -> bool:
    if np.can_cast(values.dtype, dtype):
        return True
    if dtype.itemsize == 1 < values.itemsize:  # Not even a dark frame, as the next would be refused.
        return False
    with np.errstate(invalid="ignore", over="ignore"):
        result = values.astype(dtype)
    rounding = 1e-7 if values.dtype == np.float64 and dtype == np.float32 else 0
    return np.allclose(result, values, rounding, 0, equal_nan=True)


def _plain(pixels: Pixels, channels: int, size: Size, dtype: str) -> NDArray[Any]:
    """RGB `[H,W,3]` or grey `[H,W]`. A picture runs from 0 to 1 if `dtype` is a float."""
    to_unit = _is_picture(pixels) and np.dtype(dtype).kind == "f"
    if isinstance(pixels, Image) and FORMATS[pixels.color].packing in ("grey", "pixels") and not pixels.bits:
        parts = [np.asarray(part) for part in pixels.components]
        if len(pixels.planes) > 1 or pixels.color == "grey":
            pixels = np.stack(parts, 2) if len(parts) > 1 else parts[0]
        else:
            pixels = np.asarray(pixels.planes[0])[..., slice(2, None, -1) if pixels.color == "bgr" else slice(3)]
    if not isinstance(pixels, Image):
        # Between two depths lies one that nobody measured. Colours can be blended.
        blends = pixels.dtype == np.uint8 or (pixels.dtype == np.uint16 and pixels.ndim == 3)
        if not blends and _size(pixels) != size:
            pixels = pixels[np.ix_(*map(_nearest, _size(pixels), size))]
        if _size(pixels) == size:
            pixels = with_channels(pixels, channels)
            return np.asarray(np.divide(pixels, 255, dtype=dtype)) if to_unit else pixels
        pixels = Image("grey" if pixels.ndim == 2 else "rgb", [pixels])
    for step in _halvings(pixels.size, size):
        planes = _converted(pixels, Field("", pixels.dtype, (1 if _is_grey(pixels) else channels, *step)), 1)
        pixels = Image("rgb" if len(planes) == 3 else "grey", tuple(planes), pixels.bits)
    out = _converted(pixels, Field("", "float32" if to_unit else dtype, (channels, *size)), 1 / 255 if to_unit else 1)
    if to_unit:
        out = out.clip(0, 1, out=out).astype(dtype, copy=False)
    return out.transpose(1, 2, 0) if channels == 3 else out[0]


def _halvings(have: Size, want: Size) -> list[Size]:
    """The sizes on the way down. No step more than halves a side, so that fine detail can't alias."""
    counts = [max(0, math.ceil(math.log2(side / end)) - 1) for side, end in zip(have, want, strict=True)]
    return [(want[0] << min(left, counts[0]), want[1] << min(left, counts[1])) for left in range(max(counts), 0, -1)]


def _converted(image: Image, field: Field, scale: float) -> NDArray[Any]:
    out = np.empty(field.shape, field.carrier)
    _converter(Recipe(resize="stretch", scale=scale), field).convert(image, out)
    return out


_converter = functools.lru_cache(32)(Converter)


@functools.lru_cache(32)
def _nearest(have: int, want: int) -> NDArray[Any]:
    """Which pixels along an axis are kept. Resizing their numbers serves dtypes that the converter doesn't take."""
    field = Field("", "float32", (1, 1, want))
    out = np.empty(field.shape, np.float32)
    numbers = Image("grey", [np.arange(have, dtype=np.float32)[None]])
    Converter(Recipe(resize="stretch", interpolation="nearest"), field).convert(numbers, out)
    return out.ravel().astype(np.intp).clip(0, have - 1)


def _as_it_came(image: Image, recipe: Recipe) -> NDArray[Any] | None:
    """The one array that a driver would give, if the stream takes this YUV or Bayer format itself."""
    form = FORMATS[image.color]
    if image.color != recipe.color or form.packing in ("pixels", "grey"):
        return None
    planes = [np.asarray(plane) for plane in image.planes]
    if form.packing == "mosaic":
        return planes[0]
    needs = {
        "matrix": image.matrix,
        "range": None if image.full_range is None else "full" if image.full_range else "limited",
        "bits": None if image.color == "p010" else image.bits,
    }
    for key, value in needs.items():
        if value not in (None, getattr(recipe, key)):
            raise FrameError(f"its {key} is {value}, so the stream's convert.{key} must be that too.")
    if len(planes) == 1 or image.color == "i444":
        return planes[0] if len(planes) == 1 else np.stack(planes)
    if image.size[0] % 2 or image.size[1] % 2:
        return None
    return np.concatenate([plane.ravel() for plane in planes]).reshape(-1, image.size[1])


def _is_picture(pixels: Pixels) -> bool:
    return pixels.dtype == "uint8" or (isinstance(pixels, Image) and bool(pixels.bits))


def _is_grey(pixels: Pixels) -> bool:
    return pixels.color == "grey" if isinstance(pixels, Image) else pixels.ndim == 2


def _size(pixels: Pixels) -> Size:
    return pixels.size if isinstance(pixels, Image) else (pixels.shape[0], pixels.shape[1])
