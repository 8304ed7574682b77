"""A frame of PyAV's as an upright Image, without a copy in all the usual pixel formats."""

import math
import re
import struct
from dataclasses import replace
from typing import Any

import numpy as np

from ringbatch.transform.colors import FORMATS
from ringbatch.transform.image import Image

# By FFmpeg's AVColorSpace. It takes every other one, and a frame that doesn't say, for BT.601.
_MATRICES = {1: "bt709", 7: "bt709", 9: "bt2020", 10: "bt2020"}
_FULL_RANGE = 2
# FFmpeg's names, without their bits and byte order.
_COLORS = {
    **{f"yuv{kind}{sampling}p": f"i{sampling}" for kind in ("", "j", "a") for sampling in (420, 422, 444)},
    **{f"bayer_{pattern}": f"bayer_{pattern}" for pattern in ("rggb", "bggr", "grbg", "gbrg")},
    "gray": "grey",
    "grayf": "grey",
    "gbrp": "rgb",
    "gbrap": "rgb",
    "gbrpf": "rgb",
    "gbrapf": "rgb",
}
_PLAIN_VIDEO = "yuv420p", "yuvj420p", "yuv422p", "yuvj422p"
_WHOLE_NAMES = {
    "nv12": "nv12",
    "nv21": "nv21",
    "p010": "p010",
    "yuyv422": "yuyv",
    "uyvy422": "uyvy",
    "rgb0": "rgba",
    "bgr0": "bgra",
    **{f"{color}{bits}": color for color in ("rgb", "bgr") for bits in (24, 48)},
    **{f"{color}{bits}": color for color in ("rgba", "bgra") for bits in ("", 64)},
}


def image_of(frame: Any, as_rgb: bool = False) -> Image:
    """The Image views the frame's memory, and keeps it alive. With `as_rgb`, FFmpeg converts it first.

    Grey of over 8 bits, RGB of 16 and floats have no `bits`: they may be depths or temperatures, and keep their values.
    """
    transposed, rows, columns = turn = _orientation(frame)
    upright = turn == (False, 1, 1)
    matrix, full_range = levels_of(frame)
    if as_rgb:
        frame = reformat(frame, format="rgb24")
    elif not _color(frame) or (frame.format.is_bayer and not upright):
        frame = _unpacked(frame, full_range)
    image = _viewed(frame, matrix, full_range)
    if upright:
        return image
    color, planes = (
        ("i422", image.components) if FORMATS[image.color].packing == "pairs" else (image.color, image.planes)
    )
    if color == "i422" and transposed:  # No format has half the rows and all the columns.
        color, planes = "i444", [planes[0], *(np.repeat(plane, 2, 1)[:, : frame.width] for plane in planes[1:])]
    planes = [(plane.swapaxes(0, 1) if transposed else plane)[::rows, ::columns] for plane in planes]
    return replace(image, color=color, planes=planes)


class VideoImages:
    """`image_of` for the frames of one video, with less work for each. Between key frames they are all of one kind."""

    def __init__(self) -> None:
        self._kind: tuple[object, ...] = ()
        self._like: Image
        self._forms: list[tuple[tuple[int, ...], tuple[int, ...]]] = []  # Each plane's shape and strides.

    def of(self, frame: Any) -> Image:
        planes = frame.planes
        kind = frame.format.name, frame.width, frame.height, *[plane.line_size for plane in planes]
        if kind == self._kind and not frame.key_frame:
            forms = zip(planes, self._forms, strict=True)
            return self._like.with_planes([np.ndarray(shape, "u1", plane, 0, steps) for plane, (shape, steps) in forms])
        image = image_of(frame)
        self._kind = kind if kind[0] in _PLAIN_VIDEO and is_upright(frame) else ()
        self._like, self._forms = image.with_planes(()), [(plane.shape, plane.strides) for plane in image.planes]
        return image


