"""Chooses an observation's frames from the windows of its streams. No I/O, and times are nanoseconds."""

import math
import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping
from itertools import islice
from typing import NamedTuple

from msgspec import Struct

from ringbatch.errors import ConfigError, quoted
from ringbatch.frames.at import At, Row, rows_at
from ringbatch.ring.ledger import Ledger
from ringbatch.ring.window import Excerpt, Source, Stored, Window

# A sensor that has restarted often leaves names behind. Only the latest few can be alive.
_RIVALS = 4
# No sensor is this late, so its stamps must be on another clock.
_OTHER_CLOCK = 60e9


class Look(Struct, array_like=True, tag="look", gc=False):
    """Asks for an observation that follows the last, which had this moment and was chosen at that time."""

    timeout: float
    moment: int | None
    chosen_at: int
    heeds_ends: bool


class Chosen(Struct, array_like=True, gc=False):
    """The window keeps its frames under `token`, which is 0 if no row is present. See `frames_of` for their order."""

    token: int
    rows: list[Row]


class Sight(Struct, array_like=True, tag="sight", gc=False):
    moment: int
    chosen_at: int
    arrival: int  # When the required input that has been silent longest last had a frame.
    inputs: list[Chosen]


class Lack(Struct, array_like=True, tag="lack", gc=False):
    """Why there is no observation. With `lost_at`, that moment's frames have left a ring."""

    text: str
    lost_at: int | None = None
    is_final: bool = False  # Whether the stream that it waits for has ended.


class Watched(NamedTuple):
    ledger: Ledger
    # Whether a source is certain to be there still. The others may be a sensor from before its restart.
    is_attached: Callable[[str], bool]


class _Lap:
    """A source's frames in the window, since its stamps last stepped back and since the last change of recipe."""

    def __init__(self, window: Window, source: Source) -> None:
        self.window, self.source, self._stored, self._count = window, source, source.stored, source.count
        began, edge = source.lap_start(), max(window.recipe_edges[-1:], default=0)
        began = max(began, source.count_before(edge)) if edge > window.tail else began
        self._first = max(began, source.count_before(window.tail))
        self.is_cut = self._first > began
        self.newest, self.arrival = source.stamp, source.stored[-1].record.arrival

    def __len__(self) -> int:
        return self._count - self._first

    def __getitem__(self, index: int) -> int:
        stored, place = self._place(index)
        return stored.record.label.stamp(place)

    def frame(self, index: int) -> Excerpt:
        stored, place = self._place(index)
        return self.window.frame(stored, stored.first + place)

    def began_after(self, time: int) -> bool:
        record = self._place(0)[0].record
        return record.arrival > time and not record.label.redelivered

    def awaits(self, other: "_Lap") -> bool:
        """Whether its stamps have jumped back, as when a replay loops, and the other's have yet to."""
        lap = self.source.lap
        is_behind = lap.arrival > other.source.lap.arrival and self.newest < lap.stamp + lap.jump
        return is_behind and other.newest - self.newest > lap.jump // 2

    def _place(self, index: int) -> tuple[Stored, int]:
        index += self._first
        stored = self._stored[
            max(index - self._count, -len(self._stored))
        ]  # It is that one unless frames came in chunks.
        stored = stored if stored.index == index else self.source.find(index)
        return stored, index - stored.index


def frames_of(at: At, rows: list[Row]) -> list[int | None]:
    """With interpolation, the first frame of each row, and then the second of each."""
    first = [None if not row.present else row.before if row.weight else row.nearest for row in rows]
    if not at.interpolate:
        return first
    return first + [row.before + 1 if row.weight else index for row, index in zip(rows, first, strict=True)]


class Looker:
    """For one observer. Each input has its own `max_age`, or None for any age."""

    def __init__(self, inputs: Mapping[str, At]) -> None:
        self._inputs = inputs
        self._kept: list[tuple[Window, int]] = []

    def look(self, streams: Mapping[str, Watched], after: Look, now: int) -> Sight | Lack:
        """Raises if no waiting can help."""
        self.let_go()
        ended = {
            key for key, at in self._inputs.items() if after.heeds_ends and streams[str(at.stream)].ledger.has_ended
        }
        found = {key: _lap_of(key, at, streams[str(at.stream)], now) for key, at in self._inputs.items()}
        for key, at in self._inputs.items():
            if isinstance(cause := found[key], str) and not at.optional:
                return Lack(f"input {quoted(key)} {cause}", None, key in ended)
        laps = {key: lap for key, lap in found.items() if isinstance(lap, _Lap)}
        leading = {key: lap for key, lap in laps.items() if self._inputs[key].sets_moment}
        slowest = min(leading, key=lambda key: leading[key].newest)
        moment, has_ended = leading[slowest].newest, slowest in ended
        if after.moment is not None and moment <= after.moment:
            if not all(lap.began_after(after.chosen_at) for lap in leading.values()):
                stamps = "has no newer stamp than" if moment == after.moment else "has stamps from before"
                silence = f"Its newest frame came {(now - leading[slowest].arrival) / 1e9:.2f} s ago"
                return Lack(f"input {quoted(slowest)} {stamps} the last observation's. {silence}.", None, has_ended)
            if moment == after.moment and leading[slowest].source.lap.arrival <= after.chosen_at:
                return Lack(f"the stamps of input {quoted(slowest)} stand still.", None, has_ended)
        chosen: dict[str, list[Row]] = {}
        for key, at in self._inputs.items():
            lap = laps.get(key)
            if lap and not at.last and leading[slowest].awaits(lap):
                if not at.optional:
                    return Lack(
                        f"the stamps of input {quoted(slowest)} have jumped back, but not those of {quoted(key)}."
                    )
                lap = None
            rows = rows_at(at, lap, moment) if lap else [Row(0, False, 0)] * at.rows
            if lap and lap.is_cut and any(row.too_early for row in rows):
                text = _too_small(key, at, lap, moment, slowest)
                if not at.optional:
                    return Lack(text, moment, has_ended)
                rows = [row._replace(present=row.present and not row.too_early) for row in rows]
            if lap and not at.optional and not all(row.present for row in rows):
                return Lack(_no_row(key, at, lap, rows, moment), None, has_ended)
            chosen[key] = [row if row.present else Row(0, False, 0) for row in rows]
        inputs = [self._keep(self._inputs[key], laps.get(key), rows) for key, rows in chosen.items()]
        return Sight(moment, now, min(lap.arrival for lap in leading.values()), inputs)

    def let_go(self) -> None:
        """Frees the frames that the observer has not come for."""
        for window, token in self._kept:
            window.kept.pop(token, None)
        self._kept = []

    def _keep(self, at: At, lap: _Lap | None, rows: list[Row]) -> Chosen:
        if not lap or not any(row.present for row in rows):
            return Chosen(0, rows)
        excerpt = lap.window.join(["" if index is None else lap.frame(index) for index in frames_of(at, rows)])
        excerpt.fresh, token = 0, 1 + secrets.randbits(62)  # No token of an earlier daemon is that of a later one.
        self._kept.append((lap.window, token))
        lap.window.kept[token] = excerpt
        return Chosen(token, rows)


