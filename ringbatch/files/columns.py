"""Fits named columns, of a cloud's points, a scan's beams, or the one row of an IMU or of joints, to a stream."""

import math
import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringbatch.errors import ConfigError, FrameError, quoted
from ringbatch.files import precision
from ringbatch.frames.spec import Field, Spec, notation

_XYZ = ["x", "y", "z"]
_RGB = ["red", "green", "blue"]
_IMU = ["orientation", "angular_velocity", "linear_acceleration"]
JOINT_PARTS = "position", "velocity", "effort"
# PCL packs a colour into four bytes, as 0xAARRGGBB, and often calls them a float.
_PACKED = {"rgb": _RGB, "rgba": [*_RGB, "alpha"]}
_SHIFTS = {"red": 16, "green": 8, "blue": 0, "alpha": 24}
# What a name means, if the source has no such column.
_MEANINGS = {
    "labels": [["label"]],
    "intensity": [["scalar_intensity"], ["intensities"]],
    "intensities": [["intensity"]],
    "ranges": [["range"]],
    "normals": [["nx", "ny", "nz"], ["normal_x", "normal_y", "normal_z"]],
    "colors": [_RGB, ["r", "g", "b"], ["diffuse_red", "diffuse_green", "diffuse_blue"]],
}


class Table(NamedTuple):
    """Each column has a value, or a few, for every row. The rows of an organised cloud fill `grid`, line by line."""

    columns: dict[str, NDArray[Any]]
    grid: tuple[int, int] | None = None
    is_scan: bool = False
    is_joints: bool = False

    @property
    def rows(self) -> int:
        return len(next(iter(self.columns.values()), ()))


class Column(NamedTuple):
    """One value for every row."""

    name: str
    values: NDArray[Any]


def parse_choice(text: str | None) -> dict[str, list[str]]:
    """`x,y,z,intensity`, or with several fields `points=x,y,z;labels=label`."""
    if not isinstance(text, str | None):
        raise ConfigError(f'fields must be text such as "x,y,z", not {quoted(text)}.')
    parts = [part.rpartition("=") for part in (text or "").split(";") if part.strip()]
    return {name.strip(): re.findall(r"[^\s,]+", columns) for name, _, columns in parts}


def stated_width(choice: dict[str, list[str]], spec: Spec | None = None) -> int | None:
    """How many columns are asked for, from a file whose columns have no names of their own."""
    if names := [name.lower() for names in choice.values() for name in names]:
        return max([3 + ("intensity" in names), *(int(n[1:]) + 1 for n in names if re.fullmatch(r"c\d\d?", n))])
    return (
        width if spec and len(spec.fields) == 1 and 3 <= (width := math.prod(spec.fields[0].shape[-1:])) <= 64 else None
    )


def natural_spec(samples: list[Table], choice: dict[str, list[str]]) -> Spec:
    is_imu = _IMU[0] in samples[0].columns
    if is_imu and not choice:
        return Spec.parse("float32[10]")
    # Twice the largest that was looked at, as a round number.
    most = max(1, 2 * max(table.rows for table in samples))
    unit = 10 ** max(0, len(str(most)) - 2)
    length = [] if is_imu or samples[0].is_joints else [f"n<={-(-most // unit) * unit}"]
    fields = {}
    for name, names in (choice or {"": [*samples[0].columns][:1] if samples[0].is_joints else _XYZ}).items():
        # A cloud that lacks a column is reported when its turn comes.
        usable = [table for table in samples if all(_find(table, name) for name in names)] or samples
        chosen = [_chosen(table, names) for table in usable]
        dtype = precision.dtype_for([column for columns in chosen for column in columns])
        fields[name] = notation(dtype, [*length, len(chosen[0])])
    return Spec.parse(fields.get("", fields))


def fit(table: Table, spec: Spec, choice: dict[str, list[str]]) -> Any:
    """Points with no position are left out of a ragged stream. A stream of fixed size keeps them, for its grid."""
    if unknown := [name for name in choice if name and name not in spec.names]:
        raise ConfigError(f"fields names {quoted(unknown)}, but the stream is {spec}.")
    wanted = {
        field: choice.get(field.name) or (field is spec.fields[0] and choice.get("")) or _usual(table, field, spec)
        for field in spec.fields
    }
    keep: Any = slice(None)
    # A beam's place in a list of ranges is its angle, so such a list stays whole.
    only_ranges = table.is_scan and not any(name.lower() in _XYZ for names in wanted.values() for name in names)
    if spec.ragged and not only_ranges and all(_find(table, name) for name in _XYZ):
        keep = np.logical_and.reduce([np.isfinite(values) for _, values in _chosen(table, _XYZ)])
    frame = {field.name: _filled(field, table, names, keep) for field, names in wanted.items()}
    return frame.get("", frame)


