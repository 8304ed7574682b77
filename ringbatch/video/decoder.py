"""Decodes the packets of one source. A picture is whole or it is lost: none is patched from an older one."""

import functools
import logging
from collections.abc import Sequence
from typing import Any, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from ringbatch.errors import Error, import_extra
from ringbatch.frames.chunk import Label
from ringbatch.frames.packet import VIDEO_ENCODINGS
from ringbatch.transform.image import Image
from ringbatch.transform.images import MAX_PIXELS
from ringbatch.transform.view import WHOLE, View
from ringbatch.video.bitstream import begins_refresh
from ringbatch.video.frames import VideoImages, is_transposed
from ringbatch.video.jpeg import JpegDecoder
from ringbatch.video.nvdec import image_on_gpu, nvdec_context, suits_nvdec
from ringbatch.video.refresh import RefreshingContext
from ringbatch.video.target import Target

log = logging.getLogger("ringbatch")

NO_KEY_FRAME = "it is built on a picture that is missing, so decoding goes on at the next key frame"
DAMAGED = "a picture is damaged"
_FFMPEG_NAMES = {"h265": "hevc", "av1": "libdav1d"}
# Twice the longest run of B-frames that encoders make.
_MAX_DELAY = 34


class Coded(Struct, array_like=True, tag="coded", gc=False):
    """A packet for a decoder. Its `token` is the caller's own, and comes back with its picture or its loss."""

    token: Any
    encoding: str
    data: Any  # Bytes, or PyAV's packet if it comes with a context.
    key: bool = True
    shown: bool = True
    follows: bool = True  # Whether the decoder has had every packet that this one may be built on.
    view: View = WHOLE


class Picture(Struct, gc=False):
    token: Any
    image: Image
    reduction: int = 1
    frame: Any = None  # PyAV's, which the image views.


class Loss(Struct, gc=False):
    token: Any
    cause: str


# Each packet that is shown has one. A list is a run: B-frames and the picture that they lead up to, as they are shown.
Outcome: TypeAlias = list[Picture] | Loss


