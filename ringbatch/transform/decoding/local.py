"""Decoding on the caller's own thread, for a ring that has no daemon."""

import threading
from collections.abc import Sequence

from ringbatch.errors import FrameError
from ringbatch.frames.chunk import Chunk, Label
from ringbatch.transform.decoding.access_units import AccessUnits
from ringbatch.transform.decoding.decoder import NO_KEY_FRAME, Coded, Decoder, Loss, Outcome, put_in_shown_order
from ringbatch.transform.decoding.target import Target


class LocalDecoder:
    """For one source. Each picture gets a seq, so one that is lost leaves a gap."""

    def __init__(self, target: Target, gpu: int | None) -> None:
        self._target, self._decoder = target, Decoder([target], gpu)
        self._units = AccessUnits("")
        self._labels: dict[int, Label] = {}
        self._seq = 0
        self.lock = threading.Lock()  # FFmpeg crashes if two threads use one decoder.

    def decode(self, encoding: str, data: bytes, label: Label) -> tuple[list[Chunk], FrameError | None]:
        """The frames that this packet completes, planned, and the first failure."""
        if encoding != self._units.encoding:
            self._units = AccessUnits(encoding)
        if not (unit := self._units.read(data)).has_picture:
            return [], None
        label.seq = number = self._seq
        self._labels[number], self._seq = label, number + 1
        return self._frames(self._decoder.decode(Coded(number, encoding, unit.data, unit.key, True, unit.follows)))

    def drain(self) -> list[Chunk]:
        return self._frames(self._decoder.drain())[0]

    def _frames(self, outcomes: Sequence[Outcome]) -> tuple[list[Chunk], FrameError | None]:
        frames, errors = [], []
        for outcome in outcomes:
            if isinstance(outcome, Loss):
                del self._labels[outcome.number]
                errors += [FrameError(f"a frame is lost: {outcome.cause}.")] * (outcome.cause != NO_KEY_FRAME)
                continue
            put_in_shown_order(labels := [self._labels.pop(picture.number) for picture in outcome])
            for picture, label in zip(outcome, labels, strict=True):
                try:
                    frames.append(self._target.planned(picture.image, picture.reduction, label))
                except FrameError as error:
                    errors.append(error)
        return frames, errors[0] if errors else None
