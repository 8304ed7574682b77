"""JPEG by libjpeg-turbo, which is faster at a half, a quarter or an eighth of the size, and notices missing data."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ringbatch.errors import FrameError, import_extra
from ringbatch.transform.image import Image
from ringbatch.transform.view import View
from ringbatch.video.jpeg_parts import BGR_START, Parts
from ringbatch.video.target import Target

# A picture that has lost its way leaves more over than this, which is no padding of one repeated byte.
_MOST_LEFT_OVER = 1024
_LEFT_OVER = re.compile(r"Corrupt JPEG data: (\d+) extraneous bytes before marker")


class JpegDecoder:
    """For one source. What follows from a header is worked out again only when that changes."""

    def __init__(self, targets: Sequence[Target], max_pixels: int, view: View) -> None:
        self._targets, self._max_pixels, self._view = targets, max_pixels, view
        self._turbo: Any = None
        self._header: object = None
        self._options: dict[str, Any] = {}
        self._reduction = 1
        self._like: Image | None = None

    def decode(self, data: bytes) -> tuple[Image, int]:
        """The picture, and by how much it is smaller than its header says."""
        self._turbo = self._turbo or import_extra("simplejpeg", "video")
        try:
            try:
                size, pixels = self._read_header(data), self._turbo.decode_jpeg(data, **self._options)
            except ValueError:
                size, pixels = self._decode_if_whole(Parts.of(data))
        except (ValueError, KeyError) as error:  # The second is for a sampling that it has no name for.
            raise FrameError(f"a JPEG can't be read: {error}") from None
        color, plane = ("grey", pixels[..., 0]) if pixels.shape[2] == 1 else ("rgb", pixels)
        color = "bgr" if color == "rgb" and data.startswith(BGR_START) else color
        if not self._like or self._like.color != color:
            self._like = Image(color, [plane], view=self._view).with_planes(())
        return self._like.with_planes([plane]), self._reduction if pixels.shape[:2] != size else 1

    def _read_header(self, data: bytes) -> tuple[int, int]:
        if (header := self._turbo.decode_jpeg_header(data, strict=False)) != self._header:
            self._prepare(*header[:3])
            self._header = header
        return header[0], header[1]

    def _decode_if_whole(self, parts: Parts) -> tuple[tuple[int, int], Any]:
        """libjpeg names only its first complaint, so one about padding could hide that the picture is cut."""
        size, decode = self._read_header(data := parts.joined()), self._turbo.decode_jpeg
        try:
            return size, decode(data, **self._options)
        except ValueError as error:
            if not (left_over := _LEFT_OVER.match(str(error))) or int(left_over[1]) > _MOST_LEFT_OVER:
                raise
        # A whole picture takes nothing from bytes that follow its data, so more of them can't change it.
        pixels, padded = (decode(each, strict=False, **self._options) for each in (data, parts.joined(b"\x5a" * 32)))
        if not np.array_equal(pixels, padded):
            raise ValueError("a part of its data is missing")
        return size, pixels

    def _prepare(self, height: int, width: int, space: str) -> None:
        if not 0 < height * width <= self._max_pixels:
            raise ValueError(f"it has {width}x{height} pixels, more than the stream's spec or convert.max_bytes allows")
        reduction = min((target.reduction((height, width), self._view) for target in self._targets), default=1)
        size = {"min_height": -(-height // reduction), "min_width": -(-width // reduction)} if reduction > 1 else {}
        self._options = {"colorspace": "GRAY" if space == "Gray" else "RGB", **size}
        self._reduction, self._like = reduction, None
