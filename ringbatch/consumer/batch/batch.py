"""A batch, and what is known about each of its frames."""

from collections.abc import KeysView, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ringbatch.consumer.batch import replying
from ringbatch.consumer.batch.boxes import in_source
from ringbatch.consumer.batch.originals import Originals
from ringbatch.consumer.batch.ragged import Ragged
from ringbatch.consumer.batch.transfers import finished_copies
from ringbatch.errors import ConfigError, quoted
from ringbatch.frames.chunk import Record
from ringbatch.frames.labels import shown_meta, unpack_meta
from ringbatch.protocol.replies import Answer, pack
from ringbatch.ring.window import ABSENT


class Batch:
    """Frames in the order in which the ring took them. Keep it, or any part of it, for as long as you like."""

    def __init__(
        self,
        fields: dict[str, torch.Tensor | Ragged],
        frames: int,
        records: Sequence[Record],
        originals: Originals | None = None,
    ) -> None:
        self._fields = fields
        self._frames = frames
        self._records = records
        self._originals = originals
        self.missed = 0
        self.is_view = self.restarted = False
        self._route: replying.Route | None = None

    @property
    def tensor(self) -> Any:
        """The only field: a tensor `[len(batch), *frame shape]`, or a `Ragged`."""
        if len(self._fields) > 1:
            raise ConfigError(
                f"this batch has several fields. Choose one of {quoted(list(self._fields))}: batch[name]."
            )
        return next(iter(self._fields.values()))

    def __getitem__(self, name: str) -> Any:
        if name not in self._fields:
            raise NoSuchField(f"this batch has no field {quoted(name)}. It has {quoted(list(self._fields))}.")
        return self._fields[name]

    def keys(self) -> KeysView[str]:
        return self._fields.keys()

    def __contains__(self, name: object) -> bool:
        return name in self._fields

    def __len__(self) -> int:
        return self._frames

    @cached_property
    def sources(self) -> list[str]:
        return [record.label.source for record in self._records for _ in range(record.frames)]

    @cached_property
    def seqs(self) -> NDArray[np.int64]:
        """Each frame's number among those of its source."""
        starts = np.cumsum(self._counts) - self._counts
        return self._spread(np.array([record.label.seq for record in self._records], np.int64) - starts) + np.arange(
            self._frames
        )

    @cached_property
    def stamps(self) -> NDArray[np.int64]:
        """Nanoseconds on the sender's clock."""
        packed = bytearray().join(_packed_stamps(record) for record in self._records)
        return np.frombuffer(packed, np.int64)

    @cached_property
    def arrivals(self) -> NDArray[np.int64]:
        """When the ring took each frame, comparable with `time.monotonic_ns()`."""
        return self._spread([record.arrival for record in self._records])

    @cached_property
    def meta(self) -> list[dict[Any, Any]]:
        return [shown_meta(record.label.meta) for record in self._records for _ in range(record.frames)]

    @cached_property
    def info(self) -> list[dict[Any, Any]]:
        """For each frame, what its source said about itself."""
        return [unpack_meta(record.label.info) for record in self._records for _ in range(record.frames)]

    @cached_property
    def redelivered(self) -> bool:
        return any(record.label.redelivered for record in self._records)

    @cached_property
    def present(self) -> NDArray[np.bool_]:
        """False for the row of a source that had no frame."""
        return np.asarray(self.seqs != ABSENT)

    def original(self, row: int, field: str | None = None) -> torch.Tensor:
        """The image that a frame was converted from, as a new uint8 `[3,H,W]` RGB tensor at the camera's size.

        Measurements, such as depths, keep their dtype and values.
        """
        return self._kept_originals().whole(row, field)

    def crops(
        self,
        boxes: Any,
        size: int | tuple[int, int],
        field: str | None = None,
        *,
        convert: Mapping[str, Any] | None = None,
    ) -> torch.Tensor:
        """Parts of the originals, converted as the stream's frames are, as one new tensor `[n, channels, *size]`.

        `boxes` are `[n,5]`: row, x0, y0, x1, y1, in the frame's coordinates. `convert` changes keys such as `mean`.
        """
        return self._kept_originals().crops(boxes, size, field, convert)

    def source_boxes(self, boxes: Any, field: str | None = None) -> Any:
        """Boxes `[n,5]`, as for `crops`, in the camera's own pixels: before any resizing, region, turn or flip."""
        metas = [record.label.meta for record in self._records for _ in range(record.frames)]
        return in_source(boxes, metas, list(self._fields), field)

    def reply(self, rows: Any) -> None:
        """Sends each row to the producer of that frame, whose `receive` gives it. It waits for no producer.

        `rows` is a tensor on any device, an array, a list or a `Ragged`, or a dict of those. A row of None isn't sent.
        """
        values = replying.rows_of(rows, self._frames)
        origins = [record.label.origin for record in self._records for _ in range(record.frames)]
        frames = zip(origins, self.seqs.tolist(), self.stamps.tolist(), values, strict=True)
        answers = [
            Answer(origin, seq, stamp, pack(value))
            for origin, seq, stamp, value in frames
            if value is not None and seq != ABSENT
        ]
        replying.send(self._route, answers)

    def __repr__(self) -> str:
        return f"Batch({self._frames} frames, missed={self.missed}, is_view={self.is_view})"

    @cached_property
    def _counts(self) -> NDArray[np.int64]:
        return np.array([record.frames for record in self._records], np.int64)

    def _kept_originals(self) -> Originals:
        if not self._originals:
            raise ConfigError("this batch has no originals. Add originals = true to its stream's convert table.")
        return self._originals

    def _spread(self, values: Any) -> NDArray[np.int64]:
        return np.repeat(np.asarray(values, np.int64), self._counts)


