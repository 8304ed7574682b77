"""MCAP files. The library parses records, but it gives up at the first damage, so this walks them."""

import heapq
import io
import itertools
import math
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ringbatch.errors import FrameError, import_extra
from ringbatch.files.bags.storage import Message, Storage, Topic, decompressed

_MAGIC = b"\x89MCAP0\r\n"
_SCHEMA, _CHANNEL, _MESSAGE, _CHUNK, _DATA_END = 3, 4, 5, 6, 15
_RECORD = struct.Struct("<BQ")  # Opcode and length.
_MESSAGE_HEAD = struct.Struct("<H4xQ8x")  # Channel and time of recording.
_CHUNK_HEAD = struct.Struct("<24xII")  # CRC, and the length of the compression's name.


class McapFile(Storage):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._records, self._streams = (import_extra(f"mcap.{name}", "sensors") for name in ("records", "data_stream"))
        with path.open("rb") as file:
            reader = import_extra("mcap.reader", "sensors").SeekingReader(file)
            try:
                self._summary = reader.get_summary()
            except Exception:  # With no footer, what lies in its place fails in many ways.
                self._summary = None
                self.warn_of_no_index()
        if self._summary and self._summary.channels and self._summary.schemas:
            schemas, channels = self._summary.schemas, self._summary.channels
        else:
            self._summary, (schemas, channels) = None, self._scan()
        names = {key: schema.name for key, schema in schemas.items()}
        self._topics = {
            key: Topic(channel.topic, names.get(channel.schema_id, "no type"), channel.message_encoding)
            for key, channel in channels.items()
        }

    def topics(self) -> dict[Topic, int | None]:
        if not (self._summary and self._summary.statistics):
            return dict.fromkeys(self._topics.values())
        counts = dict.fromkeys(self._topics.values(), 0)
        for key, topic in self._topics.items():
            counts[topic] += self._summary.statistics.channel_message_counts.get(key, 0)
        return {**counts}

    def messages(self, topic: Topic) -> Iterator[Message | FrameError]:
        channels = {key for key, each in self._topics.items() if each == topic}
        waiting: list[tuple[int, int, bytes]] = []
        arrival = itertools.count()
        # Chunks may overlap in time, so a message waits until no later chunk can hold an earlier one.
        for part, next_start in self._parts(channels):
            for record in self._walk(part):
                if isinstance(record, FrameError):
                    yield from _due(waiting, next_start)
                    yield record
                elif record[0] == _MESSAGE and len(record[1]) >= _MESSAGE_HEAD.size:
                    channel, recorded = _MESSAGE_HEAD.unpack_from(record[1])
                    if channel in channels:
                        heapq.heappush(waiting, (recorded, next(arrival), bytes(record[1][_MESSAGE_HEAD.size :])))
                    if next_start is None:
                        yield from _due(waiting, None)
            yield from _due(waiting, next_start)

    def _parts(self, channels: set[int]) -> list[tuple[memoryview, float | None]]:
        """The chunks that hold these channels, each with the time at which the next starts. Or else the whole file."""
        data = self.mapped()
        if not (self._summary and self._summary.chunk_indexes):
            return [(data[len(_MAGIC) :], None)]
        chunks = [
            chunk
            for chunk in sorted(self._summary.chunk_indexes, key=lambda chunk: chunk.message_start_time)
            if not chunk.message_index_offsets or channels & chunk.message_index_offsets.keys()
        ]
        starts = [*(chunk.message_start_time for chunk in chunks[1:]), math.inf]
        return [(data[c.chunk_start_offset :][: c.chunk_length], at) for c, at in zip(chunks, starts, strict=False)]

    def _scan(self) -> tuple[dict[int, Any], dict[int, Any]]:
        found: dict[int, dict[int, Any]] = {_SCHEMA: {}, _CHANNEL: {}}
        for record in self._walk(self.mapped()[len(_MAGIC) :]):
            if not isinstance(record, FrameError) and record[0] in found:
                kind = self._records.Schema if record[0] == _SCHEMA else self._records.Channel
                parsed = kind.read(self._streams.ReadDataStream(io.BytesIO(record[1])))
                found[record[0]][parsed.id] = parsed
        return found[_SCHEMA], found[_CHANNEL]

    def _walk(self, data: memoryview, in_chunk: bool = False) -> Iterator[tuple[int, memoryview] | FrameError]:
        """Each whole record's opcode and content, with those of a chunk in its place."""
        while data:
            opcode, length = _RECORD.unpack_from(data) if len(data) >= _RECORD.size else (0, 0)
            content, data = data[_RECORD.size :][:length], data[_RECORD.size + length :]
            whole = opcode != 0 and len(content) == length
            if opcode == _DATA_END:
                return
            if opcode == _CHUNK and not in_chunk:
                yield from self._chunk(content, whole)
            elif whole:
                yield opcode, content
            if not whole:
                yield self.damage("it is cut off or damaged in the middle of a record")
                return

    def _chunk(self, content: memoryview, whole: bool) -> Iterator[tuple[int, memoryview] | FrameError]:
        try:
            crc, length = _CHUNK_HEAD.unpack_from(content)
            rest = content[_CHUNK_HEAD.size :]
            (size,) = struct.unpack_from("<Q", rest, length)
            records = decompressed(rest[length + 8 :][:size], str(rest[:length], "ascii"))
            if whole and crc not in (0, zlib.crc32(records)):
                raise ValueError("its checksum is wrong")
        except Exception as error:  # Each codec has its own kind.
            if whole:
                yield self.damage(f"a chunk of messages is damaged, and is left out ({error})")
            return
        yield from (record for record in self._walk(records, True) if whole or not isinstance(record, FrameError))


def _due(waiting: list[tuple[int, int, bytes]], until: float | None) -> Iterator[Message]:
    while waiting and (until is None or waiting[0][0] <= until):
        recorded, _, data = heapq.heappop(waiting)
        yield Message(recorded, data)
