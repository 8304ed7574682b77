"""The source images of a batch's frames: whole, or as crops for a second model."""

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ringbatch.consumer.batch.boxes import checked_boxes
from ringbatch.consumer.batch.ragged import Ragged
from ringbatch.errors import ConfigError, FrameError, checks, quoted
from ringbatch.frames.chunk import Label, Record
from ringbatch.frames.labels import unpack_meta
from ringbatch.frames.spec import Field
from ringbatch.ring.window import ABSENT
from ringbatch.transform.converter import Converter
from ringbatch.transform.image import Image
from ringbatch.transform.levels import used_bits
from ringbatch.transform.originals import META_KEY, SpecWithOriginals, room_for
from ringbatch.transform.recipe import Recipe
from ringbatch.transform.view import WHOLE, Box, Cut

# Twice the width of an 8K frame.
MAX_CROP_SIDE = 16384
# The other keys of a recipe describe the image, which is no longer open to choice.
_CROP_KEYS = (
    "to",
    "resize",
    "interpolation",
    "antialias",
    "crop_fraction",
    "crop_rounding",
    "fill",
    "scale",
    "mean",
    "std",
)

_converter = functools.lru_cache(64)(Converter)


class Originals:
    def __init__(self, spec: SpecWithOriginals, images: Ragged, records: Sequence[Record]) -> None:
        self.spec, self.images, self._records = spec, images, records

    def whole(self, row: int, name: str | None) -> torch.Tensor:
        try:
            row = range(len(self.images))[operator.index(row)]
        except (IndexError, TypeError):
            raise _NoSuchRow(f"this batch has the rows 0 to {len(self.images) - 1}, not {quoted(row)}.") from None
        if not (image := self._image(row, self._place_of(name))):
            source = quoted(self._labels[row].source)
            raise FrameError(f"row {row} has no original, since source {source} had no frame. See batch.present.")
        if used_bits(image):
            field = Field("", "uint8", (3, *image.size))
        else:  # Measurements, such as depths, which uint8 would spoil.
            field = Field("", image.dtype, (1 if image.color == "grey" else 3, *image.size))
        out = self._empty(field, 1)[0]
        _converter(Recipe(), field).convert(image.with_view(WHOLE), out)
        return out

    def crops(self, boxes: Any, size: Any, name: str | None, changes: Mapping[str, Any] | None) -> torch.Tensor:
        place, table = self._place_of(name), checked_boxes(boxes, len(self.images))
        frame, recipe = self.spec.kept[place]
        field = Field("", frame.dtype, (frame.shape[0], *_checked_size(size)))
        wanted = recipe if changes is None else _changed(recipe, changes, frame)
        rows = table[:, 0].astype(int).tolist()
        images = {row: self._image(row, place) for row in set(rows)}
        out, converter = self._empty(field, len(rows)), _converter(wanted, field)
        for row, corners, target in zip(rows, table[:, 1:], out.unbind(), strict=True):
            if (image := images[row]) and (box := _in_image(corners, recipe, image, frame.shape[1:])):
                converter.convert(image, target, box)
            else:
                bar = Image("grey", [np.full((1, 1), wanted.fill, np.float32)])
                _converter(replace(wanted, resize="stretch", region=None), field).convert(bar, target)
        return out

    @functools.cached_property
    def _labels(self) -> list[Label]:
        return [record.label for record in self._records for _ in range(record.frames)]

    def _place_of(self, name: str | None) -> int:
        names = [field.name for field, _ in self.spec.kept]
        if name is None and len(names) == 1:
            return 0
        if name not in names:
            raise ConfigError(f"the fields {quoted(names)} have originals, so field must name one, not {quoted(name)}.")
        return names.index(name)

    def _image(self, row: int, place: int) -> Image | None:
        """None for the row of a source that had no frame."""
        label, tensor = self._labels[row], self.images[row]
        if label.seq == ABSENT:
            return None
        if not len(tensor):
            raise FrameError(
                f"row {row} has no original: source {quoted(label.source)} sent a frame that was converted already, "
                "as the replay of a recording does. Record with --format ros2, which keeps the camera's own images."
            )
        flat = tensor.numpy() if tensor.is_cpu else tensor
        for description in unpack_meta(label.meta)[META_KEY][: place + 1]:
            image = Image.from_bytes(flat, description)
            flat = flat[room_for(image.nbytes) :]
        return image

    def _empty(self, field: Field, count: int) -> torch.Tensor:
        return torch.empty((count, *field.shape), dtype=getattr(torch, field.dtype), device=self.images.values.device)


class _NoSuchRow(ConfigError, IndexError):
    pass


def _checked_size(size: Any) -> list[int]:
    sides = list(size) if isinstance(size, tuple | list) else [size, size]
    if len(sides) != 2:
        raise ConfigError(f"size is a height and a width, or one number for both, not {quoted(size)}.")
    return [checks.whole("size", side, 1, MAX_CROP_SIDE) for side in sides]


def _changed(recipe: Recipe, changes: object, frame: Field) -> Recipe:
    if not isinstance(changes, Mapping):
        raise ConfigError(f'convert must be a dict such as {{"resize": "stretch"}}, not {quoted(changes)}.')
    changes = checks.keys(changes, _CROP_KEYS)
    # The stream's fraction belongs to its way of resizing.
    kept = replace(recipe, crop_fraction=None) if changes.get("resize", recipe.resize) != recipe.resize else recipe
    return Recipe.checked(kept.table() | changes, frame.shape[0])


def _in_image(corners: NDArray[np.float64], recipe: Recipe, image: Image, frame: tuple[int, ...]) -> Box | None:
    """The whole pixels of the region that are nearest to a box in the frame, and at least one. None if it misses."""
    top, left, height, width = Cut.of(image.size, image.view, recipe.view).box
    starts, ends = np.array([left, top]), np.array([left + width, top + height])
    low, high = recipe.geometry(image.size, frame, view=image.view).placement().in_source(corners).reshape(2, 2)
    if (high <= starts).any() or (low >= ends).any():
        return None
    low = low.round().clip(starts, ends - 1)
    (left, top), (width, height) = low.tolist(), (high.round().clip(low + 1, ends) - low).tolist()
    return int(top), int(left), int(height), int(width)
