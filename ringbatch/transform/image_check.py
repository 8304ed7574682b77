"""The check of images for a stream that converts them. No torch."""

import math

from ringbatch.frames.arrays import Array
from ringbatch.frames.check import FrameCheck, Offer
from ringbatch.frames.chunk import Label
from ringbatch.frames.spec import CARRIERS, Field, Spec
from ringbatch.transform.recipe import DTYPES


class ImageCheck(FrameCheck):
    """Its chunks hold the images as they came."""

    def __init__(self, stream: str, spec: Spec) -> None:
        super().__init__(stream, spec)
        assert spec.convert
        self._recipe = spec.convert
        self._usual = None
        self._takes = f"{self._recipe.color} images {self._recipe.shape_text}, to convert to {spec}"

    def _rows(self, field: Field, offer: Offer, label: Label, stacked: bool) -> tuple[int, Array, None]:
        recipe, shape = self._recipe, tuple(offer.array.shape)
        extra = len(shape) > recipe.rank
        size = recipe.size_of(shape[extra:])
        dtypes = DTYPES[:1] if recipe.color in ("nv12", "yuyv") else DTYPES
        if not size or (stacked and not extra):
            hint = " Check the stream's convert.color and convert.layout."
        elif offer.dtype not in dtypes:
            hint = f" Images can be {' or '.join(dtypes)}."
        elif recipe.resize == "none" and size != field.shape[1:]:
            hint = ' For another size, set convert.resize to "stretch", "crop" or "letterbox".'
        elif math.prod(shape[extra:]) * CARRIERS[offer.dtype].itemsize > recipe.max_bytes:
            hint = f" That is over the stream's convert.max_bytes, {recipe.max_bytes}."
        else:
            return (shape[0], offer.array, None) if extra else (1, offer.array[None], None)
        raise self._misfit(field, offer, label, hint)


def check_for(stream: str, spec: Spec) -> FrameCheck:
    return ImageCheck(stream, spec) if spec.convert else FrameCheck(stream, spec)
