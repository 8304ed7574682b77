"""Where a camera's pixels lie in a frame, and how the frame's `meta` says that. No torch.

`meta["resize"]` is for users. It can't describe a quarter turn, and it speaks of one conversion only. So where it isn't
the whole story, a hidden key has that.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgpack
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ringbatch.errors import FrameError
from ringbatch.frames.chunk import Label
from ringbatch.frames.labels import unpack_meta
from ringbatch.transform import view

# From the camera's image to the frame, and to the image that a conversion is about to get. Each lists the fields.
PLACED, BEFORE = "ringbatch.placed", "ringbatch.before"


class Placement(NamedTuple):
    """A point lies at `point * scale + offset` in the frame, with its x and y swapped first if `transposed`.

    `corner` is where the picture begins in the frame, after a letterbox's first bar. All pairs are x, y.
    """

    scale: Sequence[float] = (1.0, 1.0)
    offset: Sequence[float] = (0.0, 0.0)
    transposed: bool = False
    corner: Sequence[int] = (0, 0)

    def then(self, later: "Placement") -> "Placement":
        order = -1 if later.transposed else 1
        steps = list(zip(self.scale[::order], self.offset[::order], later.scale, later.offset, strict=True))
        scale, offset = [a * b for a, _, b, _ in steps], [start * b + shift for _, start, b, shift in steps]
        return Placement(scale, offset, self.transposed ^ later.transposed, later.corner)

    def in_source(self, corners: NDArray[np.float64]) -> NDArray[np.float64]:
        """Boxes `[..., 4]` of the frame as boxes of the source, each with its lower x and y first."""
        points = (corners.reshape(*corners.shape[:-1], 2, 2) - self.offset) / self.scale
        return np.sort(points[..., ::-1] if self.transposed else points, axis=-2).reshape(corners.shape)


def placements_in(meta: Mapping[Any, Any], names: Sequence[str]) -> list[Placement | None]:
    """From the camera to each field of a frame. None for one whose pixels are where the camera has them."""
    try:
        if PLACED in meta:
            return _listed(meta[PLACED], len(names))
        found = meta.get("resize")
        resizes = [found] if len(names) == 1 else [(found or {}).get(name) for name in names]
        return [_from_resize(resize) if resize else None for resize in resizes]
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
        raise FrameError('its meta["resize"] is the sender\'s own, and says nothing of a conversion.') from None


def with_placements(
    meta: Mapping[Any, Any], names: Sequence[str], own: Sequence[Placement | None], is_plain: bool = False
) -> dict[Any, Any]:
    """After a conversion. It `is_plain` if it has only resized. What earlier tries at it have written is replaced."""
    meta = {key: value for key, value in meta.items() if key != PLACED and (key != "resize" or not any(own))}
    resizes = {
        name: {"scale": list(one.scale), "offset": list(one.offset)}
        for name, one in zip(names, own, strict=True)
        if one and not one.transposed
    }
    if resizes:
        meta["resize"] = resizes if len(names) > 1 else resizes[names[0]]
    if BEFORE in meta:
        meta[PLACED] = list(map(chained, _before(meta, len(names)), own))
    elif any(own) and not is_plain:
        meta[PLACED] = list(own)
    return meta


def chained(first: Placement | None, second: Placement | None) -> Placement | None:
    return first.then(second) if first and second else first or second


def handed_on(label: Label, names: Sequence[str]) -> Label:
    """For a frame that is converted once more, so that its boxes can still be mapped back to the camera."""
    if not label.meta or (b"resize" not in label.meta and PLACED.encode() not in label.meta):
        return label
    meta = {key: value for key, value in unpack_meta(label.meta).items() if key != view.META_KEY}
    try:
        return replace(label, meta=msgpack.packb(meta | {BEFORE: placements_in(meta, names)}))
    except FrameError:
        return label


def _before(meta: Mapping[Any, Any], count: int) -> list[Placement | None]:
    """Any sender can write this key, so a value that makes no sense counts as none."""
    try:
        return _listed(meta[BEFORE], count)
    except (TypeError, ValueError, OverflowError):
        return [None] * count


def _listed(values: Any, count: int) -> list[Placement | None]:
    return [_checked(*value) if value else None for value, _ in zip(values, range(count), strict=True)]


def _from_resize(resize: Any) -> Placement:
    return _checked(resize["scale"], resize["offset"], False, [max(0, round(side)) for side in resize["offset"]])


def _checked(scale: Any, offset: Any, transposed: Any, corner: Any) -> Placement:
    (across, down), (x, y), (left, top) = map(float, scale), map(float, offset), map(int, corner)
    return Placement((across, down), (x, y), bool(transposed), (left, top))
