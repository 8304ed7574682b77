"""The check of images for a stream that converts them. No torch."""

from ringbatch.frames.arrays import Array
from ringbatch.frames.check import FrameCheck, Offer
from ringbatch.frames.chunk import Label
from ringbatch.frames.spec import Field, Spec


class ImageCheck(FrameCheck):
    """Its chunks hold the images as they came."""

    def __init__(self, stream: str, spec: Spec) -> None:
        super().__init__(stream, spec)
        assert spec.convert
        self._recipe = spec.convert
        self._usual = None
        self._takes = f"{self._recipe.color} images {self._recipe.shape_text}, to convert to {spec}"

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


def check_for(stream: str, spec: Spec) -> FrameCheck:
    return ImageCheck(stream, spec) if spec.convert else FrameCheck(stream, spec)
