"""The arguments of `Producer.loan`, as a shape and a dtype for each field."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ringbatch.errors import ConfigError, checks, quoted
from ringbatch.frames.check import FrameCheck, Offer
from ringbatch.frames.chunk import Label
from ringbatch.frames.spec import CARRIERS

# A ragged field's length, or an image's shape.
Size: TypeAlias = int | Sequence[int]


class Request(NamedTuple):
    length: Any
    shape: Any
    dtype: Any

    def forms(self, check: FrameCheck, label: Label) -> list[tuple[tuple[int, ...], np.dtype[Any]]]:
        """Of each field's rows. It refuses what `push` would, before any memory is lent."""
        for given in self.shape, self.dtype:
            if isinstance(given, Mapping) and not set(given) <= set(check.spec.names):
                raise ConfigError(f"loan was given the fields {quoted(list(given))}, but the stream has {check.spec}.")
        fields = check.spec.fields
        blanks = [self._blank(check, index) for index in range(len(fields))]
        for index, blank in enumerate(blanks):
            if check.is_stack(index, blank.array.shape):
                raise check.refusal(label.source, f"the shape {blank.array.shape}. A loan is of one frame.")
        check.admit(blanks, label)
        return [
            (array.shape if field.ragged else (1, *array.shape), array.dtype)
            for field, (_, array, _) in zip(fields, blanks, strict=True)
        ]

    def _blank(self, check: FrameCheck, index: int) -> Offer:
        """A frame that takes no memory."""
        field, is_image = check.spec.fields[index], check.takes_any_shape(index)
        shape: Any
        length, shape, dtype = (given.get(field.name) if isinstance(given, Mapping) else given for given in self)
        if len(check.spec.fields) > 1 and not is_image:  # A shape or dtype that names no field is for the images.
            length = None if isinstance(self.length, tuple | list) else length
            shape = shape if isinstance(self.shape, Mapping) else None
            dtype = dtype if isinstance(self.dtype, Mapping) else None
        if shape is None and isinstance(length, tuple | list):
            shape = length
        if shape is None:
            if is_image:
                example = f'{{"{field.name}": (480, 640, 3)}}' if len(check.spec.fields) > 1 else "(480, 640, 3)"
                raise ConfigError(f"a stream that converts lends an image of a given shape: loan(shape={example}).")
            rows = [checks.whole("length", length, 0, field.shape[0])] if field.ragged else []
            shape = (*rows, *field.row_shape)
        name = check.usual_dtype(index) if dtype is None else _dtype_name(dtype)
        if name == "bfloat16":
            raise ConfigError("NumPy has no bfloat16 array to lend. Use push.")
        try:
            return Offer(name, np.broadcast_to(CARRIERS[name].type(), shape))
        except (TypeError, ValueError, OverflowError):
            raise ConfigError(f"shape must be sizes such as (480, 640, 3), not {quoted(shape)}.") from None


def _dtype_name(dtype: Any) -> str:
    """It takes NumPy's dtypes, torch's and their names."""
    if (name := str(dtype).removeprefix("torch.")) not in CARRIERS:
        try:
            name = np.dtype(dtype).name
        except (TypeError, ValueError, SyntaxError):
            name = ""
    if name not in CARRIERS:
        raise ConfigError(f'dtype must be one such as "uint8" or np.uint16, not {quoted(dtype)}.')
    return name
