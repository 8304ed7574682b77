"""Video files, through PyAV."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringbatch.errors import ConfigError, import_extra, quoted
from ringbatch.frames.spec import Spec

_FALLBACK_RATE = 30.0


class Picture:
    """The size and layout that a stream wants its images in."""

    def __init__(self, spec: Spec) -> None:
        field = spec.fields[0]
        self._field, shape = field, field.shape
        self._channels_first = len(shape) == 3 and shape[0] in (1, 3)
        channels, *size = shape if self._channels_first else (*(shape[2:] or (1,)), *shape[:2])
        number = field.dtype == "uint8" or field.carrier.kind == "f"
        if len(spec.fields) > 1 or field.ragged or len(size) != 2 or channels not in (1, 3) or not number:
            raise ConfigError(
                f"a video can't be sent to a stream of {spec}. It needs uint8 or floats, "
                "shaped [3,H,W] or [H,W,3] for RGB, or [1,H,W], [H,W,1] or [H,W] for grey."
            )
        self.options = {"height": size[0], "width": size[1], "format": "rgb24" if channels == 3 else "gray"}

    def arrange(self, pixels: NDArray[np.uint8]) -> NDArray[Any]:
        """`pixels` are `[H,W,3]` or `[H,W]`. Floats run from 0 to 1."""
        if pixels.ndim == 2:
            pixels = pixels.reshape(self._field.shape)
        elif self._channels_first:
            pixels = pixels.transpose(2, 0, 1)
        return pixels if self._field.dtype == "uint8" else np.divide(pixels, 255, dtype=self._field.carrier)


class Video:
    """Opens the file at once, so that a bad one is refused before anything is sent."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._av = import_extra("av", "video")
        with self._open() as container:
            stream = container.streams.video[0]
            self.frames: int | None = stream.frames or None
            self.period = 1 / float(stream.average_rate or stream.guessed_rate or _FALLBACK_RATE)

    def read(self, picture: Picture) -> Iterator[tuple[float, NDArray[Any]]]:
        """Each frame, with its time in seconds from the first."""
        count, first, seconds = 0, None, -self.period
        with self._open() as container:
            try:
                for frame in container.decode(video=0):
                    if frame.is_corrupt:
                        raise self._unreadable(f"frame {count} is damaged")
                    first = frame.time if first is None else first
                    seconds = seconds + self.period if frame.time is None else frame.time - first
                    yield seconds, picture.arrange(frame.to_ndarray(**picture.options))
                    count += 1
            except self._av.FFmpegError as error:
                raise self._unreadable(f"{error.strerror}, after {count} frames") from error
        if not count:
            raise self._unreadable("it has no frames")

    def _open(self) -> Any:
        try:
            container = self._av.open(f"file:{self.path}")  # A name with a colon in it is still a file.
        except (self._av.FFmpegError, OSError) as error:
            raise self._unreadable(str(error.strerror)) from error
        if not container.streams.video:
            container.close()
            raise self._unreadable("it has no video stream")
        return container

    def _unreadable(self, cause: str) -> ConfigError:
        return ConfigError(f"can't read {quoted(self.path.name)} as a video: {cause}.")
