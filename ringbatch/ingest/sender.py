"""What a queue asks of the ways in."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol

from ringbatch.frames.chunk import Chunk
from ringbatch.frames.packet import Encoded
from ringbatch.ingest.seq_tracker import Session
from ringbatch.ring.placement import Ticket


class Sender:
    """Whatever has frames for a queue. Its own frames keep their order, and it takes turns with other senders."""

    decodes = False  # Whether its frames are decoded from packets. It then gives those to the queue's taps itself.

    def __init__(self) -> None:
        self.chunks: deque[Chunk] = deque()
        self.start = 0  # The first frame of the first chunk that has no ticket.
        self.in_flight = 0  # Frames that are not yet settled.

    def settled(self, piece: Chunk, failed: bool) -> None:
        """The queue is done with these frames, or with an end mark."""

    def reassure(self) -> None:
        """Its packets wait for a decoder that is starting."""

    def follow_change(self) -> None:
        """A reload has changed the stream."""

    def hang_up(self) -> None:
        """The stream takes nothing more."""

    def begin_fill(self, ticket: Ticket, piece: Chunk, done: "Future[None]") -> "Future[None]":
        """For a frame with no arrays, which its decoder has yet to make. `done` is completed on the loop's thread."""
        raise NotImplementedError


class Decoders(Protocol):
    """Where packets go. A sender's packet is settled once its decoder has had it. The keys are those of producers."""

    @property
    def is_busy(self) -> bool: ...

    def add(self, sender: Sender, chunk: Encoded, session: Session) -> None: ...

    def holds_packets(self, key: tuple[str, str]) -> bool: ...

    def drain(self, key: tuple[str, str], then: Callable[[], None]) -> None: ...

    def follow_change(self) -> None: ...

    def close(self) -> None: ...


class Slots(Protocol):
    """Room in the ring that one sender has been given ahead of time."""

    sender: Sender
    segment: int

    def room_for(self, chunk: Chunk, start: int) -> Ticket | None: ...

    def give_way(self, now: float) -> bool: ...

    def retire(self) -> None: ...
