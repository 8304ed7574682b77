"""What a producer's two transports have in common: a lane of frames in flight, freed by acknowledgements."""

import logging
from abc import ABC, abstractmethod
from typing import Any

from ringbatch.convert.gate import gate_for
from ringbatch.errors import ConfigError
from ringbatch.frames.admit import Gate
from ringbatch.frames.arrays import as_array, copy_into
from ringbatch.frames.chunk import Chunk
from ringbatch.frames.spec import Spec
from ringbatch.wire.lane import Lane

log = logging.getLogger("ringbatch")

# The daemon can start on one piece of a long chunk while the next is being filled.
_PIECE_BYTES = 1 << 20


class Link(ABC):
    def __init__(self, stream: str, source: str) -> None:
        self.stream = stream
        self.source = source
        self.gate: Gate | None = None  # From the first welcome on.
        self.lane: Lane | None = None  # While connected.
        self.blocking = False
        self.seq = 0
        # Counts of this connection's frames: sent, in the daemon's hands, and in the ring.
        self.sent = self.received = self.published = 0
        self.unconfirmed = 0  # Frames that were in flight on connections that broke.

    def room(self) -> int:
        return self.lane.depth - self.sent + self.published if self.lane else 0

    def send(self, chunk: Chunk, start: int) -> int:
        """Sends some of a chunk from frame `start` on, without waiting, and returns how many frames."""
        lane, room = self.lane, self.room()
        if not lane or not room:
            return 0
        if chunk.count > 1:
            chunk = chunk.part(start, start + min(room, max(1, _PIECE_BYTES // lane.spec.sent_bytes)))
        if lane.spec.convert:
            chunk = chunk.part(0, 1)
            arrays = lane.next_image(chunk.arrays[0].shape[1:], as_array(chunk.arrays[0], lane.spec.fields[0])[0])
        else:
            arrays = lane.next_arrays([len(array) for array in chunk.arrays])
        for index, array in enumerate(arrays):
            copy_into(array, chunk.arrays[index])  # NumPy skips this for a loan, which is in place already.
        if not self._announce(chunk, arrays):
            return 0
        lane.advance(arrays)
        self.sent += chunk.count
        self.seq += chunk.count
        return chunk.count

    @abstractmethod
    def first_patience(self) -> float:
        """Until when a first `push` should wait for the welcome, so that it can refuse a wrong frame itself."""

    @abstractmethod
    def pump(self, until: float) -> None:
        """Connects if need be, and waits for news. It may return early, with none."""

    @abstractmethod
    def end(self) -> bool:
        """Tells the daemon that this producer has ended, if that can be done without waiting."""

    @abstractmethod
    def hurry(self) -> None:
        """Asks for acknowledgements without delay."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _announce(self, chunk: Chunk, arrays: list[Any]) -> bool:
        """Hands over frames that are in the lane. If False, the daemon will see nothing of them."""

    def _hello(self) -> dict[str, Any]:
        return {"op": "produce", "stream": self.stream, "source": self.source, "seq": self.seq}

    def _welcomed(self, welcome: dict[str, Any]) -> Spec:
        spec = Spec.parse(welcome["spec"]).converting(welcome["convert"])
        if self.gate and spec != self.gate.spec:
            raise ConfigError(f"{self} came back with {spec}, where it had {self.gate.spec}. Make a new producer.")
        self.gate = gate_for(self.stream, spec)
        self.blocking = welcome["overflow"] == "block"
        return spec

    def _lost(self) -> None:
        in_flight = self.sent - self.published
        log.warning("lost %s with %d frames unconfirmed; waiting for it to come back.", self, in_flight)
        self.unconfirmed += in_flight
        self.sent = self.received = self.published = 0
        self.lane = None
