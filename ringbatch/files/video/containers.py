"""Whether a video file is as long as its own structure says. FFmpeg takes a file that ends early for a short one."""

import mmap
import struct
from pathlib import Path

CUT_OFF = "cut off"
_SEGMENT, _CLUSTER = 0x18538067, 0x1F43B675
# What a Matroska cluster holds. The IDs of the elements beside clusters have four bytes.
_IN_CLUSTER = {0xE7, 0xA7, 0xAB, 0xA3, 0xA0, 0xAF, 0x5854, 0xEC, 0xBF}
_TS_SYNC = 0x47


def flaw(path: Path, format_name: str) -> str | None:
    """Such as "cut off". None for a file that is whole, or whose format can't tell."""
    check = {"mov": _mp4, "matroska": _matroska, "avi": _avi, "mpegts": _ts, "flv": _flv}.get(format_name.split(",")[0])
    if not check or not path.is_file() or not path.stat().st_size:
        return None
    with _mapped(path) as data:
        return check(data)


def mp4_cut_at(path: Path) -> int | None:
    """Where the box starts that the file ends in. None if it isn't an MP4 file that is cut off."""
    try:
        with _mapped(path) as data:
            return _cut_box(data)
    except (OSError, ValueError):
        return None


def _mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _mp4(data: mmap.mmap) -> str | None:
    return None if _cut_box(data) is None else CUT_OFF


def _cut_box(data: mmap.mmap) -> int | None:
    at, kinds = 0, set()
    while at + 8 <= len(data):
        size, kind, large = struct.unpack(">I4sQ", data[at : at + 16].ljust(16, b"\xff"))
        size = large if size == 1 else size or len(data) - at
        if size < 8 or at + size > len(data):
            return at if kind in (b"mdat", b"moov", b"moof") else None  # Phones append data of their own.
        at += size
        kinds.add(kind)
    return at if b"mdat" in kinds and b"moov" not in kinds else None


def _avi(data: mmap.mmap) -> str | None:
    at = 0
    while data[at : at + 4] == b"RIFF":
        size = int.from_bytes(data[at + 4 : at + 8], "little")
        if size == 0xFFFFFFFF:  # Written to a pipe.
            return None
        if at + 8 + size > len(data):
            return CUT_OFF
        at += 8 + size + size % 2
    return None


def _ts(data: mmap.mmap) -> str | None:
    for size, sync in ((188, 0), (192, 4), (204, 0)):
        if all(data[at] == _TS_SYNC for at in range(len(data) - size + sync, -1, -size)[:8]):
            return None
    return CUT_OFF


def _flv(data: mmap.mmap) -> str | None:
    """Each tag is followed by its size."""
    size = int.from_bytes(data[-4:], "big")
    start = len(data) - 4 - size
    return None if start > 0 and int.from_bytes(data[start + 1 : start + 4], "big") + 11 == size else CUT_OFF


def _matroska(data: mmap.mmap) -> str | None:
    """A recorder that streams leaves the sizes of the segment and its clusters open, so this looks at each block."""
    at, end = 0, None
    while at < min(len(data), end or len(data)):
        id_bytes = 9 - data[at].bit_length()
        start = at + id_bytes
        size_bytes = 9 - data[start].bit_length() if start < len(data) else 1
        if start + size_bytes > len(data):
            return CUT_OFF
        element = int.from_bytes(data[at:start], "big")
        if size_bytes > 8 or (id_bytes != 4 and element not in _IN_CLUSTER):
            return f"damaged at byte {at:,}"
        unknown = (1 << 7 * size_bytes) - 1
        size = int.from_bytes(data[start : start + size_bytes], "big") & unknown
        at = start + size_bytes
        if size != unknown and at + size > len(data):
            return CUT_OFF if end is None else f"damaged at byte {start:,}"
        if element == _SEGMENT and size not in (0, unknown):
            end = at + size
        at += 0 if element in (_SEGMENT, _CLUSTER) else size
    return None
