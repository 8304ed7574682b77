"""Still images, through Pillow."""

import io
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringbatch.errors import FrameError, import_extra

SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".pgm", ".ppm"}
_FORMATS = "JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM"
# Twice an 8K frame. A header that claims more is refused before anything is decoded.
MAX_PIXELS = 1 << 26

warnings.filterwarnings("ignore", r"Image size \(\d+ pixels\) exceeds limit")  # MAX_PIXELS is lower, and refuses.


def decode_image(data: bytes | Path, name: str, formats: Sequence[str] = _FORMATS) -> NDArray[Any]:
    """Upright pixels: `uint8[H,W,3]` as RGB with no alpha, or `[H,W]` of `uint8`, `uint16` or `float32`."""
    pillow, operations = import_extra("PIL.Image", "sensors"), import_extra("PIL.ImageOps", "sensors")
    try:
        with pillow.open(io.BytesIO(data) if isinstance(data, bytes) else data, formats=formats) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it claims {image.width}x{image.height} pixels, over the limit of {MAX_PIXELS:,}")
            image.load()
            operations.exif_transpose(image, in_place=True)
            if image.mode.startswith("I"):
                return np.asarray(image).clip(0, 65535).astype(np.uint16)
            mode = {"1": "L", "L": "L", "LA": "L", "F": "F"}.get(image.mode, "RGB")
            return np.asarray(image if image.mode == mode else image.convert("RGBA").convert(mode))
    except pillow.UnidentifiedImageError:
        raise FrameError(f"can't read {name}: it is not {' or '.join(formats)}.") from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise FrameError(f"can't read {name}: {error}.") from error
