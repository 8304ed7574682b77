"""Which compressed images go to the daemon as they are, to be decoded straight into the ring."""

from typing import Any

from sensor_msgs.msg import CompressedImage

from ringbatch.files.ros import images
from ringbatch.frames.packet import VIDEO_ENCODINGS
from ringbatch.transform.conversion import recipe_of
from ringbatch.video.bitstream import AccessUnits

# A PNG's bytes 24 and 25 are its bits and its kind of colour. With 16 bits it may be depth, which needs checks.
_PLAIN_PNG = b"\x08\x00", b"\x08\x02"


def encoding_of(message: Any, spec: Any) -> str | None:
    """None if the bridge must decode it, as the daemon would give other frames than `rb.from_ros` does."""
    if (video := images.video_codec(message)) in VIDEO_ENCODINGS and not images.color_in_luma(message):
        return video
    if not isinstance(message, CompressedImage):
        return None
    form = message.format.strip().lower()
    recipe = recipe_of(spec)
    if not recipe or recipe.resize == "none" or len(spec.fields) > 1:
        return None
    # Only the format tells of a mosaic, or that the encoder took red for blue.
    if "bayer" in form or "compressed rgb" in form or "compresseddepth" in form:
        return None
    start = bytes(message.data[:26])
    if start.startswith(b"\xff\xd8"):
        return "jpeg"
    return "png" if start.startswith(b"\x89PNG") and start[24:] in _PLAIN_PNG else None


class KeyFrameGate:
    """Holds video back from a gap until the next key frame. The daemon can't see what was lost before the bridge."""

    def __init__(self) -> None:
        self._next_position: int | None = None

    def admits(self, data: bytes, encoding: str, position: int) -> bool:
        if position == self._next_position:
            return True
        unit = AccessUnits(encoding).read(data)
        if unit.key:
            self._next_position = position
        return unit.key or not unit.has_picture

    def sent(self, position: int) -> None:
        if position == self._next_position:
            self._next_position = position + 1
