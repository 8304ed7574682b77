"""The one check of frames against a spec, behind `push`, ZeroMQ and the lane."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from ringbatch.errors import FrameError, quoted
from ringbatch.frames.arrays import Array, as_array
from ringbatch.frames.chunk import Chunk, Label, Transform
from ringbatch.frames.labels import pack_meta
from ringbatch.frames.spec import Field, Spec, notation


class Offer(NamedTuple):
    """What came for one field. With `lengths`, the array holds several ragged frames, packed or padded."""

    dtype: str
    array: Array
    lengths: list[int] | None = None


class FrameCheck:
    """Turns what a sender offers into checked chunks, or says why not."""

    # Whether a frame's arrays may differ from the spec, so that each travels with its own dtype and shape.
    takes_other_shapes = False

    def __init__(self, stream: str, spec: Spec, transform: Transform | None = None) -> None:
        self.spec, self.transform = spec, transform
        # For each field, the most that a frame takes on its way to the ring.
        self.sent_bytes = [field.max_bytes for field in spec.fields]
        self._who = f"stream {quoted(stream)}" if stream else "the ring"
        self._takes = str(spec)
        self._fixed = (None,) * len(spec.fields)
        # Most streams have one field of one size, and most frames fit it exactly.
        self.usual_field = spec.fields[0] if self._fixed == (None,) and not spec.ragged else None

    def frame(self, frame: Any, label: Label) -> Chunk:
        usual = self.usual_field
        if usual and type(frame) is np.ndarray and frame.shape == usual.shape and frame.dtype is usual.numpy_dtype:
            return Chunk(1, [frame[None]], self._fixed, label)
        chunk = self.admit(self._offers(frame, label), label)
        if chunk.count != 1:
            hint = " If that is one image, check the stream's convert.color." * self.takes_other_shapes
            raise self.refusal(label.source, f"{chunk.count} frames at once. Use extend for a chunk.{hint}")
        return chunk

    def chunks(self, frames: Any, label: Label, metas: Sequence[bytes | None] | None = None) -> list[Chunk]:
        """A stacked chunk stays whole. Listed frames become a chunk each, as joining them would cost a copy.

        So do frames that have a `meta` each.
        """
        if metas is not None:
            return self._with_metas(self.chunks(frames, label), metas, label.source)
        listed = self._listed(frames, label)
        if listed is None:
            return [self.admit(self._offers(frames, label), label, stacked=True)]
        self._check_stamps(len(listed), label)
        return [self.frame(frame, label.part(index, index + 1)) for index, frame in enumerate(listed)]

    def admit(self, offers: Sequence[Offer], label: Label, stacked: bool = False) -> Chunk:
        """`offers` are in the order of the spec's fields."""
        count = -1
        arrays, bounds = [], []
        for field, offer in zip(self.spec.fields, offers, strict=True):
            frames, array, rows = self._rows(field, offer, label, stacked)
            if count not in (-1, frames):
                first = self.spec.names[0]
                raise self.refusal(label.source, f"{count} frames of {first} with {frames} of {field.name}.")
            count = frames
            arrays.append(array)
            bounds.append(rows)
        self._check_stamps(count, label)
        if not self.spec.ragged:
            return Chunk(count, arrays, self._fixed, label, self.transform)
        self._check_shared_axes(bounds, label)
        return Chunk(count, arrays, tuple(bounds), label, self.transform)

    def usual(self, dtype: object, shape: object, payload: Any, label: Label) -> Chunk | None:
        """A short cut for a message of exactly one frame. None says only that it needs the full check."""
        field = self.usual_field
        if field and dtype == field.dtype and shape == [*field.shape] and len(payload) == field.max_bytes:
            return Chunk(1, [np.ndarray((1, *field.shape), field.carrier, payload)], self._fixed, label)
        return None

    def dtype_of(self, index: int, array: Array) -> str:
        """Of a checked chunk's array, which can't tell int16 from bfloat16 itself."""
        return self.spec.fields[index].dtype

    def usual_dtype(self, index: int) -> str:
        """What senders most likely have."""
        return self.spec.fields[index].dtype

    def takes_any_shape(self, index: int) -> bool:
        return False

    def is_stack(self, index: int, shape: Sequence[int]) -> bool:
        """Whether an array of this shape would be several frames of a field."""
        return len(shape) > len(self.spec.fields[index].shape)

    def check_names(self, names: Sequence[object], source: str) -> None:
        if len(names) != len(self.spec.names) or any(name not in names for name in self.spec.names):
            raise self.refusal(source, f"the fields {quoted(list(names))}.")

    def refusal(self, source: str, what_came: str) -> FrameError:
        sender = f"source {quoted(source)} sent" if source else "was sent"
        return FrameError(f"{self._who} takes {self._takes}, but {sender} {what_came}")

    def _offers(self, frame: Any, label: Label) -> list[Offer]:
        fields = self.spec.fields
        if type(frame) is not np.ndarray and isinstance(frame, Mapping):
            self.check_names(list(frame), label.source)
            values = [frame[field.name] for field in fields]
        elif len(fields) == 1:
            values = [frame]
        else:
            raise self.refusal(label.source, f"one {type(frame).__name__}. Send a dict of its fields.")
        try:
            return [self._offer(field, value) for field, value in zip(fields, values, strict=True)]
        except FrameError as error:
            raise self.refusal(label.source, str(error)) from None

    def _offer(self, field: Field, value: Any) -> Offer:
        return Offer(*as_array(value, field))

    def _with_metas(self, chunks: list[Chunk], metas: Sequence[bytes | None], source: str) -> list[Chunk]:
        if (count := sum(chunk.count for chunk in chunks)) != len(metas):
            raise self.refusal(source, f"{count} frames with a list of {len(metas)} for meta. Give one for each frame.")
        frames = [chunk.part(at, at + 1) for chunk in chunks for at in range(chunk.count)]
        for frame, meta in zip(frames, metas, strict=True):
            frame.label.meta = meta
        return frames

    def _listed(self, frames: Any, label: Label) -> Sequence[Any] | None:
        if isinstance(frames, list | tuple):
            return frames
        if not isinstance(frames, Mapping) or not any(isinstance(value, list | tuple) for value in frames.values()):
            return None
        try:
            return [dict(zip(frames, values, strict=True)) for values in zip(*frames.values(), strict=True)]
        except (TypeError, ValueError):
            raise self.refusal(label.source, "fields with differing numbers of frames.") from None

    def _rows(self, field: Field, offer: Offer, label: Label, stacked: bool) -> tuple[int, Array, list[int] | None]:
        dtype, array, lengths = offer
        shape = array.shape
        extra = len(shape) - len(field.shape)
        if dtype != field.dtype or extra not in (0, 1) or shape[extra + field.ragged :] != field.row_shape:
            raise self._misfit(field, offer, label, _hint(field, dtype, tuple(shape)))
        if stacked and not extra:
            raise self._misfit(field, offer, label, " A chunk has one more leading axis; use push for one frame.")
        if not field.ragged:
            return (shape[0], array, None) if extra else (1, array[None], None)
        if lengths is None:
            lengths = [shape[1]] * shape[0] if extra else [shape[0]]
            array = array.reshape(sum(lengths), *field.row_shape)
        elif extra and len(lengths) == shape[0] and all(0 <= length <= shape[1] for length in lengths):
            array = array[np.arange(shape[1]) < np.array(lengths, np.int64)[:, None]]
        elif extra or sum(lengths) != shape[0] or min(lengths, default=0) < 0:
            raise self._misfit(field, offer, label, f" That doesn't agree with its lengths, {quoted(lengths)}.")
        if max(lengths, default=0) > field.shape[0]:
            raise self._misfit(field, offer, label, f" A length of {max(lengths)} is over the bound; nothing is cut.")
        return len(lengths), array, [0, *accumulate(lengths)]

    def _misfit(self, field: Field, offer: Offer, label: Label, hint: str) -> FrameError:
        prefix = f"{field.name}=" if field.name else ""
        return self.refusal(label.source, f"{prefix}{notation(offer.dtype, offer.array.shape)}.{hint}")

    def _check_stamps(self, count: int, label: Label) -> None:
        if isinstance(label.stamps, bytes) and len(label.stamps) != 8 * count:
            raise self.refusal(label.source, f"{count} frames with {len(label.stamps) // 8} stamps.")

    def _check_shared_axes(self, bounds: list[list[int] | None], label: Label) -> None:
        seen: dict[str, tuple[str, list[int]]] = {}
        for field, rows in zip(self.spec.fields, bounds, strict=True):
            if field.axis and rows:
                other, expected = seen.setdefault(field.axis, (field.name, rows))
                if rows != expected:
                    at = next(index for index, row in enumerate(rows) if row != expected[index])
                    raise self.refusal(
                        label.source,
                        f"a frame with {expected[at] - rows[at - 1]} {other} and {rows[at] - rows[at - 1]} "
                        f"{field.name}. They must agree on {field.axis}.",
                    )


def packed_metas(meta: object) -> list[bytes | None] | None:
    """For `FrameCheck.chunks`. None unless the `meta` of an `extend` is a list."""
    return [pack_meta(one) for one in meta] if isinstance(meta, list | tuple) else None


def _hint(field: Field, dtype: str, shape: tuple[int, ...]) -> str:
    if len(field.shape) == 3 and shape[-3:] != field.shape:
        if shape[-1:] == field.shape[:1] and len(shape) >= 3 and field.shape[0] in (1, 3):
            return (
                ' That looks like HWC: send frame.transpose(2, 0, 1), or give the stream convert = { layout = "hwc" }.'
            )
        if shape[-3:] == (field.shape[2], *field.shape[:2]):
            return " That looks like CHW: send frame.transpose(1, 2, 0)."
    return f" Convert it to {field.dtype} first." if dtype != field.dtype else ""
