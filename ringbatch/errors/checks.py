"""Checks of single settings, shared by arguments, flags, config files and control messages."""

import contextlib
import math
import numbers
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ringbatch.errors import ConfigError, quoted

_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]*)?)\s*(?:([kmgt])(i?))?b?")


def whole(key: str, value: object, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise ConfigError(f"{key} must be a whole number from {least} to {most}, not {quoted(value)}.")
    return int(value)


def size(key: str, value: object, most: int) -> int:
    """Bytes, as a number or as text with a unit."""
    if isinstance(value, str):
        if not (found := _SIZE.fullmatch(value.strip().lower())):
            raise ConfigError(f"{key} takes a size such as 500MB, 1.5GB or 2GiB, not {quoted(value)}.")
        value = round(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))
    return whole(key, int(value) if isinstance(value, float) and value.is_integer() else value, 1, most)


def seconds(key: str, value: object) -> float:
    if type(value) is float and value >= 0:
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or math.isnan(value) or value < 0:
        raise ConfigError(f"{key} must be a number of seconds, 0 or more, not {quoted(value)}.")
    return float(value)


def latency(value: object) -> float:
    """From a file, where it may have been typed in quotes."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and 0 <= (number := float(value)) <= 10:  # type: ignore[arg-type]
            return number
    raise ConfigError(f"latency must be 0 to 10 seconds, such as 0.12, not {quoted(value)}.")


def choice(key: str, value: object, allowed: Collection[str]) -> str:
    if not isinstance(value, str) or value.strip().lower() not in allowed:
        raise ConfigError(f"{key} must be {' or '.join(map(quoted, allowed))}, not {quoted(value)}.")
    return value.strip().lower()


def flag(key: str, value: object) -> bool:
    """A flag in a file, which may have been typed in quotes."""
    return bool(value) if value in (0, 1) else choice(key, value, ("true", "false")) == "true"


def switch(key: str, value: object) -> bool:
    """A flag in a program. Text is refused, since "false" would count as true."""
    if isinstance(value, str | bytes):
        raise ConfigError(f"{key} must be True or False, not the text {quoted(value)}.")
    return bool(value)


def path(key: str, value: object, folder: Path) -> Path:
    """A relative path starts from `folder`."""
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise ConfigError(f"{key} must be the path of a file, not {quoted(value)}.")
    return folder / os.path.expanduser(value)


def listed(value: object) -> list[Any]:
    """One value may stand for a list of it."""
    return list(value) if isinstance(value, list | tuple) else [value]


def name(kind: str, value: object, punctuation: str = "_-./") -> str:
    if not isinstance(value, str) or not re.fullmatch(rf"[\w{re.escape(punctuation)}]{{1,64}}", value):
        raise ConfigError(
            f"a {kind} name is 1 to 64 letters, digits or any of {' '.join(punctuation)}, not {quoted(value)}."
        )
    return value


def keys(table: Mapping[Any, Any], allowed: Collection[str]) -> dict[str, Any]:
    folded: dict[str, Any] = {}
    for key, value in table.items():
        folded_key = str(key).strip().lower()
        if folded_key not in allowed:
            raise ConfigError(f"{quoted(key)} is not a key here. The keys are {', '.join(allowed)}.")
        if folded_key in folded:
            raise ConfigError(f"{folded_key} is set twice.")
        folded[folded_key] = value
    return folded


def unquoted(value: Any) -> Any:
    """A number in a file may have been typed in quotes."""
    with contextlib.suppress(ValueError):
        return float(value) if isinstance(value, str) else value
    return value
