"""Fits decoded images to a stream."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringbatch.errors import ConfigError, FrameError, import_extra
from ringbatch.frames.spec import Spec, notation
from ringbatch.transform.recipe import Recipe


def natural_spec(pixels: NDArray[Any]) -> Spec:
    return Spec.parse(notation(pixels.dtype.name, (1 if pixels.ndim == 2 else 3, *pixels.shape[:2])))


def as_declared(pixels: NDArray[Any], recipe: Recipe) -> NDArray[Any]:
    """RGB `[H,W,3]` or grey `[H,W]` pixels, as a converting stream expects them."""
    if recipe.color in ("nv12", "yuyv"):
        raise FrameError(f'a decoded image is RGB or grey, but the stream\'s convert.color is "{recipe.color}".')
    pixels = _with_channels(pixels, 1 if recipe.color == "grey" else 3)
    pixels = pixels[..., ::-1] if recipe.color == "bgr" else pixels
    return pixels.transpose(2, 0, 1) if recipe.channels_first else pixels


class Picture:
    """The size and layout that a stream wants its images in. One that converts them itself takes any size."""

    def __init__(self, spec: Spec) -> None:
        self._recipe, self._field = spec.convert, spec.fields[0]
        shape = self._field.shape
        self._channels_first = len(shape) == 3 and shape[0] in (1, 3)
        channels, *size = shape if self._channels_first else (*(shape[2:] or (1,)), *shape[:2])
        number = self._field.dtype in ("uint8", "uint16", "int32") or self._field.carrier.kind == "f" or spec.convert
        if len(spec.fields) > 1 or self._field.ragged or len(size) != 2 or channels not in (1, 3) or not number:
            raise ConfigError(
                f"images can't be sent to a stream of {spec}. It needs uint8, uint16, int32 or floats, "
                "shaped [3,H,W] or [H,W,3] for RGB, or [1,H,W], [H,W,1] or [H,W] for grey."
            )
        self.size = None if spec.convert and spec.convert.resize != "none" else (size[0], size[1])
        self.channels = (1 if spec.convert.color == "grey" else 3) if spec.convert else channels

    def fit(self, pixels: NDArray[Any]) -> NDArray[Any]:
        """8-bit pixels become 0 to 1 in a stream of floats. Deeper ones are measurements, and keep their values."""
        if self.size and pixels.shape[:2] != self.size:
            pillow = import_extra("PIL.Image", "sensors")
            # Between two depths lies one that nobody measured.
            method = pillow.Resampling.BILINEAR if pixels.dtype == np.uint8 else pillow.Resampling.NEAREST
            pixels = np.asarray(pillow.fromarray(pixels).resize(self.size[::-1], method))
        if self._recipe:
            return as_declared(pixels, self._recipe)
        pixels, wanted = _with_channels(pixels, self.channels), self._field.carrier
        if pixels.ndim == 2:
            pixels = pixels.reshape(self._field.shape)
        elif self._channels_first:
            pixels = pixels.transpose(2, 0, 1)
        if not np.can_cast(pixels.dtype, wanted):
            raise FrameError(f"its pixels are {pixels.dtype.name}, which a stream of {self._field} would spoil.")
        if pixels.dtype == np.uint8 and wanted.kind == "f":
            return np.asarray(np.divide(pixels, 255, dtype=wanted))
        return pixels.astype(wanted, copy=False)


def _with_channels(pixels: NDArray[Any], channels: int) -> NDArray[Any]:
    if pixels.ndim == 2:
        return pixels if channels == 1 else np.broadcast_to(pixels[..., None], (*pixels.shape, 3))
    return pixels if channels == 3 else np.asarray(import_extra("PIL.Image", "sensors").fromarray(pixels).convert("L"))
