"""The numbers that turn an image's samples into a frame's values, for every kernel. No torch."""

from typing import NamedTuple

import numpy as np

from ringbatch.errors import FrameError
from ringbatch.frames.spec import Field
from ringbatch.transform.colors import FORMATS, MATRICES
from ringbatch.transform.image import Image
from ringbatch.transform.recipe import Recipe


class Levels(NamedTuple):
    """A channel of the frame is `pixel * gain + offset`, and `fill` in a letterbox's bars.

    Pixels run from 0 to `white`. For YUV, each row of `to_rgb` weighs Y, U, V and 1.
    """

    white: float
    to_rgb: tuple[tuple[float, ...], ...] | None
    gain: tuple[float, ...]
    offset: tuple[float, ...]
    fill: tuple[float, ...]


def levels_for(image: Image, recipe: Recipe, field: Field) -> Levels:
    bits = used_bits(image)
    white = float((1 << (bits or 16)) - 1)
    # One `scale` and one `fill` then suit cameras of any depth. A uint16 frame has room for all their bits.
    to_255 = 255 / white if bits and field.dtype != "uint16" else 1
    mean, std = (np.broadcast_to(values, field.shape[:1]) for values in (recipe.mean, recipe.std))
    gain, offset = recipe.scale / std, -mean / std
    return Levels(
        white,
        _yuv_to_rgb(image, bits) if FORMATS[image.color].is_yuv else None,
        *(tuple(values.tolist()) for values in (gain * to_255, offset, recipe.fill * gain + offset)),
    )


def used_bits(image: Image) -> int | None:
    """None for samples that keep their values."""
    if image.dtype == "uint16":
        return image.bits or (10 if image.color == "p010" else None)
    return 8 if image.dtype == "uint8" else None


def clamping_warning(image: Image, levels: Levels, field: Field) -> str | None:
    """Says so if most of what the image can hold lies outside the range of the frame's dtype."""
    if field.dtype == "bfloat16" or field.carrier.kind == "f" or image.dtype == "float32":
        return None
    limits, white = np.iinfo(field.carrier), levels.white
    if not used_bits(image):
        white = 1023  # The least that a camera sends in 16 bits. A `scale` that suits it was chosen with care.
    values = np.linspace(0, white, 100)[:, None] * levels.gain + levels.offset
    if ((values < limits.min - 0.5) | (values > limits.max + 0.5)).mean() <= 0.6:
        return None
    way_out = "Check convert.scale, mean and std"
    if not used_bits(image):
        way_out = "Set convert.bits to the number of bits that the camera uses, or set convert.scale"
    return (
        f"most values of a {image.dtype} image don't fit in {field}, and are clamped to {limits.min} or {limits.max}. "
        f"{way_out}, or give the stream a wider dtype."
    )


def _yuv_to_rgb(image: Image, bits: int | None) -> tuple[tuple[float, ...], ...]:
    if not bits:
        raise FrameError(f"a uint16 {image.color} image needs bits, the number of bits that its samples use.")
    red, green, blue = MATRICES[image.matrix or "bt601"]
    from_u, from_v = 2 * (1 - blue), 2 * (1 - red)
    matrix = np.array([[1, 0, from_v], [1, -from_u * blue / green, -from_v * red / green], [1, from_u, 0]])
    step, white = 1 << (bits - 8), (1 << bits) - 1
    if not image.full_range:  # In 8 bits, Y runs from 16 to 235, and U and V from 16 to 240.
        matrix *= white / (np.array([219, 224, 224]) * step)
    constant = -matrix @ (np.array([0 if image.full_range else 16, 128, 128]) * step)
    if image.color == "p010":  # Its bits are the high ones.
        matrix /= 1 << (16 - bits)
    return tuple(map(tuple, np.column_stack([matrix, constant]).tolist()))
