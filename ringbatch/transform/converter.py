"""Converts one image into its slot, on the ring's device."""

import logging
import operator

from ringbatch.errors import FrameError, quoted
from ringbatch.frames.arrays import Array
from ringbatch.frames.spec import Field
from ringbatch.transform.image import Image
from ringbatch.transform.levels import Levels, clamping_warning, levels_for
from ringbatch.transform.recipe import Box, Recipe

log = logging.getLogger("ringbatch")


class Converter:
    """Several threads may use one at once."""

    def __init__(self, recipe: Recipe, field: Field) -> None:
        self._recipe, self._field = recipe, field
        # Its keys can take few values, so it needs no bound.
        self._levels: dict[tuple[object, ...], Levels] = {}

    def convert(self, image: Image | Array, out: Array, crop: Box | None = None) -> None:
        """`out` is `[C,H,W]`. `crop` is the top, left, height and width of the part of the image to convert."""
        from ringbatch.transform import reference

        image = Image.of(image, self._recipe)
        geometry = self._recipe.geometry(image.size, self._field.shape[1:], _checked_crop(crop, image.size))
        reference.convert(image, out, self._recipe, self._field, self._levels_for(image), geometry)

    def _levels_for(self, image: Image) -> Levels:
        key = image.color, image.dtype, image.bits, image.matrix, bool(image.full_range)
        if not (levels := self._levels.get(key)):
            levels = self._levels[key] = levels_for(image, self._recipe, self._field)
            if warning := clamping_warning(image, levels, self._field):
                log.warning("convert: %s", warning)
        return levels


def _checked_crop(crop: Box | None, size: tuple[int, int]) -> Box | None:
    if crop is None:
        return None
    try:
        top, left, height, width = map(operator.index, crop)
        if 0 <= top < top + height <= size[0] and 0 <= left < left + width <= size[1]:
            return top, left, height, width
    except (TypeError, ValueError):
        pass
    raise FrameError(
        f"a crop is the top, left, height and width of whole pixels inside the image, which is {size[0]} high and "
        f"{size[1]} wide, not {quoted(crop)}."
    )
