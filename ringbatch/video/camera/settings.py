"""The `[cameras]` of a config. See docs/cameras.md."""

import contextlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ringbatch.errors import ConfigError, FrameError, checks, quoted
from ringbatch.errors.url_secrets import VARIABLE, is_url, lacks_scheme
from ringbatch.frames import labels
from ringbatch.frames.spec import Spec
from ringbatch.transform.packets import NEEDS, decoding_spec
from ringbatch.transform.view import Box, View
from ringbatch.video.camera.urls import check_host

MAX_CAMERAS = 16384  # A cluster has all of its cameras in one config.
MAX_URL_LENGTH = 4000  # FFmpeg cuts longer ones.
_FORMATS = {"mjpg": "mjpeg", "jpeg": "mjpeg", "yuyv": "yuyv422", "uyvy": "uyvy422", "grey": "gray", "h265": "hevc"}


@dataclass(frozen=True)
class CameraSettings:
    url: str = field(repr=False)  # As it was typed, so it may have a password or `${NAME}`.
    streams: tuple[str, ...] = ()
    fps: float | None = None
    info: bytes | None = None  # Packed.
    transport: str = "tcp"
    clock: str = "auto"
    timeout: float = 5.0
    # What a V4L2 device is asked for.
    size: str | None = None
    rate: float | None = None
    format: str | None = None
    ca: str | None = None  # The certificates to trust, in the place of the system's.
    verify: bool = True
    latency: float = 0.0
    region: Box | None = None
    rotate: int = 0
    flip: str = "none"

    @classmethod
    def checked(cls, entry: object, streams: Mapping[str, Spec], folder: Path) -> "CameraSettings":
        """`streams` are those that take frames."""
        given = checks.keys(entry if isinstance(entry, Mapping) else {"url": entry}, cls.__dataclass_fields__)
        given = {key: value for key, value in given.items() if value is not None}
        url = _url(given.get("url"), folder)
        if is_url(url) and (key := next((key for key in ("size", "rate", "format") if key in given), None)):
            raise ConfigError(f"{key} is for a V4L2 device. Set an IP camera's in the camera, or thin it with fps.")
        try:
            info = labels.pack_meta(given.get("info"), "info")
        except FrameError as error:
            raise ConfigError(str(error)) from None
        return cls(
            url,
            _streams(given.get("streams", list(streams) if len(streams) == 1 else []), streams),
            _positive("fps", given["fps"]) if "fps" in given else None,
            info,
            checks.choice("transport", given.get("transport", cls.transport), ("tcp", "udp")),
            checks.choice("clock", given.get("clock", cls.clock), ("auto", "camera", "arrival")),
            _positive("timeout", given.get("timeout", cls.timeout)),
            _size(given["size"]) if "size" in given else None,
            _positive("rate", given["rate"]) if "rate" in given else None,
            _format(given["format"]) if "format" in given else None,
            str(checks.path("ca", given["ca"], folder).absolute()) if "ca" in given else None,
            checks.flag("verify", given.get("verify", True)),
            checks.latency(given.get("latency", 0)),
            *View.checked(given)[:3],
        )

    def view_of(self, declared: View) -> View:
        """With the shape of pixels that the camera's container declares."""
        return View(self.region and (*self.region,), self.rotate, self.flip, declared.aspect)

    @property
    def connection(self) -> tuple[object, ...]:
        """The settings that can't change while the camera is open."""
        return self.url, self.transport, self.size, self.rate, self.format, self.ca, self.verify

    def table(self) -> dict[str, Any]:
        """What `checked` reads back."""
        table = vars(self) | {"streams": list(self.streams), "info": self.info and labels.unpack_meta(self.info)}
        return {key: value for key, value in table.items() if value is not None}


def checked_cameras(tables: object, streams: Mapping[str, Spec], folder: Path) -> dict[str, CameraSettings]:
    if not isinstance(tables, Mapping) or "url" in tables:
        raise ConfigError('each camera needs a table with its name, such as [cameras.door], with url = "rtsp://...".')
    if len(tables) > MAX_CAMERAS:
        raise ConfigError(f"a config can have {MAX_CAMERAS} cameras, not {len(tables)}.")
    cameras = {}
    for name, entry in tables.items():
        checks.name("camera", "a URL" if is_url(str(name)) else name)
        try:
            cameras[name] = CameraSettings.checked(entry, streams, folder)
        except ConfigError as error:
            raise ConfigError(f"camera {quoted(name)}: {error}") from None
    return cameras


def _url(value: object, folder: Path) -> str:
    """No message quotes it, as it may have a password."""
    url = str(value).strip() if isinstance(value, str | Path) else ""
    if not url or len(url) > MAX_URL_LENGTH or not url.isprintable():
        raise ConfigError(f"it needs a url: one line of up to {MAX_URL_LENGTH} characters, with a URL, device or file.")
    if "${" in VARIABLE.sub("", url):
        raise ConfigError("its url has a ${ that doesn't start a variable such as ${DOOR_PASSWORD}.")
    if lacks_scheme(url):
        raise ConfigError('its url has no scheme. Start it with one such as "rtsp://".')
    if is_url(url):
        check_host(url)
        scheme, _, rest = url.partition("://")
        return f"{scheme if '$' in scheme else scheme.lower()}://{rest}"
    return url if VARIABLE.match(url) else str(checks.path("url", url, folder).absolute())


def _streams(value: object, streams: Mapping[str, Spec]) -> tuple[str, ...]:
    names = checks.listed(value)
    if not names or any(not isinstance(name, str) or name not in streams for name in names):
        raise ConfigError(f"streams must list some of {quoted(list(streams))}, not {quoted(names)}.")
    for name in names:
        if not decoding_spec(streams[name]):
            raise ConfigError(f"stream {quoted(name)} is {streams[name]}. {NEEDS}")
    return tuple(dict.fromkeys(names))


def _positive(key: str, value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and math.isfinite(number := float(value)) and 1e-4 <= number <= 1e5:
            return number
    raise ConfigError(f"{key} must be a number from 0.0001 to 100000, not {quoted(value)}.")


def _size(value: object) -> str:
    text = "x".join(map(str, value)) if isinstance(value, list | tuple) else value
    if isinstance(text, str) and (sides := re.fullmatch(r"\s*([1-9]\d{0,4})\s*[xX\u00d7*,]\s*([1-9]\d{0,4})\s*", text)):
        return f"{sides[1]}x{sides[2]}"
    raise ConfigError(f'size must be a width and a height, such as "1280x720", not {quoted(value)}.')


def _format(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"\w{1,32}", name := value.strip().lower().replace(".", "")):
        raise ConfigError(f'format must be a name such as "mjpeg", "h264" or "yuyv", not {quoted(value)}.')
    return _FORMATS.get(name, name)