def _packed_stamps(record: Record) -> bytes:
    stamps = record.label.stamps
    return stamps.to_bytes(8, "little", signed=True) * record.frames if isinstance(stamps, int) else stamps


def copy_of_rows(pieces: Sequence[tuple[Batch, int, int]]) -> Batch:
    """One new batch from the rows `start` to `stop` of several."""
    fields: dict[str, torch.Tensor | Ragged] = {}
    kept = [(batch._originals, start, stop) for batch, start, stop in pieces if batch._originals]
    # A daemon that restarts between two pieces may come back with another recipe.
    has_originals = len(kept) == len(pieces) and len({originals.spec for originals, _, _ in kept}) == 1
    with finished_copies(_values(field).device for field in pieces[0][0]._fields.values()) as made:
        for name, kind in pieces[0][0]._fields.items():
            if isinstance(kind, Ragged):
                fields[name] = _joined([(batch[name], start, stop) for batch, start, stop in pieces])
            else:
                fields[name] = torch.cat([batch[name][start:stop] for batch, start, stop in pieces])
        images = [_joined([(its.images, start, stop) for its, start, stop in kept])] if has_originals else []
        made += map(_values, [*fields.values(), *images])
    records = []
    for batch, start, stop in pieces:
        row = 0
        for record in batch._records:
            if start < row + record.frames and row < stop:
                records.append(record.part(max(start - row, 0), min(stop - row, record.frames)))
            row += record.frames
    joined = Batch(fields, sum(record.frames for record in records), records)
    joined._route = pieces[0][0]._route
    if images:
        joined._originals = Originals(kept[0][0].spec, images[0], records)
    for batch in (batch for batch, start, _ in pieces if not start):
        joined.missed += batch.missed
        joined.redelivered |= batch.redelivered
        joined.restarted |= batch.restarted
    return joined


def nbytes_of(batch: Batch) -> int:
    fields = [*batch._fields.values(), *([batch._originals.images] if batch._originals else [])]
    return sum(_values(field).nbytes for field in fields)


def _values(field: torch.Tensor | Ragged) -> torch.Tensor:
    return field.values if isinstance(field, Ragged) else field


def _joined(pieces: Sequence[tuple[Ragged, int, int]]) -> Ragged:
    frames = [ragged[row] for ragged, start, stop in pieces for row in range(start, stop)]
    return Ragged(torch.cat(frames), [len(frame) for frame in frames])


class NoSuchField(ConfigError, KeyError):
    __str__ = ConfigError.__str__
