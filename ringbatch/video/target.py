"""What a stream makes of decoded pictures."""

import math
from dataclasses import replace

from ringbatch.frames.arrays import Array
from ringbatch.frames.chunk import Bounds, Chunk, GpuWork, Label, Transform
from ringbatch.frames.spec import Spec
from ringbatch.transform.colors import FORMATS
from ringbatch.transform.conversion import Conversion, ConvertingSpec, recipe_of
from ringbatch.transform.image import Image
from ringbatch.transform.image_check import ImageCheck
from ringbatch.transform.images import MAX_PIXELS
from ringbatch.transform.packets import decoding_spec
from ringbatch.transform.view import View

# Decoders pad each side of a picture to whole blocks.
_PADDING = 128


class Planned:
    """The transform of a frame that has its plan already."""

    def __init__(self, conversion: Transform) -> None:
        self._conversion = conversion

    def plan(self, frame: Chunk) -> Chunk:
        return frame

    def fill(self, frame: Chunk, slots: list[Array], gpu: GpuWork | None = None) -> None:
        self._conversion.fill(frame, slots, gpu)


class Target:
    def __init__(self, stream: str, spec: Spec) -> None:
        decoding = decoding_spec(spec)
        recipe = decoding and recipe_of(decoding)
        assert decoding and recipe
        self.recipe, self._frame_size = recipe, spec.fields[0].shape[1:]
        assert isinstance(decoding, ConvertingSpec)
        self._conversion = Conversion(decoding)
        self._check, self._planned = ImageCheck(stream, decoding, self._conversion), Planned(self._conversion)
        # The kind of the last picture, with its `meta` and bounds. A camera's next one has the same.
        self._last: tuple[object, bytes | None, Bounds] = None, None, ()

    def max_pixels(self, view: View) -> int:
        recipe = self.recipe
        has_frame_size = recipe.resize == "none" and not (recipe.region or view.region)
        exact = math.prod(side + _PADDING for side in self._frame_size) if has_frame_size else MAX_PIXELS
        return min(exact, (math.isqrt(recipe.max_bytes) + 2 * _PADDING) ** 2, MAX_PIXELS)

    def reduction(self, size: tuple[int, int], view: View) -> int:
        """By how much a picture of this size may shrink as it is decoded, and still have a pixel for each of ours."""
        recipe = self.recipe
        # These promise the values that the picture would give at its full size.
        is_exact = recipe.antialias or recipe.interpolation in ("nearest", "cubic") or recipe.originals
        if (
            is_exact
            or recipe.region
            or view.region
            or recipe.resize == "none"
            or FORMATS[recipe.color].packing == "mosaic"
        ):
            return 1
        source, resized, *_ = recipe.geometry(size, self._frame_size, view=view)
        most = min(source.size[0] // resized[0], source.size[1] // resized[1])
        return next((factor for factor in (8, 4, 2) if factor <= most), 1)

    def planned(self, image: Image, reduction: int, label: Label) -> Chunk:
        if image.color == "grey" and FORMATS[self.recipe.color].packing == "mosaic":
            image = replace(image, color=self.recipe.color)
        first = image.planes[0]
        kind = image.color, first.shape, first.dtype, image.bits, image.matrix, image.full_range, image.view, reduction
        if not label.meta and kind == (last := self._last)[0]:
            label = Label(label.source, label.seq, label.stamps, last[1], label.redelivered, label.info)
            return Chunk(1, [[image]], last[2], label, self._planned)
        frame = self._conversion.plan(self._check.frame(image, label), reduction)
        frame.transform = self._planned
        if not label.meta:
            self._last = kind, frame.label.meta, frame.bounds
        return frame
