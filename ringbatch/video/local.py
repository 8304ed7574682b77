"""Decoding on the caller's own thread, for a ring that has no daemon."""

import threading
from collections.abc import Sequence

from ringbatch.errors import FrameError
from ringbatch.frames.chunk import Chunk, Label
from ringbatch.transform.view import view_in
from ringbatch.video.bitstream import AccessUnits
from ringbatch.video.decoder import NO_KEY_FRAME, Coded, Decoder, Loss, Outcome, put_in_shown_order
from ringbatch.video.target import Target


class LocalDecoder:
    """For one source. Each picture gets a seq, so one that is lost leaves a gap."""

    def __init__(self, target: Target, gpu: int | None) -> None:
        self._target, self._decoder = target, Decoder([target], gpu)
        self._units = AccessUnits("")
        self._seq = 0
        self.lock = threading.Lock()  # FFmpeg crashes if two threads use one decoder.

    def decode(self, encoding: str, data: bytes, label: Label) -> tuple[list[Chunk], FrameError | None]:
        """The frames that this packet completes, planned, and the first failure."""
        if encoding != self._units.encoding:
            self._units = AccessUnits(encoding)
        if not (unit := self._units.read(data)).has_picture:
            return [], None
        label.seq, self._seq = self._seq, self._seq + 1
        packet = Coded(label, encoding, unit.data, unit.key, True, unit.follows, view_in(label.meta))
        return self._frames(self._decoder.decode(packet))

    def drain(self) -> list[Chunk]:
        return self._frames(self._decoder.drain())[0]

    def _frames(self, outcomes: Sequence[Outcome]) -> tuple[list[Chunk], FrameError | None]:
        frames, errors = [], []
        for outcome in outcomes:
            if isinstance(outcome, Loss):
                errors += [FrameError(f"a frame is lost: {outcome.cause}.")] * (outcome.cause != NO_KEY_FRAME)
                continue
            put_in_shown_order([picture.token for picture in outcome])
            for picture in outcome:
                try:
                    frames.append(self._target.planned(picture.image, picture.reduction, picture.token))
                except FrameError as error:
                    errors.append(error)
        return frames, errors[0] if errors else None