def levels_of(frame: Any) -> tuple[str, bool]:
    """Its matrix, and whether it has the full range."""
    full_range = frame.color_range == _FULL_RANGE or frame.format.name.startswith("yuvj")
    return _MATRICES.get(frame.colorspace, "bt601"), full_range


def is_upright(frame: Any) -> bool:
    return _orientation(frame) == (False, 1, 1)


def is_transposed(frame: Any) -> bool:
    return _orientation(frame)[0]


def reformat(frame: Any, **options: Any) -> Any:
    """FFmpeg's threads can spoil the rows where their slices meet, and a forked child would hang on their pool."""
    return frame.reformat(threads=1, **options)


def _color(frame: Any) -> str | None:
    name = re.sub("[lb]e$", "", frame.format.name)
    return None if name.endswith("f16") else _WHOLE_NAMES.get(name) or _COLORS.get(name.rstrip("0123456789"))


def _viewed(frame: Any, matrix: str, full_range: bool) -> Image:
    form, color = frame.format, str(_color(frame))
    bits = form.components[0].bits
    if form.is_bayer:  # Its components share a sample's bits.
        bits = sum(component.bits for component in form.components)
    dtype = "uint8" if bits <= 8 else (">" if form.is_big_endian else "<") + ("u2" if bits <= 16 else "f4")
    planes = frame.planes[:3]
    if form.name.startswith("gbr"):
        planes = [planes[2], planes[0], planes[1]]
    if any(plane.line_size < 0 for plane in planes):  # Stored from the bottom up, which a buffer can't describe.
        return _viewed(_unpacked(frame, full_range), matrix, full_range)
    is_picture = 8 < bits <= 16 and color != "grey" and (bits < 16 or not form.is_rgb)
    buffers = [(plane, plane.line_size) for plane in planes]
    size = frame.height, frame.width
    image = Image.from_buffers(
        color, size, buffers, dtype, bits=bits if is_picture else None, matrix=matrix, full_range=full_range
    )
    return replace(image, planes=[np.asarray(p, dtype[1:]) for p in image.planes]) if dtype[0] == ">" else image


def _unpacked(frame: Any, full_range: bool) -> Any:
    """In a plain format of the same kind. Its size, matrix and range stay as they are."""
    form = frame.format
    deep = form.components[0].bits > 8 or (form.is_bayer and form.bits_per_pixel > 8)
    if form.is_rgb or form.has_palette:
        choices = ["rgb48le", "gbrp16le"] if deep else ["rgb24", "bgr24"]
    elif len(form.components) < 3:
        choices = ["gray16le", "gray16be"] if deep else ["gray", "rgb24"]
    else:
        choices = ["yuv444p16le", "yuv444p16be"] if deep else ["yuv444p", "yuva444p"]
    name = choices[choices[0] == form.name]  # PyAV returns the same frame if the format is the same.
    if not name.startswith("yuv"):
        return reformat(frame, format=name)
    levels = "JPEG" if full_range else "MPEG"
    return reformat(frame, format=name, src_color_range=levels, dst_color_range=levels)


def _orientation(frame: Any) -> tuple[bool, int, int]:
    """Whether to swap the axes, and then the step along rows and along columns: the nearest to the display matrix."""
    # `frame.side_data` would make a cycle of references, and leave the frame's memory to the garbage collector.
    from av.sidedata.sidedata import SideDataContainer

    try:
        matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
        # A pixel at x, y is shown at a * x + c * y, b * x + d * y.
        a, b, _, c, d = (1, 0, 0, 0, 1) if matrix is None else struct.unpack_from("=5i", bytes(matrix))
    except ValueError:  # The frame also has side data that is newer than PyAV, which then lists none.
        a = d = math.cos(math.radians(frame.rotation))
        b = -(c := math.sin(math.radians(frame.rotation)))
    transposed = abs(b) + abs(c) > abs(a) + abs(d)
    down, across = (b, c) if transposed else (d, a)
    return transposed, -1 if down < 0 else 1, -1 if across < 0 else 1
