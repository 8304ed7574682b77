"""What a field holds, as far as its spec and recipe say, and its values as a person would see them."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ringbatch.frames.spec import Field
from ringbatch.transform.recipe import Recipe

# More lines than this can't be told apart in one plot.
MOST_LINES = 64
# From the lowest point to the highest.
_HEIGHT_COLOURS = np.array([(40, 90, 255), (40, 220, 140), (255, 230, 40), (255, 70, 40)])


def is_cloud(field: Field) -> bool:
    """Rows of a few columns, unlike a grey image."""
    narrow = len(field.shape) == 2 and 3 <= field.shape[1] <= 16
    return narrow and not field.dtype.startswith("complex") and (field.ragged or "float" in field.dtype)


def is_cloud_by_column(field: Field) -> bool:
    """`[3,N]`, which is too flat for an image."""
    return len(field.shape) == 2 and field.shape[0] in (3, 4) and "float" in field.dtype and not field.ragged


def is_image(field: Field) -> bool:
    shape = field.shape
    coloured = len(shape) == 3 and (shape[0] in (1, 3, 4) or shape[2] in (1, 3, 4))
    return (len(shape) == 2 or coloured) and not field.ragged and not field.dtype.startswith("complex")


def kind_of(field: Field, recipe: Recipe | None) -> str:
    """One of "plot", "cloud", "depth", "picture", or "tensor" for anything else."""
    if not recipe and not field.ragged and math.prod(field.shape) <= MOST_LINES:
        return "plot"
    if is_cloud(field) or is_cloud_by_column(field):
        return "cloud"
    if not is_image(field):
        return "tensor"
    is_grey = len(field.shape) == 2 or field.shape[0 if field.shape[0] in (1, 3, 4) else 2] == 1
    is_picture = recipe and (recipe.color != "grey" or recipe.bits or round(255 * recipe.scale, 2) == 1)
    return "depth" if is_grey and (field.dtype == "uint16" or "float" in field.dtype) and not is_picture else "picture"


def channels_last(frame: Any) -> Any:
    """A view `[H,W,1 or 3]` of an image's tensor."""
    if frame.ndim == 2:
        return frame[..., None]
    return (frame.permute(1, 2, 0) if frame.shape[0] in (1, 3, 4) else frame)[..., :3]


def before_recipe(pixels: NDArray[np.float32], recipe: Recipe | None) -> NDArray[np.float32]:
    """Without `scale`, `mean`, `std` and `to`."""
    if not recipe:
        return pixels
    std, mean = (np.array(values, np.float32) / (recipe.scale or 1) for values in (recipe.std, recipe.mean))
    return np.asarray((pixels * std + mean)[..., :: -1 if recipe.to == "bgr" else 1])


def as_bytes(images: Any, recipe: Recipe | None) -> NDArray[np.uint8]:
    """For a tensor whose last axis is the channels. All its images get one contrast."""
    pixels = before_recipe(images.float().numpy(), recipe)
    is_as_sent = not images.is_floating_point() or (recipe and recipe.scale != 1)
    is_finite = np.isfinite(pixels)
    low, high = pixels.min(where=is_finite, initial=np.inf), pixels.max(where=is_finite, initial=-np.inf)
    if images.dtype is torch.uint16 and (bits := recipe and recipe.bits):
        pixels = pixels * (255 / ((1 << bits) - 1))
    elif images.dtype is torch.uint16 and images.shape[-1] == 3:  # Nothing says how many of its bits are used.
        pixels = pixels * (255 / max(255, (1 << int(high).bit_length()) - 1))
    elif images.dtype is torch.bool or (not is_as_sent and low > -0.01 and high < 1.01):
        pixels = pixels * 255
    elif low < -2 or high > 257:  # Depths, or values normalised in some way that isn't known here.
        pixels = (pixels - low) * (255 / ((high - low) or 1))
    return np.asarray(np.nan_to_num(pixels, posinf=0).round().clip(0, 255), np.uint8)


def height_colours(heights: NDArray[Any], low: float, high: float) -> NDArray[np.uint8]:
    stops = np.linspace(low, high, len(_HEIGHT_COLOURS))
    return np.stack([np.interp(heights, stops, channel) for channel in _HEIGHT_COLOURS.T], 1).astype(np.uint8)
