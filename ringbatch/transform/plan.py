"""All that a conversion needs but the memory, and the same as the `Plan` of pixel.cuh. No torch."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ringbatch.frames.arrays import Array
from ringbatch.frames.spec import Field
from ringbatch.transform.colors import FORMATS, red_site
from ringbatch.transform.geometry import Geometry
from ringbatch.transform.levels import Levels
from ringbatch.transform.recipe import Recipe

KERNEL_TYPES = "uint8", "uint16", "float32", "float16", "bfloat16"
_KINDS = {"grey": 0, "pixels": 1, "planar": 2, "semiplanar": 2, "pairs": 2, "mosaic": 3}


@dataclass(frozen=True)
class Plan:
    """`color`, `dtype` and `size` are the image's. `swapped` is whether its bytes are in the other order."""

    recipe: Recipe
    field: Field
    color: str
    dtype: str
    swapped: bool
    size: tuple[int, int]
    geometry: Geometry
    levels: Levels
    interpolation: str

    @property
    def suits_kernels(self) -> bool:
        return self.field.dtype in KERNEL_TYPES

    @property
    def rounds_as_pillow(self) -> bool:
        """To whole grey levels, after filtering along the image's rows and again after its columns."""
        return self.recipe.antialias and self.dtype == "uint8" and FORMATS[self.color].packing in ("grey", "pixels")

    def along_image(self, out: Array) -> Array:
        """A frame `[C,H,W]` with its axes in the order of the image's, as the kernels take it."""
        return out.swapaxes(1, 2) if self.geometry.source.transposed else out

    @cached_property
    def packed(self) -> bytes:
        form, levels, (channels, *frame_size) = FORMATS[self.color], self.levels, self.field.shape
        (box, transposed, mirrored), resized, skip, target = self.geometry
        reverse, resizes = self.recipe.to == "bgr" and channels == 3, self.geometry.resizes
        wholes = [*self.size, *box]
        for pair in frame_size, target[:2], target[2:], resized, skip, mirrored:
            wholes += pair[::-1] if transposed else pair
        wholes += *form.halved, *(red_site(self.color) if form.packing == "mosaic" else (0, 0))
        wholes += _KINDS[form.packing], KERNEL_TYPES.index(self.dtype), self.swapped, self.interpolation == "nearest"
        wholes += resizes and self.interpolation == "cubic", resizes and self.recipe.antialias, transposed
        wholes += KERNEL_TYPES.index(self.field.dtype), channels, reverse
        floats = [levels.white, *(sum(levels.to_rgb, ()) if levels.to_rgb else [0] * 12)]
        for values in levels.gain, levels.offset, levels.fill:
            floats += values[::-1] if reverse else (values * 3)[:3]
        return np.array(wholes, np.int32).tobytes() + np.array(floats, np.float32).tobytes()