def _lap_of(key: str, at: At, stream: Watched, now: int) -> _Lap | str:
    """The input's usable frames, or the reason why it has none."""
    window = stream.ledger.window
    source = _only_source(key, at, stream, now) if at.source is None else window.sources.get(at.source)
    if not source or not source.stored:
        others = f" of source {quoted(at.source)}, only of {quoted([*islice(reversed(window.sources), 10)])}"
        return f"has had no frame{others * bool(at.source and window.sources)}."
    lap = _Lap(window, source)
    if at.max_age is not None and now - lap.arrival > at.max_age * 1e9:
        return (
            f"is too old: its newest frame came {(now - lap.arrival) / 1e9:.2f} s ago, and max_age is {at.max_age:g}."
        )
    if len(lap):
        return lap
    return (
        "has lost its frames to the other sources of its stream. Raise capacity." if lap.is_cut else "has no new frame."
    )


def _only_source(key: str, at: At, stream: Watched, now: int) -> Source | None:
    latest = [one for one in islice(reversed(stream.ledger.window.sources.values()), _RIVALS) if one.stored]
    for newest, other in zip(latest[:1] * _RIVALS, latest[1:], strict=False):
        takes_turns = other.stored[-1].first > newest.stored[0].first
        if not other.is_dead(now) and (takes_turns or stream.is_attached(other.name)):
            raise ConfigError(
                f"stream {quoted(at.stream)} has the sources {quoted(other.name)} and {quoted(newest.name)}. "
                f"Choose one for input {quoted(key)}, with rb.At(..., source=...)."
            )
    return latest[0] if latest else None


def _no_row(key: str, at: At, lap: _Lap, rows: list[Row], moment: int) -> str:
    index, row = next((index, row) for index, row in enumerate(rows) if not row.present)
    offset, lacks = at.offsets[index] if at.offsets else 0, f"input {quoted(key)} has no frame"
    if row.too_early:
        wanted = f"step {at.steps[index]}" if at.steps else f"{offset:g} s"
        jump = f", where its stamps stepped back by {lap.source.lap.jump / 1e9:.3g} s" * bool(lap.source.lap.jump)
        return f"{lacks} as early as {wanted}. Its first is {(row.stamp - moment) / 1e9:+.3f} s from the moment{jump}."
    nearest = row.stamp if at.offsets else lap[bisect_right(lap, moment) - 1]
    distance = abs((nearest - moment) / 1e9 - offset)
    allowed = "the median of its recent intervals" if at.tolerance is None else f"{at.tolerance:g} s"
    return f"{lacks} near {offset:g} s. The nearest is {distance:.3f} s away, and its tolerance is {allowed}."


def _too_small(key: str, at: At, lap: _Lap, moment: int, slowest: str) -> str:
    """Raises if the window wouldn't fit even if no other input were late."""
    if lap[0] - moment > _OTHER_CLOCK:
        return (
            f"the stamps of input {quoted(key)} are {(lap.newest - moment) / 1e9:.3g} s ahead of those of "
            f"{quoted(slowest)}. Stamp all sensors with one clock."
        )
    window, period = lap.window, (lap.newest - lap[0]) / (len(lap) - 1) if len(lap) > 1 else lap.source.period
    own = 1 + (-min(at.offsets) * 1e9 / max(period, 1) if at.offsets else -min(at.steps or [0]))
    late = len(lap) - bisect_left(lap, moment) - 1 + max(0, lap[0] - moment) / max(period, 1)
    needed = math.ceil((own + max(0, late) + 1) * window.capacity / len(lap))
    text = f"input {quoted(key)} needs more frames than stream {quoted(at.stream)} holds"
    advice = f"Raise its capacity from {window.capacity} to at least {needed}."
    # A source that falls silent has ever fewer frames in a stream that it shares, whatever its capacity.
    is_sending = window.head - lap.source.stored[-1].stop <= window.capacity // len(lap)
    is_full = window.head - window.tail >= window.capacity  # Writes in progress may have taken some room.
    if own >= len(lap) + 1 and is_full and is_sending and len(lap) > min(1, window.capacity - 1):
        raise ConfigError(f"{text}. {advice}")
    behind = f", since input {quoted(slowest)} is {(lap.newest - moment) / 1e9:.3g} s behind it" * (key != slowest)
    return f"{text}{behind}. {advice}"
