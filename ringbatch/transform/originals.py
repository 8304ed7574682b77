"""Where a ring keeps its frames' source images. No torch.

They lie one after another in a last, ragged field of bytes, so they share their frame's ticket and lease. The frame's
`meta` describes them under a key of its own. Users see neither the field nor the key.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import msgpack
from msgspec.structs import replace
from rich.filesize import decimal

from ringbatch.frames.chunk import Label
from ringbatch.frames.labels import unpack_meta
from ringbatch.frames.spec import Field, Spec
from ringbatch.transform.recipe import Recipe

META_KEY = "ringbatch.originals"
# Each image starts at a multiple of this, which suits any sample and a cache line.
_ALIGNMENT = 64


@dataclass(frozen=True)
class SpecWithOriginals(Spec):
    shown: Spec
    kept: tuple[tuple[Field, Recipe], ...]  # In the order of a frame's images.

    def __str__(self) -> str:
        size = decimal(self.fields[-1].max_bytes)
        return f"{self.shown} and originals of {size} a frame (set convert.max_bytes to the size of your largest image)"


def with_room_for_originals(spec: Spec, recipes: Sequence[Recipe | None]) -> Spec:
    pairs = zip(spec.fields, recipes, strict=True)
    if not (kept := tuple((field, recipe) for field, recipe in pairs if recipe and recipe.originals)):
        return spec
    hidden = Field(":originals", "uint8", (sum(room_for(recipe.max_bytes) for _, recipe in kept),), ragged=True)
    return SpecWithOriginals((*spec.fields, hidden), spec, kept)


def shown_spec(stored: Spec) -> Spec:
    return stored.shown if isinstance(stored, SpecWithOriginals) else stored


def shown_label(stored: Spec, label: Label) -> Label:
    if not isinstance(stored, SpecWithOriginals):
        return label
    meta = {key: value for key, value in unpack_meta(label.meta).items() if key != META_KEY}
    return replace(label, meta=msgpack.packb(meta))


def room_for(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT
