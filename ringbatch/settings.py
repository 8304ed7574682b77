"""The settings of a ring and the options of a consumer, checked."""

import re
from dataclasses import dataclass
from typing import Any

from ringbatch import checks
from ringbatch.errors import ConfigError, quoted
from ringbatch.frames.spec import Spec

DEFAULT_CAPACITY = 128
# Over an hour of a 4 kHz sensor.
MAX_CAPACITY = 1 << 24
MAX_CONSUMERS = 256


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

    @classmethod
    def checked(
        cls,
        spec: Any,
        capacity: Any = DEFAULT_CAPACITY,
        hold: Any = None,
        device: Any = "auto",
        overflow: Any = "overwrite",
        consumers: Any = 1,
    ) -> "RingSettings":
        return cls(
            Spec.parse(spec),
            checks.whole("capacity", capacity, 1, MAX_CAPACITY),
            checks.whole("hold", capacity if hold is None else hold, 0, MAX_CAPACITY),
            device_name(device),
            checks.choice("overflow", overflow, ("overwrite", "block")),
            checks.whole("consumers", consumers, 0, MAX_CONSUMERS),
        )


@dataclass(frozen=True)
class ReadOptions:
    """The consumer options that the ledger acts on."""

    batch_size: int
    max_wait: float | None
    start: str
    copy: bool

    @classmethod
    def checked(
        cls, batch_size: Any = 1, max_wait: Any = None, start: Any = "oldest", copy: Any = False
    ) -> "ReadOptions":
        return cls(
            checks.whole("batch_size", batch_size, 1, MAX_CAPACITY),
            None if max_wait is None else checks.seconds("max_wait", max_wait),
            checks.choice("start", start, ("oldest", "now")),
            bool(copy),
        )
