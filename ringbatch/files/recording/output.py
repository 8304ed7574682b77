"""Where a recorder's frames go: an MCAP file, a series of them, or an MP4. It takes only the chosen sources."""

import contextlib
import functools
import logging
import math
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ringbatch.errors import ConfigError, Error, ResourceError, checks, import_extra, quoted
from ringbatch.files.picture import Picture
from ringbatch.files.recording.container import exists_already
from ringbatch.files.recording.entry import Entry
from ringbatch.files.recording.mp4 import write_mp4
from ringbatch.files.recording.reader import RecordingFile
from ringbatch.files.recording.series import Limits, Series
from ringbatch.files.recording.writer import FORMATS, WriteOptions, Writer, chosen_streams, running_streams
from ringbatch.frames.spec import Spec
from ringbatch.protocol import dialer

log = logging.getLogger("ringbatch")

_NO_LIMITS = Limits(math.inf, math.inf, math.inf)
_WORTH_A_NOTE = 10


class Output:
    """Making one only checks the request. The file is there within `with`."""

    def __init__(
        self,
        status: Mapping[str, Any],
        path: str | os.PathLike[str],
        streams: str | Sequence[str] | None,
        source: str | Sequence[str] | None,
        format: str,
        overwrite: bool,
        note: Callable[[str], None],
        *,
        last: bool = False,
        hurried: bool = True,
        limits: Limits = _NO_LIMITS,
    ) -> None:
        self.path, self._name, self._limits = Path(path), status["name"], limits
        self._is_video, format = self.path.suffix.lower() == ".mp4", checks.choice("format", format, FORMATS)
        if self.path.suffix.lower() not in ("", ".mcap", ".mp4"):
            raise ConfigError(f"a recording is an .mcap file, or an .mp4 of one camera, not {quoted(self.path.name)}.")
        self.running = running_streams(status, checks.listed(streams or []))
        self._sources = set() if source is None else set(map(str, checks.listed(source)))
        known = {stream: _sources_of(status, stream) for stream in self.running}
        if unknown := sorted(self._sources.difference(*known.values())):
            text = f"no frame of {quoted(unknown)} has come, only of {quoted(sorted(set().union(*known.values())))}."
            if last:
                raise ConfigError(text)
            note(text)
        elif self._sources:
            self.running = {name: about for name, about in self.running.items() if self._sources & known[name]}
        if self._is_video:
            self._check_video(known)
        format = "ros2" if self._is_video else format
        chosen = chosen_streams(self.running, format, last)
        self.options = WriteOptions(chosen, format, checks.switch("overwrite", overwrite), hurried, note)
        self._video_frames = 0
        self._unweighed = set() if FORMATS[format].keeps_input else set(self.running)

    @property
    def frames(self) -> int:
        return self._video_frames or self._writer.frames

    def takes(self, source: str) -> bool:
        return not self._sources or source in self._sources

    def write(self, entry: Entry) -> None:
        if self._is_video and not self._sources:
            self._sources = {entry.label.source}
        if self.takes(entry.label.source):
            self._writer.write(entry)
            if entry.stream in self._unweighed:
                self._weigh(entry.stream)

    def end_chunk(self) -> None:
        self._writer.end_chunk()

    def __str__(self) -> str:
        if not isinstance(series := self._writer, Series):
            return str(self.path)
        return f"{series.first}" + f" ... {series.last}" * (series.last != series.first)

    def __enter__(self) -> "Output":
        self._writer: Writer | Series
        if self._is_video:
            # How to make the video is known only at its end. If that never comes, the frames are still in this file.
            if os.path.lexists(self.path) and not self.options.overwrite:
                raise exists_already(self.path)
            try:
                descriptor, name = tempfile.mkstemp(".mcap", f"{self.path.name[:100]}.", self.path.parent)
            except OSError as error:
                raise ResourceError(f"can't write {self.path}: {error.strerror}.") from error
            os.close(descriptor)
            self._draft = Path(name)
            self._writer = Writer(self._draft, self.options._replace(overwrite=True, note=lambda _: None))
        elif min(self._limits) < math.inf:
            self._writer = Series(self.path, self.options, self._limits)
        else:
            self._writer = Writer(self.path, self.options)
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._writer.__exit__()
        if not self._is_video:
            return
        if self.frames:
            draft = RecordingFile(self._draft)
            self._video_frames = write_mp4(draft, self.path, lambda error: self.options.note(str(error)))
        self._draft.unlink()
        if not self.frames and not failure:
            raise ResourceError(f"there was no frame for {self.path}, so it was not written.")

    def _check_video(self, known: Mapping[str, set[str]]) -> None:
        import_extra("av", "video")
        if min(self._limits) < math.inf:
            raise ConfigError("an MP4 is one file, so it can't be split. Record to .mcap.")
        self.running = {name: about for name, about in self.running.items() if _has_pictures(about)}
        if len(self.running) != 1:
            found = (
                f"Choose one of the streams {quoted([*self.running])}" if self.running else "No such stream was chosen"
            )
            raise ConfigError(f"an MP4 holds the pictures of one camera. {found}.")
        if len(sources := self._sources or known[next(iter(self.running))]) > 1:
            raise ConfigError(f"an MP4 holds one camera. Choose one of {quoted(sorted(sources))} as the source.")

    def _weigh(self, stream: str) -> None:
        self._unweighed.remove(stream)
        with contextlib.suppress(Error, KeyError):  # The daemon or the stream has gone.
            about = dialer.status(self._name)["streams"][stream]
            ratio = Spec.parse(about["spec"]).max_bytes / (about["input_bytes"] or math.inf)
            if ratio > _WORTH_A_NOTE:
                self.options.note(
                    f"this format stores stream {quoted(stream)} as its frames, which have {ratio:.0f} times the bytes "
                    "that its sensors send. --format ros2 is smaller."
                )


def _sources_of(status: Mapping[str, Any], stream: str) -> set[str]:
    cameras = {name for name, camera in status.get("cameras", {}).items() if stream in camera["streams"]}
    return cameras | {one["source"] for one in status["streams"][stream]["sources"]}


def _has_pictures(about: Mapping[str, Any]) -> bool:
    try:
        first = Spec.parse(about["spec"]).fields[0]
        Picture(Spec((first,)))
    except ConfigError:
        return False
    return min(first.shape[-2:] if first.shape[0] in (1, 3) else first.shape[:2]) >= 16


@functools.lru_cache(256)
def log_once(note: str) -> None:
    """For a recorder in a user's program, which may record many episodes."""
    log.warning("%s", note)
