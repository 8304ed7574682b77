"""A camera that sends JPEGs over HTTP, as a stream or one for each request. FFmpeg only fetches the bytes.

Cameras get boundaries, types and lengths wrong in many ways, so pictures are found by their own markers.
"""

import errno
import re
import threading
import time
from collections.abc import Callable, Generator, Iterator
from itertools import chain
from typing import Any

from ringbatch.errors import ResourceError
from ringbatch.runtime import deadline
from ringbatch.video.bitstream import Unit
from ringbatch.video.camera.demuxer import MAX_PACKET_BYTES, Demuxed
from ringbatch.video.camera.opening import failures, open_camera
from ringbatch.video.camera.settings import CameraSettings
from ringbatch.video.jpeg_parts import END, SCAN, START, segments

# Requests a second to a camera that answers with one picture, unless it has `fps`.
POLL_RATE = 10
_PNG, _JPEG = b"\x89PNG", START + b"\xff"
_PICTURES = re.compile(rb"\x89PNG|\s*(--|content-|[\t\r\n -~]*\xff\xd8\xff)", re.I)
_TEXT = re.compile(rb"[\t\r\n -~]*\xff?\xd8?")
_END_OR_NEXT = re.compile(rb"\xff[\xd8\xd9]")
_LONGEST_LEAD = 4096


class HttpPictures:
    is_file = is_timed = False

    def __init__(self, settings: Callable[[], CameraSettings], closed: threading.Event, explains_login: bool) -> None:
        self._settings, self._closed, self.codec = settings, closed, "jpeg"
        self._request(explains_login)

    @property
    def has_pictures(self) -> bool:
        return bool(_PICTURES.match(self._lead))

    @property
    def is_web_page(self) -> bool:
        return self._lead.lstrip().lower().startswith((b"<!doctype html", b"<html"))

    def packets(self) -> Generator[Demuxed, None, None]:
        while True:
            count, period = 0, 1 / (self._settings().fps or POLL_RATE)
            with failures(timeout := self._settings().timeout):
                chunks = chain([self._lead], self._chunks)
                self.codec = "png" if self._lead.startswith(_PNG) else "jpeg"
                for data in [_whole(chunks)] if self.codec == "png" else jpegs_in(chunks, timeout):
                    count += 1
                    yield Demuxed(
                        self.codec, Unit(data, disposable=True), len(data), round(period * 1e9), time.time_ns()
                    )
            self.close()
            if count != 1 or self._closed.wait(deadline.left(self._asked_at + period, period)):
                return
            self._request(False)

    def close(self) -> None:
        self._container.close()

    def _request(self, explains_login: bool) -> None:
        self._asked_at, self._lead = time.monotonic(), b""
        self._container = open_camera(self._settings(), as_bytes=True, explains_login=explains_login)
        self._chunks = _chunks_of(self._container)
        with failures(self._settings().timeout):
            while (
                len(self._lead) < _LONGEST_LEAD and _TEXT.fullmatch(self._lead) and (chunk := next(self._chunks, None))
            ):
                self._lead += chunk


def jpegs_in(chunks: Iterator[bytes], timeout: float) -> Iterator[bytes]:
    """One that is cut, or has no end marker, comes as it is. The decoder judges it."""
    buffer, searched, heard = bytearray(), 0, time.monotonic()
    for chunk in chunks:
        buffer += chunk
        while True:
            if not searched:  # The header is passed by its lengths, since it may have a thumbnail in it.
                del buffer[: start if (start := buffer.find(_JPEG)) >= 0 else -2]
                kind, _, end = [(0, 0, len(START)), *segments(buffer)][-1]
                if start < 0 or end > len(buffer) or not (kind == SCAN or _END_OR_NEXT.search(buffer, end)):
                    break
                searched = end
            if not (following := _END_OR_NEXT.search(buffer, searched)):
                searched = max(searched, len(buffer) - 1)
                break
            end = following.end() if following[0] == END else following.start()
            yield _without_boundary(bytes(buffer[:end]))
            del buffer[:end]
            searched, heard = 0, time.monotonic()
        if len(buffer) > MAX_PACKET_BYTES or time.monotonic() - heard > timeout:
            raise ResourceError(f"it has sent no JPEG for {timeout:g} s")
    if buffer.startswith(_JPEG):
        yield _without_boundary(bytes(buffer))


def _without_boundary(data: bytes) -> bytes:
    if data.endswith(END):
        return data
    boundary = data.rfind(b"\n--", -_LONGEST_LEAD)
    return data[:boundary].removesuffix(b"\r") if boundary > 0 else data


def _whole(chunks: Iterator[bytes]) -> bytes:
    data = bytearray()
    for chunk in chunks:
        data += chunk
        if len(data) > MAX_PACKET_BYTES:
            raise ResourceError(f"its picture has over {MAX_PACKET_BYTES:,} bytes")
    return bytes(data)


def _chunks_of(container: Any) -> Iterator[bytes]:
    try:
        yield from (bytes(packet) for packet in container.demux() if packet.size)
    except OSError as error:
        # FFmpeg says this of a body that has no length and ends when the camera hangs up, as HTTP allows.
        if error.errno != errno.EIO:
            raise
