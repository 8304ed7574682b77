"""What a policy sees at one moment, live or from a recording."""

from collections.abc import ItemsView, Iterator, KeysView, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map  # The way that torch documents to extend it.

from ringbatch.consumer.batch.batch import Batch, NoSuchField
from ringbatch.consumer.batch.ragged import Ragged
from ringbatch.consumer.batch.transfers import finished_copies
from ringbatch.errors import ConfigError, quoted
from ringbatch.frames.at import Row
from ringbatch.frames.spec import Spec

Fields = dict[str, torch.Tensor | Ragged]


@dataclass(frozen=True, eq=False)
class Observation:
    """By its key, each input's rows: a tensor, a `Ragged`, or a dict of those for several fields.

    A DataLoader's batch has one more axis in each member.
    """

    _inputs: dict[str, Any] = field(repr=False)
    stamp: Any
    age: Any
    stamps: dict[str, Any]
    present: dict[str, Any]
    _batches: Mapping[str, Batch] = field(default_factory=dict, repr=False)

    @classmethod
    def of(
        cls, fields: Mapping[str, Fields], rows: Mapping[str, Sequence[Row]], moment: int, age: float
    ) -> "Observation":
        inputs = {key: its if len(its) > 1 else next(iter(its.values())) for key, its in fields.items()}
        stamps = {key: np.array([row.stamp for row in its], np.int64) for key, its in rows.items()}
        return cls(
            inputs, moment, age, stamps, {key: np.array([row.present for row in its]) for key, its in rows.items()}
        )

    def __getitem__(self, key: str) -> Any:
        if key not in self._inputs:
            raise NoSuchField(f"this observation has no input {quoted(key)}. It has {quoted([*self._inputs])}.")
        return self._inputs[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._inputs)

    def keys(self) -> KeysView[str]:
        return self._inputs.keys()

    def items(self) -> ItemsView[str, Any]:
        return self._inputs.items()

    def reply(self, value: Any, to: str) -> None:
        """Sends a tensor, an array or a dict of them to the producer of the input `to`, for its newest frame."""
        if not (batch := self._batches.get(to)):
            raise ConfigError(f"only {quoted([*self._batches])} have a live frame to reply to, not {quoted(to)}.")
        newest = max(np.flatnonzero(batch.present), key=lambda row: (batch.stamps[row], batch.seqs[row]))
        batch.reply([value if row == newest else None for row in range(len(batch))])

    def pin_memory(self) -> "Observation":
        """For a DataLoader. Ragged fields stay where they are."""
        return replace(self, _inputs=_pinned(self._inputs))


def zeros(spec: Spec, rows: int, device: torch.device) -> Fields:
    fields: Fields = {}
    with finished_copies([device]) as made:
        for one in spec.fields:
            shape = (0 if one.ragged else rows, *one.row_shape)
            made.append(torch.zeros(shape, dtype=getattr(torch, one.dtype), device=device))
            fields[one.name] = Ragged(made[-1], [0] * rows) if one.ragged else made[-1]
    return fields


def blended(pairs: Fields, rows: Sequence[Row]) -> Fields:
    """From the first frame of each row and then the second of each. A field that can't be blended gives the nearer."""
    count, fields = len(rows), {}
    nearer = [index + count * (row.weight > 0.5) for index, row in enumerate(rows)]
    device = next(its.values if isinstance(its, Ragged) else its for its in pairs.values()).device
    with finished_copies([device]) as made:
        for name, both in pairs.items():
            if isinstance(both, Ragged):
                made.append(torch.cat(frames := [both[index] for index in nearer]))
                fields[name] = Ragged(made[-1], list(map(len, frames)))
                continue
            made.append(_blend(both, rows) if both.is_floating_point() else torch.stack([both[at] for at in nearer]))
            fields[name] = made[-1]  # type: ignore[assignment]
    return {**fields}


def _blend(both: torch.Tensor, rows: Sequence[Row]) -> torch.Tensor:
    """Each step is one rounded operation in float64, so every device gives the same bits."""
    first, second = both.double().chunk(2)
    weights = torch.tensor([row.weight for row in rows], dtype=torch.float64, device=both.device)
    weights = weights.reshape(-1, *[1] * (both.dim() - 1))
    # A scan has infinity where its beam hit nothing, and nothing lies between that and a range.
    blends = (weights > 0) & ~first.isinf() & ~second.isinf()
    nearer = torch.where(weights > 0.5, second, first)
    return torch.where(blends, first + (second - first) * weights, nearer).to(both.dtype)


def _pinned(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _pinned(its) for key, its in value.items()}
    return value.pin_memory() if isinstance(value, torch.Tensor) else value


def _stacked(values: list[Any]) -> Any:
    if isinstance(values[0], dict):
        return {key: _stacked([value[key] for value in values]) for key in values[0]}
    return values if isinstance(values[0], Ragged) else default_collate(values)


def _collated(items: list[Observation], **_: object) -> Observation:
    members = "_inputs", "stamp", "age", "stamps", "present"
    return Observation(*(_stacked([getattr(item, member) for item in items]) for member in members))


default_collate_fn_map[Observation] = _collated
