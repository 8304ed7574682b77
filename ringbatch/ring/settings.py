"""The settings of a ring and the options of a consumer, checked."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ringbatch.errors import ConfigError, checks, quoted
from ringbatch.frames.spec import Spec

DEFAULT_CAPACITY = 128
# Over an hour of a 4 kHz sensor.
MAX_CAPACITY = 1 << 24
MAX_CONSUMERS = 256
MAX_ROWS = 1024
# In seconds: no two stamps are further apart.
_ANY_STAMP = 2.0**64 / 1e9


def device_name(device: object) -> str:
    text = str(device).strip().lower()
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,3})?", text):
        raise ConfigError(f'device must be "auto", "cpu", "cuda" or one such as "cuda:1", not {quoted(device)}.')
    return text


@dataclass(frozen=True)
class RingSettings:
    spec: Spec
    capacity: int
    hold: int
    device: str
    overflow: str
    consumers: int
    consumer_timeout: float | None

    @classmethod
    def checked(
        cls,
        spec: Any,
        capacity: Any = DEFAULT_CAPACITY,
        hold: Any = None,
        device: Any = "auto",
        overflow: Any = "overwrite",
        consumers: Any = 1,
        consumer_timeout: Any = None,
    ) -> "RingSettings":
        return cls(
            Spec.parse(spec),
            checks.whole("capacity", capacity, 1, MAX_CAPACITY),
            checks.whole("hold", capacity if hold is None else hold, 0, MAX_CAPACITY),
            "pinned" if str(device).strip().lower() == "pinned" else device_name(device),
            checks.choice("overflow", overflow, ("overwrite", "block")),
            checks.whole("consumers", consumers, 0, MAX_CONSUMERS),
            None if consumer_timeout is None else _positive("consumer_timeout", consumer_timeout, "wait for ever"),
        )


class Limit(NamedTuple):
    """What one request may read. `Sync` and `Observer` set it."""

    stamp: int | None = None  # A consumer with `latest` skips no frame that is past this stamp.
    only_excess: bool = False  # It takes only frames that a "block" stream would else soon have to wait for.
    kept: int = 0  # It takes what the window keeps under this token, or gets an `End` if that has gone.


@dataclass(frozen=True)
class ReadOptions:
    """The consumer options that the ledger acts on."""

    batch_size: int
    max_wait: float | None
    start: str | int  # Inside the daemon, it can be a frame's number.
    copy: bool
    latest: bool
    step: int | None
    group: str | None
    redeliver: bool
    sources: tuple[str, ...] | None
    tolerance: float | None
    # "sample", "peek", "glance" or "observe", for a reader with no place in the stream.
    visits: str | None
    one_per_source: bool = False
    max_age: float | None = None

    @property
    def wants_every_frame(self) -> bool:
        """A "block" stream waits only for such a consumer."""
        return not (self.latest or self.one_per_source or self.visits or (self.sources and self.tolerance is None))

    @classmethod
    def checked(
        cls,
        batch_size: Any = 1,
        max_wait: Any = None,
        start: Any = "oldest",
        copy: Any = False,
        latest: Any = False,
        step: Any = None,
        group: Any = None,
        redeliver: Any = True,
        sources: Any = None,
        tolerance: Any = None,
        visits: Any = None,
        one_per_source: Any = False,
        max_age: Any = None,
    ) -> "ReadOptions":
        batch_size = checks.whole("batch_size", batch_size, 1, MAX_CAPACITY)
        latest, one_per_source = checks.switch("latest", latest), checks.switch("one_per_source", one_per_source)
        if one_per_source and (sources is not None or step is not None):
            raise ConfigError("one_per_source finds its sources by itself, so it can't go with sources or step.")
        if sources is not None:
            sources = _sources(sources)
            if batch_size not in (1, len(sources)):
                raise ConfigError(f"a batch has one row for each of {len(sources)} sources, so leave batch_size out.")
            batch_size = len(sources)
        elif tolerance is not None:
            raise ConfigError("tolerance matches the frames of several sources, so it needs sources.")
        if step is not None and (sources or latest or max_wait is not None):
            raise ConfigError("step gives whole windows in order, so it can't go with sources, latest or max_wait.")
        if visits and (group or sources or one_per_source):
            raise ConfigError("a visit has no group or sources.")
        return cls(
            batch_size,
            None if max_wait is None else checks.seconds("max_wait", max_wait),
            checks.choice("start", start, ("oldest", "now")),
            checks.switch("copy", copy),
            latest,
            None if step is None else checks.whole("step", step, 1, MAX_CAPACITY),
            None if group is None else checks.name("group", group),
            checks.switch("redeliver", redeliver),
            sources,
            None if tolerance is None else min(checks.seconds("tolerance", tolerance), _ANY_STAMP),
            None if visits is None else checks.choice("visits", visits, ("sample", "peek", "glance", "observe")),
            one_per_source,
            None if max_age is None else _positive("max_age", max_age, "take frames of any age"),
        )


def _positive(key: str, value: object, default: str) -> float:
    if not (seconds := checks.seconds(key, value)):
        raise ConfigError(f"{key} must be above 0. Leave it out to {default}.")
    return seconds


def _sources(sources: object) -> tuple[str, ...]:
    names = tuple(sources) if isinstance(sources, Iterable) and not isinstance(sources, str | set) else ()
    if not 0 < len(names) <= MAX_ROWS or any(not isinstance(name, str) for name in names) or len({*names}) < len(names):
        raise ConfigError(f"sources must be a list of 1 to {MAX_ROWS} different names, not {quoted(sources)}.")
    return names
