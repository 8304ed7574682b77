"""The messages between a daemon and its decoder processes, which are always of the same version.

A process has one control channel, and a channel for each job. A job is the pictures of one source.
"""

from typing import Any, TypeAlias

from msgspec import Struct

from ringbatch.transform.decoding.decoder import Coded, Loss


class _Message(Struct, array_like=True, tag=str.lower, gc=False):
    pass


class NewJob(_Message):
    """With the descriptor of the job's channel."""

    job: int


class Beat(_Message):
    """A sign of life, with what the process has logged, and the CPU seconds that each job has taken so far."""

    cpu: dict[int, float]
    lines: list[str]


class StreamLayout(Struct):
    """Its descriptors are those of each field's scratch memory, and then those of the ring, if it has sizes."""

    outlet: int  # What other messages call the stream.
    name: str
    spec: str
    convert: dict[str, Any] | None
    scratch_sizes: list[int]
    ring_sizes: list[int]
    gpu: bytes | None  # The UUID of the ring's GPU, if the job writes there.


class Open(_Message):
    """A job's first message, which comes again after a reload. Without a camera, the job is sent `Coded` packets."""

    edition: int
    source: str
    streams: list[StreamLayout]
    camera: dict[str, Any] | None = None
    tapped: bool = False
    bursts: bool = False  # Whether `Done` may come late. Under "overwrite", a producer would then drop packets.


class Drain(_Message):
    number: int


class Fill(_Message):
    """Answers `Ready`, for one stream. Without `offsets` in the ring, the frame goes to the scratch memory."""

    stream: int
    offsets: list[int] | None
    tapped: bool  # Whether to send the bytes of a camera's packets from now on.


class Skip(_Message):
    """Answers `Ready`, for a stream that has refused the frame, or has no place for it."""

    stream: int


class Replan(_Message):
    """Answers `Ready`, for a stream whose plan a later `Open` has made void."""

    stream: int


class Plan(Struct, array_like=True, gc=False):
    meta: bytes | None  # What the conversion adds to it.
    bounds: tuple[list[int] | None, ...]
    in_place: bool  # Whether the process can write the ring.


class Ready(_Message):
    """A picture waits for its places: a plan for each stream, or the stream's refusal. The first of a run lists it."""

    number: int
    edition: int
    plans: dict[int, Plan | str]
    run: list[int]


class Replanned(_Message):
    stream: int
    edition: int
    plan: Plan | str


class Filled(_Message):
    stream: int
    error: str | None


class Done(_Message):
    """The decoder has had this packet, or has drained."""

    number: int


class Read(_Message):
    """A camera has sent a packet. Its encoding is empty if packets can't travel in its codec."""

    number: int
    edition: int
    encoding: str
    data: bytes
    stamp: int
    key: bool
    shown: bool
    missed: int  # How many frames were given up just before it.
    clock: str


class Down(_Message):
    """A camera has failed, and will be opened again."""

    cause: str


ToJob: TypeAlias = Open | Coded | Drain | Fill | Skip | Replan
FromJob: TypeAlias = Ready | Replanned | Filled | Loss | Done | Read | Down
