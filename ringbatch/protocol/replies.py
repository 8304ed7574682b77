"""A reply's way from a model, through its daemon, to the producer of a frame. The daemon doesn't look inside."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct

from ringbatch.errors import FrameError, quoted
from ringbatch.frames.spec import CARRIERS

MAX_REPLY_BYTES = 2 << 20
# What may wait for one producer's `receive`. With the cost that each reply adds, that is at most 4,096 of them.
WINDOW_BYTES, _OVERHEAD = 8 << 20, 2048


class Reply(NamedTuple):
    """A NumPy array or a dict of them, and the seq and stamp of the frame that it answers."""

    value: Any
    seq: int
    stamp: int


class Answer(Struct, array_like=True, tag="answer", gc=False):
    origin: int
    seq: int
    stamp: int
    packed: bytes

    @property
    def cost(self) -> int:
        return len(self.packed) + _OVERHEAD


class Answers(Struct, array_like=True, gc=False):
    """From a model's process."""

    stream: str
    answers: list[Answer]


class _Array(Struct, array_like=True, gc=False):
    dtype: str
    shape: list[int]
    data: bytes


_decode = msgspec.msgpack.Decoder(_Array | dict[str, _Array]).decode


def pack(value: Any) -> bytes:
    arrays = {name: _array(its) for name, its in value.items()} if isinstance(value, Mapping) else _array(value)
    if isinstance(arrays, dict) and not all(isinstance(name, str) for name in arrays):
        raise FrameError(f"a reply's keys must be text, not {quoted([*arrays])}.")
    if len(packed := msgspec.msgpack.encode(arrays)) > MAX_REPLY_BYTES:
        raise FrameError(f"a reply can have {MAX_REPLY_BYTES:,} bytes, not {len(packed):,}. Send more as a stream.")
    return packed


def unpack(answer: Answer) -> Reply:
    try:
        arrays = _decode(answer.packed)
        value = {name: _owned(its) for name, its in arrays.items()} if isinstance(arrays, dict) else _owned(arrays)
    except (KeyError, ValueError, msgspec.DecodeError) as error:
        raise FrameError(f"the reply to frame {answer.seq} is damaged: {quoted(error)}.") from None
    return Reply(value, answer.seq, answer.stamp)


def _array(value: Any) -> _Array:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        array = np.empty(0, object)
    if array.dtype.kind not in "biufc" or array.dtype.name not in CARRIERS:
        raise FrameError(f"a reply is numbers: a tensor, an array or a dict of them, not {quoted(value)}.")
    return _Array(array.dtype.name, list(array.shape), array.astype(CARRIERS[array.dtype.name], copy=False).tobytes())


def _owned(array: _Array) -> Any:
    return np.frombuffer(array.data, CARRIERS[array.dtype], math.prod(array.shape)).reshape(array.shape).copy()
