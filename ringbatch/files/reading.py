"""Finds the reader for a file, a folder, a camera or a URL."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from ringbatch.errors import ConfigError, import_extra, quoted
from ringbatch.files import bags, clouds
from ringbatch.files.items import Files
from ringbatch.files.source import OnError, Reading, Source, fail, unreadable
from ringbatch.files.video import Video
from ringbatch.frames.spec import Spec
from ringbatch.transform import images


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
    path = Path(where)
    if "://" in where:
        return Video(where)
    if not path.exists():
        raise unreadable(where, "there is no such file")
    if path.name == "metadata.yaml":
        path = path.parent
    if (path / "metadata.yaml").is_file() or (path.is_file() and path.suffix.lower() in bags.SUFFIXES):
        return bags.Bag(path, topic, fields)
    if path.is_dir():
        return Files(path.resolve().name, _frames_in(path), fields)
    if path.suffix.lower() in images.SUFFIXES | clouds.SUFFIXES:
        return Files(path.name, [path], fields)
    return Video(where)


def _frames_in(folder: Path) -> list[Path]:
    """Images or else clouds, whichever it has more of, in natural order: 2 comes before 10."""
    try:
        files = [path for path in folder.iterdir() if not path.name.startswith(".") and path.is_file()]
    except OSError as error:
        raise unreadable(folder.name, error.strerror) from error
    kinds = [[path for path in files if path.suffix.lower() in kind.SUFFIXES] for kind in (images, clouds)]
    if not any(kinds):
        raise ConfigError(f"the folder {quoted(str(folder))} has no images or point clouds.")
    natsort = import_extra("natsort", "sensors")
    return list(natsort.natsorted(max(kinds, key=len), key=lambda path: path.name, alg=natsort.IGNORECASE))