class Decoder:
    """Without targets, pictures come at their full size. With `gpu`, NVDEC decodes video."""

    def __init__(self, targets: Sequence[Target] = (), gpu: int | None = None) -> None:
        self._context: Any = None
        self._kind: object = None
        self._images, self._suits_nvdec, self._view = VideoImages(), True, WHOLE
        self._aspect: Any = None  # As the last key frame's parameter sets say.
        self.aim(targets, gpu)
        self._context_gpu, self._context_pixels = gpu, self._max_pixels
        self._started = False  # Whether it has had a key frame, and all packets since.
        self._last_key = b""
        self._inside: dict[int, Coded] = {}  # Packets whose pictures have yet to come out, numbered as they came.
        self._number = 0
        self._run: list[Any] = []
        self._outcomes: list[Outcome] = []

    def aim(self, targets: Sequence[Target], gpu: int | None) -> None:
        """Video goes on without a break, and changes to another processor at its next key frame."""
        self._targets, self._gpu = targets, gpu
        self._max_pixels = max((target.max_pixels(self._view) for target in targets), default=MAX_PIXELS)
        self._jpegs = JpegDecoder(targets, self._max_pixels, self._view)

    def decode(self, packet: Coded, context: Any = None) -> list[Outcome]:
        """`context` is FFmpeg's own decoder, for a file or a device with a codec that packets can't travel in."""
        if packet.view != self._view:
            self._view = packet.view
            self.aim(self._targets, self._gpu)
        kind = context or packet.encoding
        # A sender may go back to the last key frame, and H.265 refuses a picture that it has already.
        goes_back = packet.key and not packet.shown and packet.data == self._last_key
        if not packet.follows or goes_back or kind != self._kind:
            self._stop(NO_KEY_FRAME)
        if kind != self._kind:
            self._kind, self._context = kind, context
        if packet.key and not context and kind != "jpeg":
            self._renew_context(packet)
        try:
            if kind == "jpeg":
                if packet.shown:
                    image, reduction = self._jpegs.decode(packet.data)
                    self._outcomes.append([Picture(packet.token, image, reduction)])
            elif packet.key or self._started:
                self._decode_video(packet)
            else:
                self._lose(packet, NO_KEY_FRAME)
        except Error as error:
            self._lose(packet, str(error).rstrip("."))
        return self._taken()

    def drain(self) -> list[Outcome]:
        """The pictures that it holds back to put them in order. After this it needs a key frame."""
        self._stop(NO_KEY_FRAME)
        return self._taken()

    def _renew_context(self, key: Coded) -> None:
        """A camera can change its format at any key frame, and a reload its processor or the limit on its pixels."""
        wanted = self._gpu is not None and key.encoding in VIDEO_ENCODINGS
        gpu = self._gpu if wanted and suits_nvdec(key.encoding, key.data) else None
        if wanted and self._suits_nvdec and gpu is None:
            log.warning("NVDEC is used only for 4:2:0 of 8 or 10 bits, so the CPU decodes this %s.", key.encoding)
        self._suits_nvdec = not wanted or gpu is not None
        if gpu != self._context_gpu or (not self._started and self._context_pixels != self._max_pixels):
            self._stop(NO_KEY_FRAME)
            self._context, self._context_gpu = None, gpu
        if key.encoding == "h265" and (not self._started or type(self._context) is RefreshingContext):
            if not begins_refresh("h265", key.data):
                if type(self._context) is RefreshingContext:
                    self._stop(NO_KEY_FRAME)
                    self._context = None
            elif not self._started:
                new_context = functools.partial(_av().CodecContext.create, "hevc", "r")
                self._context = RefreshingContext(new_context, {"max_pixels": str(self._max_pixels)})

    def _decode_video(self, packet: Coded) -> None:
        av = _av()
        self._context = context = self._context or self._new_context(av, packet.encoding)
        if not context.is_open:
            # Threads would add a frame of delay each, and blame one packet for the damage of another.
            self._context_pixels = self._max_pixels
            context.thread_count, context.options = 1, {"max_pixels": str(self._max_pixels)}
            if context.name in ("png", "mjpeg"):  # Else what is missing is left as it was in an older picture.
                context.options |= {"err_detect": "crccheck+explode"}
        copy = packet.data if type(packet.data) is av.Packet else _packet_of(packet.data)
        self._number = number = self._number + 1
        copy.pts, copy.is_keyframe = number, packet.key
        if packet.key:
            self._last_key = packet.data
        self._started, self._inside[number] = True, packet
        try:
            frames = _numbered(context.decode(copy))
        except av.FFmpegError as error:
            limit = f"the {self._max_pixels:,} pixels that the stream's spec or convert.max_bytes allows"
            return self._stop(f"{DAMAGED}, or has over {limit} ({error.strerror})", number)
        if packet.key:
            self._aspect = None if context.sample_aspect_ratio == 1 else context.sample_aspect_ratio
        if self._aspect and not packet.view.aspect:
            self._inside[number] = replace(packet, view=packet.view.with_aspect(self._aspect))
        self._run += frames
        if damaged := self._damaged(frames):
            return self._go_on_after(min(damaged))
        self._release(number, frames[-1] if frames else None)

    def _go_on_after(self, damaged: int) -> None:
        """Damage shows only when its picture comes out. The next key frame may have gone in by then."""
        key = min((number for number, packet in self._inside.items() if packet.key and number > damaged), default=None)
        again = [self._inside.pop(number) for number in list(self._inside) if key and number >= key]
        self._stop(DAMAGED, damaged)
        for packet in again:
            self._decode_video(packet) if packet.key or self._started else self._lose(packet, NO_KEY_FRAME)

    def _damaged(self, frames: list[Any]) -> list[int]:
        """FFmpeg calls every picture so that follows a start without a key frame."""
        return [frame.pts for frame in frames if frame.is_corrupt and type(self._context) is not RefreshingContext]

    def _new_context(self, av: Any, encoding: str) -> Any:
        name = _FFMPEG_NAMES.get(encoding, encoding)
        on_gpu = None if self._context_gpu is None else nvdec_context(name, self._context_gpu)
        return on_gpu or av.CodecContext.create(name, "r")

    def _release(self, newest: int, last: Any) -> None:
        """B-frames come out before a picture that they are built on, so they wait until that has proved whole."""
        if last and len(self._run) == len(self._inside) == 1:  # As for every frame of most cameras.
            return self._give_run(self._run)
        out = {frame.pts for frame in self._run}
        waiting, depth = [number for number in self._inside if number not in out], self._context.reorder_depth
        dead = [number for number in waiting if number < newest - _MAX_DELAY]
        if last and not depth:
            dead = [number for number in waiting if number < last.pts]
        elif last and last.key_frame:  # All that is shown before it has come out, if it ever will.
            dead = waiting[:-depth]
        for number in dead:
            self._lose(self._inside.pop(number), NO_KEY_FRAME)
        if out and (len(waiting) == len(dead) or waiting[len(dead)] > max(out)):
            self._give_run(self._run)

    def _stop(self, cause: str, first_damaged: float = float("inf")) -> None:
        """The pictures from before the damage still come out."""
        if not self._started:
            return
        frames, self._started = self._run, False
        try:
            frames += _numbered(self._context.decode(None))
        except _av().FFmpegError:
            first_damaged = min([first_damaged, *(self._inside.keys() - {frame.pts for frame in frames})])
        if self._context.is_open:
            self._context.flush_buffers()
        first_damaged = min([first_damaged, *self._damaged(frames)])
        self._give_run([frame for frame in frames if frame.pts < first_damaged])
        for packet in self._inside.values():
            self._lose(packet, cause)
        self._inside = {}

    def _give_run(self, frames: list[Any]) -> None:
        run, self._run = [], []
        for frame in frames:
            if (packet := self._inside.pop(frame.pts, None)) and packet.shown:
                try:
                    run.append(Picture(packet.token, _viewed(self._image(frame), frame, packet.view), 1, frame))
                except (Error, ValueError, RuntimeError) as error:
                    self._lose(packet, f"its pixels can't be read: {error}".rstrip("."))
        if run:
            self._outcomes.append(run)

    def _image(self, frame: Any) -> Image:
        if self._context.is_hwaccel:
            if frame.format.name == "cuda":
                return image_on_gpu(frame)
            if self._gpu is not None:
                log.warning("NVDEC doesn't take this %s in %s, so the CPU decodes it.", self._kind, frame.format.name)
                self._gpu = self._context_gpu = None
        return self._images.of(frame)

    def _lose(self, packet: Coded, cause: str) -> None:
        if packet.shown:
            self._outcomes.append(Loss(packet.token, cause))

    def _taken(self) -> list[Outcome]:
        outcomes, self._outcomes = self._outcomes, []
        return outcomes


@functools.cache
def _av() -> Any:
    return import_extra("av", "video")


def _viewed(image: Image, frame: Any, view: View) -> Image:
    if view == WHOLE:
        return image
    return image.with_view(view.with_aspect(1 / view.aspect) if view.aspect and is_transposed(frame) else view)


def _numbered(frames: list[Any]) -> list[Any]:
    """A decoder may make up a frame that belongs to no packet."""
    return [frame for frame in frames if frame.pts is not None]


def _packet_of(data: Any) -> Any:
    """A copy, as decoders read a little past a packet's end. `av.Packet(data)` would lack the padding for that."""
    packet = _av().Packet(len(data))
    if len(data):
        packet.update(data)
    return packet


def put_in_shown_order(labels: Sequence[Label]) -> None:
    """For the labels of a run. They were numbered in decoding order, and many senders stamp them so too."""
    seqs, stamps = sorted(label.seq or 0 for label in labels), sorted(label.stamp(0) for label in labels)
    for label, seq, stamp in zip(labels, seqs, stamps, strict=True):
        label.seq, label.stamps = seq, stamp
