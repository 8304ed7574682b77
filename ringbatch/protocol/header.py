"""Frames as ZeroMQ messages: `[stream name][msgpack header][payload]...`. See docs/protocol.md."""

import math
from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from ringbatch.errors import FrameError, quoted
from ringbatch.frames import labels, unpacking
from ringbatch.frames.check import FrameCheck, Offer
from ringbatch.frames.chunk import Chunk, Label, lengths_of
from ringbatch.frames.spec import CARRIERS, MAX_AXES, Spec, notation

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


def decode(gate: FrameCheck, header: dict[Any, Any], payloads: Sequence[Any]) -> Chunk:
    """The chunk's arrays view the payloads."""
    stamps = header.get("stamps")
    label = Label(
        labels.source(header.get("source", "")),
        labels.seq(header.get("seq")),
        labels.stamp(header.get("stamp")) if stamps is None else labels.stamps(stamps),
        labels.pack_meta(header.get("meta")),
        header.get("redelivered") is True,
        labels.session(header.get("session")),
    )
    fields = header.get("fields")
    if fields is None:
        single = stamps is None and len(payloads) == 1
        if single and (chunk := gate.usual(header.get("dtype"), header.get("shape"), payloads[0], label)):
            return chunk
        if len(gate.spec.fields) > 1:
            raise gate.refusal(label.source, 'a header without "fields".')
        fields = [header]
    elif type(fields) is not list or any(type(field) is not dict for field in fields):
        raise gate.refusal(label.source, f'"fields" {quoted(fields)}, not a list of maps.')
    if len(payloads) != len(fields):
        raise gate.refusal(label.source, f"{len(payloads)} payloads after a header that describes {len(fields)}.")
    if fields and fields[0] is header:
        return gate.admit([_offer(gate, 0, label, header, header.get("lengths"), payloads[0])], label)
    names = [field.get("name") for field in fields]
    gate.check_names(names, label.source)
    offers = [
        _offer(gate, index, label, fields[at], fields[at].get("lengths", header.get("lengths")), payloads[at])
        for index, at in enumerate(map(names.index, gate.spec.names))
    ]
    return gate.admit(offers, label)


def encode(spec: Spec, chunk: Chunk) -> dict[str, Any]:
    source, seq, stamps, meta, redelivered, _ = chunk.label
    header: dict[str, Any] = {"source": source, "seq": seq}
    if redelivered:
        header["redelivered"] = True
    if isinstance(stamps, int):
        header["stamp"] = stamps
    else:
        header["stamps"] = np.frombuffer(stamps, "<i8").tolist()
    if meta:
        header["meta"] = labels.unpack_meta(meta)
    fields: list[dict[str, Any]] = []
    for field, array, rows in zip(spec.fields, chunk.arrays, chunk.bounds, strict=True):
        shape = array.shape[chunk.count == 1 and not rows :]
        fields.append({"name": field.name, "shape": shape, "dtype": array.dtype.name if spec.convert else field.dtype})
        if rows:
            fields[-1]["lengths"] = lengths_of(rows)
    return header | ({"fields": fields} if len(fields) > 1 else fields[0])


def _offer(gate: FrameCheck, at: int, label: Label, field: dict[Any, Any], lengths: Any, payload: Any) -> Offer:
    shape, dtype = field.get("shape"), field.get("dtype")
    if not is_counts(shape, MAX_AXES + 1):
        raise gate.refusal(label.source, f"the shape {quoted(shape)}, not a list of sizes.")
    if type(dtype) is not str or dtype not in CARRIERS:
        raise gate.refusal(label.source, f'the dtype {quoted(dtype)}, not a NumPy name such as "uint8".')
    if lengths is not None and not is_counts(lengths, MAX_RAGGED_FRAMES):
        raise gate.refusal(
            label.source, f"the lengths {quoted(lengths)}, not a list of up to {MAX_RAGGED_FRAMES} sizes."
        )
    try:
        array = view(payload, dtype, CARRIERS[dtype], shape)
    except FrameError as error:
        raise gate.refusal(label.source, str(error)) from None
    wanted = gate.spec.convert.rank if gate.spec.convert else len(gate.spec.fields[at].shape)
    limit = MAX_RAGGED_FRAMES if gate.spec.ragged else MAX_FRAMES
    if len(shape) > wanted and shape[0] > limit:
        raise gate.refusal(label.source, f"a chunk of {shape[0]} frames, over the limit of {limit}.")
    return Offer(dtype, array, lengths)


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
