"""The messages between a daemon and a decoder process, which are always of the same version.

A process has one channel. Each side sends a list of all that it has to say. A job is the pictures of one source, an
outlet is one of its streams, and a number names one of its packets.
"""

from typing import Any, TypeAlias

from msgspec import Struct

from ringbatch.video.decoder import Coded

# The pictures that a job can hold for one stream. It has a slot of scratch memory for each.
SLOTS = 16
# The threads of a process that can be named in its table, each by its id and by the job that it is working on.
TABLE_ROWS = 2048


class _Message(Struct, array_like=True, tag=str.lower, gc=False):
    pass


class _OfJob(_Message):
    job: int


class StreamLayout(Struct):
    """Its descriptors are those of each field's scratch memory, and then those of the ring, if it has sizes."""

    outlet: int
    name: str
    spec: str
    convert: dict[str, Any] | None
    scratch_sizes: list[int]
    ring_sizes: list[int]
    gpu: bytes | None  # The UUID of the ring's GPU, if the job writes there.


class Open(_OfJob):
    """A job's first message, which comes again after a reload. Without a camera, the job is sent packets."""

    edition: int
    source: str
    streams: list[StreamLayout]
    camera: dict[str, Any] | None


class Close(_OfJob):
    pass


class Decode(_OfJob):
    """Without a packet, the decoder gives the pictures that it holds back."""

    number: int
    packet: Coded | None


class Fill(_OfJob):
    """A picture has its place. Without `offsets` in the ring, it goes to its slot, and must then be released."""

    outlet: int
    number: int
    offsets: list[int] | None


class Release(_OfJob):
    """The daemon is done with a picture and its slot."""

    outlet: int
    number: int


class Plan(Struct, array_like=True, gc=False):
    meta: bytes | None  # What the conversion adds to it.
    bounds: tuple[list[int] | None, ...]
    slot: int
    is_written: bool  # Whether the frame is in its slot. If not, it waits for a `Fill`.


# Text is the stream's refusal. None says that the stream is too far behind the source's others.
Offer: TypeAlias = Plan | str | None


class Ready(_OfJob):
    """A picture, with an offer for each outlet. The first of a run of several lists their numbers."""

    number: int
    edition: int
    offers: dict[int, Offer]
    run: list[int]


class Replanned(_OfJob):
    """Answers a later `Open`, with a new offer for each picture that the job holds for an outlet."""

    edition: int
    outlet: int
    offers: dict[int, Offer]


class Filled(_OfJob):
    outlet: int
    number: int
    error: str | None


class Lost(_OfJob):
    number: int
    cause: str


class Done(_OfJob):
    """All that came of a `Decode` has been offered."""

    number: int


class Read(_OfJob):
    """A camera has sent a packet. Its encoding and data are empty if packets can't travel in its codec."""

    number: int
    edition: int
    encoding: str
    data: bytes
    stamp: int
    key: bool
    shown: bool
    missed: int  # How many frames were given up just before it.
    meta: bytes | None


class Down(_OfJob):
    """A camera has failed, and will be opened again."""

    cause: str
    is_refused_login: bool


class Measured(_OfJob):
    """How a camera is doing. The first two are totals."""

    cpu_seconds: float
    bytes_read: int
    is_open: bool
    awaits_key: bool
    clock: str | None
    codec: str | None
    size: str | None
    key_interval: float | None


class Beat(_Message):
    """A sign of life, with what the process has logged."""

    lines: list[str]


ToProcess: TypeAlias = Open | Close | Decode | Fill | Release
FromProcess: TypeAlias = Ready | Replanned | Filled | Lost | Done | Read | Down | Measured | Beat
