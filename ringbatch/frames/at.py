"""`At`, and the one rule that chooses its rows, live and from recordings. No I/O, and stamps are nanoseconds."""

import math
import numbers
import statistics
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

from ringbatch.errors import ConfigError, checks, quoted
from ringbatch.frames.spec import Spec

MAX_INPUTS, MAX_ROWS = 64, 4096
_INTERVALS = 16
_FURTHEST = 1e9


@dataclass(frozen=True)
class At:
    """One input of an observation: a row for each of `offsets` seconds from its moment, or for each of `steps` frames.

    With `last`, its one row is the last frame at or before the moment. `stream` defaults to the input's key.
    """

    offsets: Any = None
    _: KW_ONLY
    steps: Any = None
    last: bool = False
    stream: str | None = None
    source: str | None = None
    interpolate: bool = False
    optional: bool = False
    tolerance: float | None = None
    max_age: float | None = None

    def __post_init__(self) -> None:
        own = vars(self)
        own |= {key: checks.switch(key, own[key]) for key in ("last", "interpolate", "optional")}
        own |= {key: checks.seconds(key, own[key]) for key in ("tolerance", "max_age") if own[key] is not None}
        if (self.offsets is not None) + (self.steps is not None) + self.last != 1:
            raise ConfigError("At takes one of offsets, steps and last, as in At([-0.1, 0]) or At(steps=range(-4, 1)).")
        if self.interpolate and self.offsets is None:
            raise ConfigError("interpolate needs offsets, since steps and last give whole frames.")
        for key in "stream", "source":
            if not isinstance(own[key], str | None):
                raise ConfigError(f"{key} must be a name, not {quoted(own[key])}.")
        if self.offsets is not None:
            own["offsets"] = tuple(map(float, _numbers("offsets", self.offsets, numbers.Real, "seconds")))
        elif self.steps is not None:
            own["steps"] = tuple(map(int, _numbers("steps", self.steps, numbers.Integral, "whole numbers")))

    @property
    def rows(self) -> int:
        return len(self.offsets or self.steps or (0,))

    @property
    def sets_moment(self) -> bool:
        return not (self.optional or self.last)


def _numbers(key: str, given: Any, kind: Any, what: str) -> list[Any]:
    plain = given.tolist() if hasattr(given, "tolist") else given
    values = (
        [value for _, value in zip(range(MAX_ROWS + 1), plain, strict=False)]
        if isinstance(plain, Iterable)
        else [plain]
    )
    if not 0 < len(values) <= MAX_ROWS or not all(isinstance(one, kind) and abs(one) < _FURTHEST for one in values):
        raise ConfigError(f"{key} must be a list of 1 to {MAX_ROWS} {what}, not {quoted(given)}.")
    return values


def checked_inputs(inputs: object) -> dict[str, At]:
    if not isinstance(inputs, Mapping) or not 0 < len(inputs) <= MAX_INPUTS:
        raise ConfigError(f'inputs must be a dict of 1 to {MAX_INPUTS}, such as {{"cam": rb.At([0])}}.')
    for key, at in inputs.items():
        if not isinstance(key, str) or not isinstance(at, At):
            raise ConfigError(f"each input is a name and an rb.At, not {quoted(key)} and {quoted(at)}.")
    return {key: At(**vars(at) | {"stream": at.stream or key}) for key, at in inputs.items()}


def check_blends(key: str, at: At, spec: Spec) -> None:
    if at.interpolate and not any("float" in field.dtype and not field.ragged for field in spec.fields):
        raise ConfigError(f"input {quoted(key)} is {spec}, but interpolate needs floats of a fixed shape.")


class Stamps(Protocol):
    """Of one source's frames. There is at least one, and none is below the one before it."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> int: ...


class Row(NamedTuple):
    """The frame `nearest`, or with interpolation `weight` of the way from `before` to the frame after that."""

    nearest: int
    present: bool
    stamp: int
    before: int = 0
    weight: float = 0.0
    too_early: bool = False  # Whether it lies before the first frame.


def rows_at(at: At, stamps: Stamps, moment: int, recorded: bool = False, anchor: int | None = None) -> list[Row]:
    """A row that isn't present has the nearest frame. Steps count from `anchor`, if that is given."""
    if at.offsets:
        return [_row_near(at, stamps, moment + round(offset * 1e9), recorded) for offset in at.offsets]
    anchor, last = bisect_right(stamps, moment) - 1 if anchor is None else anchor, len(stamps) - 1
    is_near = at.tolerance is None or (anchor >= 0 and moment - stamps[anchor] <= at.tolerance * 1e9)
    rows = []
    for index in (anchor + step for step in at.steps or (0,)):
        nearest = min(max(index, 0), last)
        rows.append(Row(nearest, is_near and index == nearest, stamps[nearest], too_early=index < 0))
    return rows


def _row_near(at: At, stamps: Stamps, time: int, recorded: bool) -> Row:
    count = len(stamps)
    before = bisect_right(stamps, time) - 1
    is_inside = 0 <= before < count - 1
    nearest = before + 1 if before < 0 or (is_inside and stamps[before + 1] - time < time - stamps[before]) else before
    stamp = stamps[nearest]
    if nearest and stamps[nearest - 1] == stamp:
        nearest = bisect_left(stamps, stamp)
    distance, tolerance = abs(stamp - time), math.inf if at.tolerance is None else at.tolerance * 1e9
    # Past the edge of a recording, the sensor had a frame that the file lacks. It is nearer after half a period.
    is_past_edge = not is_inside and (recorded or (before < 0 and at.tolerance is None))
    if distance and (at.tolerance is None or is_past_edge):
        recent = [stamps[index] for index in range(max(0, before - _INTERVALS), min(max(before, 1) + 1, count))]
        period = statistics.median([later - earlier for earlier, later in pairwise(recent)] or [0])
        tolerance = min(tolerance, period / 2 if is_past_edge else period)
    if at.interpolate and is_inside and 0 < distance <= tolerance:
        return Row(nearest, True, time, before, (time - stamps[before]) / (stamps[before + 1] - stamps[before]))
    return Row(nearest, distance <= tolerance, stamp, too_early=before < 0)
