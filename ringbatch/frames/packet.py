"""A compressed picture on its way to a decoder."""

from msgspec import Struct

from ringbatch.frames.chunk import Label

VIDEO_ENCODINGS = ("h264", "h265")
ENCODINGS = (*VIDEO_ENCODINGS, "jpeg", "png")


class Packet(Struct, gc=False):
    """Video is one access unit in Annex B form, in decoding order. A key frame carries its parameter sets."""

    encoding: str
    data: bytes
    label: Label
    key: bool = True  # Whether decoding can begin here.
    shown: bool = True  # If not, it gives no frame, as when `fps` thins a camera. Later packets may still need it.