def _filled(field: Field, table: Table, names: list[str], keep: Any) -> NDArray[Any]:
    if field.ragged and not table.rows:  # A driver's empty cloud may not even have columns.
        return np.empty((0, *field.row_shape), field.carrier)
    packed = field.carrier.kind in "iu" and len(names) == 1 and math.prod(field.shape) <= _room(field, table)
    columns = [precision.cast(name, values[keep], field) for name, values in _chosen(table, names, packed)]
    if (array := _shaped(np.column_stack(columns), field, table.grid)) is not None:
        return array
    rows, width = len(columns[0]), len(columns)
    fitting = (f"<={max(rows, field.shape[0])}",) if field.ragged else table.grid or (rows,)
    raise FrameError(
        f"{rows} rows of {','.join(names)} don't fit {field}. Make the stream's field "
        f"{notation(field.dtype, [*fitting, width])}, or choose other columns with fields."
    )


def _room(field: Field, table: Table) -> int:
    """The size that the field would have with one value for each row."""
    return field.shape[0] if field.ragged else table.rows


def _shaped(values: NDArray[Any], field: Field, grid: tuple[int, int] | None) -> NDArray[Any] | None:
    """`[rows, columns]` in the field's shape, if there is a way that keeps every row and every line together."""
    rows, width = values.shape
    if field.ragged:
        fits = rows <= field.shape[0] and math.prod(field.row_shape) == width
        return values.reshape(rows, *field.row_shape) if fits else None
    if values.size != math.prod(field.shape):
        return None
    shape, along = [size for size in field.shape if size > 1], [width] * (width > 1)
    if len(shape) <= 1 or rows == 1:
        return values.reshape(field.shape)
    cut = len(shape) - len(along)
    for laid_out, points, columns in ((values, shape[:cut], shape[cut:]), (values.T, shape[-cut:], shape[:-cut])):
        if columns == along and (not grid or 1 in grid or points in ([rows], [*grid])):
            return laid_out.reshape(field.shape)
    return None


def _usual(table: Table, field: Field, spec: Spec) -> list[str]:
    for names in ([field.name], *_MEANINGS.get(field.name, [])):
        if all(_find(table, name) for name in names):
            return names
    if table.is_joints and len(spec.fields) == 1:
        return [part for part in JOINT_PARTS if part in table.columns][
            : max(1, math.prod(field.shape) // next(iter(table.columns.values())).size)
        ]
    if _IMU[0] in table.columns and len(spec.fields) == 1:
        return _IMU[1:] if field.shape[-1:] == (6,) else _IMU
    if field is not spec.fields[0] and field.name != "points":
        return [field.name]
    width = math.prod(field.shape) // max(1, _room(field, table))
    if table.is_scan and width < 3:
        return _XYZ[:2] if width == 2 else ["range"]
    if width > 4 and f"c{width - 1}" in table.columns:
        return [*table.columns][:width]
    return [*_XYZ, "intensity"] if width == 4 else _XYZ


def _chosen(table: Table, names: list[str], packed: bool = False) -> list[Column]:
    found = [_find(table, name, packed) for name in names]
    if not names or not all(found):
        missing = [name for name, columns in zip(names, found, strict=True) if not columns]
        have = ", ".join(quoted(name) for name in list(table.columns)[:32])
        raise FrameError(f"it has no column {quoted(missing)}, only {have or 'none'}. Choose with fields.")
    return [column for columns in found for column in columns]


def _find(table: Table, name: str, packed: bool = False) -> list[Column]:
    """The columns that a name stands for, in any letter case. `packed` leaves a packed colour as one number."""
    name = name.lower()
    spellings = [name, *(names[0] for names in _MEANINGS.get(name, []) if len(names) == 1)]
    have = {key.lower(): values for key, values in reversed(table.columns.items())}
    colours = {key: have[key] for key in _PACKED if key in have and have[key].nbytes == 4 * len(have[key])}
    colours = {key: values for key, values in colours.items() if values.itemsize == 4}
    if name in colours and not packed:
        return [column for channel in _PACKED[name] for column in _find(Table({name: colours[name]}), channel)]
    if name in colours:
        return [Column(name, _bits(colours[name]))]
    if (values := next((have[key] for key in spellings if key in have), None)) is not None:
        return [Column(name, part) for part in values.reshape(len(values), math.prod(values.shape[1:])).T]
    if name in _SHIFTS and colours:
        return [Column(name, (_bits(next(iter(colours.values()))) >> _SHIFTS[name]).astype(np.uint8))]
    if part := re.fullmatch(r"(.+)__(\d{4})", name):  # One of a field's several values.
        return _find(table, part[1])[int(part[2]) :][:1]
    return []


def _bits(values: NDArray[Any]) -> NDArray[Any]:
    return values.reshape(-1).view(np.dtype("u4").newbyteorder(values.dtype.byteorder))
