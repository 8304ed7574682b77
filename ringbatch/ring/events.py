"""What the ledger has to say to a consumer. `missed` is always that consumer's total so far."""

from typing import TypeAlias

from msgspec import Struct

from ringbatch.frames.chunk import Record
from ringbatch.ring.placement import Run


class _Event(Struct, array_like=True, tag=str.lower, gc=False):
    pass


class Grant(_Event):
    """A batch. Its bytes stay as they are until `lease` is released."""

    lease: int
    frames: int
    runs: list[Run]
    lengths: list[list[int] | None]
    records: list[Record]
    missed: int
    view: bool
    past_hold: bool
    redelivered: bool
    demand: int = 0  # The batch sizes of all consumers that take views, added up. They share `hold`.
    sent_at: float = 0.0  # On the monotonic clock.

    @property
    def segments(self) -> set[int]:
        return {run.segment for run in self.runs}


class End(_Event):
    """The stream ended after `frames` frames. It is `repeated` if this consumer's group has been told so before."""

    frames: int
    missed: int
    repeated: bool
    removed: bool = False  # Whether a reload has removed the stream, so that no frame can follow.


class TimedOut(_Event):
    """No batch came by the deadline of an `ask`."""


class Revoked(_Event):
    """The writer needs the bytes of a batch whose copying has taken too long. A copy that is not yet whole is void."""

    lease: int


class Ready(_Event):
    """Ends a `watch`: an `ask` would now be answered at once."""


class Due(_Event):
    """A waiting consumer may have a batch at this time, which is earlier than before, even if no frame comes."""

    time: float


class Complaint(_Event):
    """Why batches don't come, for the user to read."""

    text: str


# An `ask` leads to exactly one of these.
Answer: TypeAlias = Grant | End | TimedOut
Event: TypeAlias = Answer | Revoked | Ready | Due | Complaint
