"""JPEG by libjpeg-turbo, which is faster at a half, a quarter or an eighth of the size, and notices missing data."""

import re
from collections.abc import Callable

from ringbatch.errors import FrameError, import_extra
from ringbatch.transform.image import Image

# Many webcams pad their pictures with a few bytes. A picture that has lost its way leaves far more over.
_PADDED = re.compile(r"Corrupt JPEG data: \d{1,2} extraneous bytes before marker")


def decode_jpeg(data: bytes, max_pixels: int, reduction_for: Callable[[tuple[int, int]], int]) -> tuple[Image, int]:
    """The picture, and by how much it is smaller than its header says."""
    turbo = import_extra("simplejpeg", "video")
    try:
        height, width, space, _ = turbo.decode_jpeg_header(data, strict=False)
        if not 0 < height * width <= max_pixels:
            raise ValueError(f"it has {width}x{height} pixels, more than the stream's spec or convert.max_bytes allows")
        reduction, grey = reduction_for((height, width)), space == "Gray"
        size = {"min_height": -(-height // reduction), "min_width": -(-width // reduction)} if reduction > 1 else {}
        try:
            pixels = turbo.decode_jpeg(data, "GRAY" if grey else "RGB", **size)
        except ValueError as error:
            if not _PADDED.match(str(error)):
                raise
            pixels = turbo.decode_jpeg(data, "GRAY" if grey else "RGB", strict=False, **size)
    except (ValueError, KeyError) as error:  # The second is for a sampling that it has no name for.
        raise FrameError(f"a JPEG can't be read: {error}") from None
    image = Image("grey", [pixels[..., 0]]) if grey else Image("rgb", [pixels])
    return image, reduction * (image.size != (height, width)) or 1
