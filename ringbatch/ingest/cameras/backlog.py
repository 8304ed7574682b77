"""What a camera's decoder does with each packet, so that the age of its frames stays bounded."""

import itertools
import time

from ringbatch.ingest.cameras.reader import CameraReader, Stamped
from ringbatch.transform.decoding.decoder import NO_KEY_FRAME, Coded, Loss

BEHIND = "it came faster than it could be decoded and taken, so frames were skipped"
DAMAGED = "a part of it was lost on the way"
# Seconds that a packet has waited. Past the first, it gives no frame. Past the second, decoding waits for a key frame.
_TOO_OLD, _HOPELESS = 0.5, 2.0


class Backlog:
    def __init__(self, reader: CameraReader) -> None:
        self._reader, self._numbers = reader, itertools.count()
        self._follows = True

    def next_step(self, stamped: Stamped) -> tuple[int, Coded | None, Loss | None]:
        """A number for the packet, what to decode, if anything, and the loss of its frame, if that is given up."""
        packet, number, age = stamped.packet, next(self._numbers), time.monotonic() - stamped.queued_at
        cause = DAMAGED if not packet.data else BEHIND if age > _TOO_OLD else ""
        loss = Loss(number, cause) if cause and packet.shown else None
        self._follows = self._follows and packet.follows
        if not self._follows and not packet.key:
            return number, None, loss or (Loss(number, NO_KEY_FRAME) if packet.shown else None)
        # With no key frame to skip to, decoding without converting may catch up before the next one comes.
        if not stamped.needed or (cause and (age > _HOPELESS or packet.disposable or self._reader.has_key_waiting())):
            self._follows = self._follows and packet.disposable
            return number, None, loss
        coded = Coded(number, packet.encoding, packet.data, packet.key, packet.shown and not cause, self._follows)
        self._follows = True
        return number, coded, loss

    @property
    def is_interrupted(self) -> bool:
        """Whether the decoder has nothing more to come before a key frame, and so should give up what it holds."""
        return not self._follows
