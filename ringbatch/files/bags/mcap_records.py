"""Walks the records of an MCAP file. The library gives up at the first damage, and copies all that it passes."""

import io
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ringbatch.errors import import_extra
from ringbatch.files.bags.storage import MAX_CHUNK, decompressed

MAGIC = b"\x89MCAP0\r\n"
SCHEMA, CHANNEL, MESSAGE, CHUNK, MESSAGE_INDEX, CHUNK_INDEX = 3, 4, 5, 6, 7, 8
ATTACHMENT_INDEX, STATISTICS, METADATA, METADATA_INDEX, DATA_END = 10, 11, 12, 13, 15
RECORD = struct.Struct("<BQ")  # Opcode and length.
MESSAGE_HEAD = struct.Struct("<HIQQ")  # Channel, sequence, and the times of recording and of publishing.
# The first and last time, the size and CRC when unpacked, and the length of the compression's name.
CHUNK_HEAD = struct.Struct("<QQQII")


class Record(NamedTuple):
    offset: int
    opcode: int
    content: memoryview
    whole: bool  # If not, it is the last that can be found.


def is_mcap(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def walk(data: memoryview, offset: int = 0) -> Iterator[Record]:
    while offset < len(data):
        opcode, length = RECORD.unpack_from(data, offset) if offset + RECORD.size <= len(data) else (0, 0)
        content = data[offset + RECORD.size : offset + RECORD.size + length]
        whole = opcode != 0 and len(content) == length
        yield Record(offset, opcode, content, whole)
        if not whole:
            return
        offset += RECORD.size + length


def inside(chunk: Record, limit: int = MAX_CHUNK) -> memoryview:
    """A chunk's records, or as many bytes of them as there are. Each codec has its own kind of error."""
    *_, unpacked, crc, length = CHUNK_HEAD.unpack_from(chunk.content)
    if unpacked > limit:
        raise ValueError(f"it is over the limit of {limit} bytes")
    rest = chunk.content[CHUNK_HEAD.size :]
    (size,) = struct.unpack_from("<Q", rest, length)
    records = decompressed(rest[length + 8 :][:size], str(rest[:length], "ascii"), unpacked or limit)
    if chunk.whole and crc not in (0, zlib.crc32(records)):
        raise ValueError("its checksum is wrong")
    return records


def parsed(record: Record, kind: str) -> Any:
    """As the library's class of that name."""
    stream = import_extra("mcap.data_stream", "record").ReadDataStream(io.BytesIO(record.content))
    return getattr(import_extra("mcap.records", "record"), kind).read(stream)
