"""Where each frame of a recording lies. It is read in place, so a long file opens as fast as a short one."""

import struct
from array import array
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from ringbatch.files.recording.entry import Entry

KEY, VIDEO, SHOWN = 1, 2, 4
# `offset` is of a chunk in the file, and `position` of the entry's first message in that.
# Checking a CRC would mean reading it all. Instead `frame` must lead back to the row, and `seq` match the entry.
ROW = np.dtype(
    [("offset", "<u8"), ("position", "<u4"), ("source", "<u4"), ("seq", "<i8"), ("flags", "u1"), ("frame", "<u4")]
)
_ROW = struct.Struct("<QIIqB4x")
_LENGTH = struct.Struct("<I")
BYTES_PER_ENTRY = ROW.itemsize + 4 + 8


class Channel(NamedTuple):
    topic: str
    stream: str
    ends_entry: bool  # If not, its messages belong to the entry that the next such message ends.


class Table(NamedTuple):
    """A stream's entries, with each source's together, and the row of each frame in the order of the ring."""

    rows: NDArray[Any]
    frames: NDArray[Any]
    stamps: NDArray[Any] | None = None  # The index of an earlier release has no stamps.


class Index(NamedTuple):
    channels: dict[int, Channel]
    tables: dict[str, Table]
    sources: list[str] | None  # By their numbers. It is there if stamps are.


class _Head(msgspec.Struct):
    offset: int  # Where the attachment lies. A tool that moves it moves the chunks too.
    channels: dict[int, Channel]
    sizes: dict[str, tuple[int, int]]
    sources: list[str] | None = None


class IndexBuilder:
    def __init__(self) -> None:
        self.entries = 0
        self._rows: dict[str, bytearray] = {}
        self._stamps: dict[str, array[int]] = {}
        self._sources: dict[str, int] = {}

    def add(self, entry: Entry, offset: int, position: int) -> None:
        source = self._sources.setdefault(entry.label.source, len(self._sources))
        flags = KEY * entry.key | VIDEO * entry.is_video | SHOWN * entry.shown if entry.packet else KEY | SHOWN
        self._rows.setdefault(entry.stream, bytearray()).extend(_ROW.pack(offset, position, source, entry.seq, flags))
        self._stamps.setdefault(entry.stream, array("q")).append(entry.stamp)
        self.entries += 1

    def tables(self, offsets: Sequence[int] | None = None) -> tuple[dict[str, Table], list[str]]:
        """And the names of the sources. With `offsets`, entries were added with their chunks' numbers."""
        tables = {
            stream: table_of(np.frombuffer(rows, ROW), np.array(self._stamps[stream], "<i8"))
            for stream, rows in self._rows.items()
        }
        for table in tables.values() if offsets else ():
            table.rows["offset"] = np.array(offsets, np.uint64)[table.rows["offset"]]
        return tables, list(self._sources)


def table_of(in_file_order: NDArray[Any], stamps: NDArray[Any] | None = None) -> Table:
    places = np.argsort(in_file_order["source"], kind="stable")
    rows = in_file_order[places]
    numbers, keys = np.arange(len(rows)), rows["flags"] & KEY != 0
    first = np.searchsorted(rows["source"], rows["source"])
    key = np.maximum.accumulate(np.where(keys, numbers, -1))
    # A frame that is shown before its key frame also needs the key frame before that.
    opens = key[np.maximum(key - 1, 0)] < first
    whole = (key >= first) & ~((opens | (key == 0)) & (rows["seq"] < rows["seq"][key]))
    shown = np.flatnonzero(whole & (rows["flags"] & SHOWN != 0))
    # Packets are in the order of decoding. Those after one key frame trade places, to be in the order of their seqs.
    in_order = shown[np.lexsort((rows["seq"][shown], key[shown]))]
    frames = in_order[np.argsort(places[shown])].astype("<u4")
    rows["frame"][frames] = np.arange(len(frames))
    return Table(rows, frames, None if stamps is None else stamps[places[frames]])


def packed(channels: dict[int, Channel], tables: Mapping[str, Table], sources: list[str], offset: int) -> bytes:
    sizes = {stream: (len(table.rows), len(table.frames)) for stream, table in tables.items()}
    head = msgspec.msgpack.encode(_Head(offset, channels, sizes, sources))
    parts = (part.tobytes() for table in tables.values() for part in table if part is not None)
    return b"".join([_LENGTH.pack(len(head)), head, *parts])


def unpacked_index(data: memoryview, offset: int) -> Index:
    """Raises ValueError unless it fits the file."""
    at = _LENGTH.size + _LENGTH.unpack_from(data)[0]
    head, tables = msgspec.msgpack.decode(data[_LENGTH.size : at], type=_Head), {}
    for stream, (rows, frames) in head.sizes.items():
        middle = at + rows * ROW.itemsize
        stamps = None if head.sources is None else np.frombuffer(data, "<i8", frames, middle + 4 * frames)
        tables[stream] = Table(np.frombuffer(data, ROW, rows, at), np.frombuffer(data, "<u4", frames, middle), stamps)
        at = middle + (4 if stamps is None else 12) * frames
    if head.offset != offset or at != len(data):
        raise ValueError("the index is of another file")
    return Index(head.channels, tables, head.sources)
