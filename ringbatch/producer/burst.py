"""The short way through a lane, for the usual frame: one array of the spec's own shape and dtype, with no `meta`."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringbatch.frames.chunk import Chunk, Label
from ringbatch.frames.copying import fence, stream_bytes
from ringbatch.protocol.lane import (
    ASLEEP,
    IN_RING,
    LIMITS,
    NOTE,
    OPEN,
    SHIFTS,
    WAKE_SEQ,
    WRITING,
    WRITTEN,
    Area,
    Lane,
    LaneState,
)

_write_note = NOTE.pack_into
_NOTE_BYTES = NOTE.size


class Burst:
    """Slots that are known to be free. Only the lane's own notes tell how many are filled, so the link's books need
    no entry for each frame, and no interrupt can leave them half written."""

    def __init__(
        self, lane: Lane, state: LaneState, area: Area, slots: NDArray[Any], label: Label, streams: bool
    ) -> None:
        self.label, self.position = label, lane.positions[0]
        self._words, self._notes, self._notes_bytes = state.words, state.notes, state.notes_bytes
        self._written, self._seq = state.words[WRITTEN], label.seq or 0
        self._slots, self._most, self._shape, self._dtype = slots, len(slots), slots.shape[1:], slots.dtype
        self._flag, self._shift, self._end = area.flag, area.shifts[0], self.position + slots.nbytes
        self._streams, self._open = streams, state.words[OPEN]
        self._bytes, self._size = slots.reshape(-1).view("uint8").data, slots.nbytes // len(slots)
        self._times, self._stamps = [0.0] * len(slots), [0] * len(slots)

    def push(self, frame: NDArray[Any], stamp: int, wake: Callable[[], None]) -> bool:
        """If False, nothing has been sent, and the frame must take the long way."""
        words = self._words
        written = words[WRITTEN]
        at = (written - self._written) // _NOTE_BYTES
        if at == self._most or frame.shape != self._shape or frame.dtype is not self._dtype:
            return False
        if self._flag == IN_RING:
            words[WRITING] = 1
            fence()
            is_open = words[OPEN]
            fence()
            if not is_open or words[SHIFTS] != self._shift or words[LIMITS] < self._end:
                words[WRITING] = 0
                return False
        elif words[OPEN] != self._open:
            return False
        if self._streams and frame.flags.c_contiguous:
            stream_bytes(self._bytes[at * self._size : (at + 1) * self._size], frame)
        else:
            self._slots[at] = frame
        self._times[at], self._stamps[at] = time.monotonic(), stamp
        _write_note(self._notes, written % self._notes_bytes, self._seq + at, stamp, 0, 1, self._flag)
        fence()
        words[WRITTEN] = written + _NOTE_BYTES
        fence()
        words[WRITING] = 0
        if words[ASLEEP] and self._seq + at >= words[WAKE_SEQ]:
            wake()
        return True

    def sent(self, published: int) -> tuple[float, Chunk]:
        """The frames so far, and when the first that is still unconfirmed was sent."""
        count, label = (self._words[WRITTEN] - self._written) // _NOTE_BYTES, self.label
        stamps = np.array(self._stamps[:count], "<i8").tobytes()
        chunk = Chunk(count, [self._slots[:count]], (None,), Label(label.source, label.seq, stamps, info=label.info))
        return self._times[max(0, min(published - self._seq, count - 1))], chunk
