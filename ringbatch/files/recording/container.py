"""Writes an MCAP file. The library's writer can't compress on another thread, nor say where a message went."""

import contextlib
import os
import queue
import struct
import threading
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ringbatch.errors import ConfigError, ResourceError, import_extra
from ringbatch.files.bags import mcap_records as mcap
from ringbatch.version import __version__

NAME = "ringbatch"
INDEX_NAME, INDEX_TYPE = "ringbatch.index", "application/octet-stream"
# Reading one frame unpacks its whole chunk.
CHUNK_BYTES = 1 << 20
_MAX_WAITING = 4
_SYNC_SECONDS = 1.0
_MAX_CHANNELS = (1 << 16) - 1
_INDEX_ENTRY = struct.Struct("<QQ")
# A chunk's head, and its share of the summary.
_CHUNK_OVERHEAD = 512


def exists_already(path: Path) -> ConfigError:
    return ConfigError(f"{path} exists already. Choose another name, or replace it with --force or overwrite=True.")


class _Chunk:
    def __init__(self) -> None:
        self.before = b""  # The schemas and channels that are new. Damage to the chunk then spares them.
        self.parts: list[Any] = []
        self.size = 0
        self.first, self.last = (1 << 64) - 1, 0
        self.places: defaultdict[int, bytearray] = defaultdict(bytearray)  # By channel.

    @property
    def most_bytes(self) -> int:
        return len(self.before) + self.size + sum(map(len, self.places.values())) + _CHUNK_OVERHEAD


