"""The check of images for a stream that converts them. No torch."""

from collections.abc import Sequence

from ringbatch.frames.arrays import Array, dtype_name
from ringbatch.frames.check import FrameCheck, Offer
from ringbatch.frames.chunk import Label, Transform
from ringbatch.frames.spec import Field, Spec
from ringbatch.transform.conversion import Conversion, ConvertingSpec


class ImageCheck(FrameCheck):
    """Its chunks hold the images as they came."""

    takes_other_shapes = True

    def __init__(self, stream: str, spec: ConvertingSpec, transform: Transform | None) -> None:
        super().__init__(stream, spec, transform)
        self._recipe = spec.convert
        self.sent_bytes = [spec.convert.max_bytes]
        self._usual = None
        self._takes = f"{self._recipe.color} images {self._recipe.shape_text}, to convert to {spec}"

    def dtype_of(self, index: int, array: Array) -> str:
        return dtype_name(array)

    def is_stack(self, index: int, shape: Sequence[int]) -> bool:
        return self._recipe.is_stack(tuple(shape))

    def _rows(self, field: Field, offer: Offer, label: Label, stacked: bool) -> tuple[int, Array, None]:
        shape = tuple(offer.array.shape)
        extra = self._recipe.is_stack(shape)
        hint = self._recipe.misfit(offer.dtype, shape[extra:], field.shape[1:])
        if not hint and stacked and not extra:
            hint = "A chunk has one more leading axis; use push for one image."
        if hint:
            raise self._misfit(field, offer, label, f" {hint}")
        images = offer.array if extra else offer.array[None]
        return len(images), images[..., 0] if images.ndim > self._recipe.rank + 1 else images, None


def check_for(stream: str, spec: Spec, converts: bool = False) -> FrameCheck:
    """Only the owner of a ring `converts`. A producer just checks."""
    if isinstance(spec, ConvertingSpec):
        return ImageCheck(stream, spec, Conversion(spec) if converts else None)
    return FrameCheck(stream, spec)
