"""Reads a recording of any version: from start to end, or at a place that its index gives."""

import itertools
import json
import logging
import mmap
import struct
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ringbatch.errors import ConfigError, Error, FrameError, ResourceError, quoted
from ringbatch.files.bags import mcap_records as mcap
from ringbatch.files.recording.container import INDEX_NAME, NAME
from ringbatch.files.recording.entry import Entry, RecordedStream
from ringbatch.files.recording.index import Channel, Index, IndexBuilder, unpacked_index
from ringbatch.files.recording.writer import FORMATS
from ringbatch.files.source import OnError, fail

log = logging.getLogger("ringbatch")

_VERSIONS = {kind.version: kind for kind in FORMATS.values()}
_FOOTER = struct.Struct("<QQI")  # Where the summary and its offsets begin, and a CRC.
_SUMMARY_OFFSET = struct.Struct("<BQQ")
_CRC_BYTES = 4
MAX_CHUNK_BYTES = 1 << 30


class Placed(NamedTuple):
    entry: Entry
    offset: int
    position: int


def about_recording(path: Path) -> dict[str, str] | None:
    """What a recording says about itself. None for any other file."""
    return _about(_mapped(path))


def warn(error: Error) -> None:
    log.warning("%s", error)


class RecordingFile:
    """It sees the file as that was when it was opened. Its recorder may still be writing."""

    def __init__(self, path: Path) -> None:
        self.path, self._data = path, _mapped(path)
        if not self._data:
            raise ConfigError(f"{path} is not an MCAP file.")
        if (about := _about(self._data)) is None:
            raise ConfigError(f"{path} was not made by `ringbatch record`. For a ROS bag, use `ringbatch publish`.")
        if (version := about.get("version")) not in _VERSIONS:
            raise ConfigError(
                f"{path} has format version {quoted(version)}, but this ringbatch reads up to {max(_VERSIONS)}."
            )
        self._format = _VERSIONS[version]
        self.keeps_input = self._format.keeps_input
        self._channels: dict[int, Channel] = {}
        self._unpacked: tuple[int, memoryview] | None = None  # The last chunk, by its offset.
        try:
            described = json.loads(about["streams"]) if "streams" in about else self._first_channels()
            self.streams: dict[str, RecordedStream] = {
                name: RecordedStream.of(stream) for name, stream in described.items()
            }
        except Exception as error:
            raise ConfigError(f"{path} has a damaged list of streams: {quoted(error)}.") from None

    def __reduce__(self) -> tuple[Any, ...]:
        """For a DataLoader's workers. An index that had to be built goes with it."""
        is_built = "index_with_stamps" in vars(self) and self.index_with_stamps is not self.stored_index
        built = {"index_with_stamps": self.index_with_stamps, "_channels": self._channels} if is_built else None
        return RecordingFile, (self.path.absolute(),), built

    def entries(self, on_error: OnError, on_cut: OnError, streams: Collection[str] | None = None) -> Iterator[Entry]:
        """A damaged chunk goes to `on_error`, and the rest follow. The end of an unfinished file goes to `on_cut`."""
        return (placed.entry for placed in self._placed(len(mcap.MAGIC), 0, on_error, on_cut, streams))

    def entry_at(self, stream: str, row: Any) -> Entry:
        """For a row of the index."""
        placed = next(self._placed(int(row["offset"]), int(row["position"]), fail, fail, [stream]), None)
        if not placed or placed.entry.seq != row["seq"]:
            raise FrameError(f"{self.path} has a damaged index. `ringbatch replay` and rb.read need none.")
        return placed.entry

    @cached_property
    def index(self) -> Index:
        """If the file has no index, this reads the whole file."""
        if self.stored_index:
            self._channels = self.stored_index.channels
            return self.stored_index
        return self.index_with_stamps

    @cached_property
    def index_with_stamps(self) -> Index:
        if self.stored_index and self.stored_index.sources is not None:
            return self.stored_index
        builder = IndexBuilder()
        for placed in self._placed(len(mcap.MAGIC), 0, warn, warn, None):
            builder.add(*placed)
        return Index(self._channels, *builder.tables())

    @cached_property
    def stored_index(self) -> Index | None:
        data, end = self._data, len(self._data) - len(mcap.MAGIC) - _FOOTER.size
        if not self._is_finished():
            return None
        try:
            for record in mcap.walk(data[: end - mcap.RECORD.size], _FOOTER.unpack_from(data, end)[1] or end):
                opcode, start, _ = _SUMMARY_OFFSET.unpack_from(record.content)
                if opcode == mcap.ATTACHMENT_INDEX:
                    found = mcap.parsed(next(mcap.walk(data, start)), "AttachmentIndex")
                    stop = found.offset + found.length - _CRC_BYTES
                    if found.name == INDEX_NAME:
                        return unpacked_index(data[stop - found.data_size : stop], found.offset)
        except ResourceError:
            raise
        except Exception as error:  # Damage fails in many ways, and the entries themselves may be whole.
            log.debug("%s has no usable index: %r", self.path, error)
        return None

    def _is_finished(self) -> bool:
        return len(self._data) > 2 * len(mcap.MAGIC) and self._data[-len(mcap.MAGIC) :] == mcap.MAGIC

    def _first_channels(self) -> dict[str, dict[str, str]]:
        """The first release named its streams only there."""
        records = (record for record, *_ in self._records(len(mcap.MAGIC), 0, lambda _: None, lambda _: None))
        heads = itertools.takewhile(lambda record: record.opcode != mcap.MESSAGE, records)
        channels = [mcap.parsed(record, "Channel") for record in heads if record.opcode == mcap.CHANNEL]
        return {channel.topic: channel.metadata for channel in channels if "spec" in channel.metadata}

    def _placed(
        self, offset: int, position: int, on_error: OnError, on_cut: OnError, streams: Collection[str] | None
    ) -> Iterator[Placed]:
        others: dict[str, memoryview] = {}
        starts: dict[str, tuple[int, int]] = {}  # By stream, where the entry began that is not yet complete.
        for record, *place in self._records(offset, position, on_error, on_cut):
            try:
                if record.opcode == mcap.CHANNEL:
                    found = mcap.parsed(record, "Channel")
                    self._channels[found.id] = self._format.channel_of(found)
                if record.opcode != mcap.MESSAGE:
                    continue
                number, _, arrival, _ = mcap.MESSAGE_HEAD.unpack_from(record.content)
                data = record.content[mcap.MESSAGE_HEAD.size :]
                topic, stream, ends_entry = self._channels.get(number) or self._format.lost_channel(data)
                if not stream or (streams is not None and stream not in streams):
                    continue
                start = starts.setdefault(stream, (place[0], place[1]))
                if not ends_entry:
                    others[topic] = data
                    continue
                del starts[stream]
                entry = self._format.read(stream, arrival, data, others)
            except ResourceError:
                raise
            except Exception as error:  # The libraries raise many kinds.
                on_error(FrameError(f"{self.path} has a damaged message: {str(error).rstrip('.')[:200]}."))
            else:
                yield Placed(entry, *start)

    def _records(
        self, offset: int, position: int, on_error: OnError, on_cut: OnError
    ) -> Iterator[tuple[mcap.Record, int, int]]:
        """With those of a chunk in its place. Each has its place, as the index would give it."""
        data = self._data
        for record in mcap.walk(data, offset):
            if record.opcode == mcap.DATA_END or not record.whole:
                if not record.whole and self._is_finished():
                    return on_error(FrameError(f"{self.path} can't be read past byte {record.offset}."))
                break
            if record.opcode != mcap.CHUNK:
                yield record, record.offset, 0
                continue
            try:
                if not (unpacked := self._unpacked) or unpacked[0] != record.offset:
                    unpacked = self._unpacked = record.offset, mcap.inside(record, MAX_CHUNK_BYTES)
            except ResourceError:
                raise
            except Exception as error:  # Each codec has its own kind.
                end = record.offset + mcap.RECORD.size + len(record.content)
                if not any(data[end : end + 1]):  # A power cut can leave zeros in place of a file's end.
                    break
                on_error(FrameError(f"{self.path} has a damaged chunk before byte {end}: {error}."))
                continue
            for inner in mcap.walk(unpacked[1], position if record.offset == offset else 0):
                if inner.whole:
                    yield inner, record.offset, inner.offset
        if not self._is_finished():
            text = "is unfinished, as when its recorder was killed. It ends with its last whole chunk"
            on_cut(FrameError(f"{self.path} {text}."))


def _mapped(path: Path) -> memoryview:
    """Empty unless it is an MCAP file."""
    try:
        with path.open("rb") as file:
            is_mcap = file.read(len(mcap.MAGIC)) == mcap.MAGIC
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if is_mcap else b"")
    except OSError as error:
        raise ResourceError(f"can't read {path}: {error.strerror}.") from error


def _about(data: memoryview) -> dict[str, str] | None:
    for record in mcap.walk(data, len(mcap.MAGIC)):
        if record.opcode in (mcap.CHUNK, mcap.MESSAGE, mcap.DATA_END) or not record.whole:
            break
        if record.opcode == mcap.METADATA and record.content[4 : 4 + len(NAME)] == NAME.encode():
            try:
                if (metadata := mcap.parsed(record, "Metadata")).name == NAME:
                    return dict(metadata.metadata)
            except ResourceError:
                raise
            except Exception:  # The library raises many kinds.
                break
    return None
