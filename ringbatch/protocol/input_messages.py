"""How a recorder reads a stream's input, as that came, from the daemon's Unix socket.

After the greeting and its reply, each `MORE` from the recorder gets one `Page`: its length, the page, and then the
bytes of its pieces. So the daemon sends nothing that wasn't asked for.
"""

import struct
from typing import Any

from msgspec import Struct

from ringbatch.frames.chunk import Label
from ringbatch.protocol.messages import LOCAL_PROTOCOL

READ_INPUT = "read_input"
MORE = b"+"
PAGE_LENGTH = struct.Struct("<I")


class ReadInput(Struct, tag_field="op", tag=READ_INPUT):
    """Times are nanoseconds on the monotonic clock. Without `since`, history begins at the ring's oldest frame."""

    stream: str
    since: int | None
    follow: bool  # Whether new input comes after the history.
    packets_only: bool = False  # For a stream whose other frames are in its ring just as they came.
    until: int | None = None  # It wants nothing that comes later.
    leads_in: bool = False  # Whether video comes from its last key frame on, even if the stream has no history.
    protocol: int = LOCAL_PROTOCOL


class InputWelcome(Struct):
    spec: str
    convert: dict[str, Any] | None
    whole_since: int  # The history lacks nothing that came from then on.
    capped: bool  # Whether `history_bytes` is why it has no more.
    decodes: bool  # Whether some of the stream's frames come compressed.
    life: str  # As in `Welcome`.


class Part(Struct, array_like=True):
    """An array's bytes. With `image`, they are the planes that it describes."""

    dtype: str
    shape: list[int]
    image: list[Any] | None = None


class Piece(Struct, array_like=True):
    """A chunk, with a part for each field, or a packet, with one part."""

    arrival: int
    missed: int  # The frames of its source that the recorder was too slow for, just before it.
    label: Label
    parts: list[Part]
    count: int = 1
    bounds: tuple[list[int] | None, ...] = ()
    finished: bool = False  # Whether it is as the ring holds it.
    encoding: str | None = None
    key: bool = True
    shown: bool = True
    convert: dict[str, Any] | None = None  # The table by which it was converted, if a reload has changed that since.


class Page(Struct):
    """It has history or new input, and never both. An empty one follows the history."""

    pieces: list[Piece]
    more: bool  # Whether another page is ready, or the end.
    missed: int  # All the frames that the recorder has been too slow for.
    awaited: list[str]  # The sources of video that have sent no key frame since it came, or since it fell behind.
