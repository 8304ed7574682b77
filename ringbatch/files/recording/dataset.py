"""The public dataset over a recording or a bag."""

import copy
import operator
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset, default_collate
from torch.utils.data._utils.collate import default_collate_fn_map  # The way that torch documents to extend it.

from ringbatch.consumer.batch.ragged import Ragged
from ringbatch.errors import ConfigError, FrameError, checks, quoted
from ringbatch.files.bags import parts
from ringbatch.files.recording import index
from ringbatch.files.recording.bag_frames import BagFrames
from ringbatch.files.recording.entry import Entry, RecordedStream
from ringbatch.files.recording.fitting import Fitter
from ringbatch.files.recording.reader import RecordingFile, about_recording
from ringbatch.files.recording.seeking import Seeker
from ringbatch.files.recording.source import chosen_stream
from ringbatch.files.source import unreadable
from ringbatch.frames.check import Offer
from ringbatch.frames.labels import shown_meta, unpack_meta
from ringbatch.frames.spec import Spec
from ringbatch.ring.settings import MAX_CAPACITY
from ringbatch.transform.conversion import converting


@dataclass(frozen=True)
class Sample:
    """One frame: a tensor, or a dict of them. A clip, and a DataLoader's batch, have one more axis in each member."""

    frame: Any
    stamp: Any
    source: Any
    seq: Any
    meta: Any
    info: Any
    _spec: Spec = field(repr=False)

    def pin_memory(self) -> "Sample":
        """For a DataLoader. Ragged fields stay where they are."""

        def pinned(value: Any) -> Any:
            return value.pin_memory() if isinstance(value, torch.Tensor) else value

        frame = self.frame
        return replace(self, frame={k: pinned(v) for k, v in frame.items()} if type(frame) is dict else pinned(frame))


def _stacked(samples: list[Sample], **_: object) -> Sample:
    spec = samples[0]._spec
    columns = {}
    for one in spec.fields:
        values = [sample.frame[one.name] if len(spec.fields) > 1 else sample.frame for sample in samples]
        if not one.ragged:
            columns[one.name] = default_collate(values)
        elif isinstance(values[0], Ragged):
            columns[one.name] = values
        else:
            columns[one.name] = Ragged(torch.cat(values), [len(value) for value in values])
    return Sample(
        columns if len(columns) > 1 else columns[spec.names[0]],
        default_collate([sample.stamp for sample in samples]),
        [sample.source for sample in samples],
        default_collate([sample.seq for sample in samples]),
        [sample.meta for sample in samples],
        [sample.info for sample in samples],
        spec,
    )


default_collate_fn_map[Sample] = _stacked


class RecordedFrames:
    def __init__(self, file: RecordingFile, stream: str, spec: Any, convert: Any) -> None:
        self._arguments, self._file = (file, stream, spec, convert), file
        self._fitter = fitter = Fitter(file.streams, stream)
        self._as_live = spec is None and convert is None
        self.spec = converting(Spec(fitter.spec.fields) if spec is None else Spec.parse(spec), convert)
        self.table = file.index.tables.get(fitter.stored) or index.table_of(np.zeros(0, index.ROW))
        as_live = fitter.stored != stream or (convert is None and self.spec.fields == fitter.spec.fields)
        decoded_for = fitter.decoded_for if as_live else None if convert is None else RecordedStream(self.spec)
        self.seeker = Seeker(self.table, self._entry, decoded_for)
        if self._as_live:
            self.spec = fitter.spec

    def __reduce__(self) -> tuple[Any, ...]:
        return RecordedFrames, self._arguments

    def seqs(self) -> Any:
        return self.table.rows["seq"][self.table.frames]

    def stamps(self) -> NDArray[np.int64]:
        table = self._file.index_with_stamps.tables.get(self._fitter.stored)
        stamps = table.stamps if table and table.stamps is not None else np.zeros(0, np.int64)
        if len(stamps) != len(self.table.frames):
            raise FrameError(f"{self._file.path} is damaged, so its stamps can't be read.")
        return stamps

    def sources(self) -> dict[str, NDArray[Any]]:
        """The numbers of each one's frames."""
        names, numbers = self._file.index_with_stamps.sources or [], self.table.rows["source"][self.table.frames]
        return {names[number]: np.flatnonzero(numbers == number) for number in np.unique(numbers)}

    def at(self, number: int) -> Entry:
        rows, row = self.table.rows, int(self.table.frames[number])
        if row >= len(rows) or rows["frame"][row] != number or not rows["flags"][row] & index.SHOWN:
            raise FrameError(f"{self._file.path} has a damaged index.")
        entry = self.seeker.at(row)
        return self._fitter.live(entry) if self._as_live else self._fitter.for_model(entry, self.spec)

    def _entry(self, row: int) -> Entry:
        return self._file.entry_at(self._fitter.stored, self.table.rows[row])


