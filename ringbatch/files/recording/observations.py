"""The public dataset of observations, over recordings and bags that each hold an episode."""

import logging
import operator
import os
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from ringbatch.consumer.batch.ragged import Ragged
from ringbatch.consumer.observing.observation import Fields, Observation, blended, zeros
from ringbatch.errors import ConfigError, quoted
from ringbatch.files.recording.bag_frames import BagFrames
from ringbatch.files.recording.dataset import NoSuchItem, RecordedFrames, as_tensor, open_frames
from ringbatch.files.recording.reader import about_recording
from ringbatch.frames.at import At, Row, check_blends, checked_inputs, rows_at
from ringbatch.frames.spec import Spec
from ringbatch.ring.looking import frames_of

log = logging.getLogger("ringbatch")

Frames = RecordedFrames | BagFrames

# Each open reader has a file descriptor, and the few that were used last also keep their decoders' pictures.
_MOST_OPEN, _MOST_DECODING = 256, 16


class _Stamps:
    """As Python's integers, which can't overflow."""

    def __init__(self, stamps: NDArray[np.int64]) -> None:
        self._stamps = stamps

    def __len__(self) -> int:
        return len(self._stamps)

    def __getitem__(self, index: int) -> int:
        return int(self._stamps[index])


class _Track:
    """One input's frames in one file. A lap begins where stamps step back, and where a sensor comes back renamed."""

    def __init__(self, key: str, at: At, frames: Frames | None, path: Path) -> None:
        sources = frames.sources() if frames else {}
        parts = sorted(
            sources.values() if at.source is None else [sources[at.source]] if at.source in sources else [], key=min
        )
        self.numbers = np.concatenate([np.zeros(0, np.intp), *parts])
        if (np.diff(self.numbers) < 0).any():
            raise ConfigError(
                f"stream {quoted(at.stream)} of {path} has the sources {quoted([*sources])}. "
                f"Choose one for input {quoted(key)}, with rb.At(..., source=...)."
            )
        if not (parts or at.optional or at.last):
            others = f" Its stream has the sources {quoted([*sources])}." * bool(sources)
            raise ConfigError(f"{path} has no frame for input {quoted(key)}.{others}")
        self.stamps = frames.stamps()[self.numbers] if frames else np.zeros(0, np.int64)
        steps_back = 1 + np.flatnonzero(self.stamps[1:] < self.stamps[:-1])
        self._edges = np.union1d(steps_back, [0, *accumulate(map(len, parts))]).astype(np.intp)

    def rows(self, at: At, moment: int, progress: float, own: int | None) -> tuple[list[Row], int]:
        """With the place of their lap's first frame. `own` is the place of the item's frame, if this track has it."""
        starts, stops = self._edges[:-1], self._edges[1:]
        if not len(starts):
            return [Row(0, False, 0)] * at.rows, 0
        lap = 0
        if own is not None:
            lap = bisect_right(starts, own) - 1
        elif len(starts) > 1:  # If several laps have the moment, as in a loop, it is the one as far through the file.
            by_stamp = np.maximum(np.maximum(self.stamps[starts] - moment, moment - self.stamps[stops - 1]), 0)
            place = progress * len(self.stamps)
            by_place = np.maximum(np.maximum(starts - place, place - stops), 0)
            spans = self.stamps[stops - 1] - self.stamps[starts]
            lap = int(np.lexsort((by_stamp, by_place, by_stamp > np.maximum(by_stamp.min(), spans // 4)))[0])
        start = int(starts[lap])
        # Live, the item's own frame follows from the observation, as an action does. So the last is the one before it.
        anchor = None if own is None else own - start - at.last
        return rows_at(at, _Stamps(self.stamps[start : stops[lap]]), moment, True, anchor), start


class Observations(Dataset[Observation]):
    """A map-style dataset with an observation for each frame of the input `on`, as a live `Observer` would give it.

    `streams` may give a stream's `spec` and `convert`, as in a config, and for a bag its `topic` and `fields`.
    """

    def __init__(
        self,
        files: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        inputs: Mapping[str, At],
        on: str,
        *,
        streams: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        self._paths = [Path(path).absolute() for path in ([files] if isinstance(files, str | os.PathLike) else files)]
        self._inputs, self._on, self._streams = checked_inputs(inputs), on, dict(streams or {})
        if on not in self._inputs:
            raise ConfigError(f"on must be one of the inputs {quoted([*self._inputs])}, not {quoted(on)}.")
        if not self._paths:
            raise ConfigError("files is empty. Give the paths of recordings or bags, one for each episode.")
        self._open: OrderedDict[tuple[int, str], Frames] = OrderedDict()
        self._specs: dict[str, Spec] = {}
        self._tracks = [{key: self._track(file, key) for key in self._inputs} for file in range(len(self._paths))]
        if unknown := self._inputs.keys() - self._specs.keys():
            raise ConfigError(f"none of the files has the stream of input {quoted(min(unknown))}.")
        for key, at in self._inputs.items():
            unset = [path for path, its in zip(self._paths, self._tracks, strict=True) if not len(its[key].stamps)]
            if at.last and unset and not at.optional:
                log.warning(
                    "%d files, such as %s, have no frame of input %s, so its rows there are zeros. A recording has "
                    "nothing from before its start: send the value again in each episode.",
                    len(unset),
                    unset[0],
                    quoted(key),
                )
        self._starts = [0, *accumulate(len(tracks[on].stamps) for tracks in self._tracks)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Observation:
        try:
            number = range(len(self))[operator.index(index)]
        except (IndexError, TypeError):
            raise NoSuchItem(f"this dataset has {len(self)} items, so there is no {quoted(index)}.") from None
        file = bisect_right(self._starts, number) - 1
        tracks, place, on = self._tracks[file], number - self._starts[file], self._inputs[self._on]
        moment, progress = int(tracks[self._on].stamps[place]), (place + 0.5) / len(tracks[self._on].stamps)
        fields, chosen = {}, {}
        for key, at in self._inputs.items():
            is_own = at.stream == on.stream and len(tracks[key].stamps) == len(tracks[self._on].stamps)
            is_own &= at.source == on.source or None in (at.source, on.source)
            rows, start = tracks[key].rows(at, moment, progress, place if is_own else None)
            is_blank = at.optional or not len(tracks[key].stamps)
            chosen[key] = rows = [Row(0, False, 0) if is_blank and not row.present else row for row in rows]
            wanted = frames_of(at, rows if is_blank else [row._replace(present=True) for row in rows])
            numbers = [None if it is None else int(tracks[key].numbers[start + it]) for it in wanted]
            fields[key] = (
                blended(self._load(file, key, numbers), rows) if at.interpolate else self._load(file, key, numbers)
            )
        return Observation.of(fields, chosen, moment, 0.0)

    def __iter__(self) -> Iterator[Observation]:
        return map(self.__getitem__, range(len(self)))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open": OrderedDict()}

    def _track(self, file: int, key: str) -> _Track:
        at, path = self._inputs[key], self._paths[file]
        try:
            frames: Frames | None = self._frames(file, key)
        except ConfigError as error:
            if not (at.optional or at.last):
                raise ConfigError(f"input {quoted(key)}: {error}") from None
            frames = None
        if frames:
            check_blends(key, at, spec := self._specs.setdefault(key, frames.spec))
            if [_layout(field) for field in frames.spec.fields] != [_layout(field) for field in spec.fields]:
                raise ConfigError(
                    f"input {quoted(key)} is {frames.spec} in {path}, but {spec} in the files before it. "
                    "Give its stream a spec, with streams."
                )
        is_topic = isinstance(frames, BagFrames)
        return _Track(key, replace(at, source=None) if is_topic else at, frames, path)

    def _frames(self, file: int, key: str) -> Frames:
        if frames := self._open.pop((file, key), None):
            self._open[file, key] = frames
        else:
            at, path = self._inputs[key], self._paths[file]
            given = self._streams.get(key) or self._streams.get(str(at.stream), {})
            given = {"spec": given} if isinstance(given, str) else given
            is_bag = not path.is_file() or about_recording(path) is None
            name = given.get("topic") or at.source or at.stream if is_bag else at.stream
            frames = self._open[file, key] = open_frames(
                path, name, given.get("spec"), given.get("convert"), given.get("fields")
            )
        if len(self._open) > _MOST_OPEN:
            self._open.popitem(last=False)
        if len(self._open) > _MOST_DECODING:
            next(islice(reversed(self._open.values()), _MOST_DECODING, None)).seeker.forget()
        return frames

    def _load(self, file: int, key: str, numbers: list[int | None]) -> Fields:
        """None stands for a row of zeros."""
        spec, cpu = self._specs[key], torch.device("cpu")
        wanted = sorted({number for number in numbers if number is not None})
        loaded = {number: self._frames(file, key).at(number).fields for number in wanted}
        fields: Fields = {}
        for (name, blank), field in zip(zeros(spec, 1, cpu).items(), spec.fields, strict=True):
            rows = [blank[0] if number is None else as_tensor(loaded[number][name]) for number in numbers]
            fields[name] = Ragged(torch.cat(rows), list(map(len, rows))) if field.ragged else torch.stack(rows)
        return fields


def _layout(field: Any) -> object:
    """The bound of a bag's clouds is a guess from its first ones, and may differ between files."""
    return field.name, field.dtype, field.ragged, field.row_shape
