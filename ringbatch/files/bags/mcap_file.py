"""The MCAP files of ROS 2 bags."""

import heapq
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringbatch.errors import FrameError, import_extra
from ringbatch.files.bags import mcap_records as mcap
from ringbatch.files.bags.storage import Message, Storage, Topic, as_places, log


class McapFile(Storage):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._last_chunk: tuple[int, memoryview] | None = None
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
        for key, channel in channels.items():
            self.definitions[self._topics[key]] = getattr(schemas.get(channel.schema_id), "data", b"")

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
                elif record.opcode == mcap.MESSAGE and len(record.content) >= mcap.MESSAGE_HEAD.size:
                    channel, _, recorded, _ = mcap.MESSAGE_HEAD.unpack_from(record.content)
                    if channel in channels:
                        data = bytes(record.content[mcap.MESSAGE_HEAD.size :])
                        heapq.heappush(waiting, (recorded, next(arrival), data))
                    if next_start is None:
                        yield from _due(waiting, None)
            yield from _due(waiting, next_start)

    def places(self, topic: Topic) -> NDArray[np.int64]:
        channels, data = {key for key, each in self._topics.items() if each == topic}, self.mapped()
        chunks = self._summary.chunk_indexes if self._summary else []
        if not chunks or not all(chunk.message_index_offsets for chunk in chunks):
            return as_places(self._searched(data, channels))
        found = [as_places(())]
        for chunk in chunks:
            for channel in channels & chunk.message_index_offsets.keys():
                listing = next(mcap.walk(data, chunk.message_index_offsets[channel])).content[6:]
                pairs = np.frombuffer(listing, "<i8", len(listing) // 16 * 2).reshape(-1, 2)
                found.append(np.insert(pairs, 1, chunk.chunk_start_offset, axis=1))
        return np.concatenate(found)

    def message_at(self, outer: int, inner: int) -> bytes:
        if not (last := self._last_chunk) or last[0] != outer:
            record = next(mcap.walk(data := self.mapped(), outer))
            last = self._last_chunk = outer, mcap.inside(record) if record.opcode == mcap.CHUNK else data[outer:]
        return bytes(next(mcap.walk(last[1], inner)).content[mcap.MESSAGE_HEAD.size :])

    def _searched(self, data: memoryview, channels: set[int]) -> Iterator[tuple[int, int, int]]:
        for outer in itertools.takewhile(
            lambda record: record.opcode != mcap.DATA_END, mcap.walk(data, len(mcap.MAGIC))
        ):
            for record in self._chunk(outer) if outer.opcode == mcap.CHUNK else [outer._replace(offset=0)]:
                if isinstance(record, FrameError):
                    log.warning("%s", record)
                elif record.whole and record.opcode == mcap.MESSAGE and len(record.content) >= mcap.MESSAGE_HEAD.size:
                    channel, _, recorded, _ = mcap.MESSAGE_HEAD.unpack_from(record.content)
                    if channel in channels:
                        yield recorded, outer.offset, record.offset

    def _parts(self, channels: set[int]) -> list[tuple[memoryview, float | None]]:
        """The chunks that hold these channels, each with the time at which the next starts. Or else the whole file."""
        data = self.mapped()
        if not (self._summary and self._summary.chunk_indexes):
            return [(data[len(mcap.MAGIC) :], None)]
        chunks = [
            chunk
            for chunk in sorted(self._summary.chunk_indexes, key=lambda chunk: chunk.message_start_time)
            if not chunk.message_index_offsets or channels & chunk.message_index_offsets.keys()
        ]
        starts = [*(chunk.message_start_time for chunk in chunks[1:]), math.inf]
        return [(data[c.chunk_start_offset :][: c.chunk_length], at) for c, at in zip(chunks, starts, strict=False)]

    def _scan(self) -> tuple[dict[int, Any], dict[int, Any]]:
        found: dict[int, dict[int, Any]] = {mcap.SCHEMA: {}, mcap.CHANNEL: {}}
        for record in self._walk(self.mapped()[len(mcap.MAGIC) :]):
            if not isinstance(record, FrameError) and record.opcode in found:
                parsed = mcap.parsed(record, "Schema" if record.opcode == mcap.SCHEMA else "Channel")
                found[record.opcode][parsed.id] = parsed
        return found[mcap.SCHEMA], found[mcap.CHANNEL]

    def _walk(self, data: memoryview, in_chunk: bool = False) -> Iterator[mcap.Record | FrameError]:
        """Each whole record, with those of a chunk in its place."""
        for record in mcap.walk(data):
            if record.opcode == mcap.DATA_END:
                return
            if record.opcode == mcap.CHUNK and not in_chunk:
                yield from self._chunk(record)
            elif record.whole:
                yield record
            if not record.whole:
                yield self.damage("it is cut off or damaged in the middle of a record")

    def _chunk(self, chunk: mcap.Record) -> Iterator[mcap.Record | FrameError]:
        try:
            records = mcap.inside(chunk)
        except Exception as error:  # Each codec has its own kind.
            if chunk.whole:
                yield self.damage(f"a chunk of messages is damaged, and is left out ({error})")
            return
        yield from (record for record in self._walk(records, True) if chunk.whole or not isinstance(record, FrameError))


def _due(waiting: list[tuple[int, int, bytes]], until: float | None) -> Iterator[Message]:
    while waiting and (until is None or waiting[0][0] <= until):
        recorded, _, data = heapq.heappop(waiting)
        yield Message(recorded, data)
