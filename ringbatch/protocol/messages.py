"""Every message between ringbatch's processes. The header of a frame over ZeroMQ is in `header.py`.

A connection begins with a greeting, which is a map, so that any version can read it and name a mismatch.
"""

import dataclasses
import os
import sys
import zlib
from typing import Annotated, Any, NamedTuple, TypeAlias

import msgspec
from msgspec import Meta, Struct

from ringbatch import errors
from ringbatch.frames.labels import MAX_SEQ
from ringbatch.frames.matching import Clock
from ringbatch.protocol.replies import Answer
from ringbatch.ring.events import Complaint, End, Grant, Ready, Revoked, TimedOut
from ringbatch.ring.settings import Limit, ReadOptions
from ringbatch.version import __version__

# Producers of every release speak this to a `listen` socket. Keys may be added, and nothing else may change.
ZMQ_PROTOCOL = 1
# Compiled programs rely on this one. See docs/c.md.
# A daemon of this release doesn't say its version, and has no replies and no `AskTime`.
UNNAMED_VERSION = "0.1.0"
LANE_PROTOCOL = 1
# All else on the Unix socket. Both ends must be the same version.
LOCAL_PROTOCOL = 3

Seq: TypeAlias = Annotated[int, Meta(ge=0, le=MAX_SEQ)]
Size: TypeAlias = Annotated[int, Meta(ge=0)]
encode = msgspec.msgpack.Encoder().encode


class _Map(Struct, tag_field="op", tag=str.lower):
    pass


class _Array(Struct, array_like=True, tag=str.lower, gc=False):
    pass


# Greetings, and their replies.


class Status(_Map):
    protocol: int = LOCAL_PROTOCOL


class Reload(_Map):
    protocol: int = LOCAL_PROTOCOL


class Produce(_Map):
    stream: str
    source: str
    session: str
    seq: Seq = 0  # The first frame that no daemon is known to have had.
    finished: bool = False  # Whether its frames are as the ring holds them, and skip the stream's transform.
    protocol: int = LOCAL_PROTOCOL
    lane: int = 0
    revision: int = 0  # It is 1, except from producers of the first release, which are refused.
    answers: bool = False  # Whether it sends a `Hurry` every few seconds over ZeroMQ.
    takes_replies: bool = False


class Consume(_Map):
    stream: str
    options: dict[str, Any]
    program: str = ""
    older: bool = False  # Whether it was waiting before this daemon began.
    arguments: int = 0  # A checksum of the program's, by which a model finds its own place again.
    protocol: int = LOCAL_PROTOCOL
    batches_in_ring: int = 0  # For a recorder, whose `batch_size` is lowered until this many fit.
    since: int | None = None  # For a recorder, which begins with the frames that arrived then.
    worker_of: str = ""  # The `program` of a `Load`.


class Load(_Map):
    """From a program whose `DataLoader` has workers. It then sends the lease of each of their batches that it gets."""

    stream: str
    program: str
    has_no_group: bool  # Whether it has made up the name of its workers' group.
    protocol: int = LOCAL_PROTOCOL


class Observe(_Map):
    """Each `Look` then gets a `Sight`, a `Lack` or a `Failure`. The frames come by a consumer for each input."""

    inputs: dict[str, dict[str, Any]]
    protocol: int = LOCAL_PROTOCOL


class Failure(_Array):
    text: str


class Replies(_Map):
    """From a model's process, which then sends `Answers`."""

    protocol: int = LOCAL_PROTOCOL


Greeting: TypeAlias = Status | Reload | Produce | Consume | Load | Observe | Replies


class Progress(NamedTuple):
    """An acknowledgement. These are positions, not steps, so the next makes up for one that is lost."""

    received: int  # The daemon has, or has given up on, every seq below this.
    published: int  # It is done with those below this.
    ended: int  # The seq at which the producer last ended, or -1. It is set once no decoder has frames from before.
    failed: int = 0  # How many of its frames the daemon couldn't write.
    end_received: int = -1  # As `ended`, but set at once.


class LaneField(Struct):
    name: str
    row_bytes: int
    most_rows: int
    ragged: bool
    slot_bytes: int  # If not 0, each frame takes this much of the lane, whatever its shape.
    lane_bytes: int
    ring_bytes: int  # 0 unless the producer may write into the ring.


class LaneLayout(Struct):
    """Its descriptors are those of the state, the notes, each field's lane, and then any of the ring."""

    notes_bytes: int
    fields: list[LaneField]
    gpu: bytes | None  # The UUID of the ring's GPU.


class Welcome(Struct):
    spec: str
    convert: dict[str, Any] | None
    overflow: str
    hold: int
    depth: int
    life: str  # It is new with each daemon, and where a reload has added the stream or changed its spec.
    decodes: bool = False  # Whether it has what it needs to decode packets.
    progress: tuple[int, ...] = ()  # A `Progress`.
    lane: LaneLayout | None = None
    version: str = UNNAMED_VERSION


class Refusal(Struct):
    error: str
    message: str

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        return cls(type(error).__name__, str(error))

    def as_error(self) -> errors.Error:
        kinds = {"ConfigError": errors.ConfigError, "FrameError": errors.FrameError}
        return kinds.get(self.error, errors.ResourceError)(self.message)


