"""A video file."""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

from ringbatch.errors import FrameError, ResourceError, import_extra
from ringbatch.files.picture import Picture, natural_spec
from ringbatch.files.source import OnError, Reading, Source, unreadable
from ringbatch.files.video.containers import CUT_OFF, flaw, mp4_cut_at
from ringbatch.files.video.decoding import Decoder, Gap, gap_text
from ringbatch.files.video.live import LiveVideo as LiveVideo
from ringbatch.files.video.packets import packets_of
from ringbatch.frames.spec import Spec
from ringbatch.ingest.cameras.demuxing import open_container, video_of
from ringbatch.transform.video_frames import image_of

_FALLBACK_RATE = 30


class VideoFile(Source):
    def __init__(self, path: Path) -> None:
        super().__init__(path.name)
        self._av, self._path = import_extra("av", "video"), path
        container, stream = self._open()
        with container:
            self.frames = stream.frames or None

    def natural_spec(self) -> Spec:
        errors = []
        for decoded in self._frames():
            if not isinstance(decoded, FrameError):
                return natural_spec(image_of(decoded[0]))
            errors.append(decoded)
        raise errors[0]

    def read(self, spec: Spec, on_error: OnError, as_packets: bool = False) -> Iterator[Reading]:
        """With `as_packets`, each frame is a `Packet`, if the file allows."""
        packets = packets_of(self._path, on_error) if as_packets else None
        return packets or self._fitted(spec, on_error)

    def _fitted(self, spec: Spec, on_error: OnError) -> Iterator[Reading]:
        picture, refusal = Picture(spec), None
        for decoded in self._frames():
            if isinstance(decoded, FrameError):
                on_error(decoded)
                continue
            try:
                reading = Reading(picture.fit_video(decoded[0]), decoded[1])
            except FrameError as error:
                if str(error) != refusal:  # Most causes hold for every frame.
                    on_error(unreadable(self.name, error))
                refusal = str(error)
            else:
                refusal = None
                yield reading

    def _frames(self) -> Iterator[tuple[Any, int] | FrameError]:
        try:
            container, stream = self._open()
        except FrameError as error:
            yield error
            return
        with container:
            clock, count, gap = _Clock(stream), 0, None
            for run in self._runs(container, stream):
                if isinstance(run, list):
                    yield from zip(run, clock.stamps(run), strict=True)
                    count += len(run)
                elif not (gap := run).final:
                    yield unreadable(self.name, gap_text(gap, count))
            found = flaw(self._path, container.format.name)
        if found == CUT_OFF:
            yield unreadable(self.name, f"it is cut off after {count} frames")
        elif gap and gap.final:
            yield unreadable(self.name, gap_text(gap, count))
        elif found and not gap:
            yield unreadable(self.name, f"it is {found}, so frames may be missing among its {count}")
        elif not count:
            yield unreadable(self.name, "it has no whole frame")

    def _runs(self, container: Any, stream: Any) -> Iterator[list[Any] | Gap]:
        decoder, last = Decoder(stream.codec_context, self.name), None
        try:
            for packet in container.demux(stream):
                if packet.size:
                    yield from decoder.decode(last) if last else ()
                    last = packet
            # A transport stream doesn't give the length of a frame, so the last one of a cut file passes for whole.
            if last and container.format.name == "mpegts" and flaw(self._path, "mpegts"):
                last.is_corrupt = True
            yield from decoder.decode(last) if last else ()
        except self._av.FFmpegError as error:
            yield from decoder.decode(last) if last else ()
            yield from decoder.lose(error.strerror)
        yield from decoder.finish()

    def _open(self) -> tuple[Any, Any]:
        try:
            return _open(f"file:{self._path}", self.name)  # A name with a colon in it is still a file.
        except FrameError:
            if not (end := mp4_cut_at(self._path)):
                raise
        try:  # FFmpeg refuses all of a fragmented MP4 that ends within a fragment's header.
            return _open(f"subfile:file:{self._path}", self.name, container_options={"end": str(end)})
        except FrameError:
            raise unreadable(self.name, "it is cut off before its index, without which no frame is found") from None


class _Clock:
    """Stamps that never go back."""

    def __init__(self, stream: Any) -> None:
        self._tick = stream.time_base
        self._period = 1 / Fraction(stream.guessed_rate or stream.average_rate or _FALLBACK_RATE)
        self._shift = self._next = Fraction()
        self._last: Fraction | None = None

    def stamps(self, run: list[Any]) -> Iterator[int]:
        # AVI, and MP4 from some writers, give times in the order of decoding. Each run still has the right set of them.
        known = sorted(frame.pts for frame in run if frame.pts is not None)
        for at, frame in enumerate(run):
            seconds = known[at] * self._tick + self._shift if len(known) == len(run) else self._next
            if self._last is not None and seconds < self._last - 1:  # Recordings were joined, or a clock was set.
                self._shift += self._next - seconds
                seconds = self._next
            self._last = seconds if self._last is None else max(seconds, self._last)
            self._next = self._last + (frame.duration * self._tick if frame.duration else self._period)
            yield round(self._last * 1_000_000_000)


def _open(where: str, name: str, **options: Any) -> tuple[Any, Any]:
    """A container, and its first video stream that is not cover art."""
    av = import_extra("av", "video")
    try:
        container = open_container(where, **options)
    except (av.FFmpegError, OSError) as error:
        raise unreadable(name, f"{error.strerror}, as a video") from None
    try:
        return container, video_of(container)
    except ResourceError as error:
        container.close()
        raise unreadable(name, error) from None
