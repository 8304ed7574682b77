"""Frame specs such as `uint8[3,256,224]` and `points=float32[n<=250000,3];labels=int64[n<=250000]`."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ringbatch.errors import ConfigError, checks, quoted

_NUMPY_NAMES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
# NumPy has no bfloat16, so its bits are carried as int16.
CARRIERS: dict[str, np.dtype[Any]] = {name: np.dtype(name) for name in _NUMPY_NAMES.split()} | {
    "bfloat16": np.dtype("int16")
}
# A consumer is sent two descriptors for each field in one message, which Linux limits to 253.
MAX_FIELDS = 64
MAX_AXES = 8

_FIELD = re.compile(r"(\w+)\s*\[([^\[\]]*)\]")
_AXIS = re.compile(r"(?:([A-Za-z_]\w*)?\s*(<=))?\s*([0-9]{1,12})")


def notation(dtype: str, shape: Sequence[object]) -> str:
    return f"{dtype}[{','.join(map(str, shape))}]"


@dataclass(frozen=True)
class Field:
    """One array of a frame. If it is ragged, `shape[0]` is the bound on its length."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    ragged: bool = False
    axis: str = ""

    @cached_property
    def carrier(self) -> np.dtype[Any]:
        return CARRIERS[self.dtype]

    @cached_property
    def numpy_dtype(self) -> np.dtype[Any] | None:
        return None if self.dtype == "bfloat16" else self.carrier

    @cached_property
    def row_shape(self) -> tuple[int, ...]:
        """Frames are packed as rows: one for a fixed frame, one for each element of a ragged frame."""
        return self.shape[1:] if self.ragged else self.shape

    @cached_property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.carrier.itemsize

    @cached_property
    def max_bytes(self) -> int:
        return math.prod(self.shape) * self.carrier.itemsize

    def __str__(self) -> str:
        return notation(self.dtype, (f"{self.axis}<={self.shape[0]}", *self.row_shape) if self.ragged else self.shape)


@dataclass(frozen=True)
class Spec:
    """The fields of a stream's frames. A spec written without names has one field, named ""."""

    fields: tuple[Field, ...]

    @classmethod
    def parse(cls, spec: object) -> "Spec":
        if isinstance(spec, Spec):
            return spec
        if isinstance(spec, str):
            parts = [part.partition("=") for part in spec.split(";") if part.strip()]
            named = [(name.strip(), text) for name, equals, text in parts if equals and "[" not in name]
            if len(parts) <= 1 and not named:
                return Spec((_parse_field("", spec.strip().rstrip(";")),))
            if len(named) < len(parts):
                raise ConfigError(f"each of several fields needs a name, as in a=uint8[3];b=int64[]: {quoted(spec)}.")
            return cls._of_pairs(named)
        if isinstance(spec, Mapping):
            return cls._of_pairs(list(spec.items()))
        raise ConfigError(f'a spec is text such as "uint8[3,256,224]", or a dict of such, not {quoted(spec)}.')

    @classmethod
    def _of_pairs(cls, pairs: list[tuple[Any, Any]]) -> "Spec":
        if not 1 <= len(pairs) <= MAX_FIELDS:
            raise ConfigError(f"a spec has 1 to {MAX_FIELDS} fields, not {len(pairs)}.")
        fields: dict[str, Field] = {}
        for name, text in pairs:
            if checks.name("field", name) in fields:
                raise ConfigError(f"the spec names field {quoted(name)} twice.")
            fields[name] = _parse_field(name, text)
        return Spec(tuple(fields.values()))

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(field.name for field in self.fields)

    @cached_property
    def max_bytes(self) -> int:
        return sum(field.max_bytes for field in self.fields)

    @cached_property
    def ragged(self) -> bool:
        return any(field.ragged for field in self.fields)

    def __str__(self) -> str:
        return ";".join(f"{field.name}={field}" if field.name else str(field) for field in self.fields)


def _parse_field(name: str, text: object) -> Field:
    match = _FIELD.fullmatch(text.strip()) if isinstance(text, str) else None
    if not match:
        raise ConfigError(f"{quoted(text)} is not a frame spec. Write a dtype and a shape, as in uint8[3,256,224].")
    dtype = match[1].lower()
    if dtype not in CARRIERS:
        raise ConfigError(f"{quoted(text)} has an unknown dtype. Use one of {', '.join(CARRIERS)}.")
    parts = match[2].strip().removesuffix(",").split(",") if match[2].strip() else []
    axes = [axis for part in parts if (axis := _AXIS.fullmatch(part.strip())) and int(axis[3])]
    if len(axes) != len(parts) or len(axes) > MAX_AXES:
        raise ConfigError(
            f"{quoted(text)} needs up to {MAX_AXES} sizes of 1 or more, with commas between them. "
            "A first axis that varies is written with its bound, as in float32[<=250000,3]."
        )
    if any(axis[2] for axis in axes[1:]):
        raise ConfigError(f"only the first axis can be ragged, unlike in {quoted(text)}.")
    ragged = bool(axes and axes[0][2])
    return Field(name, dtype, tuple(int(axis[3]) for axis in axes), ragged, (axes[0][1] or "") if ragged else "")
