"""Gives the packets of an open container in the form in which they travel."""

import contextlib
import struct
import time
from collections.abc import Generator, Iterable, Iterator
from fractions import Fraction
from typing import Any

from msgspec import Struct

from ringbatch.errors import ResourceError, import_extra
from ringbatch.errors.url_secrets import is_url
from ringbatch.frames.packet import VIDEO_ENCODINGS
from ringbatch.transform.view import WHOLE, View
from ringbatch.video.bitstream import AccessUnits, Unit
from ringbatch.video.camera import v4l2
from ringbatch.video.camera.ffmpeg_log import captured
from ringbatch.video.camera.opening import failures, is_device, open_camera, video_of
from ringbatch.video.camera.settings import CameraSettings
from ringbatch.video.frames import is_upright

_ENCODINGS = {"h264": "h264", "hevc": "h265", "mjpeg": "jpeg", "png": "png"}
# These carry no times, and FFmpeg makes some up.
_TIMELESS = "mpjpeg", "mjpeg", "jpeg_pipe", "h264", "hevc"
_FALLBACK_RATE = 30
# More than a raw 8K picture.
MAX_PACKET_BYTES = 128 << 20
_MAX_REORDERING = 20_000_000_000


class Demuxed(Struct, gc=False):
    """Times are nanoseconds. A damaged packet has no data."""

    encoding: str  # Empty for a packet that only `context` decodes.
    unit: Unit
    size: int
    duration: int
    arrival: int
    pts: int | None = None
    shown: bool = True
    context: Any = None
    camera_time: int | None = None
    view: View = WHOLE


