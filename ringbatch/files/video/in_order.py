"""Decodes the packets of a file or a bag from start to end, and says where it is damaged."""

import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

from ringbatch.errors import quoted
from ringbatch.video.decoder import DAMAGED, NO_KEY_FRAME, Coded, Decoder, Loss, Outcome, Picture

log = logging.getLogger("ringbatch")

_MISSING = "a picture is missing"


class Gap(NamedTuple):
    """Frames were left out here. `final` is whether no whole frame followed."""

    cause: str
    final: bool

    def text(self, frames: int) -> str:
        then = "No whole frame follows" if self.final else "It goes on at the next key frame"
        return f"it is damaged after {frames} frames ({self.cause}). {then}"


class InOrder:
    """Gives runs of pictures, and one gap for each stretch that is left out.

    Unless each packet `has_a_picture`, as in H.264 and H.265, one that gives none is no sign of damage.
    """

    def __init__(self, name: str, has_a_picture: bool) -> None:
        self._name, self._has_a_picture, self._decoder = name, has_a_picture, Decoder()
        self._damage: str | None = None
        self._has_key = self._has_frames = self._has_warned = False

    def decode(self, packet: Coded, context: Any = None) -> Iterator[list[Picture] | Gap]:
        self._has_key |= packet.key
        if not self._has_key and not self._has_warned:  # A recording of a running camera starts anywhere.
            log.warning("%s doesn't start with a key frame. Reading from the first one.", quoted(self._name))
            self._has_warned = True
        if self._has_key and packet.data == b"":
            yield from self.lose("a packet is incomplete")
        elif self._has_key:
            yield from () if packet.follows else self.lose(_MISSING)
            yield from self._sorted_out(self._decoder.decode(packet, context))

    def lose(self, cause: str) -> Iterator[list[Picture] | Gap]:
        """For a packet that is missing or damaged. The frames before it still come out."""
        yield from self._sorted_out(self._decoder.drain())
        self._damage = self._damage or cause

    def finish(self) -> Iterator[list[Picture] | Gap]:
        yield from self._sorted_out(self._decoder.drain())
        if self._damage or not self._has_frames:
            yield Gap(self._damage or "no key frame decodes", True)

    def _sorted_out(self, outcomes: list[Outcome]) -> Iterator[list[Picture] | Gap]:
        for outcome in outcomes:
            if not isinstance(outcome, Loss):
                yield from [Gap(self._damage, False)] if self._damage else ()
                self._damage, self._has_frames = None, True
                yield outcome
            elif outcome.cause != NO_KEY_FRAME:
                self._damage = self._damage or (DAMAGED if outcome.cause.startswith(DAMAGED) else outcome.cause)
            elif self._has_frames and self._has_a_picture:
                self._damage = self._damage or _MISSING
