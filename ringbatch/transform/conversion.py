"""A stream's `convert` setting as a step before its ring, and the spec that tells senders of it."""

import functools
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import msgpack

from ringbatch.errors import ConfigError, quoted
from ringbatch.frames.arrays import Array
from ringbatch.frames.chunk import Chunk, GpuWork
from ringbatch.frames.copying import copy_past_cache
from ringbatch.frames.labels import unpack_meta
from ringbatch.frames.spec import Field, Spec
from ringbatch.transform import originals, view
from ringbatch.transform.converter import Converter
from ringbatch.transform.image import Image
from ringbatch.transform.placement import Placement, with_placements
from ringbatch.transform.recipe import INPUT_KEYS, Recipe

log = logging.getLogger("ringbatch")


@dataclass(frozen=True)
class ConvertingSpec(Spec):
    """What `connect` returns for a stream that converts, so that readers of files send it whole images."""

    recipes: tuple[Recipe | None, ...]  # None for a field that passes through.


def converting(spec: Spec, table: object) -> Spec:
    """The same frames, made from images as a `convert` table says, if there is one."""
    if table is None:
        return spec
    tables = _by_field(spec, table)
    return ConvertingSpec(
        spec.fields,
        tuple(_recipe(field, tables[field.name]) if field.name in tables else None for field in spec.fields),
    )


def recipe_of(spec: Spec, index: int = 0) -> Recipe | None:
    return spec.recipes[index] if isinstance(spec, ConvertingSpec) else None


def table_of(spec: Spec, whole: bool = False) -> dict[str, Any] | None:
    """What `converting` takes."""
    if not isinstance(spec, ConvertingSpec):
        return None
    tables = {name: recipe.table(whole) for name, recipe in zip(spec.names, spec.recipes, strict=True) if recipe}
    return tables if len(spec.fields) > 1 else tables[spec.names[0]]


def for_senders(spec: Spec, table: Any) -> Spec:
    """As `converting`. Of a table from a later release, only the parts that a sender applies need be understood."""
    try:
        return converting(spec, table)
    except ConfigError:
        return converting(spec, input_of(spec, table))


def input_of(spec: Spec, table: Any) -> dict[str, Any] | None:
    """The part of a table that decides which arrays the stream takes."""
    if table is None:
        return None
    return {
        name: {key: own[key] for key in INPUT_KEYS if key in own}
        | (
            {key: own[key] for key in view.KEYS if key in own}
            if own.get("resize", "none") == "none"
            else {"resize": "stretch"}
        )
        for name, own in _by_field(spec, table).items()
    }


def with_defaults(spec: Spec, table: Any, defaults: dict[str, Any]) -> dict[str, Any] | None:
    return None if table is None else {name: defaults | dict(own) for name, own in _by_field(spec, table).items()}


def takes_images_of(spec: Spec, earlier: Spec) -> bool:
    pairs = ((recipe_of(spec, index), recipe_of(earlier, index)) for index in range(len(spec.fields)))
    return all(new.takes_images_of(old) if new and old else new is old for new, old in pairs)


@functools.lru_cache(64)
def carried_over(earlier: ConvertingSpec, spec: Spec) -> "Conversion":
    """For images that were let in before a reload. They are read as they were sent, and converted as `spec` says.

    If it can't take them, they become the frames that they would have been.
    """
    recipes = [old and replace(old, originals=False) for old in earlier.recipes]
    if isinstance(spec, ConvertingSpec) and takes_images_of(spec, earlier):
        pairs = zip(spec.recipes, earlier.recipes, strict=True)
        recipes = [new and replace(new, **{key: getattr(old, key) for key in INPUT_KEYS}) for new, old in pairs]
    return Conversion(ConvertingSpec(spec.fields, tuple(recipes)))


def warn_of_missing_scale(spec: Spec, table: Any) -> None:
    """A table that has `scale`, even 1, is taken at its word."""
    for name, own in _by_field(spec, table).items() if table else ():
        if "scale" not in own and (recipe := recipe_of(spec, spec.names.index(name))) and recipe.lacks_scale:
            log.warning(
                "the mean and std for %s suit pixels from 0 to 1, but without scale they run to 255. "
                "Add convert.scale = 0.00392157, or scale = 1 if the images are floats from 0 to 1.",
                spec,
            )


def stored_spec(spec: Spec) -> Spec:
    """The fields that a stream's ring has. Any beyond those of `spec` are hidden from users."""
    return originals.with_room_for_originals(spec, spec.recipes) if isinstance(spec, ConvertingSpec) else spec


def warm_up(spec: Spec, device: str) -> None:
    """Compiles a GPU's kernel as the stream opens, so that its first frame doesn't wait for that."""
    if isinstance(spec, ConvertingSpec) and device.startswith("cuda"):
        import torch

        from ringbatch.transform import cuda_kernel

        cuda_kernel.kernel_for(torch.device(device))


