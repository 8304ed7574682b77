"""Fits named columns, of a cloud's points or of an IMU's one row, to a stream."""

import math
import re
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ringbatch.errors import ConfigError, FrameError, quoted
from ringbatch.frames.spec import Field, Spec, notation

# Each has a value, or a few, for every point.
Columns: TypeAlias = dict[str, NDArray[Any]]

_XYZ = ["x", "y", "z"]
_IMU = ["orientation", "angular_velocity", "linear_acceleration"]
# What a stream's field of this name means, if the source has no such column.
_MEANINGS = {
    "labels": [["label"]],
    "intensity": [["scalar_intensity"]],
    "normals": [["nx", "ny", "nz"], ["normal_x", "normal_y", "normal_z"]],
    "colors": [["red", "green", "blue"]],
}


def parse_choice(text: str | None) -> dict[str, list[str]]:
    """`x,y,z,intensity`, or with several fields `points=x,y,z;labels=label`."""
    parts = [part.rpartition("=") for part in (text or "").split(";") if part.strip()]
    return {name.strip(): re.findall(r"[^\s,]+", columns) for name, _, columns in parts}


def natural_spec(samples: list[Columns], choice: dict[str, list[str]]) -> Spec:
    first = samples[0]
    if _IMU[0] in first and not choice:
        return Spec.parse("float32[10]")
    # Twice the largest that was looked at, as a round number.
    most = max(1, 2 * max(len(next(iter(columns.values()))) for columns in samples))
    unit = 10 ** max(0, len(str(most)) - 2)
    fields = {}
    for name, names in (choice or {"": _XYZ}).items():
        table = _table(first, names)
        length = [] if _IMU[0] in first else [f"n<={-(-most // unit) * unit}"]
        fields[name] = notation("float32" if table.dtype.kind == "f" else "int64", [*length, table.shape[1]])
    return Spec.parse(fields.get("", fields))


def fit(columns: Columns, spec: Spec, choice: dict[str, list[str]]) -> Any:
    """Points with no position are left out of a ragged stream. A stream of fixed size keeps them, for its grid."""
    if unknown := [name for name in choice if name and name not in spec.names]:
        raise ConfigError(f"fields names {quoted(unknown)}, but the stream is {spec}.")
    keep: Any = slice(None)
    if spec.ragged and all(_find(columns, name) for name in _XYZ):
        keep = np.isfinite(_table(columns, _XYZ)).all(1)
    frame = {}
    for field in spec.fields:
        names = choice.get(field.name) or (field is spec.fields[0] and choice.get("")) or _usual(columns, field, spec)
        table = _table(columns, names)[keep]
        shape = (len(table), *field.row_shape) if field.ragged else field.shape
        if table.size != math.prod(shape) or (field.ragged and len(table) > field.shape[0]):
            raise FrameError(f"{len(table)} rows of {','.join(names)} don't fit {field}.")
        with np.errstate(invalid="ignore"):
            frame[field.name] = table.astype(field.carrier).reshape(shape)
        if field.carrier.kind != "f" and not np.array_equal(frame[field.name].reshape(table.shape), table):
            raise FrameError(f"the values of {','.join(names)} would change in {field}.")
    return frame.get("", frame)


def _usual(columns: Columns, field: Field, spec: Spec) -> list[str]:
    for names in ([field.name], *_MEANINGS.get(field.name, [])):
        if all(_find(columns, name) for name in names):
            return names
    width = field.shape[-1] if field.shape else 1
    if _IMU[0] in columns and len(spec.fields) == 1:
        return _IMU[1:] if width == 6 else _IMU
    if field is spec.fields[0] or field.name == "points":
        return [*_XYZ, "intensity"] if width == 4 else _XYZ
    return [field.name]


def _find(columns: Columns, name: str) -> str | None:
    spellings = [name, *(names[0] for names in _MEANINGS.get(name.lower(), []) if len(names) == 1)]
    return next((have for wanted in spellings for have in columns if have.lower() == wanted.lower()), None)


def _table(columns: Columns, names: list[str]) -> NDArray[Any]:
    found = [_find(columns, name) for name in names]
    if not names or None in found:
        missing = [name for name, have in zip(names, found, strict=True) if not have]
        raise FrameError(f"it has no column {quoted(missing)}, only {quoted(list(columns))}. Choose with fields.")
    return np.column_stack([columns[name] for name in found if name])