class Container:
    """If it is `hurried`, it leaves a chunk uncompressed rather than keep the next one waiting."""

    def __init__(self, path: Path, profile: str, about: Mapping[str, str], overwrite: bool, hurried: bool) -> None:
        self._records = import_extra("mcap.records", "record")
        self._builder = import_extra("mcap.data_stream", "record").RecordBuilder
        self._compressor = import_extra("zstandard", "record").ZstdCompressor(level=1)
        self._path, self._hurried = path, hurried
        self._schemas: dict[str, Any] = {}
        self.channels: dict[str, Any] = {}  # By topic.
        self._counts = Counter[int]()
        self._chunk, self._chunks = _Chunk(), 0
        self._indexes: list[Any] = []
        self._written = self._handed_over = self._saved = 0  # The last is what compression and caution have spared.
        self._summary_bytes = 1024
        self._failure: BaseException | None = None
        self._waiting = queue.Queue[_Chunk | None](_MAX_WAITING)
        self._closing = threading.Event()
        try:
            if overwrite and path.is_file() and not path.is_symlink():
                path.unlink()  # A reader that has it mapped would crash if it shrank.
            self._file = path.open("wb" if overwrite else "xb")
        except FileExistsError:
            raise exists_already(path) from None
        except OSError as error:
            raise ResourceError(f"can't write {path}: {error.strerror}.") from error
        head = mcap.MAGIC + self._packed(self._records.Header(profile, f"{NAME} {__version__}"))
        metadata = self._packed(self._records.Metadata(NAME, dict(about)))
        self._metadata_index = self._records.MetadataIndex(offset=len(head), length=len(metadata), name=NAME)
        self._attempt(lambda: self._put(head, metadata))
        self._handed_over = self._written
        self._threads = [threading.Thread(target=run, daemon=True) for run in (self._write_chunks, self._sync)]
        for thread in self._threads:
            thread.start()

    @property
    def place(self) -> tuple[int, int]:
        """Where the next message goes: the number of its chunk, and its position in that."""
        return self._chunks, self._chunk.size

    @property
    def most_bytes(self) -> int:
        """Of the finished file, without its attachment, if all that is not yet written stayed uncompressed."""
        return self._handed_over - self._saved + self._chunk.most_bytes + self._summary_bytes

    def channel(self, topic: str, encoding: str, metadata: dict[str, str], schema: tuple[str, str] | None) -> int:
        """`schema` is a name and its definition in ROS 2's form."""
        if topic not in self.channels:
            if len(self.channels) >= _MAX_CHANNELS:
                raise ResourceError(f"{self._path} has {_MAX_CHANNELS} channels, which is MCAP's limit.")
            new, number = [], 0
            if schema:
                if schema[0] not in self._schemas:
                    definition = {"name": schema[0], "encoding": "ros2msg", "data": schema[1].encode()}
                    self._schemas[schema[0]] = self._records.Schema(id=len(self._schemas) + 1, **definition)
                    new.append(self._schemas[schema[0]])
                number = self._schemas[schema[0]].id
            self.channels[topic] = self._records.Channel(len(self.channels) + 1, topic, encoding, metadata, number)
            packed = self._packed(*new, self.channels[topic])
            self._chunk.before += packed
            self._summary_bytes += 2 * len(packed)
        return int(self.channels[topic].id)

    def add(self, channel: int, arrival: int, stamp: int, seq: int, data: bytes | memoryview) -> None:
        """It keeps `data`, which must not change."""
        chunk = self._chunk
        head = mcap.RECORD.pack(mcap.MESSAGE, mcap.MESSAGE_HEAD.size + len(data))
        head += mcap.MESSAGE_HEAD.pack(channel, seq % (1 << 32), arrival, max(0, stamp))
        chunk.places[channel] += _INDEX_ENTRY.pack(arrival, chunk.size)
        chunk.parts += head, data
        chunk.size += len(head) + len(data)
        chunk.first, chunk.last = min(chunk.first, arrival), max(chunk.last, arrival)

    def end_chunk(self) -> None:
        self._raise_if_failed()
        if (chunk := self._chunk).size:
            self._chunk, self._chunks = _Chunk(), self._chunks + 1
            self._handed_over += chunk.most_bytes
            self._waiting.put(chunk)

    def drain(self) -> None:
        self.end_chunk()
        self._waiting.join()
        self._raise_if_failed()

    def close(self, index: Callable[[list[int], int], bytes]) -> None:
        """`index` makes the attachment from each chunk's offset and its own."""
        if self._closing.is_set():
            return
        try:
            self.drain()
            self._attempt(lambda: self._finish(index))
        finally:
            self._closing.set()
            self._waiting.put(None)
            for thread in self._threads:
                thread.join()
            with contextlib.suppress(OSError):  # All is synced, or has failed already.
                self._file.close()
        self._raise_if_failed()

    def _write_chunks(self) -> None:
        while chunk := self._waiting.get():
            self._attempt(lambda: self._write_chunk(chunk))
            self._waiting.task_done()

    def _write_chunk(self, chunk: _Chunk) -> None:
        began = self._written
        stored = records = b"".join(chunk.parts)
        if not (self._hurried and self._waiting.qsize()):
            stored = min(records, self._compressor.compress(records), key=len)
        compression = "" if stored is records else "zstd"
        head = mcap.CHUNK_HEAD.pack(chunk.first, chunk.last, len(records), zlib.crc32(records), len(compression))
        head += compression.encode() + struct.pack("<Q", len(stored))
        head = mcap.RECORD.pack(mcap.CHUNK, len(head) + len(stored)) + head
        start, length = began + len(chunk.before), len(head) + len(stored)
        offsets, indexes = {}, bytearray()
        for channel, places in chunk.places.items():
            offsets[channel] = start + length + len(indexes)
            indexes += mcap.RECORD.pack(mcap.MESSAGE_INDEX, 6 + len(places))
            indexes += struct.pack("<HI", channel, len(places)) + places
            self._counts[channel] += len(places) // _INDEX_ENTRY.size
        self._put(chunk.before, head, stored, indexes)
        index = self._records.ChunkIndex(
            message_start_time=chunk.first,
            message_end_time=chunk.last,
            chunk_start_offset=start,
            chunk_length=length,
            message_index_offsets=offsets,
            message_index_length=len(indexes),
            compression=compression,
            compressed_size=len(stored),
            uncompressed_size=len(records),
        )
        self._indexes.append(index)
        self._saved += chunk.most_bytes - (self._written - began) - len(self._packed(index))

    def _finish(self, index: Callable[[list[int], int], bytes]) -> None:
        records, chunks = self._records, self._indexes
        self._put(self._chunk.before)
        about = {"log_time": 0, "create_time": 0, "name": INDEX_NAME, "media_type": INDEX_TYPE}
        at = self._written
        data = index([chunk.chunk_start_offset for chunk in chunks], at)
        self._put(self._packed(records.Attachment(data=data, **about)))
        attachment = records.AttachmentIndex(offset=at, length=self._written - at, data_size=len(data), **about)
        self._put(self._packed(records.DataEnd(0)))
        statistics = records.Statistics(
            attachment_count=1,
            metadata_count=1,
            schema_count=len(self._schemas),
            channel_count=len(self.channels),
            chunk_count=len(chunks),
            message_count=self._counts.total(),
            channel_message_counts=self._counts,
            message_start_time=min((chunk.message_start_time for chunk in chunks), default=0),
            message_end_time=max((chunk.message_end_time for chunk in chunks), default=0),
        )
        groups = {
            mcap.SCHEMA: list(self._schemas.values()),
            mcap.CHANNEL: list(self.channels.values()),
            mcap.STATISTICS: [statistics],
            mcap.CHUNK_INDEX: chunks,
            mcap.ATTACHMENT_INDEX: [attachment],
            mcap.METADATA_INDEX: [self._metadata_index],
        }
        start, offsets = self._written, []
        for opcode, group in groups.items():
            if packed := self._packed(*group):
                offsets.append(records.SummaryOffset(opcode, self._written, len(packed)))
                self._put(packed)
        self._put(self._packed(*offsets, records.Footer(start, self._written, 0)), mcap.MAGIC)
        os.fsync(self._file.fileno())

    def _sync(self) -> None:
        """On its own thread, since a card may take long over it."""
        with contextlib.suppress(OSError):  # Some file systems can't, and some folders can't be read.
            folder = os.open(self._path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
        synced = 0
        while not self._closing.wait(_SYNC_SECONDS):
            if synced != self._written:
                synced = self._written
                self._attempt(lambda: os.fdatasync(self._file.fileno()))

    def _put(self, *parts: bytes | bytearray) -> None:
        self._file.writelines(parts)
        self._file.flush()
        self._written += sum(map(len, parts))

    def _packed(self, *records: Any) -> bytes:
        builder = self._builder()
        for record in records:
            record.write(builder)
        return bytes(builder.end())

    def _attempt(self, work: Callable[[], None]) -> None:
        try:
            if not self._failure:
                work()
        except Exception as error:  # On a thread, so it is raised by the next call.
            self._failure = error

    def _raise_if_failed(self) -> None:
        if failure := self._failure:
            cause = getattr(failure, "strerror", None) or repr(failure)
            raise ResourceError(
                f"can't write {self._path}: {cause}. All but its last chunks can still be replayed."
            ) from failure
