"""Video files, V4L2 cameras and network streams, through PyAV."""

import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ringbatch.errors import Error, import_extra
from ringbatch.files.picture import Picture, natural_spec
from ringbatch.files.source import OnError, Reading, Source, unreadable
from ringbatch.frames.spec import Spec
from ringbatch.transform.images import MAX_PIXELS

log = logging.getLogger("ringbatch")

_FALLBACK_RATE = 30
_SILENCE = 5.0
_RETRY = 0.5


class Video(Source):
    """A live source that drops is opened again for as long as it is read."""

    def __init__(self, where: str) -> None:
        self._av = import_extra("av", "video")
        camera, url = where.startswith("/dev/"), "://" in where
        # Without a URL's password, or anything else before its host.
        super().__init__(where.rpartition("@")[2] if url else Path(where).name)
        self.live = camera or url
        self._where = where if self.live else f"file:{where}"  # A name with a colon in it is still a file.
        self._options: dict[str, Any] = {"format": "v4l2"} if camera else {}
        if url:
            self._options = {"timeout": _SILENCE, "options": {"rtsp_transport": "tcp"}}
        if not self.live:
            with self._open() as container:
                self.frames = container.streams.video[0].frames or None

    def natural_spec(self) -> Spec:
        return natural_spec(next(self._decode(None, "rgb24"))[0])

    def read(self, spec: Spec, on_error: OnError) -> Iterator[Reading]:
        picture, warned = Picture(spec), False
        while True:
            try:
                for pixels, stamp in self._decode(picture.size, "rgb24" if picture.channels == 3 else "gray"):
                    warned = False
                    yield Reading(picture.fit(pixels), time.time_ns() if self.live else stamp)
                cause = f"{self.name} has ended."
            except Error as error:
                if not self.live:
                    on_error(error)
                cause = str(error)
            if not self.live:
                return
            if not warned:
                log.warning("%s Trying again until it is back.", cause)
            warned = True
            time.sleep(_RETRY)

    def _decode(self, size: tuple[int, int] | None, pixel_format: str) -> Iterator[tuple[Any, int]]:
        with self._open() as container:
            stream, count = container.streams.video[0], 0
            period = 1 / float(stream.average_rate or stream.guessed_rate or _FALLBACK_RATE)
            seconds = -period
            try:
                for frame in container.decode(stream):
                    if frame.is_corrupt and not self.live:
                        raise unreadable(self.name, f"frame {count} is damaged")
                    seconds = seconds + period if frame.time is None else frame.time
                    if not frame.is_corrupt:
                        yield _upright(frame, size, pixel_format), round(seconds * 1e9)
                    count += 1
            except self._av.FFmpegError as error:
                raise unreadable(self.name, f"{error.strerror}, after {count} frames") from error
            # A file may list frames that it means not to show, so only a clear shortfall counts.
            if not count or (count < stream.frames and seconds + period < 0.9 * stream.frames * period):
                raise unreadable(self.name, f"it is cut off after {count} of {stream.frames} frames")

    def _open(self) -> Any:
        try:
            container = self._av.open(self._where, **self._options)
        except (self._av.FFmpegError, OSError) as error:
            raise unreadable(self.name, f"{error.strerror}, as a video") from None
        codec = next((stream.codec_context for stream in container.streams.video), None)
        if not codec or codec.width * codec.height > MAX_PIXELS:
            container.close()
            raise unreadable(self.name, f"it has no video stream of up to {MAX_PIXELS:,} pixels")
        return container


def _upright(frame: Any, size: tuple[int, int] | None, pixel_format: str) -> Any:
    quarters = round(frame.rotation / 90) % 4  # Anticlockwise, like `rot90`.
    height, width = (size[::-1] if quarters % 2 else size) if size else (frame.height, frame.width)
    return np.rot90(frame.to_ndarray(height=height, width=width, format=pixel_format), quarters)
