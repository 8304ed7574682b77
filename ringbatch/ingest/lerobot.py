"""The messages of LeRobot's image server, LeKiwi's host and their relatives: several cameras, and perhaps state."""

import base64
import contextlib
import json
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ringbatch.errors import FrameError, quoted
from ringbatch.frames import labels, unpacking
from ringbatch.frames.check import FrameCheck, Offer
from ringbatch.frames.chunk import Chunk, Label
from ringbatch.frames.packet import Encoded, packet_bytes
from ringbatch.ingest import formats
from ringbatch.transform.packets import check_takes_packets, decoding_spec
from ringbatch.video.jpeg_parts import marked_as_bgr

MAX_CAMERAS, MAX_MESSAGE_BYTES = 64, 64 << 20
_BASE64_JPEG = "/9j/"
# JSON makes an object of every few bytes.
_MAX_VALUES = 100_000
_CLAIM_SECONDS = 2.0
# For each stream and camera, the reader that last had a picture of it, and when.
_claims = weakref.WeakKeyDictionary[FrameCheck, dict[str, tuple[int, float]]]()


class Part(NamedTuple):
    """One camera's frame, or the state. `chunk_for` raises if it can't be had, which harms no other part."""

    is_state: bool
    chunk_for: Callable[[FrameCheck], Chunk]


class LeRobotReader:
    """For one input, since these senders repeat a frame until its camera has a new one."""

    def __init__(self) -> None:
        self._last: dict[str, object] = {}  # By camera, its last stamp or picture.
        self._names: list[str] = []

    def read(self, parts: Sequence[memoryview], source: str, prefix: str = "") -> Iterator[Part]:
        """`prefix` goes before each camera's name."""
        message, now = _map_of(parts[0]), time.time_ns()
        stamps = given if isinstance(given := message.get("timestamps"), dict) else {}
        pictures = self._pictures(message, parts[1:])
        values = message | (state if isinstance(state := message.get("state"), dict) else {})
        numbers = {
            key: value for key, value in values.items() if type(value) in (int, float, bool) and key != "timestamp"
        }
        if not pictures and not numbers and "images" not in message:
            raise FrameError(f"a message had no images and no state, only {quoted([*message])}.")
        for name, (picture, is_bgr) in pictures.items():
            stamp = _nanoseconds(stamps.get(name, message.get("timestamp")))
            last, self._last[name] = self._last.pop(name, None), stamp or picture
            if len(self._last) > 4 * MAX_CAMERAS:
                del self._last[next(iter(self._last))]
            if (stamp or picture) != last or not picture:
                yield Part(False, partial(self._claimed_chunk, prefix + name, picture, is_bgr, stamp or now))
        if lacking := [name for name in self._names if numbers and name in values and name not in numbers]:
            yield Part(True, partial(_refuse_state, source, lacking[0], values[lacking[0]]))
        elif numbers:
            self._names = self._names if numbers.keys() == set(self._names) else [*numbers]
            stamp = _nanoseconds(message.get("timestamp")) or max(
                filter(None, map(_nanoseconds, stamps.values())), default=now
            )
            yield Part(True, partial(_state_chunk, source, {name: numbers[name] for name in self._names}, stamp))

    def _claimed_chunk(self, name: str, picture: Any, is_bgr: bool, stamp: int, check: FrameCheck) -> Chunk:
        """Every LeKiwi calls its cameras "front" and "wrist", and two robots' pictures must never pass for one's."""
        claims, now = _claims.setdefault(check, {}), time.monotonic()
        owner, since = claims.get(name, (id(self), now))
        if owner != id(self) and now - since < _CLAIM_SECONDS:
            raise FrameError(f"two inputs send a camera {quoted(name)} to one stream. Give each input its own source.")
        if len(claims) > 64 * MAX_CAMERAS:
            claims.clear()
        claims[name] = id(self), now
        return _picture_chunk(name, picture, is_bgr, stamp, check)

    def _pictures(self, message: dict[Any, Any], rest: Sequence[memoryview]) -> dict[str, tuple[Any, bool]]:
        """Each with whether its red and blue are swapped, as LeRobot leaves them by giving RGB to OpenCV."""
        found: dict[str, tuple[Any, bool]]
        if isinstance(names := message.get("_cams"), list):
            if len(names) != len(rest):
                raise FrameError(f"a message names {len(names)} cameras, but has {len(rest)} more parts.")
            found = {str(name): (bytes(part), True) for name, part in zip(names, rest, strict=True)}
        elif isinstance(images := message.get("images"), dict):
            found = {str(name): (picture, isinstance(picture, str)) for name, picture in images.items()}
        else:
            texts = {str(key): value for key, value in message.items() if isinstance(value, str)}
            found = {
                key: (text, True) for key, text in texts.items() if text[:4] in (_BASE64_JPEG, "") or key in self._last
            }
        if len(found) > MAX_CAMERAS:
            raise FrameError(f"a message can have {MAX_CAMERAS} cameras, not {len(found)}.")
        return found


