"""A batch, and what is known about each of its frames."""

from collections.abc import KeysView
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ringbatch.batch.ragged import Ragged
from ringbatch.errors import ConfigError, quoted
from ringbatch.frames.labels import unpack_meta
from ringbatch.ledger.ledger import Grant
from ringbatch.ledger.window import Record


class Batch:
    """Frames in the order in which the ring took them. Keep it, or any part of it, for as long as you like."""

    def __init__(self, fields: dict[str, torch.Tensor | Ragged], grant: Grant, is_view: bool, restarted: bool) -> None:
        self._fields = fields
        self._frames = grant.frames
        self._packed_records = grant.records
        self.missed = grant.missed
        self.is_view = is_view
        self.restarted = restarted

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
            raise _NoSuchField(f"this batch has no field {quoted(name)}. It has {quoted(list(self._fields))}.")
        return self._fields[name]

    def keys(self) -> KeysView[str]:
        return self._fields.keys()

    def __contains__(self, name: object) -> bool:
        return name in self._fields

    def __len__(self) -> int:
        return self._frames

    @cached_property
    def sources(self) -> list[str]:
        return [record.source for record in self._records for _ in range(record.frames)]

    @cached_property
    def seqs(self) -> NDArray[np.int64]:
        """Each frame's number among those of its source."""
        starts = np.cumsum(self._counts) - self._counts
        return self._spread([record.seq for record in self._records] - starts) + np.arange(self._frames)

    @cached_property
    def stamps(self) -> NDArray[np.int64]:
        """Nanoseconds on the sender's clock."""
        packed = bytearray().join(
            stamps.to_bytes(8, "little", signed=True) * record.frames if isinstance(stamps, int) else stamps
            for record in self._records
            for stamps in (record.stamps,)
        )
        return np.frombuffer(packed, np.int64)

    @cached_property
    def arrivals(self) -> NDArray[np.int64]:
        """When the ring took each frame, comparable with `time.monotonic_ns()`."""
        return self._spread([record.arrival for record in self._records])

    @cached_property
    def meta(self) -> list[dict[Any, Any]]:
        return [unpack_meta(record.meta) for record in self._records for _ in range(record.frames)]

    @cached_property
    def present(self) -> NDArray[np.bool_]:
        return np.ones(self._frames, np.bool_)

    def __repr__(self) -> str:
        return f"Batch({self._frames} frames, missed={self.missed}, is_view={self.is_view})"

    @cached_property
    def _records(self) -> list[Record]:
        return [Record(*record) for record in self._packed_records]

    @cached_property
    def _counts(self) -> NDArray[np.int64]:
        return np.array([record.frames for record in self._records], np.int64)

    def _spread(self, values: Any) -> NDArray[np.int64]:
        return np.repeat(np.asarray(values, np.int64), self._counts)


class _NoSuchField(ConfigError, KeyError):
    __str__ = ConfigError.__str__
