"""Checks of what travels beside a frame: source, seq, stamps and meta."""

import array
import contextlib
import numbers
import re
import time
from collections.abc import Mapping
from typing import Any

import msgpack
import numpy as np

from ringbatch.errors import FrameError, quoted
from ringbatch.frames import unpacking
from ringbatch.frames.chunk import Stamps

MAX_SOURCE_LENGTH = 256
# A ring keeps each frame's meta in Python's heap and sends it to every consumer.
MAX_META_BYTES = 64 * 1024
# Leaves room to count on from any seq within an int64.
MAX_SEQ = 1 << 62
# An empty map, packed. It clears a source's `info`, where no `info` at all would leave that as it is.
NO_INFO = b"\x80"
_SURROGATE = re.compile("[\ud800-\udfff]")


def source(value: object) -> str:
    if not isinstance(value, str) or len(value) > MAX_SOURCE_LENGTH:
        raise FrameError(f"source must be text of at most {MAX_SOURCE_LENGTH} characters, not {quoted(value)}.")
    if not value.isascii() and _SURROGATE.search(value):
        raise FrameError(f"source must be valid Unicode, unlike {quoted(value)}.")
    return value


def session(value: object) -> str | None:
    """Anything short will do, as it is only compared."""
    if value is None:
        return None
    if type(value) not in (str, bytes, int, float) or (
        isinstance(value, str | bytes) and len(value) > MAX_SOURCE_LENGTH
    ):
        raise FrameError(
            f"session must be a number, or text of at most {MAX_SOURCE_LENGTH} characters, not {quoted(value)}."
        )
    return str(value)


def seq(value: object) -> int | None:
    if value is None or (type(value) is int and 0 <= value <= MAX_SEQ):
        return value
    raise FrameError(f"seq must be a whole number from 0 to 2**62, not {quoted(value)}.")


def stamp(value: Any) -> int:
    if value is None:
        return time.time_ns()
    whole = type(value) is int or (isinstance(value, numbers.Integral) and not isinstance(value, bool))
    if not whole or not -(1 << 63) <= value < 1 << 63:
        raise FrameError(f"stamp must be whole nanoseconds within an int64, like time.time_ns(), not {quoted(value)}.")
    return int(value)


def stamps(values: Any) -> Stamps:
    if values is None:
        return time.time_ns()
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        if isinstance(values, list | tuple):  # NumPy would make room for the longest text among them, for each.
            if not any(type(value) is bool for value in values):
                return array.array("q", values).tobytes()
        elif (found := np.asarray(values)).ndim == 1 and (
            not found.size or (found.dtype.kind in "iu" and int(found.max()) < 1 << 63)
        ):
            return found.astype("<i8", copy=False).tobytes()
    raise FrameError(f"stamps must be whole nanoseconds, one for each frame, not {quoted(values)}.")


def earlier(given: Stamps, nanoseconds: int) -> Stamps:
    if isinstance(given, int):
        return max(given - nanoseconds, -(1 << 63))
    return bytes(np.frombuffer(given, "<i8") - nanoseconds)


def pack_meta(meta: object, what: str = "meta") -> bytes | None:
    if meta is None:
        return None
    if not isinstance(meta, Mapping):
        raise FrameError(f"{what} must be a dict, not {quoted(meta)}.")
    try:
        packed = msgpack.packb(dict(meta), default=_plain)
    except (TypeError, ValueError, OverflowError) as error:
        raise FrameError(f"{what} can hold numbers, text, bytes, lists and dicts: {error}.") from error
    return packed_meta(packed, what)


def packed_meta(packed: bytes, what: str = "meta") -> bytes:
    """A dict that every consumer will be able to unpack."""
    if len(packed) > MAX_META_BYTES:
        raise FrameError(f"{what} must pack to at most {MAX_META_BYTES} bytes. Send larger data as a field.")
    try:
        meta = unpacking.unpack(packed)
    except ValueError as error:
        raise FrameError(f"{what} can't be read back: {error!r}. Its keys must be text or numbers.") from error
    if not isinstance(meta, dict):
        raise FrameError(f"{what} must be a dict, not {quoted(meta)}.")
    if len(packed) > unpacking.MAX_NESTING and unpacking.too_deep(meta):
        raise FrameError(f"{what} can be nested {unpacking.MAX_NESTING} deep, and no more.")
    return packed


def unpack_meta(packed: bytes | None) -> Any:
    return {} if packed is None else msgpack.unpackb(packed, strict_map_key=False)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it has {quoted(value)}")


def shown_meta(packed: bytes | None) -> dict[Any, Any]:
    """Without the keys in which ringbatch keeps notes of its own."""
    meta: dict[Any, Any] = unpack_meta(packed)
    if not packed or b"ringbatch." not in packed:
        return meta
    return {key: value for key, value in meta.items() if not (isinstance(key, str) and key.startswith("ringbatch."))}
