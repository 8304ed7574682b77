"""ROS 1 bags: through rosbags by their index, or record by record if they have none."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ringbatch.errors import FrameError, import_extra
from ringbatch.files.bags.storage import Message, Storage, Topic, decompressed

_MAGIC = b"#ROSBAG V2.0\n"
_MESSAGE, _CHUNK, _CONNECTION = b"\x02", b"\x05", b"\x07"


def open_ros1(path: Path) -> Storage:
    library = import_extra("rosbags.rosbag1", "sensors")
    try:
        return IndexedBag(path, library)
    except (library.ReaderError, AssertionError, struct.error, ValueError, LookupError):
        return UnindexedBag(path)


class IndexedBag(Storage):
    def __init__(self, path: Path, library: Any) -> None:
        super().__init__(path)
        self._library = library
        self._counts: dict[Topic, int] = {}
        with library.Reader(path) as reader:
            for connection in reader.connections:
                self._counts[_topic(connection)] = self._counts.get(_topic(connection), 0) + connection.msgcount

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


class UnindexedBag(Storage):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        if self.mapped()[: len(_MAGIC)] != _MAGIC:
            raise ValueError("it is not a ROS 1 bag of format 2.0")
        self.warn_of_no_index()
        self._topics: dict[bytes, Topic] = {}
        for record in self._walk(self.mapped()[len(_MAGIC) :]):
            if not isinstance(record, FrameError) and record[0][b"op"] == _CONNECTION:
                header, data = record
                name, kind = header[b"topic"].decode(), _fields(data)[b"type"].decode()
                self._topics[header[b"conn"]] = Topic(name, kind.replace("/", "/msg/"), "ros1")

    def topics(self) -> dict[Topic, int | None]:
        return dict.fromkeys(self._topics.values())

    def messages(self, topic: Topic) -> Iterator[Message | FrameError]:
        for record in self._walk(self.mapped()[len(_MAGIC) :]):
            if isinstance(record, FrameError):
                yield record
            elif record[0][b"op"] == _MESSAGE and self._topics.get(record[0][b"conn"]) == topic:
                seconds, nanoseconds = struct.unpack("<II", record[0][b"time"])
                yield Message(seconds * 1_000_000_000 + nanoseconds, bytes(record[1]))

    def _walk(
        self, data: memoryview, in_chunk: bool = False
    ) -> Iterator[tuple[dict[bytes, bytes], memoryview] | FrameError]:
        """Each whole record's header and data, with those of a chunk in its place."""
        while data:
            try:
                raw, data = _sized(data)
                header = _fields(raw)
                if header[b"op"] != _CHUNK or in_chunk:
                    content, data = _sized(data)
                    yield header, content
                    continue
                # The chunk that was being written still has the length 0, and runs to the end of the file.
                length = struct.unpack_from("<I", data)[0] or len(data)
            except (struct.error, KeyError):
                yield self.damage("it is cut off or damaged in the middle of a record")
                return
            content, data = data[4:][:length], data[4 + length :]
            try:
                records = decompressed(content, header[b"compression"].decode())
            except Exception as error:  # Each codec has its own kind.
                yield self.damage(f"a chunk of messages is damaged, and is left out ({error})")
                continue
            yield from self._walk(records, True)
            if content and not records:
                yield self.damage("it is cut off in the middle of a compressed chunk")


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