class Demuxer:
    """It takes the container over. With `decodes_here`, packets stay as the file has them, with all that it says."""

    def __init__(self, settings: CameraSettings, container: Any, decodes_here: bool = False) -> None:
        self._av, self._settings, self._container = import_extra("av", "video"), settings, container
        self._is_device = is_device(settings.url)
        try:
            self._stream = stream = video_of(container)
            self.format = container.format.name
            self.is_file = not self._is_device and (not is_url(settings.url) or bool(container.duration))
            self.is_timed = self.is_file or self.format not in _TIMELESS
            self._bitstream = _ENCODINGS.get(stream.codec_context.name, "")
            self.codec = self._bitstream or stream.codec_context.name
            # Only the file says how to turn its pictures.
            travels = not decodes_here and self._bitstream and (not self.is_file or self._is_upright())
            self.encoding = self._bitstream if travels else ""
        except BaseException:
            container.close()
            raise
        # A decoder finds what the packets themselves say of their pixels' shape. A container may overrule that.
        declared = stream.sample_aspect_ratio
        is_known = declared == (stream.codec_context.sample_aspect_ratio if self._bitstream != "jpeg" else 1)
        self._view = WHOLE if is_known else WHOLE.with_aspect(declared)
        self._period = round(1e9 / Fraction(stream.guessed_rate or stream.average_rate or _FALLBACK_RATE))
        self._tick = (stream.time_base * 1_000_000_000).as_integer_ratio()

    def packets(self) -> Generator[Demuxed, None, None]:
        stream, timeout, is_rtsp = self._stream, self._settings.timeout, self.format == "rtsp"
        headers, annex_b = stream.codec_context.extradata or b"", None
        if self._bitstream in VIDEO_ENCODINGS and headers[:1] == b"\1":
            name = f"{stream.codec_context.name}_mp4toannexb"
            annex_b, headers = import_extra("av.bitstream", "video").BitStreamFilterContext(name, stream), b""
        units, index, encoding = AccessUnits(self._bitstream, headers), stream.index, self.encoding
        is_timed, (ticks, seconds) = self.is_timed, self._tick
        has_begun, reports, heard = False, 0, time.monotonic()
        held, first_field = b"", None  # Packets that have no picture of their own.
        with failures(timeout), captured() as lines, contextlib.closing(self._demux()) as demuxed:
            for packet in demuxed:
                # A device gives an empty packet for a buffer that its driver has marked as damaged.
                if packet.stream_index != index or not (packet.size or self._is_device):
                    if not self.is_file and time.monotonic() - heard > timeout:
                        raise ResourceError(f"it has sent no video for {timeout:g} s")
                    continue
                # FFmpeg learns of a loss from what comes next, while it is still gathering this picture.
                damaged = bool(is_rtsp and lines) and any("RTP: missed" in text for *_, text in lines)
                damaged = damaged or packet.is_corrupt or not 0 < packet.size <= MAX_PACKET_BYTES
                lines.clear()
                unit, is_whole = self._unit_of(packet, units, annex_b)
                if is_whole and not damaged and not unit.has_picture:
                    held += b"" if encoding else bytes(packet)
                    first_field = packet if unit.is_first_field else None
                    continue
                damaged, first = damaged or not is_whole, first_field or packet
                if self._bitstream not in VIDEO_ENCODINGS:
                    unit.key, unit.reorders = bool(self._bitstream) or packet.is_keyframe, not self._bitstream
                    unit.disposable = bool(self._bitstream)
                elif self.is_file and not unit.key and first.is_keyframe and self._bitstream == "h264":
                    unit.key = True
                if not has_begun and unit.key and unit.refreshes and self._bitstream == "h265":
                    encoding = "h265"  # The container's own decoder can't begin there.
                if not encoding:
                    unit.data = held + bytes(packet) if held else packet
                if damaged:
                    unit.data, unit.key = b"", False
                unit.follows &= not damaged
                reported = is_rtsp and packet.has_sidedata("prft") and bytes(packet.get_sidedata("prft"))
                reports, has_begun = reports + bool(reported), has_begun or unit.key
                yield Demuxed(
                    encoding,
                    unit,
                    packet.size,
                    packet.duration * ticks // seconds if packet.duration and not first_field else self._period,
                    time.time_ns(),
                    first.pts * ticks // seconds if is_timed and first.pts is not None else None,
                    not packet.is_discard,
                    None if encoding else stream.codec_context,
                    # The first report lands on the picture before its own.
                    1000 * struct.unpack_from("q", reported)[0] if reported and reports > 1 else None,
                    self._view,
                )
                held, first_field, heard = b"", None, time.monotonic()

    def close(self) -> None:
        if not self._is_device:
            self._container.close()

    def _demux(self) -> Any:
        if self._is_device:
            return v4l2.watched_packets(self._container, self._settings.url, self._settings.timeout)
        return self._container.demux()

    def _unit_of(self, packet: Any, units: AccessUnits, annex_b: Any) -> tuple[Unit, bool]:
        """The packet's unit, and whether it could be read."""
        if not self.encoding and self._bitstream not in VIDEO_ENCODINGS:
            return Unit(b""), True
        try:  # The filter empties the packet that it is given.
            (converted,) = annex_b.filter(self._av.Packet(bytes(packet))) if annex_b else (packet,)
        except (self._av.FFmpegError, ValueError):
            return Unit(b""), False
        unit = units.read(data := bytes(converted))
        return unit, unit.has_picture or data.lstrip(b"\0").startswith(b"\1")

    def _is_upright(self) -> bool:
        with open_camera(self._settings) as container, contextlib.suppress(self._av.FFmpegError):
            (stream := video_of(container)).codec_context.thread_count = 1
            for frame in container.decode(stream):
                return is_upright(frame)
        return True


def on_one_timeline(packets: Iterable[Demuxed]) -> Iterator[tuple[Demuxed, int, int]]:
    """A file's packets, each with its time and the latest time so far. Where times jump, recordings were joined."""
    shift, latest = 0, None
    for packet in packets:
        following = 0 if latest is None else latest + packet.duration
        time = following if packet.pts is None else packet.pts + shift
        if latest is not None and time < latest - (0 if packet.unit.key else _MAX_REORDERING):
            shift, time = shift + following - time, following
        latest = time if latest is None else max(latest, time)
        yield packet, time, latest
