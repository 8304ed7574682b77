"""Frames as ZeroMQ messages: `[stream name][msgpack header][payload]...`. See docs/protocol.md."""

import math
from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np
from msgspec import Raw
from numpy.typing import NDArray

from ringbatch.errors import FrameError, quoted
from ringbatch.frames import labels, unpacking
from ringbatch.frames.check import FrameCheck, Offer
from ringbatch.frames.chunk import Chunk, Label, lengths_of
from ringbatch.frames.packet import Encoded, encoding_named
from ringbatch.frames.spec import CARRIERS, MAX_AXES, notation
from ringbatch.transform.packets import check_takes_packets

# Room for a stamp and a length for each frame of a long chunk.
MAX_HEADER_BYTES = 2 << 20
MAX_RAGGED_FRAMES = 100_000
# The sender's socket waits while they are written.
MAX_FRAMES = 1_000_000


def unpack(packed: bytes) -> dict[Any, Any]:
    if len(packed) > MAX_HEADER_BYTES:
        raise FrameError(f"a header can be up to {MAX_HEADER_BYTES} bytes, but one of {len(packed)} came.")
    try:
        header = unpacking.unpack(packed)
    except ValueError:
        header = None
    if type(header) is not dict:
        raise FrameError(f"the header must be one msgpack map with shape and dtype, but {quoted(packed[:60])} came.")
    if header.get("v", 1) != 1:
        raise FrameError(f"this daemon reads headers with v 1, but v {quoted(header['v'])} came.")
    return header


def decode(check: FrameCheck, header: dict[Any, Any], payloads: Sequence[Any]) -> Chunk:
    """The chunk's arrays view the payloads."""
    stamps = header.get("stamps")
    label = Label(
        labels.source(header.get("source", "")),
        labels.seq(header.get("seq")),
        labels.stamp(header.get("stamp")) if stamps is None else labels.stamps(stamps),
        labels.pack_meta(header.get("meta")),
        header.get("redelivered") is True,
        labels.pack_meta(header.get("info"), "info"),
    )
    fields = header.get("fields")
    if fields is None:
        single = stamps is None and len(payloads) == 1
        if "encoding" in header and "shape" not in header:
            return _packet(check, header, payloads, label, single)
        if single and (chunk := check.usual(header.get("dtype"), header.get("shape"), payloads[0], label)):
            return chunk
        if len(check.spec.fields) > 1:
            raise check.refusal(label.source, 'a header without "fields".')
        fields = [header]
    elif type(fields) is not list or any(type(field) is not dict for field in fields):
        raise check.refusal(label.source, f'"fields" {quoted(fields)}, not a list of maps.')
    if len(payloads) != len(fields):
        raise check.refusal(label.source, f"{len(payloads)} payloads after a header that describes {len(fields)}.")
    if fields and fields[0] is header:
        return check.admit([_offer(check, 0, label, header, header.get("lengths"), payloads[0])], label)
    names = [field.get("name") for field in fields]
    check.check_names(names, label.source)
    offers = [
        _offer(check, index, label, fields[at], fields[at].get("lengths", header.get("lengths")), payloads[at])
        for index, at in enumerate(map(names.index, check.spec.names))
    ]
    return check.admit(offers, label)


def session(header: dict[Any, Any]) -> str | None:
    return labels.session(header.get("session"))


def encode(check: FrameCheck, chunk: Chunk, with_info: bool) -> dict[str, Any]:
    label, spec = chunk.label, check.spec
    stamps, meta = label.stamps, label.meta
    header: dict[str, Any] = {"source": label.source, "seq": label.seq}
    if label.redelivered:
        header["redelivered"] = True
    if with_info:
        header["info"] = Raw(label.info) if label.info else {}
    if isinstance(stamps, int):
        header["stamp"] = stamps
    else:
        header["stamps"] = np.frombuffer(stamps, "<i8").tolist()
    if meta:
        header["meta"] = Raw(meta)
    if type(chunk) is Encoded:
        return header | {"encoding": chunk.encoding, "shown": chunk.shown, "frame_seq": chunk.frame_seq}
    fields: list[dict[str, Any]] = []
    for index, (field, array, rows) in enumerate(zip(spec.fields, chunk.arrays, chunk.bounds, strict=True)):
        shape = array.shape[chunk.count == 1 and not rows :]
        fields.append({"name": field.name, "shape": shape, "dtype": check.dtype_of(index, array)})
        if rows:
            fields[-1]["lengths"] = lengths_of(rows)
    return header | ({"fields": fields} if len(fields) > 1 else fields[0])


def _packet(check: FrameCheck, header: dict[Any, Any], payloads: Sequence[Any], label: Label, single: bool) -> Encoded:
    encoding, frame_seq = encoding_named(header["encoding"]), labels.seq(header.get("frame_seq"))
    if not single:
        raise check.refusal(label.source, 'an "encoding" with "stamps", or without exactly one payload.')
    check_takes_packets(check, label.source, encoding, len(payloads[0]))
    data, shown = bytes(payloads[0]), header.get("shown") is not False
    return Encoded(1, [], (), label, encoding=encoding, data=data, shown=shown, frame_seq=frame_seq)


def _offer(check: FrameCheck, at: int, label: Label, field: dict[Any, Any], lengths: Any, payload: Any) -> Offer:
    shape, dtype = field.get("shape"), field.get("dtype")
    if not is_counts(shape, MAX_AXES + 1):
        raise check.refusal(label.source, f"the shape {quoted(shape)}, not a list of sizes.")
    if type(dtype) is not str or dtype not in CARRIERS:
        raise check.refusal(label.source, f'the dtype {quoted(dtype)}, not a NumPy name such as "uint8".')
    if lengths is not None and not is_counts(lengths, MAX_RAGGED_FRAMES):
        raise check.refusal(
            label.source, f"the lengths {quoted(lengths)}, not a list of up to {MAX_RAGGED_FRAMES} sizes."
        )
    try:
        array = view(payload, dtype, CARRIERS[dtype], shape)
    except FrameError as error:
        raise check.refusal(label.source, str(error)) from None
    check_count(check, at, shape, label.source)
    return Offer(dtype, array, lengths)


def check_count(check: FrameCheck, at: int, shape: Sequence[int], source: str) -> None:
    """Each frame of a chunk costs time and memory, even if it has no bytes."""
    limit = MAX_RAGGED_FRAMES if check.spec.ragged else MAX_FRAMES
    if check.is_stack(at, shape) and shape[0] > limit:
        raise check.refusal(source, f"a chunk of {shape[0]} frames, over the limit of {limit}.")


def view(payload: Any, name: str, dtype: np.dtype[Any], shape: list[int]) -> NDArray[Any]:
    nbytes = math.prod(shape) * dtype.itemsize
    if len(payload) != nbytes:
        raise FrameError(f"{len(payload)} bytes as {notation(name, shape)}, which is {nbytes} bytes.")
    if math.prod(filter(None, shape)) >> 48:  # With no bytes to bound it, the other axes could be of any length.
        raise FrameError(f"an empty {notation(name, shape)}, over the limit of any array.")
    return np.ndarray(shape, dtype, payload)


def is_counts(value: Any, longest: int) -> TypeGuard[list[int]]:
    return (
        type(value) is list
        and len(value) <= longest
        and all(type(item) is int and 0 <= item < 1 << 64 for item in value)
    )
