"""Undoes a recipe, as far as that can be done, so that another can take a frame as it takes a camera's image."""

import dataclasses
import itertools
from collections.abc import Mapping

import msgpack
import numpy as np
from msgspec.structs import replace

from ringbatch.errors import FrameError
from ringbatch.files.recording.entry import Entry
from ringbatch.frames.check import Offer
from ringbatch.frames.labels import unpack_meta
from ringbatch.frames.spec import Spec
from ringbatch.transform import view
from ringbatch.transform.conversion import recipe_of
from ringbatch.transform.image import Image
from ringbatch.transform.placement import BEFORE, PLACED, Placement, placements_in, with_placements
from ringbatch.transform.recipe import Recipe
from ringbatch.transform.view import Cut


def placements_of(entry: Entry, spec: Spec) -> dict[str, Placement]:
    """By field, for a frame of a stream of `spec`. Its input has them too."""
    meta, recipes = unpack_meta(entry.label.meta), [recipe_of(spec, index) for index in range(len(spec.fields))]
    if PLACED not in meta and not any(recipe and recipe.resize != "none" for recipe in recipes):
        return {}
    return {name: found for name, found in zip(spec.names, placements_in(meta, spec.names), strict=True) if found}


def placed(entry: Entry, placements: Mapping[str, Placement | None]) -> Entry:
    meta = {
        key: value
        for key, value in unpack_meta(entry.label.meta).items()
        if key not in ("resize", BEFORE, view.META_KEY)
    }
    meta = with_placements(meta, list(entry.fields), [placements.get(name) for name in entry.fields])
    return replace(entry, label=replace(entry.label.part(0, 1), meta=msgpack.packb(meta) if meta else None))


def remainder(wanted: Recipe, done: Recipe) -> Recipe:
    """What is left to do of a recipe, for a frame that has been through another."""
    if wanted.region not in (None, done.region):
        raise FrameError(
            "its frames are converted already, so they can't be given another region. Record with --format ros2, "
            "which keeps the camera's own images."
        )
    have, want = (Cut.of((1, 1)).turned(recipe.rotate, recipe.flip) for recipe in (done, wanted))
    turns = itertools.product((0, 90, 180, 270), ("none", "horizontal"))
    rotate, flip = next(turn for turn in turns if have.turned(*turn) == want)
    fraction = wanted.crop_fraction and min(1, wanted.crop_fraction / (done.crop_fraction or 1))
    return dataclasses.replace(wanted, region=None, rotate=rotate, flip=flip, crop_fraction=fraction)


def without_bars(image: Image, placement: Placement, fill: float) -> tuple[Image, Placement]:
    """The part inside a letterbox, and where the camera's image lies in that."""
    left, top = placement.corner
    pixels = np.asarray(image.planes[0])[top : -top or None, left : -left or None]
    if len(pixels) > 1 and np.allclose(pixels[-1], fill, atol=1):  # The second bar may be a pixel wider.
        pixels = pixels[:-1]
    elif pixels.shape[1] > 1 and np.allclose(pixels[:, -1], fill, atol=1):
        pixels = pixels[:, :-1]
    return Image(image.color, [pixels], image.bits), placement.then(Placement(offset=(-left, -top)))


def restored(offer: Offer, recipe: Recipe) -> Image:
    """A frame's pixels before `scale`, `mean`, `std` and `to`."""
    values = (offer.array.astype(np.uint32) << 16).view(np.float32) if offer.dtype == "bfloat16" else offer.array
    pixels = (np.moveaxis(values, 0, 2) * np.array(recipe.std) + recipe.mean) / (recipe.scale or 1)
    pixels = pixels[..., ::-1] if recipe.to == "bgr" else pixels
    bits = recipe.bits if offer.dtype == "uint16" else None
    was_picture = recipe.bits or offer.dtype == "uint8" or (recipe.scale != 1 and recipe.interpolation != "nearest")
    may_be_depth = recipe.color == "grey" and recipe.interpolation == "auto"
    if bits:
        pixels = np.rint(pixels).clip(0, (1 << bits) - 1).astype(np.uint16, order="C")
    elif was_picture and pixels.min() > -2 and pixels.max() < 257:  # 16-bit floats are that coarse.
        pixels = np.rint(pixels).clip(0, 255).astype(np.uint8, order="C")
    elif may_be_depth and np.allclose(pixels, np.rint(pixels).clip(0, 65535), 0, 0.02):
        pixels = np.rint(pixels).astype(np.uint16, order="C")
    else:
        pixels = pixels.astype(np.float32, order="C")
    return Image("grey", [pixels[..., 0]], bits) if pixels.shape[2] == 1 else Image("rgb", [pixels], bits)
