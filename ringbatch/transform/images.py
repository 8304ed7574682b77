"""Still images. Pillow decodes those of 8 bits. It changes deeper values, so other libraries decode those."""

import io
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringbatch.errors import Error, FrameError, import_extra
from ringbatch.transform.colors import FORMATS, MATRICES
from ringbatch.transform.recipe import Recipe

SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".pgm", ".ppm", ".pnm"}
_FORMATS = "JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM"
# Twice an 8K frame. A header that claims more is refused before anything is decoded.
MAX_PIXELS = 1 << 26
_TIFF_MARKS = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
_NETPBM_MARKS = b"P2", b"P3", b"P5", b"P6"
_PNG_BITS, _PNG_COLOR_TYPE = 24, 25
_ORIENTATION = 274

warnings.filterwarnings("ignore", r"Image size \(\d+ pixels\) exceeds limit")  # MAX_PIXELS is lower, and refuses.


class _Header(NamedTuple):
    """The size of the upright image, and how to get its pixels."""

    width: int
    height: int
    decode: Callable[[], NDArray[Any]]


def decode_image(
    data: bytes | Path,
    name: str,
    formats: Sequence[str] = _FORMATS,
    check_size: Callable[[int, int], object] | None = None,
) -> NDArray[Any]:
    """Upright pixels in the file's own dtype: `[H,W,3]` as RGB with no alpha, or `[H,W]`.

    `check_size(width, height)` is called before any pixel is decoded. An `rb.Error` that it raises passes unchanged.
    """
    pillow = import_extra("PIL.Image", "sensors")
    try:
        with io.BytesIO(data) if isinstance(data, bytes) else data.open("rb") as file:
            width, height, decode = _header(file, formats)
            if not 0 < width * height <= MAX_PIXELS:
                raise ValueError(f"it claims {width}x{height} pixels, and the limit is {MAX_PIXELS:,}")
            if check_size:
                check_size(width, height)
            pixels = decode()
    except Error:
        raise
    except pillow.UnidentifiedImageError:
        raise FrameError(f"can't read {name}: it is not {' or '.join(formats)}.") from None
    except Exception as error:  # The decoders raise many kinds.
        raise FrameError(f"can't read {name}: {error}.") from error
    if pixels.ndim == 3:
        pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]
    return pixels.astype(pixels.dtype.newbyteorder("="), copy=False)


def as_declared(pixels: NDArray[Any], recipe: Recipe) -> NDArray[Any]:
    """RGB `[H,W,3]` or grey `[H,W]` pixels, as a converting stream expects them. Grey ones may be a Bayer mosaic."""
    packing = FORMATS[recipe.color].packing
    if packing == "mosaic" and pixels.ndim == 2:
        return pixels
    if packing not in ("pixels", "grey"):
        raise FrameError(f'a decoded image is RGB or grey, but the stream\'s convert.color is "{recipe.color}".')
    pixels = with_channels(pixels, 1 if packing == "grey" else 3)
    pixels = pixels[..., ::-1] if recipe.color == "bgr" else pixels
    return pixels.transpose(2, 0, 1) if recipe.channels_first else pixels


def with_channels(pixels: NDArray[Any], channels: int) -> NDArray[Any]:
    if pixels.ndim == 2:
        return pixels if channels == 1 else np.broadcast_to(pixels[..., None], (*pixels.shape, 3))
    if channels == 3:
        return pixels
    luma = pixels @ np.array(MATRICES["bt601"], np.result_type(pixels.dtype, np.float32))
    return np.asarray(luma if pixels.dtype.kind == "f" else luma.round(), pixels.dtype)


def _header(file: IO[bytes], formats: Sequence[str]) -> _Header:
    start = file.read(32)
    file.seek(0)
    if "TIFF" in formats and start[:4] in _TIFF_MARKS and (header := _deep_tiff(file)):
        return header
    file.seek(0)
    pillow = import_extra("PIL.Image", "sensors")
    image = pillow.open(file, formats=formats)
    if start[:2] in _NETPBM_MARKS:  # Pillow stretches their values from the largest that the header allows.
        return _Header(image.width, image.height, lambda: _netpbm(file, image.size))
    # A PNG's own getexif decodes the pixels, to look behind them. Pillow gives a TIFF's size already turned.
    orientation = 1 if image.format == "TIFF" else pillow.Image.getexif(image).get(_ORIENTATION, 1)
    if image.format == "PNG" and start[_PNG_BITS] == 16 and start[_PNG_COLOR_TYPE]:
        return _Header(*_turned(image.size, orientation), lambda: _upright(_deep_png(file), orientation))
    return _Header(*_turned(image.size, orientation), lambda: _through_pillow(image))


def _through_pillow(image: Any) -> NDArray[Any]:
    image.load()
    import_extra("PIL.ImageOps", "sensors").exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # A grey PNG of 16 bits.
        return np.asarray(image).astype(np.uint16, copy=False)
    mode = {"1": "L", "L": "L", "LA": "L", "F": "F"}.get(image.mode, "RGB")
    return np.asarray(image if image.mode == mode else image.convert("RGBA").convert(mode))


def _deep_png(file: IO[bytes]) -> NDArray[Any]:
    file.seek(0)
    return np.asarray(import_extra("imagecodecs", "sensors").png_decode(file.read()))


def _netpbm(file: IO[bytes], size: tuple[int, int]) -> NDArray[Any]:
    image = import_extra("netpbmfile", "sensors").NetpbmFile(file)
    if (image.width, image.height) != size:
        raise ValueError("its header is damaged")
    try:
        return np.asarray(image.asarray().reshape(-1, image.height, image.width, image.depth)[0])
    except ValueError:
        raise ValueError(f"it has too few values for {image.width}x{image.height} pixels") from None


def _deep_tiff(file: IO[bytes]) -> _Header | None:
    """None if its samples are plain bytes, or fewer bits."""
    page = import_extra("tifffile", "sensors").TiffFile(file).pages[0]
    if page.dtype in (np.uint8, np.bool_) or page.dtype is None:
        return None
    kind, samples = getattr(page.photometric, "name", page.photometric), page.samplesperpixel
    if kind not in ("MINISBLACK", "MINISWHITE", "RGB") or page.dtype.kind == "c" or samples > 4 or page.imagedepth > 1:
        raise ValueError(f"it is {kind} with {samples} samples of {page.dtype}. A deep TIFF must be grey or RGB")
    orientation = page.tags.valueof(_ORIENTATION, 1)

    def decode() -> NDArray[Any]:
        size = file.seek(0, io.SEEK_END)
        if any(start + length > size for start, length in zip(page.dataoffsets, page.databytecounts, strict=False)):
            raise ValueError("it is cut off")
        planes, _, height, width, _ = page.shaped
        pixels = page.asarray(maxworkers=1).reshape(planes, height, width, -1)
        return _upright(pixels[0] if planes == 1 else pixels[..., 0].transpose(1, 2, 0), orientation)

    return _Header(*_turned((page.imagewidth, page.imagelength), orientation), decode)


def _turned(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    return (size[1], size[0]) if orientation in (5, 6, 7, 8) else size


def _upright(pixels: NDArray[Any], orientation: int) -> NDArray[Any]:
    pixels = pixels.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else pixels
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
