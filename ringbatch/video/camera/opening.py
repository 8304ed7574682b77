"""Opens a camera, a device or a video file with FFmpeg, and says why if that fails. No error quotes the URL."""

import contextlib
import errno
import re
import ssl
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ringbatch.errors import ResourceError, import_extra
from ringbatch.errors.url_secrets import is_url
from ringbatch.transform.images import MAX_PIXELS
from ringbatch.video.camera import v4l2
from ringbatch.video.camera.ffmpeg_log import captured
from ringbatch.video.camera.settings import CameraSettings

# Seconds that opening gets, however short `timeout` is. Servers wait for up to 4 s before they refuse a password.
_LEAST_TO_OPEN = 5.0
# For the pictures that FFmpeg decodes as it opens.
_LIMITS = {"max_pixels": str(MAX_PIXELS), "threads": "1"}
# Left alone, FFmpeg reads a second or more before it gives the first packet.
_QUICK_START = {"analyzeduration": "1", "fpsprobesize": "0"}
_RTSP = {"probesize": "32", "allowed_media_types": "video", "buffer_size": str(4 << 20)}
# A queue makes FFmpeg tell of a missing packet, also one that a relay has lost before it sends the rest over TCP.
_RTP_QUEUES = {"tcp": {"reorder_queue_size": "2"}, "udp": {"reorder_queue_size": "500", "max_delay": "100000"}}
_BYTES = {"probesize": "32", "raw_packet_size": str(64 << 10)}
_DIGEST = re.compile(r"""WWW-Authenticate: *Digest.*\balgorithm *= *"?([\w-]{1,20})""", re.I)
_FFMPEG_WITH_SHA = 9, 1


class RefusedLogin(ResourceError):
    """Cameras count these, and lock the account."""


def is_device(where: str) -> bool:
    return not is_url(where) and Path(where).is_char_device()


def open_camera(settings: CameraSettings, as_bytes: bool = False, explains_login: bool = False) -> Any:
    """The URL must have been expanded. `explains_login` slows the process's other cameras down meanwhile."""
    av, began = import_extra("av", "video"), time.monotonic()
    location, options = how_to_open(settings, as_bytes)
    with failures(settings.timeout), captured(explains_login and "@" in settings.url) as lines:
        try:
            return open_container(location, **options)
        except (av.HTTPUnauthorizedError, av.HTTPForbiddenError) as error:
            raise RefusedLogin(error.strerror + _about_digests(av, [text for *_, text in lines])) from None
        except av.FFmpegError as error:
            is_vague = isinstance(error, av.ExitError | av.InvalidDataError | av.EOFError) or error.errno == errno.EIO
            if not is_url(settings.url) or not is_vague:
                raise
            if time.monotonic() - began >= (patience := options["timeout"][0]):
                raise ResourceError(f"opening it timed out after {patience:g} s") from None
            raise ResourceError(_no_video(settings, error.strerror, [text for *_, text in lines])) from None


@contextlib.contextmanager
def failures(timeout: float) -> Iterator[None]:
    av = import_extra("av", "video")
    try:
        yield
    except av.ExitError:
        raise ResourceError(f"it has been silent for {timeout:g} s") from None
    except (av.FFmpegError, OSError) as error:
        raise ResourceError(str(error.strerror)) from None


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


def how_to_open(settings: CameraSettings, as_bytes: bool = False) -> tuple[str, dict[str, Any]]:
    if is_device(where := settings.url):
        form = settings.format or v4l2.present_format(where)  # FFmpeg would change it to the first that it knows.
        asked = {"video_size": settings.size, "framerate": settings.rate, "input_format": form}
        options = {key: str(value) for key, value in asked.items() if value}
        return where, {"format": "v4l2", "options": _LIMITS | _QUICK_START | options}
    if not is_url(where):
        return f"file:{where}", {"options": _LIMITS}  # A name with a colon in it is still a file.
    options = _LIMITS | _QUICK_START | {"tls_verify": str(int(settings.verify))}
    if settings.verify and (authorities := settings.ca or _authorities()):
        options["ca_file"] = authorities
    if where.lower().startswith("rtsp"):
        options |= _RTSP | _RTP_QUEUES[settings.transport] | {"rtsp_transport": settings.transport}
    how: dict[str, Any] = {"format": "data", "options": options | _BYTES} if as_bytes else {"options": options}
    return where, how | {"timeout": (max(settings.timeout, _LEAST_TO_OPEN), settings.timeout)}


def _authorities() -> str | None:
    """PyAV's TLS library looks where the system that it was built on keeps them."""
    paths = ssl.get_default_verify_paths()
    bundle = Path(paths.capath or "/etc/ssl/certs", "ca-certificates.crt")
    return paths.cafile or (str(bundle) if bundle.is_file() else None)


def _about_digests(av: Any, lines: list[str]) -> str:
    has_sha = tuple(map(int, re.findall(r"\d+", av.ffmpeg_version_info)[:2])) >= _FFMPEG_WITH_SHA
    known = "MD5", *("SHA-256", "SHA-512-256") * has_sha
    offered = (found[1].upper() for line in lines if (found := _DIGEST.search(line)))
    if not (lacking := next((name for name in offered if name.removesuffix("-SESS") not in known), None)):
        return ""
    way_out = "Set the camera's digest to MD5 alone" + ", or install PyAV 19.1 or later" * (not has_sha)
    return f". It asks for a digest with {lacking}, which this FFmpeg lacks. {way_out}"


def _no_video(settings: CameraSettings, cause: str, lines: list[str]) -> str:
    """FFmpeg has the same few words for a wrong host, a bad certificate and a web page."""
    trust = "For a self-signed camera, give its certificate as ca, or set verify = false"
    if any("certificate" in line for line in lines):
        fault = "is for another host" if any("hostname" in line for line in lines) else "is not trusted"
        return f"its certificate {fault}, so no password was sent. {trust}"
    advice = "Check the host's name, and that the URL is that of a video stream and not of a web page"
    may_be_tls = not lines and settings.verify and settings.url.lower().startswith(("rtsps", "https"))
    return f"it gave no video ({cause}). {advice}" + f". Its certificate must also be trusted. {trust}" * may_be_tls
