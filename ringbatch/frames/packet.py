"""A compressed picture on its way to a decoder."""

from typing import Any

from msgspec import Struct

from ringbatch.errors import FrameError, quoted
from ringbatch.frames.chunk import Chunk, Label

VIDEO_ENCODINGS = ("h264", "h265")
ENCODINGS = (*VIDEO_ENCODINGS, "jpeg", "png")
# Each packet that is dropped costs the frames up to the next key frame, so a sender may run about a second ahead.
PACKETS_IN_FLIGHT = 32

_OTHER_NAMES = {"avc": "h264", "hevc": "h265", "jpg": "jpeg", "mjpeg": "jpeg"}
_START_CODES = b"\0\0\1", b"\0\0\0\1"
_STARTS = {"h264": _START_CODES, "h265": _START_CODES, "jpeg": (b"\xff\xd8",), "png": (b"\x89PNG",)}


class Packet(Struct, gc=False):
    """Video is one access unit in Annex B form, in decoding order. A key frame carries its parameter sets."""

    encoding: str
    data: bytes
    label: Label
    key: bool = True  # Whether decoding can begin here.
    shown: bool = True  # If not, it gives no frame, as when `fps` thins a camera. Later packets may still need it.


class Encoded(Chunk, gc=False, kw_only=True):
    """A packet between its sender and a queue. It has one seq, as any frame has, but no arrays."""

    encoding: str
    data: bytes
    shown: bool = True
    frame_seq: int | None = None  # A replay's frames keep the seqs that they had.


def encoding_named(name: object) -> str:
    folded = name.strip().lower().replace(".", "") if isinstance(name, str) else ""
    if (encoding := _OTHER_NAMES.get(folded, folded)) not in ENCODINGS:
        raise FrameError(f"encoding must be {' or '.join(map(quoted, ENCODINGS))}, not {quoted(name)}.")
    return encoding


def packet_bytes(packet: Any, encoding: str) -> bytes:
    """From anything that has a buffer, such as PyAV's packets and the arrays of `cv2.imencode`."""
    try:
        data = packet if type(packet) is bytes else memoryview(packet).tobytes()
    except (TypeError, ValueError):
        raise FrameError(f"a packet must be bytes, not {quoted(packet)}. Use push for arrays.") from None
    if not data.startswith(_STARTS[encoding]):
        raise FrameError(wrong_start(data, encoding))
    return data


def wrong_start(data: bytes, encoding: str) -> str:
    hint = " Those of an MP4 file need the filter h264_mp4toannexb or hevc_mp4toannexb." * (encoding in VIDEO_ENCODINGS)
    came = data[:4].hex(" ") or "nothing"
    return f"a {encoding} packet starts with {_STARTS[encoding][-1].hex(' ')}, but this one starts with {came}.{hint}"
