"""The files that one replay sends, as one recording."""

import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ringbatch.errors import ConfigError
from ringbatch.files.order import in_order
from ringbatch.files.recording.entry import Entry
from ringbatch.files.recording.reader import RecordingFile, about_recording
from ringbatch.files.source import OnError


class Playlist:
    """The last word is a file. Any other is a stream if that file has one so named, or if it looks like no file."""

    def __init__(self, words: Sequence[str]) -> None:
        *others, last = words
        file = RecordingFile(Path(last))
        self.streams, self.keeps_input = file.streams, file.keeps_input
        paths = {word for word in others if word not in self.streams and _is_file(Path(word))}
        self.wanted = [word for word in others if word not in paths]
        self._paths = in_order({Path(word) for word in (*paths, last)})
        for path in self._paths:  # Opened one by one, since a series can have more files than a process may hold.
            if path != file.path and _described(RecordingFile(path)) != _described(file):
                raise ConfigError(f"{path} and {last} differ in their streams. Replay them one at a time.")

    def entries(self, on_error: OnError, on_cut: OnError) -> Iterator[Entry]:
        """Without the packets that a part of a series repeats from the parts before it."""
        spans: dict[tuple[str, str], tuple[float, float]] = {}  # By source, the arrivals of the packets so far.
        for path in self._paths:
            before = dict(spans) if "part" in (about_recording(path) or {}) else {}
            for entry in RecordingFile(path).entries(on_error, on_cut):
                if entry.is_video:
                    first, last = before.get(key := (entry.stream, entry.label.source), (math.inf, 0))
                    if not entry.shown and first <= entry.arrival <= last:
                        continue
                    spans[key] = spans.get(key, (entry.arrival,))[0], entry.arrival
                yield entry

    def __str__(self) -> str:
        return f"{self._paths[0]}" + f" ... {self._paths[-1]}" * (len(self._paths) > 1)


def _is_file(path: Path) -> bool:
    return path.suffix.lower() == ".mcap" or os.path.isfile(path)


def _described(file: RecordingFile) -> dict[str, Any]:
    return {name: stream.describe() for name, stream in file.streams.items()}
