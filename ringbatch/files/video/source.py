"""A video file."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ringbatch.errors import FrameError, ResourceError, import_extra
from ringbatch.files.picture import Picture, natural_spec
from ringbatch.files.source import OnError, Reading, Source, unreadable
from ringbatch.files.video.containers import CUT_OFF, flaw, mp4_cut_at
from ringbatch.files.video.in_order import Gap, InOrder
from ringbatch.files.video.live import LiveVideo as LiveVideo
from ringbatch.files.video.packets import decoded_for_daemon, packets_of
from ringbatch.frames.packet import VIDEO_ENCODINGS
from ringbatch.frames.spec import Spec
from ringbatch.video import decoder
from ringbatch.video.camera.demuxer import Demuxed, Demuxer
from ringbatch.video.camera.opening import open_container, video_of
from ringbatch.video.camera.settings import CameraSettings

_SECOND = 1_000_000_000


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
                return natural_spec(decoded[0].image)
            errors.append(decoded)
        raise errors[0]

    def read(self, spec: Spec, on_error: OnError, as_packets: bool = False) -> Iterator[Reading]:
        """With `as_packets`, each frame is a `Packet` if the file allows, and else `Decoded`."""
        packets = packets_of(self._path, on_error) if as_packets else None
        return packets or self._fitted(spec, on_error, as_packets)

    def _fitted(self, spec: Spec, on_error: OnError, for_daemon: bool) -> Iterator[Reading]:
        picture, refusal = Picture(spec), None
        for decoded in self._frames():
            if isinstance(decoded, FrameError):
                on_error(decoded)
                continue
            try:
                reading = Reading(
                    decoded_for_daemon(decoded[0], picture) if for_daemon else picture.fit_video(decoded[0]), decoded[1]
                )
            except FrameError as error:
                if str(error) != refusal:  # Most causes hold for every frame.
                    on_error(unreadable(self.name, error))
                refusal = str(error)
            else:
                refusal = None
                yield reading

    def _frames(self) -> Iterator[tuple[decoder.Picture, int] | FrameError]:
        try:
            demuxer = Demuxer(CameraSettings(str(self._path)), self._open()[0], decodes_here=True)
        except FrameError as error:
            yield error
            return
        with contextlib.closing(demuxer):
            clock, count, gap, found = _Clock(), 0, None, flaw(self._path, demuxer.format)
            for run in self._runs(demuxer, is_cut=bool(found)):
                if isinstance(run, list):
                    yield from zip(run, clock.stamps([picture.token for picture in run]), strict=True)
                    count += len(run)
                elif not (gap := run).final:
                    yield unreadable(self.name, gap.text(count))
        if found == CUT_OFF:
            yield unreadable(self.name, f"it is cut off after {count} frames")
        elif gap and gap.final:
            yield unreadable(self.name, gap.text(count))
        elif found and not gap:
            yield unreadable(self.name, f"it is {found}, so frames may be missing among its {count}")
        elif not count:
            yield unreadable(self.name, "it has no whole frame")

    def _runs(self, demuxer: Demuxer, is_cut: bool) -> Iterator[list[decoder.Picture] | Gap]:
        in_order, last, failure = InOrder(self.name, demuxer.codec in VIDEO_ENCODINGS), None, None

        def decode(packet: Demuxed) -> Iterator[list[decoder.Picture] | Gap]:
            unit = packet.unit
            coded = decoder.Coded(packet, packet.encoding, unit.data, unit.key, packet.shown, unit.follows, packet.view)
            return in_order.decode(coded, packet.context)

        try:
            for packet in demuxer.packets():
                yield from decode(last) if last else ()
                last = packet
            # A transport stream doesn't give the length of a frame, so the last one of a cut file passes for whole.
            if last and demuxer.format == "mpegts" and is_cut:
                last.unit.data = b""
        except ResourceError as error:
            failure = str(error)
        yield from decode(last) if last else ()
        yield from in_order.lose(failure) if failure else ()
        yield from in_order.finish()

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

    def __init__(self) -> None:
        self._shift = self._next = 0
        self._last: int | None = None

    def stamps(self, run: list[Demuxed]) -> Iterator[int]:
        # AVI, and MP4 from some writers, give times in the order of decoding. Each run still has the right set of them.
        known = sorted(packet.pts for packet in run if packet.pts is not None)
        for at, packet in enumerate(run):
            stamp = known[at] + self._shift if len(known) == len(run) else self._next
            if self._last is not None and stamp < self._last - _SECOND:  # Recordings were joined, or a clock was set.
                self._shift, stamp = self._shift + self._next - stamp, self._next
            self._last = stamp if self._last is None else max(stamp, self._last)
            self._next = self._last + packet.duration
            yield self._last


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
