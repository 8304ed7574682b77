"""Opens a camera, a device or a video file, and gives its packets in the form in which they travel."""

import contextlib
import errno
import logging
import struct
import time
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

from ringbatch.errors import ResourceError, import_extra
from ringbatch.ingest.cameras.settings import CameraSettings
from ringbatch.transform.decoding.access_units import AccessUnits
from ringbatch.transform.images import MAX_PIXELS
from ringbatch.transform.video_frames import is_upright
from ringbatch.url_secrets import is_url

_ENCODINGS = {"h264": "h264", "hevc": "h265", "mjpeg": "jpeg", "png": "png"}
# These carry no times, and FFmpeg makes some up.
_TIMELESS = "mpjpeg", "mjpeg", "jpeg_pipe", "h264", "hevc"
_FALLBACK_RATE = 30
# Seconds that opening gets, however short `timeout` is. Servers wait for up to 4 s before they refuse a password.
_LEAST_TO_OPEN = 5.0
# More than a raw 8K picture.
_MAX_PACKET_BYTES = 128 << 20
_MAX_REORDERING = 20_000_000_000
# Left alone, FFmpeg reads a second or more before it gives the first packet.
_QUICK_START = {"analyzeduration": "1", "fpsprobesize": "0"}
_RTSP = {"probesize": "32", "allowed_media_types": "video", "buffer_size": str(4 << 20)}
# A queue makes FFmpeg tell of a missing packet, also one that a relay has lost before it sends the rest over TCP.
_RTP_QUEUES = {"tcp": {"reorder_queue_size": "2"}, "udp": {"reorder_queue_size": "500", "max_delay": "100000"}}


@dataclass(slots=True)
class Demuxed:
    encoding: str  # Empty for a codec that only `context` decodes.
    data: bytes
    context: Any
    key: bool
    disposable: bool
    follows: bool
    shown: bool
    pts: int | None  # Nanoseconds, as are the rest.
    duration: int
    arrival: int
    camera_time: int | None


class Demuxer:
    """The URL must have been expanded. No error quotes it."""

    def __init__(self, settings: CameraSettings) -> None:
        self._av = import_extra("av", "video")
        where, self._timeout = settings.url, settings.timeout
        is_device = not is_url(where) and Path(where).is_char_device()
        self._location, self._options = _how_to_open(where, settings, is_device)
        with self._failures(), self._failures_to_open():
            self._container = open_container(self._location, **self._options)
        try:
            self._stream = stream = video_of(self._container)
            self.format = self._container.format.name
            self.is_file = not is_device and (not is_url(where) or bool(self._container.duration))
            self.encoding = _ENCODINGS.get(stream.codec_context.name, "")
            with self._failures():
                if self.is_file and self.encoding and not self._is_upright():
                    self.encoding = ""  # Only the file says how to turn its pictures.
        except BaseException:
            self.close()
            raise
        self._period = round(1e9 / Fraction(stream.guessed_rate or stream.average_rate or _FALLBACK_RATE))

    def packets(self) -> Generator[Demuxed, None, None]:
        """From the first key frame on."""
        stream, started, missed = self._stream, False, False
        headers = stream.codec_context.extradata or b""
        annex_b = None
        if self.encoding in ("h264", "h265") and headers[:1] == b"\1":
            name = f"{stream.codec_context.name}_mp4toannexb"
            annex_b, headers = import_extra("av.bitstream", "video").BitStreamFilterContext(name, stream), b""
        units, tick = AccessUnits(self.encoding, headers), stream.time_base * 1_000_000_000
        timed, reports = self.is_file or self.format not in _TIMELESS, 0
        context = None if self.encoding else stream.codec_context
        with self._failures(), self._missed_rtp_packets() as has_missed:
            heard = time.monotonic()
            for packet in self._container.demux():
                if packet.stream_index != stream.index or not packet.size:
                    if not self.is_file and time.monotonic() - heard > self._timeout:
                        raise ResourceError(f"it has sent no video for {self._timeout:g} s")
                    continue
                # FFmpeg learns of a loss from what comes next, while it is still gathering this picture.
                damaged = has_missed() or packet.is_corrupt or packet.size > _MAX_PACKET_BYTES
                if not damaged and annex_b:
                    try:
                        (packet,) = annex_b.filter(packet)
                    except (self._av.FFmpegError, ValueError):
                        damaged = True
                unit = units.read(bytes(packet))
                key = unit.key and (bool(self.encoding) or packet.is_keyframe) and not damaged
                started, missed = started or key, missed or damaged
                reported = packet.has_sidedata("prft") and bytes(packet.get_sidedata("prft"))
                reports += bool(reported)
                if started and unit.has_picture:
                    yield Demuxed(
                        self.encoding,
                        b"" if damaged else unit.data,
                        context,
                        key,
                        unit.disposable,
                        unit.follows and not missed,
                        not packet.is_discard,
                        round(packet.pts * tick) if timed and packet.pts is not None else None,
                        round(packet.duration * tick) if packet.duration else self._period,
                        time.time_ns(),
                        # The first report lands on the picture before its own.
                        1000 * struct.unpack_from("q", reported)[0] if reported and reports > 1 else None,
                    )
                    missed = damaged
                heard = time.monotonic()

    def close(self) -> None:
        self._container.close()

    def _is_upright(self) -> bool:
        with open_container(self._location, **self._options) as container:
            (stream := video_of(container)).codec_context.thread_count = 1
            with contextlib.suppress(self._av.FFmpegError):
                for frame in container.decode(stream):
                    return is_upright(frame)
        return True

    @contextlib.contextmanager
    def _missed_rtp_packets(self) -> Iterator[Any]:
        with self._av.logging.Capture() if self.format == "rtsp" else contextlib.nullcontext([]) as lines:

            def has_missed() -> bool:
                found = any("RTP: missed" in text for _, _, text in lines)
                lines.clear()
                return found

            yield has_missed

    @contextlib.contextmanager
    def _failures_to_open(self) -> Iterator[None]:
        """FFmpeg has the same few words for a server that is slow and for one that sends no video."""
        began, patience = time.monotonic(), max(self._timeout, _LEAST_TO_OPEN)
        try:
            yield
        except self._av.FFmpegError as error:
            vague = self._av.ExitError, self._av.InvalidDataError, self._av.EOFError
            if "timeout" not in self._options or not (isinstance(error, vague) or error.errno == errno.EIO):
                raise
            if time.monotonic() - began >= patience:
                raise ResourceError(f"opening it timed out after {patience:g} s") from None
            advice = "Check the host's name, and that the URL is that of a video stream and not of a web page"
            raise ResourceError(f"it gave no video ({error.strerror}). {advice}") from None

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except self._av.ExitError:
            raise ResourceError(f"it has been silent for {self._timeout:g} s") from None
        except (self._av.FFmpegError, OSError) as error:
            raise ResourceError(str(error.strerror)) from None