# A producer over ZeroMQ. The daemon answers with `Progress`.

# The daemon doesn't know this connection, so the producer must greet it again.
UNKNOWN = "unknown"


class Goto(Struct):
    """From a cluster's coordinator."""

    goto: str


class EndAt(_Map, tag="end"):
    seq: Seq = 0


class Hurry(_Map):
    """The producer is waiting for all that it has sent, or shows that it is alive."""

    seq: Seq = 0  # It has dropped any frames below this that it hasn't sent.


class Received(_Map):
    """The program has taken replies of this much cost on this connection, which makes room for more."""

    cost: Seq


class AskTime(_Map, tag="time"):
    """On a connection of its own, where no frame delays it. The answer is `sent` and the daemon's wall time."""

    source: str
    session: str
    sent: int
    # What earlier answers have shown: the seconds by which the producer's clock is ahead, and by how much that may err.
    offset: float | None
    uncertainty: float | None
    is_corrected: bool


class Goodbye(_Map, tag="leave"):
    pass


# A producer by lane. Its notes and the daemon's progress are in shared memory: see `lane.py`.


class Wake(_Array):
    """There is news in the lane's state."""


class WakeAt(_Array, tag="wake_at"):
    """Asks for a `Wake` once the daemon is done with the frames below `seq`."""

    seq: int


class SkipTo(_Array, tag="skip_to"):
    """The producer has dropped the frames below `seq` that it hasn't sent."""

    seq: Seq


class OpenGpuLane(_Array, tag="open_gpu_lane"):
    pass


class GpuLane(_Array, tag="gpu_lane"):
    """With a descriptor for each size. With none, there is no such lane."""

    sizes: list[int]


class Form(Struct):
    dtype: str
    shape: Annotated[list[Size], Meta(max_length=8)]


class NoteDetails(Struct, omit_defaults=True):
    """What follows a note for any but the usual frame. Lists have an entry for each field."""

    stamps: bytes | None = None
    meta: bytes | None = None
    info: bytes | None = None
    lengths: list[list[Size] | None] | None = None
    forms: list[Form] | None = None
    # For a compressed picture, which lies at the start of one frame's room in the lane. See `Encoded`.
    encoding: str | None = None
    packet_bytes: Size = 0
    shown: bool = True
    frame_seq: Seq | None = None


class LaneReceived(_Array, tag="received"):
    """As `Received`."""

    cost: Seq


FromLane: TypeAlias = Wake | WakeAt | SkipTo | OpenGpuLane | LaneReceived
ToLane: TypeAlias = Wake | GpuLane | Answer


# A consumer. The daemon answers with the ledger's events.


class Ask(_Array):
    timeout: Annotated[float, Meta(ge=0)]
    past_end: bool = False
    limit: Limit | None = None


class Watch(_Array):
    pass


class ReadClock(_Array, tag="read_clock"):
    source: str | None


class NoClock(_Array, tag="no_clock"):
    pass


class MapSegment(_Array, tag="map_segment"):
    """Asks for the `Memory` of a segment that a grant names, or else of the newest.

    With `on_host`, the daemon downloads the batches of any segment on a GPU from now on.
    """

    segment: int | None
    on_host: bool


class Memory(_Array):
    """With a descriptor for each size: those of the ring's fields, and then those of the spare's."""

    segment: int
    recipe: int  # The segment from which on the stream has had this one.
    convert: dict[str, Any] | None
    hold: int
    gpu: bytes | None  # The GPU's UUID.
    pinned: bool
    sizes: list[int]


class Resync(_Array):
    """After an interrupt. The daemon forgets any request, and sends this back: the consumer skips all before that."""

    delivered: int  # The lease of the last batch that reached the user.
    token: bytes


class Leave(_Array):
    delivered: int
    finished: bool


FromConsumer: TypeAlias = Ask | Watch | MapSegment | ReadClock | Resync | Leave
ToConsumer: TypeAlias = Grant | End | TimedOut | Revoked | Ready | Complaint | Clock | NoClock | Memory | Resync


def consume(stream: str, options: ReadOptions, older: bool) -> Consume:
    program = os.fsencode(os.path.basename(sys.argv[0] if sys.argv else "")).decode(errors="replace")
    return Consume(stream, dataclasses.asdict(options), program, older, zlib.crc32(os.fsencode("\0".join(sys.argv))))


def parsed(value: Any, kind: Any, what: str) -> Any:
    """A message of some type, from a map that was read without one."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise errors.ConfigError(f"{errors.quoted(value)} is not {what}: {str(error)[:200]}.") from None


def check_version(theirs: object, ours: int, name: str = "protocol") -> None:
    if theirs != ours:
        raise errors.ConfigError(
            f"this daemon, of ringbatch {__version__}, speaks {name} {ours}, not {errors.quoted(theirs)}"
            f"{', as ringbatch 0.1.0 does' * (isinstance(theirs, int) and theirs < ours)}. Use the same on both sides."
        )


def raise_if_refusal(reply: Any) -> None:
    if isinstance(reply, dict) and "error" in reply:
        raise parsed(reply, Refusal, "a refusal").as_error()
