"""The messages of publishers that know nothing of ringbatch. Each decoder gives an array and who sent it."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgpack
import numpy as np
from numpy.typing import NDArray

from ringbatch.errors import FrameError, quoted
from ringbatch.frames.spec import MAX_AXES, Field
from ringbatch.protocol.header import MAX_HEADER_BYTES, is_counts, view
from ringbatch.transform.images import decode_image

_PICKLE_STARTS = {bytes([0x80, protocol]) for protocol in range(2, 6)}
_PICKLE = (
    "a pickle came. Reading one can run any code, so ringbatch never does. "
    'Send a JSON header {"dtype": ..., "shape": ...} and then the bytes, with format = "send_array".'
)


class Decoded(NamedTuple):
    array: NDArray[Any]
    source: object = None
    from_image: bool = False  # If so it is RGB or grey, whatever the publisher's camera gave.


class Format(NamedTuple):
    parts: int
    decode: Callable[[Sequence[memoryview], Field | None], Decoded]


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


def _send_array(parts: Sequence[memoryview], _: Field | None) -> Decoded:
    header = _json(parts[0])
    return Decoded(_array(header.get("dtype"), header.get("shape"), parts[1]))


def _imagezmq(parts: Sequence[memoryview], _: Field | None) -> Decoded:
    header = _json(parts[0])
    source = header.get("msg")
    if "shape" in header:
        return Decoded(_array(header.get("dtype"), header["shape"], parts[1]), source)
    return _image(parts[1:], None, f"the JPEG from {quoted(source)}")._replace(source=source)


def _msgpack_numpy(parts: Sequence[memoryview], _: Field | None) -> Decoded:
    """Read here, since the package itself unpickles arrays of objects."""
    try:
        packed = msgpack.unpackb(parts[0], raw=True)
    except (ValueError, TypeError):
        packed = None
    if isinstance(packed, dict) and packed.get(b"kind") == b"O":
        raise FrameError(_PICKLE)
    if not isinstance(packed, dict) or not all(isinstance(packed.get(key), bytes) for key in (b"data", b"type")):
        raise FrameError(f"one array packed by msgpack-numpy was expected, but {quoted(bytes(parts[0][:60]))} came.")
    return Decoded(_array(packed[b"type"].decode("latin-1"), packed.get(b"shape", []), packed[b"data"]))


def _image(parts: Sequence[memoryview], _: Field | None, name: str = "the image") -> Decoded:
    return Decoded(decode_image(bytes(parts[0]), name, ("JPEG", "PNG")), from_image=True)


def _raw(parts: Sequence[memoryview], field: Field | None) -> Decoded:
    assert field
    shape = [len(parts[0]) // field.row_bytes, *field.row_shape] if field.ragged else list(field.shape)
    return Decoded(_array(field.dtype, shape, parts[0]))


FORMATS = {
    "imagezmq": Format(2, _imagezmq),
    "send_array": Format(2, _send_array),
    "msgpack-numpy": Format(1, _msgpack_numpy),
    "image": Format(1, _image),
    "raw": Format(1, _raw),
}
