"""One source of a recording as an MP4 that players take. Its H.264 or H.265 is copied, and all else is encoded."""

import io
import itertools
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringbatch.errors import FrameError, ResourceError, import_extra
from ringbatch.files.picture import Picture, Pixels, as_seen, natural_spec
from ringbatch.files.recording.entry import Entry
from ringbatch.files.recording.fitting import Fitter
from ringbatch.files.recording.playback import Playback
from ringbatch.files.recording.reader import RecordingFile
from ringbatch.files.source import OnError
from ringbatch.frames.spec import Spec
from ringbatch.transform.conversion import recipe_of
from ringbatch.transform.image import Image
from ringbatch.transform.view import WHOLE, Cut, View, view_in
from ringbatch.video.bitstream import AccessUnits
from ringbatch.video.decoder import Coded, Decoder
from ringbatch.video.frames import reformat

_TICKS = 90_000
# As FFmpeg numbers BT.709, which players assume for large pictures that name none.
_BT709 = 1


def write_mp4(file: RecordingFile, target: Path, on_error: OnError) -> int:
    """Returns how many frames the video shows."""
    av, fitter = import_extra("av", "video"), Fitter(file.streams, next(iter(file.streams)))

    def entries() -> Iterator[Entry]:
        return file.entries(on_error, on_error)

    encodings = {entry.packet.encoding if entry.packet and entry.is_video else None for entry in entries()}
    try:
        with av.open(f"file:{target}", "w", "mp4", options={"movflags": "+faststart"}) as video:
            if None in encodings or len(encodings) > 1:
                return _encode(av, video, fitter, Playback({fitter.stored: None}, on_error).all(entries()))
            return _copy(av, video, str(encodings.pop()), entries, _view_of(fitter), on_error)
    except (av.FFmpegError, OSError) as error:
        raise ResourceError(f"can't write {target}: {error.strerror}.") from None


def _view_of(fitter: Fitter) -> View:
    recipe = recipe_of(fitter.decoded_for.spec)
    return recipe.view if recipe else WHOLE


def _copy(av: Any, video: Any, encoding: str, entries: Any, view: View, on_error: OnError) -> int:
    """Packets before the first frame get times below 0, so players decode them but don't show them."""
    units, sets, is_plain, about = AccessUnits(encoding), set[bytes](), True, []
    for entry in entries():
        unit = units.read(entry.packet.data)
        is_plain &= entry.shown and unit.follows and not unit.reorders
        sets.add(units.parameter_sets)
        about.append((entry.stamp, entry.arrival, entry.shown))
    stamps, arrivals, shown = map(np.array, zip(*about, strict=True))
    runs = [[number] for number in range(len(stamps))] if is_plain else _whole_runs(encoding, entries())
    order = np.concatenate(runs)
    if lost := len(stamps) - len(order):
        on_error(
            FrameError(f"{lost} pictures are damaged, or built on one that is missing. The video leaves them out.")
        )
    kept = np.sort(order)
    # Many senders stamp B-frames in the order of decoding.
    times = _times(np.concatenate([np.sort(stamps[run]) for run in runs]), arrivals[kept])
    pts = times[np.argsort(order)]
    zero, dts = pts[shown[kept]].min(initial=pts.max()), times - (times - pts).max()
    packets = itertools.compress(entries(), np.isin(np.arange(len(stamps)), kept))
    with av.open(io.BytesIO(next(entries()).packet.data), format=encoding.replace("h265", "hevc")) as first:
        stream = video.add_stream_from_template(first.streams.video[0], opaque=True)
        stream.time_base = Fraction(1, _TICKS)
        _say_how_to_show(stream, view_in(next(entries()).label.meta), view)
        if encoding == "h265" and len(sets) == 1:  # Apple's players take only this tag, which allows one set.
            stream.codec_context.codec_tag = "hvc1"
        for entry, shows, decodes, lasts in zip(packets, pts - zero, dts - zero, _durations(times), strict=True):
            packet = av.Packet(entry.packet.data)
            packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, _TICKS), entry.key
            packet.pts, packet.dts, packet.duration = int(shows), int(decodes), int(lasts)
            video.mux(packet)
    return int((pts >= zero).sum())


def _say_how_to_show(stream: Any, camera: View, recipe: View) -> None:
    """Players turn the pictures. A region would need new encoding, so the video has all that the camera saw."""
    cut = Cut.of((1, 1), *(view._replace(region=None) for view in (camera, recipe)))
    if cut.transposed:  # A quarter turn to the left is a swap of the axes with the rows reversed.
        stream.set_display_rotation(90, hflip=cut.mirrored[1], vflip=not cut.mirrored[0])
    elif any(cut.mirrored):
        stream.set_display_rotation(0, hflip=cut.mirrored[1], vflip=cut.mirrored[0])


