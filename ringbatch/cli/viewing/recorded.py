"""Shows a recording: the frames that the model saw, at the times at which they came."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ringbatch.cli.terminal import console
from ringbatch.cli.viewing.drawing import Drawing, is_wall_time
from ringbatch.cli.viewing.viewer import MEMORY_BYTES, Viewer
from ringbatch.errors import FrameError
from ringbatch.files.recording.dataset import as_tensor
from ringbatch.files.recording.entry import Entry
from ringbatch.files.recording.fitting import Fitter
from ringbatch.files.recording.playback import Playback
from ringbatch.files.recording.player import entries_for
from ringbatch.files.recording.reader import RecordingFile, warn
from ringbatch.files.source import OnError
from ringbatch.frames.labels import unpack_meta

_SECOND = 1_000_000_000
# Frames smaller than this are never left out.
_SMALL_BYTES = 4096
_UNSENT_BYTES = 16 << 20


@dataclass
class _Tally:
    """Of one source, since `began`."""

    began: int
    next_seq: int
    frames: int = 0
    lost: int = 0


def show(
    file: RecordingFile, streams: Sequence[str], seconds: float, viewer: Viewer, drawing: Drawing, on_error: OnError
) -> None:
    fitters = {name: Fitter(file.streams, name) for name in streams}
    step = _step(file, fitters, seconds) if viewer.has_window else 1
    if step > 1:
        console.print(f"showing one picture in {step}, so that the viewer can hold them. --save alone keeps all.")
    tallies, seen, unsent = dict[tuple[str, str], _Tally](), Counter[tuple[str, str]](), 0
    for entry in _frames(file, streams, seconds, on_error):
        spec, key = fitters[entry.stream].spec, (entry.stream, entry.label.source)
        _count(tallies.setdefault(key, _Tally(entry.arrival, entry.seq)), entry, drawing)
        seen[key] += 1
        if spec.max_bytes > _SMALL_BYTES and (seen[key] - 1) % step:
            continue
        try:
            frame = entry if entry.finished else fitters[entry.stream].live(entry)
        except FrameError as error:
            on_error(error)
            continue
        time = entry.stamp if is_wall_time(entry.stamp, entry.arrival) else entry.arrival
        fields = [[as_tensor(offer)] for offer in frame.fields.values()]
        drawing.draw(*key, spec, fields, [time], unpack_meta(entry.label.info))
        drawing.lay_out()
        if (unsent := unsent + max(spec.max_bytes, _SMALL_BYTES)) > _UNSENT_BYTES:
            unsent = 0
            while not viewer.has_caught_up():
                if not viewer.is_open:
                    return


def _frames(file: RecordingFile, streams: Sequence[str], seconds: float, on_error: OnError) -> Iterator[Entry]:
    def entries() -> Iterator[Entry]:
        began = None
        for entry in file.entries(on_error, warn):
            began = entry.arrival if began is None and entry.shown else began
            if began is not None and entry.arrival - began > seconds * _SECOND:
                return
            yield entry

    return Playback(file.streams, on_error).all(entries_for(file.streams, streams, entries(), on_error))


def _step(file: RecordingFile, fitters: dict[str, Fitter], seconds: float) -> int:
    """A picture takes a byte for each value. A cloud is seldom over a quarter of its limit, so that suits it too."""
    total = 0.0
    for fitter in fitters.values():
        if (
            (table := file.index_with_stamps.tables.get(fitter.stored))
            and table.stamps is not None
            and len(table.stamps)
        ):
            count = (table.stamps - table.stamps.min() <= seconds * _SECOND).sum()
            total += count * sum(math.prod(field.shape) for field in fitter.spec.fields)
    return max(1, math.ceil(total / (0.8 * MEMORY_BYTES)))


def _count(tally: _Tally, entry: Entry, drawing: Drawing) -> None:
    tally.lost, tally.next_seq = tally.lost + max(0, entry.seq - tally.next_seq), entry.seq + 1
    if (span := entry.arrival - tally.began) >= _SECOND // 2:
        delay = (entry.arrival - entry.stamp) / 1e6 if is_wall_time(entry.stamp, entry.arrival) else None
        rate = tally.frames * _SECOND / span
        drawing.count(entry.stream, entry.label.source, entry.arrival, rate=rate, delay=delay, lost=tally.lost)
        tally.began, tally.frames = entry.arrival, 0
    tally.frames += 1