def _map_of(part: memoryview) -> dict[Any, Any]:
    if len(part) > MAX_MESSAGE_BYTES:
        raise FrameError(f"a message can have {MAX_MESSAGE_BYTES:,} bytes, not {len(part):,}.")
    data, message = bytes(part), None
    with contextlib.suppress(ValueError, RecursionError):
        if not data[:64].lstrip().startswith(b"{"):
            message = unpacking.unpack(data, max_array_len=_MAX_VALUES, max_map_len=_MAX_VALUES)
        elif data.count(b",") <= _MAX_VALUES:
            message = json.loads(data)
    if not isinstance(message, dict):
        raise FrameError(
            f"a map of up to {_MAX_VALUES:,} values in JSON or msgpack was expected, but {quoted(data[:60])} came."
        )
    return message


def _nanoseconds(seconds: object) -> int | None:
    return round(seconds * 1e9) if isinstance(seconds, int | float) and 0 < seconds < 9e9 else None


def _picture_chunk(name: str, picture: Any, is_bgr: bool, stamp: int, check: FrameCheck) -> Chunk:
    label = Label(labels.source(name), None, stamp)
    if isinstance(picture, dict):
        array = formats.numpy_array(picture)
        if array.ndim not in (2, 3) or array.shape[2:] not in ((), (3,)) or not array.size:
            raise check.refusal(name, f"an array of shape {list(array.shape)}, which is no RGB or grey picture.")
    else:
        data = _jpeg_of(name, picture)
        if decoding_spec(check.spec):
            check_takes_packets(check, name, "jpeg", len(data))
            return Encoded(1, [], (), label, encoding="jpeg", data=marked_as_bgr(data) if is_bgr else data)
        array = formats.decoded_image(
            [memoryview(data)], formats.Wanted(None, [check]), f"the JPEG of {quoted(name)}"
        ).array
        array = array[..., ::-1] if is_bgr and array.ndim == 3 else array
    if decoding_spec(check.spec) and not check.transform:
        array = np.atleast_3d(array).transpose(2, 0, 1)
    (chunk := formats.chunk_of(formats.Decoded(array, name, True), "", check)).label.stamps = stamp
    return chunk


def _jpeg_of(name: str, picture: object) -> bytes:
    if not picture:
        raise FrameError(f"camera {quoted(name)} has failed: its sender had no picture.")
    try:
        return packet_bytes(base64.b64decode(picture) if isinstance(picture, str) else picture, "jpeg")
    except ValueError:
        raise FrameError(f"the picture of camera {quoted(name)} is no JPEG, but {quoted(picture)}.") from None


def _refuse_state(source: str, name: str, value: object, check: FrameCheck) -> Chunk:
    raise check.refusal(source, f"{quoted(value)} for {quoted(name)}, which is no number.")


def _state_chunk(source: str, state: dict[Any, float], stamp: int, check: FrameCheck) -> Chunk:
    field = check.spec.fields[0]
    if len(state) > field.shape[0] or (len(state) < field.shape[0] and not field.ragged):
        raise check.refusal(source, f"the {len(state)} values {quoted([*state])}. Make it {field.dtype}[{len(state)}].")
    try:
        with np.errstate(over="raise"):
            values = np.array([*state.values()], field.carrier)
    except ArithmeticError:
        raise check.refusal(source, f"a value that is too large for {field.dtype}.") from None
    info = labels.pack_meta({"names": [*map(str, state)]}, "info")
    return check.admit([Offer(field.dtype, values)], Label(labels.source(source), None, stamp, info=info))
