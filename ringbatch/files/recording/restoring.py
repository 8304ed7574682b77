"""Undoes a recipe, as far as that can be done, so that another can take a frame as it takes a camera's image."""

from typing import Any

import msgpack
import numpy as np
from msgspec.structs import replace

from ringbatch.files.recording.entry import Entry
from ringbatch.frames.check import Offer
from ringbatch.frames.labels import unpack_meta
from ringbatch.frames.spec import Spec
from ringbatch.transform.conversion import recipe_of
from ringbatch.transform.image import Image
from ringbatch.transform.recipe import Recipe


def resizes_of(entry: Entry, spec: Spec) -> dict[str, Any]:
    """By field, for a frame of a stream of `spec`. Its input has them too."""
    resized = [name for index, name in enumerate(spec.names) if (it := recipe_of(spec, index)) and it.resize != "none"]
    found = unpack_meta(entry.label.meta).get("resize") if resized else None
    return {} if not found else found if len(spec.fields) > 1 else {resized[0]: found}


def with_resizes(entry: Entry, resizes: dict[str, Any]) -> Entry:
    meta, label = unpack_meta(entry.label.meta), entry.label.part(0, 1)
    meta.pop("resize", None)
    if resizes:
        meta["resize"] = resizes if len(entry.fields) > 1 else next(iter(resizes.values()))
    label.meta = msgpack.packb(meta) if meta else None
    return replace(entry, label=label)


def chained(first: Any, second: Any) -> Any:
    """Two resizes as one. Either may be None."""
    if not first or not second:
        return first or second
    scale, offset = np.array(second["scale"]), second["offset"]
    return {"scale": (first["scale"] * scale).tolist(), "offset": (first["offset"] * scale + offset).tolist()}


def without_bars(image: Image, resize: Any, fill: float) -> tuple[Image, Any]:
    """The part inside a letterbox, and the resize that leads from the camera's image to that."""
    left, top = (round(offset) for offset in resize["offset"])
    pixels = np.asarray(image.planes[0])[top : -top or None, left : -left or None]
    if len(pixels) > 1 and np.allclose(pixels[-1], fill, atol=1):  # The second bar may be a pixel wider.
        pixels = pixels[:-1]
    elif pixels.shape[1] > 1 and np.allclose(pixels[:, -1], fill, atol=1):
        pixels = pixels[:, :-1]
    return Image(image.color, [pixels], image.bits), resize | {"offset": [0.0, 0.0]}


def restored(offer: Offer, recipe: Recipe) -> Image:
    """A frame's pixels before `scale`, `mean`, `std` and `to`."""
    values = (offer.array.astype(np.uint32) << 16).view(np.float32) if offer.dtype == "bfloat16" else offer.array
    pixels = (np.moveaxis(values, 0, 2) * np.array(recipe.std) + recipe.mean) / (recipe.scale or 1)
    pixels = pixels[..., ::-1] if recipe.to == "bgr" else pixels
    bits = recipe.bits if offer.dtype == "uint16" else None
    was_picture = recipe.bits or offer.dtype == "uint8" or (recipe.scale != 1 and recipe.interpolation != "nearest")
    if bits:
        pixels = np.rint(pixels).clip(0, (1 << bits) - 1).astype(np.uint16, order="C")
    elif was_picture and pixels.min() > -2 and pixels.max() < 257:  # 16-bit floats are that coarse.
        pixels = np.rint(pixels).clip(0, 255).astype(np.uint8, order="C")
    else:
        pixels = pixels.astype(np.float32, order="C")
    return Image("grey", [pixels[..., 0]], bits) if pixels.shape[2] == 1 else Image("rgb", [pixels], bits)
