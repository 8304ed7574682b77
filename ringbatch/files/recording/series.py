"""A long recording as numbered files, each of which opens alone, and of which the oldest can be deleted."""

import math
import re
from collections import deque
from pathlib import Path
from typing import NamedTuple

from ringbatch.errors import ConfigError, Error, ResourceError
from ringbatch.files.recording.entry import Entry
from ringbatch.files.recording.reader import about_recording
from ringbatch.files.recording.writer import WriteOptions, Writer
from ringbatch.video.bitstream import REFRESH_ROUNDS, begins_refresh

MIN_SPLIT = 100_000
# Of a source that goes on for longer without a key frame, the next file shows nothing until there is one.
_MAX_CARRIED = 64 << 20
# More than a frame's messages, channels and index add to its bytes, but for the definitions of new types.
_ENTRY_OVERHEAD = 4096


class Limits(NamedTuple):
    size: float
    seconds: float
    total: float

    @classmethod
    def checked(cls, size: int | None, seconds: float | None, total: int | None) -> "Limits":
        if size is not None and size < MIN_SPLIT:
            raise ConfigError(f"--split-size must be at least {MIN_SPLIT // 1000} kB, not {size} bytes.")
        if seconds is not None and not seconds >= 0.1:
            raise ConfigError(f"--split-seconds must be at least 0.1, not {seconds}.")
        if total is not None and total < 2 * (size or MIN_SPLIT):
            raise ConfigError(f"--keep must have room for two files of {size or MIN_SPLIT} bytes, but is {total}.")
        size = size or (total and max(MIN_SPLIT, total // 10))
        return cls(size or math.inf, seconds or math.inf, total or math.inf)


class _Carried:
    """The packets that a source's next one needs."""

    def __init__(self) -> None:
        self.groups: deque[list[Entry]] = deque(maxlen=2 + REFRESH_ROUNDS)
        self.size = 0
        self.reorders = False  # With B-frames, a packet may also need the key frame before its own.
        self.refreshes = False

    def add(self, entry: Entry) -> None:
        if entry.key:
            self.groups.append([])
            self.refreshes = _refreshes(entry)
            while not self.refreshes and len(self.groups) > 2:
                self.groups.popleft()
            self.size = 0
        self.size += _size(entry)
        if self.size > _MAX_CARRIED:
            self.groups.clear()
        if self.groups:
            group = self.groups[-1]
            self.reorders |= bool(group) and entry.seq < group[-1].seq
            group.append(entry)

    def before(self, following: Entry | None) -> list[Entry]:
        needed = (
            self.reorders
            + (not following or not following.key)
            + REFRESH_ROUNDS * (self.refreshes or _refreshes(following))
        )
        return [entry for group in list(self.groups)[max(0, len(self.groups) - needed) :] for entry in group]


class Series:
    """For run.mcap, it writes run_0001.mcap and so on, after any such files that there are."""

    def __init__(self, path: Path, options: WriteOptions, limits: Limits) -> None:
        self._path, self._options, self._limits = path, options._replace(overwrite=False), limits
        self._videos: dict[tuple[str, str], _Carried] = {}
        self._closed_frames = self._began = self._carried = self._fresh = 0
        pattern = re.compile(rf"{re.escape(path.stem)}_([0-9]{{4,18}}){re.escape(path.suffix)}")
        try:
            found = sorted((int(m[1]), file) for file in path.parent.iterdir() if (m := pattern.fullmatch(file.name)))
        except OSError as error:
            raise ResourceError(f"can't write in {path.parent}: {error.strerror}.") from error
        self._number = found[-1][0] if found else 0
        self._older = deque((file, file.stat().st_size) for _, file in found if _is_own(file))
        self._total = sum(size for _, size in self._older)
        self._open()
        self.first = self.last

    @property
    def frames(self) -> int:
        return self._closed_frames + self._writer.frames

    def write(self, entry: Entry) -> None:
        key = entry.stream, entry.label.source
        self._began = self._began or entry.arrival
        if self._writer.frames and self._is_full(entry):
            self._next(entry)
        self._writer.write(entry)
        self._fresh += _size(entry)
        if entry.is_video:
            self._videos.setdefault(key, _Carried()).add(entry)

    def end_chunk(self) -> None:
        self._writer.end_chunk()

    def __enter__(self) -> "Series":
        return self

    def __exit__(self, *_: object) -> None:
        self._writer.close()
        self._make_room(self.last.stat().st_size if self.last.exists() else 0)

    def _is_full(self, entry: Entry) -> bool:
        size, seconds, _ = self._limits
        if abs(entry.arrival - self._began) >= seconds * 1e9:
            return True
        # What was carried over may fill a small file by itself, which must not mean a new file for each packet.
        return self._fresh >= self._carried and self._writer.is_over(size - _size(entry) - _ENTRY_OVERHEAD)

    def _next(self, entry: Entry) -> None:
        self._writer.close()
        self._closed_frames, self._writer.frames = self.frames, 0
        if self.last.exists():  # It may have been moved away, as by an upload.
            self._older.append((self.last, self.last.stat().st_size))
            self._total += self._older[-1][1]
        began, own = self._began, (entry.stream, entry.label.source)
        self._open()
        self._began = entry.arrival
        for key, video in list(self._videos.items()):
            if key != own and (not video.groups or video.groups[-1][-1].arrival < began - 60e9):
                del self._videos[key]  # Its camera has gone.
                continue
            for old in video.before(entry if key == own else None):
                self._writer.write(old.unshown())
                self._carried += _size(old)

    def _open(self) -> None:
        self._make_room(self._limits.size)
        self._number += 1
        self.last = self._path.with_name(f"{self._path.stem}_{self._number:04}{self._path.suffix}")
        self._writer = Writer(self.last, self._options, part=True)
        self._began = self._carried = self._fresh = 0

    def _make_room(self, needed: float) -> None:
        if self._total + needed > self._limits.total:
            self._older = deque(pair for pair in self._older if pair[0].exists())
            self._total = sum(size for _, size in self._older)
        while self._older and self._total + needed > self._limits.total:
            file, size = self._older.popleft()
            self._total -= size
            try:
                if _is_own(file):
                    file.unlink()
            except OSError as error:
                self._options.note(f"can't delete {file}: {error.strerror}.")


def _refreshes(entry: Entry | None) -> bool:
    return bool(entry and entry.packet and entry.key and begins_refresh(entry.packet.encoding, entry.packet.data))


def _is_own(file: Path) -> bool:
    """Whether a recorder wrote it as part of a series, under this very name."""
    try:
        return not file.is_symlink() and file.is_file() and (about_recording(file) or {}).get("part") == file.name
    except Error:
        return False


def _size(entry: Entry) -> int:
    data = len(entry.packet.data) if entry.packet else sum(offer.array.nbytes for offer in entry.fields.values())
    return int(data) + len(entry.label.meta or b"") + len(entry.label.info or b"")