def notice_lost_rtp_packets() -> None:
    """Only FFmpeg's log tells of them, and a picture of H.265 that lacks a piece decodes without complaint.

    That log belongs to the whole process, so this is for processes of ringbatch's own. It stays unprinted.
    """
    av = import_extra("av", "video")
    av.logging.set_level(av.logging.WARNING)
    av.logging.set_skip_repeated(False)
    logging.getLogger("libav").propagate = False
    logging.getLogger("libav").addHandler(logging.NullHandler())


def on_one_timeline(packets: Iterable[Demuxed]) -> Iterator[tuple[Demuxed, int, int]]:
    """A file's packets, each with its time and the latest time so far. Where times jump, recordings were joined."""
    shift, latest = 0, None
    for packet in packets:
        following = 0 if latest is None else latest + packet.duration
        time = following if packet.pts is None else packet.pts + shift
        if latest is not None and time < latest - (0 if packet.key else _MAX_REORDERING):
            shift, time = shift + following - time, following
        latest = time if latest is None else max(latest, time)
        yield packet, time, latest


def open_container(location: str, **options: Any) -> Any:
    """Tags that are not UTF-8, as some cameras write them, are no reason to refuse a video."""
    av = import_extra("av", "video")
    if int(av.__version__.partition(".")[0]) < 19:  # From 19 on, PyAV takes any tags and has no such option.
        options["metadata_errors"] = "replace"
    return av.open(location, **options)


def video_of(container: Any) -> Any:
    """Its first video stream that is not cover art."""
    cover = import_extra("av", "video").stream.Disposition.attached_pic
    videos = sorted(container.streams.video, key=lambda each: bool(each.disposition & cover))
    codec = videos[0].codec_context if videos else None
    if not codec or codec.width * codec.height > MAX_PIXELS:
        raise ResourceError(f"it has no video stream of up to {MAX_PIXELS:,} pixels that FFmpeg decodes")
    return videos[0]


def _how_to_open(where: str, settings: CameraSettings, is_device: bool) -> tuple[str, dict[str, Any]]:
    limits = {"max_pixels": str(MAX_PIXELS), "threads": "1"}  # For the pictures that FFmpeg decodes as it opens.
    if is_device:
        asked = {"video_size": settings.size, "framerate": settings.rate, "input_format": settings.format}
        options = {key: str(value) for key, value in asked.items() if value}
        return where, {"format": "v4l2", "options": limits | _QUICK_START | options}
    if not is_url(where):
        return f"file:{where}", {"options": limits}  # A name with a colon in it is still a file.
    options = limits | _QUICK_START
    if where.lower().startswith("rtsp"):
        options |= _RTSP | _RTP_QUEUES[settings.transport] | {"rtsp_transport": settings.transport}
    return where, {"timeout": (max(settings.timeout, _LEAST_TO_OPEN), settings.timeout), "options": options}
