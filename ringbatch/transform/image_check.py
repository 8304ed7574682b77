"""The check of images for a stream that converts them. No torch."""

from collections.abc import Sequence
from typing import Any

from ringbatch.frames.arrays import Array, dtype_name
from ringbatch.frames.check import FrameCheck, Offer
from ringbatch.frames.chunk import Label, Transform
from ringbatch.frames.spec import Field, Spec
from ringbatch.transform.colors import FORMATS
from ringbatch.transform.conversion import Conversion, ConvertingSpec
from ringbatch.transform.image import Image
from ringbatch.transform.recipe import Recipe


class ImageCheck(FrameCheck):
    """Its chunks hold the images as they came. Fields that have no recipe are checked as in any stream."""

    takes_other_shapes = True

    def __init__(self, stream: str, spec: ConvertingSpec, transform: Transform | None) -> None:
        super().__init__(stream, spec, transform)
        pairs = list(zip(spec.fields, spec.recipes, strict=True))
        self._recipes = spec.recipes
        self._recipes_by_name = {field.name: recipe for field, recipe in pairs}
        self.sent_bytes = [(recipe or field).max_bytes for field, recipe in pairs]
        self.usual_field = None
        images = [
            f"{recipe.color} images {recipe.shape_text}" + f" for {field.name}" * (len(pairs) > 1)
            for field, recipe in pairs
            if recipe
        ]
        self._takes = f"{' and '.join(images)}, to convert to {spec}"

    def dtype_of(self, index: int, array: Array) -> str:
        return dtype_name(array) if self._recipes[index] else super().dtype_of(index, array)

    def usual_dtype(self, index: int) -> str:
        if not (recipe := self._recipes[index]):
            return super().usual_dtype(index)
        dtypes = FORMATS[recipe.color].dtypes
        return "uint16" if (recipe.bits or 8) > 8 and "uint16" in dtypes else dtypes[0]

    def takes_any_shape(self, index: int) -> bool:
        return bool(self._recipes[index])

    def is_stack(self, index: int, shape: Sequence[int]) -> bool:
        recipe = self._recipes[index]
        return recipe.is_stack(tuple(shape)) if recipe else super().is_stack(index, shape)

    def _offer(self, field: Field, value: Any) -> Offer:
        # Planes can't travel, so only the ring's own process may offer them.
        if isinstance(value, Image) and self.transform and self._recipes_by_name[field.name]:
            return Offer(value.dtype, value)
        return super()._offer(field, value)

    def _rows(self, field: Field, offer: Offer, label: Label, stacked: bool) -> tuple[int, Array, list[int] | None]:
        if not (recipe := self._recipes_by_name[field.name]):
            return super()._rows(field, offer, label, stacked)
        if isinstance(offer.array, Image):
            return 1, [self._checked_planes(field, recipe, offer.array, label)], None
        shape = tuple(offer.array.shape)
        extra = recipe.is_stack(shape)
        hint = recipe.misfit(offer.dtype, shape[extra:], field.shape[1:])
        if not hint and stacked and not extra:
            hint = "A chunk has one more leading axis; use push for one image."
        if hint:
            raise self._misfit(field, offer, label, f" {hint}")
        images = offer.array if extra else offer.array[None]
        return len(images), images[..., 0] if images.ndim > recipe.rank + 1 else images, None

    def _checked_planes(self, field: Field, recipe: Recipe, image: Image, label: Label) -> Image:
        if hint := recipe.size_misfit(image.size, image.nbytes, field.shape[1:], image.view):
            height, width = image.size
            raise self.refusal(label.source, f"a {width}x{height} {image.color} image of {image.nbytes} bytes. {hint}")
        return image


def check_for(stream: str, spec: Spec, converts: bool = False) -> FrameCheck:
    """Only the owner of a ring `converts`. A producer just checks."""
    if isinstance(spec, ConvertingSpec):
        return ImageCheck(stream, spec, Conversion(spec) if converts else None)
    return FrameCheck(stream, spec)