class Recording(Dataset[Sample]):
    """One stream of a recording, or one topic of a ROS bag, as a map-style dataset. It needs no daemon.

    Frames are those that the live model saw, unless `spec` and `convert` ask for others, as they do in a config.
    With `clip`, each item is that many consecutive frames of one source, and they begin `step` frames apart.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        stream: str | None = None,
        *,
        spec: str | Mapping[str, str] | Spec | None = None,
        convert: Mapping[str, Any] | None = None,
        clip: int | None = None,
        step: int = 1,
        fields: str | None = None,
        source: str | None = None,
    ) -> None:
        self._clip = None if clip is None else checks.whole("clip", clip, 1, MAX_CAPACITY)
        if (step := checks.whole("step", step, 1, MAX_CAPACITY)) > 1 and not clip:
            raise ConfigError("step is the distance between clips, so it needs clip.")
        self._frames = frames = open_frames(Path(path), stream, spec, convert, fields)
        # Each item is a frame's number, or the place in `_order` at which a clip begins.
        self._items: Any = range(len(frames.table.frames)) if source is None else frames_of(frames, source, path)
        if self._clip:
            chosen = np.asarray(self._items, np.intp)
            sources = frames.table.rows["source"][frames.table.frames[chosen]]
            order, self._items = _clips(sources, frames.seqs()[chosen], self._clip, step)
            self._order = chosen[order]

    @property
    def spec(self) -> Spec:
        return self._frames.spec

    @property
    def stamps(self) -> NDArray[np.int64]:
        """Each item's `stamp`. No frame is decoded for it."""
        items = np.asarray(self._items, np.intp)
        return self._frames.stamps()[self._order[items[:, None] + np.arange(self._clip)] if self._clip else items]

    def __len__(self) -> int:
        return len(self._items)

    @overload
    def __getitem__(self, index: int) -> Sample: ...

    @overload
    def __getitem__(self, index: slice) -> "Recording": ...

    def __getitem__(self, index: int | slice) -> "Sample | Recording":
        """A slice is a dataset of those items."""
        try:
            chosen = self._items[index if isinstance(index, slice) else range(len(self))[operator.index(index)]]
        except (IndexError, TypeError, ValueError):
            raise NoSuchItem(f"this recording has {len(self)} items, so there is no {quoted(index)}.") from None
        if isinstance(index, slice):
            (part := copy.copy(self))._items = chosen
            return part
        if not self._clip:
            return self._sample(int(chosen))
        clip = _stacked([self._sample(int(at)) for at in self._order[chosen:][: self._clip]])
        return replace(clip, source=clip.source[0])

    def __iter__(self) -> Iterator[Sample]:
        return (self[index] for index in range(len(self)))

    def _sample(self, number: int) -> Sample:
        entry = self._frames.at(number)
        label, tensors = entry.label, {name: as_tensor(offer) for name, offer in entry.fields.items()}
        frame = tensors if len(tensors) > 1 else next(iter(tensors.values()))
        meta, info = shown_meta(label.meta), unpack_meta(label.info)
        return Sample(frame, entry.stamp, label.source, entry.seq, meta, info, self.spec)


class NoSuchItem(ConfigError, IndexError):
    pass


def frames_of(frames: RecordedFrames | BagFrames, source: object, path: object) -> NDArray[Any]:
    if not isinstance(source, str):
        raise ConfigError(f"source must be one name, not {quoted(source)}.")
    if source not in (sources := frames.sources()):
        raise ConfigError(
            f"{path} has no frame of source {quoted(source)} there, only of {quoted([*frames.sources()])}."
        )
    return sources[source]


def open_frames(
    path: Path, stream: str | None, spec: Any, convert: Any, fields: str | None
) -> RecordedFrames | BagFrames:
    if not path.exists():
        raise unreadable(str(path), "there is no such file")
    if path.is_file() and about_recording(path) is not None:
        file = RecordingFile(path)
        if name := chosen_stream(file, stream, "as the second argument"):
            if fields:
                raise ConfigError(
                    "fields picks the columns of a bag's clouds, and a recording's columns have no names."
                )
            return RecordedFrames(file, name, spec, convert)
    if path.name == parts.METADATA:
        path = path.resolve().parent
    if not path.is_dir() and not parts.is_part(path):
        raise ConfigError(f"{path} is neither a recording nor a ROS bag. rb.read takes videos, images and clouds.")
    return BagFrames(path, stream, spec, convert, fields)


def _clips(sources: Any, seqs: Any, length: int, step: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """The frames with each source's together, and where each clip begins among those. None spans a gap."""
    order, places = np.argsort(sources, kind="stable"), np.arange(len(sources))
    breaks = np.ones(len(order), bool)
    breaks[1:] = (np.diff(sources[order]) != 0) | (np.diff(seqs[order]) != 1)
    since = places - np.maximum.accumulate(np.where(breaks, places, 0)) - (length - 1)
    ends = np.flatnonzero((since >= 0) & (since % step == 0))
    return order, ends[np.argsort(order[ends])] - (length - 1)


def as_tensor(offer: Offer) -> torch.Tensor:
    flags = offer.array.flags
    tensor = torch.from_numpy(offer.array if flags.carray else np.array(offer.array, order="C"))
    return tensor.view(torch.bfloat16) if offer.dtype == "bfloat16" else tensor
