"""image_transport's compressedDepth: a PNG or an RVL image, after a header."""

import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringbatch.errors import FrameError
from ringbatch.transform.images import MAX_PIXELS, decode_image

# A float depth is stored as the 16-bit number `numerator / depth + offset`, with 0 for no depth.
_HEADER = struct.Struct("<4xff")


def compressed_depth(data: bytes, encoding: str, transport: str) -> NDArray[Any]:
    is_float = encoding.startswith("32f")
    if len(data) < _HEADER.size + 8:
        raise FrameError(f"it has {len(data)} bytes, too few for a compressed depth map.")
    body = data if data.startswith(b"\x89PNG") and not is_float else data[_HEADER.size :]  # Some drivers omit it.
    stored = _rvl(body) if transport.endswith("rvl") else decode_image(body, "its depth map", ("PNG",))
    if not is_float:
        return stored
    numerator, offset = _HEADER.unpack_from(data)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(stored, numerator / (stored.astype(np.float32) - offset), np.nan).astype(np.float32)


def _rvl(data: bytes) -> NDArray[Any]:
    """Pairs of runs: a count of zeros, a count of other pixels, and the difference of each from the one before."""
    width, height = struct.unpack_from("<II", data)
    # The longest code of a pixel, with its share of the counts, is under 4 bytes.
    if not 0 < width * height <= MAX_PIXELS or len(data) > 4 * width * height + 32:
        raise FrameError(f"its RVL data claims {width}x{height} pixels in {len(data)} bytes.")
    numbers = _rvl_numbers(data[8:])
    is_difference, is_set = np.zeros(len(numbers), bool), np.zeros(width * height, bool)
    at = pixel = 0
    while pixel < len(is_set) and at + 2 <= len(numbers):
        zeros, others = numbers[at : at + 2].tolist()
        is_difference[at + 2 : at + 2 + others] = is_set[pixel + zeros : pixel + zeros + others] = True
        at, pixel = at + 2 + others, pixel + zeros + others
    if pixel != len(is_set) or at > len(numbers):
        raise FrameError(f"its RVL data doesn't hold {width}x{height} pixels.")
    zigzag, depths = numbers[is_difference], np.zeros(len(is_set), np.uint16)
    depths[is_set] = np.cumsum((zigzag >> 1) ^ -(zigzag & 1)) & 0xFFFF
    return depths.reshape(height, width)


def _rvl_numbers(data: bytes) -> NDArray[Any]:
    """Each 32-bit word has 8 nibbles, the highest first. A nibble is 3 bits of a number, and a bit for "more"."""
    octets = np.frombuffer(data, "<u4", len(data) // 4).astype(">u4").view(np.uint8)
    nibbles = np.stack([octets >> 4, octets & 15], 1).ravel()
    ends = np.flatnonzero(nibbles < 8)
    starts = np.concatenate([[0], ends + 1])[:-1]
    numbers = np.zeros(len(ends), np.int64)
    for place in range(min(11, int((ends - starts).max(initial=0)) + 1)):
        longer = np.flatnonzero(starts + place <= ends)
        numbers[longer] |= (nibbles[starts[longer] + place] & 7).astype(np.int64) << 3 * place
    return numbers
