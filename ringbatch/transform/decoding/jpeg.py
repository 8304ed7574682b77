"""JPEG by libjpeg-turbo, which is faster at a half, a quarter or an eighth of the size, and notices missing data."""

import re
from collections.abc import Sequence
from typing import Any

from ringbatch.errors import FrameError, import_extra
from ringbatch.transform.decoding.target import Target
from ringbatch.transform.image import Image

# Many webcams pad their pictures with a few bytes. A picture that has lost its way leaves far more over.
_PADDED = re.compile(r"Corrupt JPEG data: \d{1,2} extraneous bytes before marker")


class JpegDecoder:
    """For one source. What follows from a header is worked out again only when that changes."""

    def __init__(self, targets: Sequence[Target], max_pixels: int) -> None:
        self._targets, self._max_pixels = targets, max_pixels
        self._turbo: Any = None
        self._header: object = None
        self._options: dict[str, Any] = {}
        self._reduction = 1
        self._like: Image | None = None

    def decode(self, data: bytes) -> tuple[Image, int]:
        """The picture, and by how much it is smaller than its header says."""
        self._turbo = turbo = self._turbo or import_extra("simplejpeg", "video")
        try:
            if (header := turbo.decode_jpeg_header(data, strict=False)) != self._header:
                self._prepare(*header[:3])
                self._header = header
            try:
                pixels = turbo.decode_jpeg(data, **self._options)
            except ValueError as error:
                if not _PADDED.match(str(error)):
                    raise
                pixels = turbo.decode_jpeg(data, strict=False, **self._options)
        except (ValueError, KeyError) as error:  # The second is for a sampling that it has no name for.
            raise FrameError(f"a JPEG can't be read: {error}") from None
        color, plane = ("grey", pixels[..., 0]) if pixels.shape[2] == 1 else ("rgb", pixels)
        self._like = self._like or Image(color, [plane]).with_planes(())
        return self._like.with_planes([plane]), self._reduction if pixels.shape[:2] != header[:2] else 1

    def _prepare(self, height: int, width: int, space: str) -> None:
        if not 0 < height * width <= self._max_pixels:
            raise ValueError(f"it has {width}x{height} pixels, more than the stream's spec or convert.max_bytes allows")
        reduction = min((target.reduction((height, width)) for target in self._targets), default=1)
        size = {"min_height": -(-height // reduction), "min_width": -(-width // reduction)} if reduction > 1 else {}
        self._options = {"colorspace": "GRAY" if space == "Gray" else "RGB", **size}
        self._reduction, self._like = reduction, None