def _whole_runs(encoding: str, entries: Iterator[Any]) -> list[list[int]]:
    """The numbers of the packets, in the order in which they are shown. All before the first whole picture stay."""
    units, decoder, runs, has_begun = AccessUnits(encoding), Decoder(), [], False
    packets = (
        Coded(
            number,
            encoding,
            entry.packet.data,
            entry.key,
            True,
            units.read(entry.packet.data).follows and not entry.missed,
        )
        for number, entry in enumerate(entries)
    )
    for packet in itertools.chain(packets, [None]):
        for outcome in decoder.decode(packet) if packet else decoder.drain():
            if isinstance(outcome, list):
                runs.append([picture.token for picture in outcome])
                has_begun = True
            elif not has_begun:
                runs.append([outcome.token])
    return runs


def _encode(av: Any, video: Any, fitter: Fitter, frames: Iterator[Entry]) -> int:
    stream, picture, last, offset = None, None, -1, 0
    before: Entry | None = None
    count = 0
    for count, entry in enumerate(frames, 1):  # noqa: B007 (it is the result)
        if isinstance(pixels := fitter.pixels(entry), Image) and not entry.finished:
            pixels = as_seen(as_seen(pixels, not _view_of(fitter).region).with_view(_view_of(fitter)), False)
        pixels = _for_a_person(pixels)
        if not stream or not picture:
            height, width = (side + side % 2 for side in natural_spec(pixels).fields[0].shape[1:])
            picture = Picture(Spec.parse(f"uint8[{height},{width},3]"))
            stream = video.add_stream("libx264", options={"crf": "18", "preset": "veryfast", "bf": "0"})
            stream.codec_context.width, stream.codec_context.height, stream.codec_context.pix_fmt = (
                width,
                height,
                "yuv420p",
            )
            stream.codec_context.time_base, stream.codec_context.colorspace = Fraction(1, _TICKS), _BT709
        if before:
            offset = int(_times(np.array([before.stamp, entry.stamp]), np.array([before.arrival, entry.arrival]))[1])
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture.fit(pixels)), "rgb24")
        frame = reformat(frame, format="yuv420p", dst_colorspace="ITU709")
        frame.pts, frame.time_base, before = (last := max(last, 0) + offset), Fraction(1, _TICKS), entry
        _mux(video, stream.encode(frame), offset)
    if not stream:
        raise FrameError("none of the frames could be decoded, so there is no video.")
    _mux(video, stream.encode(), offset)
    return count


def _mux(video: Any, packets: list[Any], duration: int) -> None:
    """The last frame is shown only if it has a duration."""
    for packet in packets:
        packet.duration = duration or _TICKS // 25
        video.mux(packet)


def _for_a_person(pixels: Pixels) -> Pixels:
    """Floats from 0 to 1 or to 255 are a picture. Measurements are stretched to be seen."""
    if pixels.dtype == "uint8" or (isinstance(pixels, Image) and pixels.bits):
        return pixels
    shape = natural_spec(pixels).fields[0].shape
    values = Picture(Spec.parse(f"float32[{shape[1]},{shape[2]},{shape[0]}]")).fit(pixels)
    values = np.nan_to_num(values, posinf=0, neginf=0)
    low, high = min(0, values.min()), values.max()
    if low > -0.01 and high < 1.01:
        values = values * 255
    elif low < -2 or high > 257:
        values = (values - low) * (255 / ((high - low) or 1))
    return np.asarray(np.broadcast_to(values.round().clip(0, 255).astype(np.uint8), (*shape[1:], 3)))


def _times(stamps: NDArray[Any], arrivals: NDArray[Any]) -> NDArray[Any]:
    """Ticks from the first frame. Where stamps don't move on as time does, arrivals stand in."""
    by_stamp, by_arrival = (np.diff(times.astype(object)) * _TICKS // 10**9 for times in (stamps, arrivals))
    is_time = (by_stamp > 0) & (by_stamp < by_arrival + 10 * _TICKS)
    steps = np.where(is_time, by_stamp, np.maximum(by_arrival, 1)).astype(np.int64)
    return np.concatenate([[0], np.cumsum(steps)]).astype(np.int64)


def _durations(times: NDArray[Any]) -> NDArray[Any]:
    steps = np.diff(times)
    return np.append(steps, steps[-1] if len(steps) else _TICKS // 25)
