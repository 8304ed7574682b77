"""A stream's `convert` setting as a step before its ring, and the spec that tells senders of it."""

from dataclasses import dataclass
from typing import Any

import msgpack

from ringbatch.errors import ConfigError
from ringbatch.frames.arrays import Array
from ringbatch.frames.chunk import Chunk
from ringbatch.frames.labels import unpack_meta
from ringbatch.frames.spec import Spec
from ringbatch.transform.recipe import Recipe


@dataclass(frozen=True)
class ConvertingSpec(Spec):
    """What `connect` returns for a stream that converts, so that readers of files send it whole images."""

    convert: Recipe


def converting(spec: Spec, table: object) -> Spec:
    """The same frames, made from images as a `convert` table says, if there is one."""
    if table is None:
        return spec
    shape, dtype = spec.fields[0].shape, spec.fields[0].dtype
    real = dtype != "bool" and not dtype.startswith("complex")
    if len(spec.fields) > 1 or spec.ragged or len(shape) != 3 or shape[0] not in (1, 3) or not real:
        raise ConfigError(f"convert makes one field of numbers, [3,H,W] or [1,H,W], but the spec is {spec}.")
    try:
        return ConvertingSpec(spec.fields, Recipe.checked(table, shape[0]))
    except ConfigError as error:
        raise ConfigError(f"convert: {error}") from None


def recipe_of(spec: Spec) -> Recipe | None:
    return spec.convert if isinstance(spec, ConvertingSpec) else None


def table_of(spec: Spec) -> dict[str, Any] | None:
    """What `converting` takes."""
    return spec.convert.table() if isinstance(spec, ConvertingSpec) else None


class Conversion:
    def __init__(self, spec: ConvertingSpec) -> None:
        from ringbatch.transform.converter import Converter  # Which a producer has no use for.

        self._recipe, self._size = spec.convert, spec.fields[0].shape[1:]
        self._converter = Converter(spec.convert, spec.fields[0])

    def plan(self, frame: Chunk) -> Chunk:
        """With the scale and offset of its resizing in `meta`."""
        if self._recipe.resize == "none":
            return frame
        size, label = self._recipe.size_of(tuple(frame.arrays[0].shape[1:])), frame.label.part(0, 1)
        assert size
        resize = self._recipe.geometry(size, self._size).describe()
        label.meta = msgpack.packb(unpack_meta(label.meta) | {"resize": resize})
        return Chunk(1, frame.arrays, frame.bounds, label, self)

    def fill(self, frame: Chunk, slots: list[Array]) -> None:
        self._converter.convert(frame.arrays[0][0], slots[0][0])
