"""What the three formats of a bag's files have in common."""

import contextlib
import io
import itertools
import logging
import mmap
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringbatch.errors import FrameError, import_extra, quoted
from ringbatch.files.source import unreadable

log = logging.getLogger("ringbatch")

# Recorders write chunks of about a megabyte, or of one message if that is larger.
MAX_CHUNK = 1 << 31


class Topic(NamedTuple):
    name: str
    type: str
    # "cdr" for ROS 2, "ros1", "protobuf", or one that can't be read, such as "json".
    encoding: str


class Message(NamedTuple):
    recorded: int
    data: bytes


class Storage(ABC):
    """One file of a bag. It never parses the definitions of types, so an odd topic can't spoil another."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.definitions: dict[Topic, bytes] = {}

    @abstractmethod
    def topics(self) -> dict[Topic, int | None]:
        """With the number of messages of each, if that is known."""

    @abstractmethod
    def messages(self, topic: Topic) -> Iterator[Message | FrameError]:
        """In the order of recording, with an error in the place of what is damaged."""

    @abstractmethod
    def places(self, topic: Topic) -> NDArray[np.int64]:
        """For each message, its time of recording, and two numbers for `message_at`. They may be in any order."""

    @abstractmethod
    def message_at(self, outer: int, inner: int) -> bytes:
        """Damage raises any kind of error."""

    def mapped(self) -> memoryview:
        with self.path.open("rb") as file:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

    def damage(self, cause: object) -> FrameError:
        return unreadable(self.path.name, cause)

    def warn_of_no_index(self) -> None:
        log.warning(
            "%s has no index, as when its recorder is killed. Reading all that is whole.", quoted(self.path.name)
        )


def as_places(rows: Iterable[tuple[int, int, int]]) -> NDArray[np.int64]:
    return np.fromiter(itertools.chain.from_iterable(rows), np.uint64).astype(np.int64).reshape(-1, 3)


def decompressed(data: bytes | memoryview, compression: str, limit: int = MAX_CHUNK) -> memoryview:
    """As much as there is, if the data is cut off."""
    if compression in ("", "none"):
        return memoryview(data)
    if compression == "bz2":
        import bz2  # Some builds of Python lack it.

        return memoryview(bz2.BZ2Decompressor().decompress(data, limit))
    if compression not in ("lz4", "zstd"):
        raise ValueError(f"its compression is {quoted(compression)}, not bz2, lz4 or zstd")
    library = import_extra("lz4.frame" if compression == "lz4" else "zstandard", "sensors")
    whole = bytearray()
    with library.open(io.BytesIO(data), "rb") as file, contextlib.suppress(EOFError):
        while len(whole) <= limit and (part := file.read1(1 << 20)):
            whole += part
    return memoryview(whole)
