"""Which part of an image counts, and which way is up. No torch."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgpack

from ringbatch.errors import ConfigError, FrameError, checks, quoted
from ringbatch.frames.labels import unpack_meta

# Top, left, height and width.
Box = tuple[int, int, int, int]

KEYS = "region", "rotate", "flip"
# A camera's view travels in the `meta` of its packets, so that a recording gives the same frames as the camera did.
META_KEY = "ringbatch.view"
_MAX_SIDE = 1 << 28
# The pixels of real video are at most about 3 times as wide as high.
_MAX_ASPECT = 16


class View(NamedTuple):
    """`region` is x0, y0, x1, y1. It is cut out first, then turned clockwise, and then flipped.

    `aspect` is a pixel's width over its height, where the video says that.
    """

    region: Box | None = None
    rotate: int = 0
    flip: str = "none"
    aspect: float | None = None

    @classmethod
    def checked(cls, table: Mapping[str, Any]) -> "View":
        """From the three `KEYS` of a table that has others too."""
        flip = checks.choice("flip", table.get("flip", "none"), ("none", "horizontal", "vertical", "both"))
        return cls(_region(table.get("region")), _quarter_turn(table.get("rotate", 0)), flip)

    @classmethod
    def unpacked(cls, values: Any) -> "View":
        """From the list that msgpack has made of one."""
        return cls.checked(dict(zip(KEYS, values[:-1], strict=True))).with_aspect(values[-1])

    def with_aspect(self, aspect: Any) -> "View":
        """FFmpeg gives 0 or None where a video says nothing."""
        is_usable = aspect and 1 / _MAX_ASPECT <= aspect <= _MAX_ASPECT
        return self._replace(aspect=float(aspect) if is_usable else None)


WHOLE = View()


class Cut(NamedTuple):
    """A box in an image's own pixels. To stand upright, its axes are swapped, and then its rows or columns reversed."""

    box: Box
    transposed: bool = False
    mirrored: tuple[bool, bool] = (False, False)

    @classmethod
    def of(cls, size: tuple[int, int], *views: View) -> "Cut":
        """Each view applies to what the one before it has left."""
        cut = cls((0, 0, *size))
        for view in views:
            if view.region:
                (x0, y0, x1, y1), (height, width) = view.region, cut.size
                if x1 > width or y1 > height:
                    raise FrameError(f"The region {list(view.region)} reaches past its {width}x{height} pixels.")
                cut = cut.part((y0, x0, y1 - y0, x1 - x0))
            cut = cut.turned(view.rotate, view.flip)
        return cut

    @property
    def size(self) -> tuple[int, int]:
        """The height and width when it stands upright."""
        return (self.box[3], self.box[2]) if self.transposed else self.box[2:]

    def part(self, upright: Box) -> "Cut":
        sides = upright[2:]
        starts = [
            whole - start - side if mirrored else start
            for whole, start, side, mirrored in zip(self.size, upright[:2], sides, self.mirrored, strict=True)
        ]
        if self.transposed:
            starts, sides = starts[::-1], sides[::-1]
        return self._replace(box=(self.box[0] + starts[0], self.box[1] + starts[1], *sides))

    def turned(self, rotate: int, flip: str) -> "Cut":
        is_quarter = rotate in (90, 270)
        rows, columns = self.mirrored[::-1] if is_quarter else self.mirrored
        rows ^= (rotate in (180, 270)) ^ (flip in ("vertical", "both"))
        columns ^= (rotate in (90, 180)) ^ (flip in ("horizontal", "both"))
        return Cut(self.box, self.transposed ^ is_quarter, (rows, columns))


@functools.lru_cache(256)
def as_meta(view: View) -> bytes | None:
    return None if view == WHOLE else msgpack.packb({META_KEY: view})


def view_in(meta: bytes | None) -> View:
    """Any sender can write this key, so a value that is no view counts as none."""
    if not meta or META_KEY.encode() not in meta:
        return WHOLE
    try:
        return View.unpacked(unpack_meta(meta)[META_KEY])
    except (ConfigError, LookupError, TypeError, ValueError):
        return WHOLE


def _region(value: object) -> Box | None:
    if value is None:
        return None
    try:
        whole = (
            int(side) if isinstance(side, float) and side.is_integer() else side
            for side in map(checks.unquoted, checks.listed(value))
        )
        x0, y0, x1, y1 = (checks.whole("region", side, 0, _MAX_SIDE) for side in whole)
        if x0 < x1 and y0 < y1:
            return x0, y0, x1, y1
    except (ConfigError, ValueError):
        pass
    raise ConfigError(
        "region is two corners in whole pixels, [x0, y0, x1, y1], with x0 below x1 and y0 below y1, "
        f"not {quoted(value)}."
    )


def _quarter_turn(value: object) -> int:
    try:
        if not isinstance(value, bool) and (degrees := float(value)) % 90 == 0:  # type: ignore[arg-type]
            return int(degrees) % 360
    except (TypeError, ValueError, OverflowError):
        pass
    raise ConfigError(f"rotate must be 0, 90, 180 or 270 degrees clockwise, not {quoted(value)}.")
