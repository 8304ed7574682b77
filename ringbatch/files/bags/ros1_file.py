"""ROS 1 bags: through rosbags by their index, or record by record if they have none."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringbatch.errors import FrameError, import_extra
from ringbatch.files.bags.storage import Message, Storage, Topic, as_places, decompressed, log

_MAGIC = b"#ROSBAG V2.0\n"
_MESSAGE, _CHUNK, _CONNECTION = b"\x02", b"\x05", b"\x07"


def open_ros1(path: Path) -> Storage:
    library = import_extra("rosbags.rosbag1", "sensors")
    try:
        return IndexedBag(path, library)
    except (library.ReaderError, AssertionError, struct.error, ValueError, LookupError):
        return UnindexedBag(path)


class _Ros1File(Storage):
    _last_chunk: tuple[int, memoryview] | None = None

    def message_at(self, outer: int, inner: int) -> bytes:
        if not (last := self._last_chunk) or last[0] != outer:
            raw, rest = _sized(data := self.mapped()[outer:])
            if (header := _fields(raw))[b"op"] == _CHUNK:
                data = decompressed(rest[4:][: _chunk_length(rest)], header[b"compression"].decode())
            last = self._last_chunk = outer, data
        raw, rest = _sized(last[1][inner:])
        while _fields(raw)[b"op"] != _MESSAGE:  # An index may point at the connection before it.
            raw, rest = _sized(_sized(rest)[1])
        return bytes(_sized(rest)[0])


class IndexedBag(_Ros1File):
    def __init__(self, path: Path, library: Any) -> None:
        super().__init__(path)
        self._library = library
        self._counts: dict[Topic, int] = {}
        with library.Reader(path) as reader:
            for connection in reader.connections:
                self._counts[_topic(connection)] = self._counts.get(_topic(connection), 0) + connection.msgcount
                self.definitions[_topic(connection)] = connection.msgdef.data.encode()

    def topics(self) -> dict[Topic, int | None]:
        return {**self._counts}

    def messages(self, topic: Topic) -> Iterator[Message | FrameError]:
        with self._library.Reader(self.path) as reader:
            connections = [connection for connection in reader.connections if _topic(connection) == topic]
            entries = sorted(entry for connection in connections for entry in reader.indexes[connection.id])
            at = 0
            while at < len(entries):
                try:
                    for _, recorded, data in reader.messages(connections, start=entries[at].time):
                        at += 1
                        yield Message(recorded, data)
                    return
                except Exception as error:  # Each codec has its own kind.
                    yield self.damage(f"a chunk is damaged at message {at}, and its rest is left out ({error})")
                    bad = entries[at]
                    reader.current_chunk = (-1, reader.current_chunk[1])  # It has closed the chunk before.
                    while at < len(entries) and (
                        entries[at].chunk_pos == bad.chunk_pos or entries[at].time == bad.time
                    ):
                        at += 1

    def places(self, topic: Topic) -> NDArray[np.int64]:
        with self._library.Reader(self.path) as reader:
            indexes = (reader.indexes[each.id] for each in reader.connections if _topic(each) == topic)
            return as_places((entry.time, entry.chunk_pos, entry.offset) for index in indexes for entry in index)


class UnindexedBag(_Ros1File):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        if self.mapped()[: len(_MAGIC)] != _MAGIC:
            raise ValueError("it is not a ROS 1 bag of format 2.0")
        self.warn_of_no_index()
        self._topics: dict[bytes, Topic] = {}
        for record in self._walk(self.mapped()[len(_MAGIC) :]):
            if not isinstance(record, FrameError) and record[0][b"op"] == _CONNECTION:
                header, data, _ = record
                name, kind = header[b"topic"].decode(), _fields(data)[b"type"].decode()
                topic = self._topics[header[b"conn"]] = Topic(name, kind.replace("/", "/msg/"), "ros1")
                self.definitions[topic] = _fields(data).get(b"message_definition", b"")

    def topics(self) -> dict[Topic, int | None]:
        return dict.fromkeys(self._topics.values())

    def messages(self, topic: Topic) -> Iterator[Message | FrameError]:
        for record in self._walk(self.mapped()[len(_MAGIC) :]):
            if isinstance(record, FrameError):
                yield record
            elif record[0][b"op"] == _MESSAGE and self._topics.get(record[0][b"conn"]) == topic:
                yield Message(_time(record[0]), bytes(record[1]))

    def places(self, topic: Topic) -> NDArray[np.int64]:
        found = []
        for record in self._walk(self.mapped()[len(_MAGIC) :]):
            if isinstance(record, FrameError):
                log.warning("%s", record)
            elif record[0][b"op"] == _MESSAGE and self._topics.get(record[0][b"conn"]) == topic:
                found.append((_time(record[0]), *record[2]))
        return as_places(found)

    def _walk(
        self, data: memoryview, chunk: int = 0
    ) -> Iterator[tuple[dict[bytes, bytes], memoryview, tuple[int, int]] | FrameError]:
        """Each whole record's header, data and place, with those of a chunk for it. `chunk` is the offset of one."""
        end = len(data) + (0 if chunk else len(_MAGIC))
        while data:
            offset = end - len(data)
            try:
                raw, data = _sized(data)
                header = _fields(raw)
                if header[b"op"] != _CHUNK or chunk:
                    content, data = _sized(data)
                    yield header, content, (chunk, offset) if chunk else (offset, 0)
                    continue
                length = _chunk_length(data)
            except (struct.error, KeyError):
                yield self.damage("it is cut off or damaged in the middle of a record")
                return
            content, data = data[4:][:length], data[4 + length :]
            try:
                records = decompressed(content, header[b"compression"].decode())
            except Exception as error:  # Each codec has its own kind.
                yield self.damage(f"a chunk of messages is damaged, and is left out ({error})")
                continue
            yield from self._walk(records, offset)
            if content and not records:
                yield self.damage("it is cut off in the middle of a compressed chunk")


def _chunk_length(data: memoryview) -> int:
    """The chunk that was being written still has the length 0, and runs to the end of the file."""
    return struct.unpack_from("<I", data)[0] or len(data)


def _time(header: dict[bytes, bytes]) -> int:
    seconds, nanoseconds = struct.unpack("<II", header[b"time"])
    return int(seconds * 1_000_000_000 + nanoseconds)


def _topic(connection: Any) -> Topic:
    return Topic(connection.topic, connection.msgtype, "ros1")


def _sized(data: memoryview) -> tuple[memoryview, memoryview]:
    """What a leading length covers, and the rest."""
    (length,) = struct.unpack_from("<I", data)
    if 4 + length > len(data):
        raise struct.error("cut off")
    return data[4 : 4 + length], data[4 + length :]


def _fields(data: memoryview) -> dict[bytes, bytes]:
    fields = {}
    while data:
        field, data = _sized(data)
        name, _, value = bytes(field).partition(b"=")
        fields[name] = value
    return fields