class Conversion:
    """For a field with a recipe, a chunk has an array of one image, or a list of one `Image`."""

    def __init__(self, spec: ConvertingSpec) -> None:
        self.spec, self._fields = spec, spec.fields
        self._recipes = {index: recipe for index, recipe in enumerate(spec.recipes) if recipe}
        self._converters = {index: Converter(recipe, spec.fields[index]) for index, recipe in self._recipes.items()}
        self._only_resizes = all(recipe.view == view.WHOLE for recipe in self._recipes.values())
        self._kept = [index for index, recipe in self._recipes.items() if recipe.originals]

    def plan(self, frame: Chunk, reduction: int = 1) -> Chunk:
        """With an `Image` for each array of one, and in `meta` where its pixels go.

        `meta` speaks of a picture at its full size, even if its decoder has shrunk it by `reduction`.
        """
        images = {index: Image.of(frame.arrays[index][0], recipe) for index, recipe in self._recipes.items()}
        label, bounds = frame.label.part(0, 1), frame.bounds
        if aspect := view.view_in(label.meta).aspect:  # A sender that decodes a video says its pixels' shape.
            images = {at: it.with_view(it.view.with_aspect(it.view.aspect or aspect)) for at, it in images.items()}
        own = [self._placement(index, images.get(index), reduction) for index in range(len(self._fields))]
        if any(own) or self._kept or b"ringbatch." in (label.meta or b""):
            is_plain = self._only_resizes and all(image.view == view.WHOLE for image in images.values())
            meta = with_placements(unpack_meta(label.meta), self.spec.names, own, is_plain)
            if self._kept:
                meta[originals.META_KEY] = [images[index].describe() for index in self._kept]
                bounds = (*bounds, [0, sum(originals.room_for(images[index].nbytes) for index in self._kept)])
            label.meta = msgpack.packb(meta)
        arrays = [[images[index]] if index in images else array for index, array in enumerate(frame.arrays)]
        return Chunk(1, arrays, bounds, label, self)

    def fill(self, frame: Chunk, slots: list[Array], gpu: GpuWork | None = None) -> None:
        start, copy = 0, gpu.copy if gpu else copy_past_cache
        for index, rows in enumerate(frame.arrays):
            if index not in self._converters:
                copy(slots[index], rows)
                continue
            image = rows[0]
            if index in self._kept:
                place, start = slots[-1][start:], start + originals.room_for(image.nbytes)
                image.write_to(place, copy)
                if gpu:  # It is on the GPU now, so it needs no second upload.
                    image = Image.from_bytes(place, image.describe())
            self._converters[index].convert(image, slots[index][0], gpu=gpu)

    def _placement(self, index: int, image: Image | None, reduction: int) -> Placement | None:
        if not image:
            return None
        recipe = self._recipes[index]
        if recipe.resize == "none" and recipe.view == view.WHOLE == image.view.with_aspect(None):
            return None
        placement = self._converters[index].plan(image).geometry.placement()
        return Placement((1 / reduction,) * 2).then(placement) if reduction > 1 else placement


def _by_field(spec: Spec, table: object) -> Mapping[str, Any]:
    """No key of a recipe takes a table, so one that has tables in it names fields."""
    if not isinstance(table, Mapping) or not any(isinstance(value, Mapping) for value in table.values()):
        if len(spec.fields) > 1:
            name = next((field.name for field in spec.fields if _can_be_made(field)), spec.names[0])
            raise ConfigError(
                f"convert needs a table for each field that it makes, since the spec has several: {spec}. "
                f'Write convert = {{ {name} = {{ color = "bgr" }} }}.'
            )
        return {spec.names[0]: table}
    for name, value in table.items():
        if not isinstance(value, Mapping):
            raise ConfigError(f"convert has tables for fields, so {quoted(name)} must be inside one of them.")
        if name not in spec.names:
            raise ConfigError(f"convert has a table for {quoted(name)}, but the spec has no such field: {spec}.")
    return table


def _recipe(field: Field, table: object) -> Recipe:
    key = f"convert.{field.name}" if field.name else "convert"
    if not _can_be_made(field):
        raise ConfigError(f"{key} makes one field of numbers, [3,H,W] or [1,H,W], but the spec has {field}.")
    try:
        return Recipe.checked(table, field.shape[0])
    except ConfigError as error:
        raise ConfigError(f"{key}: {error}") from None


def _can_be_made(field: Field) -> bool:
    real = field.dtype != "bool" and not field.dtype.startswith("complex")
    return real and not field.ragged and len(field.shape) == 3 and field.shape[0] in (1, 3)
