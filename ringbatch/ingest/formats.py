"""The messages of publishers that know nothing of ringbatch. Each decoder gives an array and who sent it."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringbatch.errors import FrameError, quoted
from ringbatch.frames import labels, unpacking
from ringbatch.frames.arrays import as_array
from ringbatch.frames.check import FrameCheck, Offer
from ringbatch.frames.chunk import Chunk, Label
from ringbatch.frames.spec import MAX_AXES, Field
from ringbatch.protocol.header import MAX_HEADER_BYTES, check_count, is_counts, view
from ringbatch.transform.conversion import recipe_of
from ringbatch.transform.images import as_declared, decode_image

_PICKLE_STARTS = {bytes([0x80, protocol]) for protocol in range(2, 6)}
_PICKLE = (
    "a pickle came. Reading one can run any code, so ringbatch never does. "
    'Send a JSON header {"dtype": ..., "shape": ...} and then the bytes, with format = "send_array".'
)


class Decoded(NamedTuple):
    array: NDArray[Any]
    source: object = None
    from_image: bool = False  # If so it is RGB or grey, whatever the publisher's camera gave.


class Wanted(NamedTuple):
    """What an input's raw bytes are, and the checks of the streams that it feeds."""

    raw: Field | None
    checks: Sequence[FrameCheck]


class Format(NamedTuple):
    parts: int
    decode: Callable[[Sequence[memoryview], Wanted], Decoded]


def refuse_pickle(part: memoryview) -> None:
    if bytes(part[:2]) in _PICKLE_STARTS and part[-1] == ord("."):
        raise FrameError(_PICKLE)


def _array(dtype: object, shape: object, payload: Any) -> NDArray[Any]:
    try:
        kind = np.dtype(dtype) if isinstance(dtype, str) and len(dtype) < 16 else None
    except (TypeError, ValueError, SyntaxError):
        kind = None
    if kind is None or kind.kind not in "biufc" or not is_counts(shape, MAX_AXES + 1):
        raise FrameError(f"an array needs a dtype of numbers and a shape, not {quoted(dtype)} and {quoted(shape)}.")
    try:
        return view(payload, kind.name, kind, shape)
    except FrameError as error:
        raise FrameError(f"a message had {error}") from None


def _json(part: memoryview) -> dict[str, Any]:
    try:
        header = json.loads(bytes(part[:MAX_HEADER_BYTES]))
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise FrameError(f"the header must be a JSON object, but {quoted(bytes(part[:60]))} came.")
    return header


def _send_array(parts: Sequence[memoryview], _: Wanted) -> Decoded:
    header = _json(parts[0])
    return Decoded(_array(header.get("dtype"), header.get("shape"), parts[1]))


def _imagezmq(parts: Sequence[memoryview], wanted: Wanted) -> Decoded:
    header = _json(parts[0])
    source = header.get("msg")
    if "shape" in header:
        return Decoded(_array(header.get("dtype"), header["shape"], parts[1]), source)
    return decoded_image(parts[1:], wanted, f"the JPEG from {quoted(source)}")._replace(source=source)


def _msgpack_numpy(parts: Sequence[memoryview], _: Wanted) -> Decoded:
    """Read here, since the package itself unpickles arrays of objects."""
    try:
        packed = unpacking.unpack(parts[0], raw=True, max_array_len=MAX_AXES + 1, max_map_len=8)
    except ValueError:
        packed = None
    if not isinstance(packed, dict):
        raise FrameError(f"one array packed by msgpack-numpy was expected, but {quoted(bytes(parts[0][:60]))} came.")
    return Decoded(numpy_array(packed))


def numpy_array(packed: dict[Any, Any]) -> NDArray[Any]:
    if packed.get(b"kind") == b"O":
        raise FrameError(_PICKLE)
    dtype, data = packed.get(b"type"), packed.get(b"data")
    if not isinstance(dtype, bytes | str) or not isinstance(data, bytes):
        raise FrameError(f"an array packed by msgpack-numpy was expected, but {quoted(packed)} came.")
    return _array(dtype.decode("latin-1") if isinstance(dtype, bytes) else dtype, packed.get(b"shape", []), data)


def decoded_image(parts: Sequence[memoryview], wanted: Wanted, name: str = "the image") -> Decoded:
    def check_size(width: int, height: int) -> None:
        if wanted.checks and width * height > max(sum(check.sent_bytes) for check in wanted.checks):
            raise FrameError(f"{name} has {width}x{height} pixels, more than any frame of its streams can hold.")

    return Decoded(decode_image(bytes(parts[0]), name, ("JPEG", "PNG"), check_size), from_image=True)


def _raw(parts: Sequence[memoryview], wanted: Wanted) -> Decoded:
    field = wanted.raw
    assert field
    shape = [len(parts[0]) // field.row_bytes, *field.row_shape] if field.ragged else list(field.shape)
    return Decoded(_array(field.dtype, shape, parts[0]))


def chunk_of(decoded: Decoded, default_source: str, check: FrameCheck) -> Chunk:
    source, array = labels.source(default_source if decoded.source is None else str(decoded.source)), decoded.array
    if len(check.spec.fields) > 1:
        raise check.refusal(source, "one array. Only ringbatch's own format has several fields.")
    if decoded.from_image and (recipe := recipe_of(check.spec)):
        array = as_declared(array, recipe)
    check_count(check, 0, array.shape, source)
    return check.admit([Offer(*as_array(array, check.spec.fields[0]))], Label(source, None, labels.stamp(None), None))


FORMATS = {
    "imagezmq": Format(2, _imagezmq),
    "send_array": Format(2, _send_array),
    "msgpack-numpy": Format(1, _msgpack_numpy),
    "image": Format(1, decoded_image),
    "raw": Format(1, _raw),
}
