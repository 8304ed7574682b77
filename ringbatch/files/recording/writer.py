"""Entries into one file, in either format."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ringbatch.files.recording import index, ros_types
from ringbatch.files.recording.container import CHUNK_BYTES, Container
from ringbatch.files.recording.entry import Entry, RecordedStream
from ringbatch.files.recording.plain_format import PlainFormat
from ringbatch.files.recording.ros_format import RosFormat
from ringbatch.ingest.queue import find
from ringbatch.video.bitstream import begins_refresh
from ringbatch.video.decoder import Coded, Decoder

# Files of every version so far must stay readable: tests/recording keeps one of each.
FORMATS: dict[str, type[PlainFormat] | type[RosFormat]] = {"ringbatch": PlainFormat, "ros2": RosFormat}
# The most that a killed recorder loses of a slow stream.
CHUNK_SECONDS = 0.5


def running_streams(status: Mapping[str, Any], wanted: Sequence[str]) -> dict[str, Any]:
    """The status of the streams that are wanted, or of all, each with the other streams of its cameras."""
    every, running = status["streams"], {}
    for stream in wanted or every:
        cameras = {name: one["streams"] for name, one in status.get("cameras", {}).items() if stream in one["streams"]}
        beside = {name: [every[other] for other in fed if other != stream] for name, fed in cameras.items() if fed[1:]}
        running[stream] = {**find(every, stream), "beside": beside}
    return running


def chosen_streams(running: Mapping[str, Any], format: str, last: bool) -> dict[str, RecordedStream]:
    """From their `status`. A format that keeps input leaves out a derived stream whose parent goes as far back."""

    def history(stream: str) -> float:
        return float((running[stream].get("history") or {"seconds": 0})["seconds"])

    def is_stored(stream: str) -> bool:
        if (parent := running[stream].get("from")) not in running or not FORMATS[format].keeps_input:
            return True
        while not is_stored(parent):
            parent = running[parent]["from"]
        return last and not 0 < history(parent) >= history(stream)

    return {stream: RecordedStream.of(about)._replace(stored=is_stored(stream)) for stream, about in running.items()}


class WriteOptions(NamedTuple):
    streams: Mapping[str, RecordedStream]
    format: str = "ringbatch"
    overwrite: bool = False
    hurried: bool = False  # Whether frames are lost if it is slow.
    note: Callable[[str], None] = lambda text: None


class Writer:
    """`part` marks the file as one of a series, which its recorder may delete."""

    def __init__(self, path: Path, options: WriteOptions, part: bool = False) -> None:
        kind = FORMATS[options.format]
        streams = json.dumps({name: stream.describe() for name, stream in options.streams.items()})
        about = {"version": kind.version, "streams": streams} | ({"part": path.name} if part else {})
        self.frames = 0
        self._first_keys: dict[tuple[str, str], int] = {}  # Each video's first seq, until its second key frame.
        self._refreshing: dict[tuple[str, str], Decoder] = {}  # Each lasts until its video's first whole picture.
        self._index = index.IndexBuilder()
        if kind is RosFormat:
            ros_types.store()  # A missing package must not cost the file that is replaced.
        self._container = Container(path, kind.profile, about, options.overwrite, options.hurried)
        self._format = kind(self._container, options.streams, options.note)

    def write(self, entry: Entry) -> None:
        if (packet := entry.packet) and entry.is_video:
            source = entry.stream, entry.label.source
            if entry.key and source not in self._first_keys and begins_refresh(packet.encoding, packet.data):
                self._refreshing[source] = Decoder()
            if entry.key:
                self._first_keys[source] = 0 if source in self._first_keys else entry.seq
            decoder = self._refreshing.get(source)
            if decoder and list in map(type, decoder.decode(Coded(None, packet.encoding, packet.data, packet.key))):
                del self._refreshing[source]
            if source in self._refreshing or entry.seq < self._first_keys.get(source, math.inf):
                entry = entry.unshown()  # It is built on a picture that the file lacks.
        place = self._container.place
        self._format.write(entry)
        self._index.add(entry, *place)
        self.frames += entry.shown
        if self._container.place[1] >= CHUNK_BYTES:
            self._container.end_chunk()

    def end_chunk(self) -> None:
        self._container.end_chunk()

    def is_over(self, limit: float) -> bool:
        """Whether the file would have more bytes than that if it were closed now."""
        limit -= self._index.entries * index.BYTES_PER_ENTRY
        if self._container.most_bytes > limit:
            self._container.drain()
        return self._container.most_bytes > limit

    def close(self) -> None:
        channels = {record.id: self._format.channel_of(record) for record in self._container.channels.values()}
        self._container.close(lambda offsets, own: index.packed(channels, *self._index.tables(offsets), own))

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
