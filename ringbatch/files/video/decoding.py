"""Decodes packets to whole frames, and gets past damage."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ringbatch.errors import import_extra, quoted
from ringbatch.transform.decoding.decoder import packet_of as packet_of
from ringbatch.transform.images import MAX_PIXELS

log = logging.getLogger("ringbatch")

_B_FRAME = 3
# Twice the longest run of B-frames that encoders make.
_MAX_RUN = 32


class Gap(NamedTuple):
    """Frames were left out here. `final` is whether no whole frame followed."""

    cause: str
    final: bool


class Decoder:
    """Gives runs of frames, in the order in which they are shown: some B-frames, and the frame that they lead up to.

    After damage it gives nothing until a key frame, as the frames before that are built on the damaged one.
    """

    def __init__(self, codec: Any, name: str) -> None:
        self._av, self._codec, self._name = import_extra("av", "video"), codec, name
        codec.options = {"max_pixels": str(MAX_PIXELS)}
        if codec.name == "mjpeg":  # Else what is missing from a picture is left as it was in an older one.
            codec.options |= {"err_detect": "explode"}
        self._run: list[Any] = []
        self._damage: str | None = None
        self._started = self._warned = False

    def decode(self, packet: Any) -> Iterator[list[Any] | Gap]:
        self._started |= packet.is_keyframe
        if packet.is_corrupt:
            yield from self.lose("a packet is incomplete")
            return
        try:
            frames = self._codec.decode(packet)
        except self._av.FFmpegError as error:
            if self._started:
                yield from self.lose(error.strerror)
            elif not self._warned:  # A recording of a running camera starts anywhere.
                log.warning("%s doesn't start with a key frame. Reading from the first one.", quoted(self._name))
                self._warned = True
            return
        yield from self._sorted_out(frames)

    def lose(self, cause: str) -> Iterator[list[Any] | Gap]:
        """For a packet that is missing or damaged. The frames before it still come out."""
        yield from self._drained()
        self._damage = self._damage or cause

    def finish(self) -> Iterator[list[Any] | Gap]:
        yield from self._drained()
        if self._damage or not self._started:
            yield Gap(self._damage or "no key frame decodes", True)

    def _drained(self) -> Iterator[list[Any] | Gap]:
        try:
            frames = self._codec.decode(None)
        except self._av.FFmpegError as error:
            frames, self._damage = [], self._damage or error.strerror
        yield from self._sorted_out(frames)
        if self._codec.is_open:
            self._codec.flush_buffers()
        run, self._run = self._run, []
        if run:
            yield run

    def _sorted_out(self, frames: Iterable[Any]) -> Iterator[list[Any] | Gap]:
        for frame in frames:
            self._started = True
            if frame.is_corrupt:
                self._run, self._damage = [], self._damage or "a frame doesn't decode whole"
                continue
            if self._damage and not frame.key_frame:
                continue
            if self._damage:
                yield Gap(self._damage, False)
                self._damage = None
            self._run.append(frame)
            if frame.pict_type != _B_FRAME or len(self._run) >= _MAX_RUN:
                run, self._run = self._run, []
                yield run


def gap_text(gap: Gap, frames: int) -> str:
    then = "No whole frame follows" if gap.final else "It goes on at the next key frame"
    return f"it is damaged after {frames} frames ({gap.cause}). {then}"
