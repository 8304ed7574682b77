"""Finds the reader for a file, a folder, a camera or a URL."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from ringbatch.errors import ConfigError, quoted
from ringbatch.errors.url_secrets import HIDDEN, is_url, lacks_scheme
from ringbatch.files.bags import mcap_records, parts
from ringbatch.files.bags.bag import Bag
from ringbatch.files.clouds import formats as clouds
from ringbatch.files.items import Files
from ringbatch.files.order import in_order
from ringbatch.files.source import OnError, Reading, Source, fail, unreadable
from ringbatch.files.video.source import LiveVideo, VideoFile
from ringbatch.frames.spec import Spec
from ringbatch.transform import images

_NEEDS_SCHEME = '. If it is a URL, start it with a scheme such as "rtsp://"'


def read(
    source: str | os.PathLike[str],
    spec: str | Mapping[str, str] | Spec | None = None,
    *,
    topic: str | None = None,
    fields: str | None = None,
    on_error: OnError = fail,
) -> Iterator[Reading]:
    """The `(frame, stamp)` pairs of a source, fitted to `spec` as `ringbatch publish` fits them, without any wait.

    A frame that can't be read raises, unless `on_error` is given: then that gets the error, and the rest follow.
    """
    opened = open_source(os.fspath(source), topic, fields)
    return opened.read(opened.natural_spec() if spec is None else Spec.parse(spec), on_error)


def open_source(where: str, topic: str | None = None, fields: str | None = None) -> Source:
    if lacks_scheme(where) and not os.path.lexists(where):  # It isn't quoted, as it may have a password.
        raise unreadable(HIDDEN, f"there is no such file{_NEEDS_SCHEME}")
    if is_url(where):
        return LiveVideo(where)
    try:
        return _open_path(Path(where), topic, fields)
    except OSError as error:
        raise unreadable(where, error.strerror) from error


def _open_path(path: Path, topic: str | None, fields: str | None) -> Source:
    if not path.exists():
        raise unreadable(str(path), f"there is no such file{_likely_meant(str(path))}")
    if path.is_char_device():
        return LiveVideo(str(path))
    if path.name == parts.METADATA:
        path = path.resolve().parent
    if path.is_dir():
        return _open_folder(path, topic, fields)
    if path.is_file() and mcap_records.is_mcap(path):
        from ringbatch.files.recording.source import open_recorded  # A sensor's process seldom needs all that.

        if recorded := open_recorded(path, topic):
            return recorded
    if parts.is_part(path):
        return Bag(path, topic, fields)
    if path.suffix.lower() in images.SUFFIXES | clouds.SUFFIXES:
        return Files(path.name, [path], fields)
    return VideoFile(path)


def _likely_meant(where: str) -> str:
    if re.fullmatch("[0-9]{1,2}", where):  # As OpenCV numbers its cameras.
        return f". For a camera, give its device, such as /dev/video{int(where)}"
    if re.match(r"([0-9]{1,3}(\.[0-9]{1,3}){3}|[\w.-]+:[0-9]{2,5})(/|$)", where):
        return _NEEDS_SCHEME
    return ""


def _open_folder(folder: Path, topic: str | None, fields: str | None) -> Source:
    """A bag, or its images or else its clouds, whichever it has more of."""
    files = [path for path in folder.iterdir() if not path.name.startswith(".") and path.is_file()]
    kinds = [[path for path in files if path.suffix.lower() in kind.SUFFIXES] for kind in (images, clouds)]
    has_parts, has_metadata = any(map(parts.is_part, files)), folder / parts.METADATA in files
    if (has_parts and (has_metadata or topic)) or (not any(kinds) and (has_parts or has_metadata)):
        return Bag(folder, topic, fields)
    if not any(kinds):
        raise ConfigError(f"the folder {quoted(str(folder))} has no images, point clouds or bag files.")
    most = max(kinds, key=len)
    return Files(folder.resolve().name, in_order(most), fields)
