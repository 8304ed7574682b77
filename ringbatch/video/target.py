"""What a stream makes of decoded pictures."""

import math
from dataclasses import replace

import msgpack

from ringbatch.frames.arrays import Array
from ringbatch.frames.chunk import Bounds, Chunk, GpuWork, Label, Transform
from ringbatch.frames.labels import unpack_meta
from ringbatch.frames.spec import Spec
from ringbatch.transform.colors import FORMATS
from ringbatch.transform.conversion import recipe_of
from ringbatch.transform.image import Image
from ringbatch.transform.image_check import check_for
from ringbatch.transform.images import MAX_PIXELS
from ringbatch.transform.packets import decoding_spec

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
        self._check = check_for(stream, decoding, converts=True)
        assert self._check.transform
        self._planned = Planned(self._check.transform)
        # The kind of the last picture, with its `meta` and bounds. A camera's next one has the same.
        self._last: tuple[object, bytes | None, Bounds] = None, None, ()
        exact = math.prod(side + _PADDING for side in self._frame_size) if recipe.resize == "none" else MAX_PIXELS
        self.max_pixels = min(exact, (math.isqrt(recipe.max_bytes) + 2 * _PADDING) ** 2, MAX_PIXELS)

    def reduction(self, size: tuple[int, int]) -> int:
        """By how much a picture of this size may shrink as it is decoded, and still have a pixel for each of ours."""
        recipe = self.recipe
        if recipe.originals or recipe.interpolation == "nearest" or FORMATS[recipe.color].packing == "mosaic":
            return 1
        source, target = recipe.geometry(size, self._frame_size)
        most = 1 if recipe.resize == "none" else min(source[2] // target[2], source[3] // target[3])
        return next((factor for factor in (8, 4, 2) if factor <= most), 1)

    def planned(self, image: Image, reduction: int, label: Label) -> Chunk:
        """A frame whose `meta` speaks of the picture at its full size, and not as it was reduced."""
        if image.color == "grey" and FORMATS[self.recipe.color].packing == "mosaic":
            image = replace(image, color=self.recipe.color)
        first = image.planes[0]
        kind = image.color, first.shape, first.dtype, image.bits, image.matrix, image.full_range, reduction
        if not label.meta and kind == (last := self._last)[0]:
            label = Label(label.source, label.seq, label.stamps, last[1], label.redelivered, label.info)
            return Chunk(1, [[image]], last[2], label, self._planned)
        assert self._check.transform
        frame = self._check.transform.plan(self._check.frame(image, label))
        frame.transform = self._planned
        if reduction > 1:
            meta = unpack_meta(frame.label.meta)
            meta["resize"]["scale"] = [scale / reduction for scale in meta["resize"]["scale"]]
            frame.label.meta = msgpack.packb(meta)
        if not label.meta:
            self._last = kind, frame.label.meta, frame.bounds
        return frame
