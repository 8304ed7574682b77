"""Draws a batch for a person to look at: a tile for each frame, oldest first."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from ringbatch.consumer.batch.batch import Batch
from ringbatch.errors import ConfigError, quoted
from ringbatch.frames.spec import Field, Spec
from ringbatch.transform.conversion import recipe_of
from ringbatch.transform.recipe import Recipe

_MAX_TILE = 480
_MIN_CELL = 160
CAPTION = 14
GAP = 2
# From the lowest point to the highest.
_HEIGHT_COLOURS = np.array([(40, 90, 255), (40, 220, 140), (255, 230, 40), (255, 70, 40)])


def contact_sheet(batch: Batch, spec: Spec, name: str | None) -> Image.Image:
    ages = (time.monotonic_ns() - batch.arrivals) / 1e9
    captions = [caption(*about) for about in zip(batch.seqs, ages, batch.sources, strict=True)]
    return sheet_of(lambda field: [batch[field][row] for row in range(len(batch))], captions, spec, name)


def caption(seq: int, age: float, source: str) -> str:
    return f"#{seq}  {age:.2f} s  {ascii(source)[1:-1]}"


def sheet_of(frames_of: Callable[[str], list[Any]], captions: list[str], spec: Spec, name: str | None) -> Image.Image:
    fields = [field for field in spec.fields if name in (None, field.name) and (_is_image(field) or _is_cloud(field))]
    if not fields:
        which = f"field {quoted(name)} of " * bool(name)
        raise ConfigError(
            f"can't draw {which}{spec}. It takes images with 1, 3 or 4 channels, or points with x, y and z."
        )
    frames = frames_of(fields[0].name)
    recipe = recipe_of(spec, spec.fields.index(fields[0]))
    tiles = _top_views(frames) if _is_cloud(fields[0]) else _pictures(frames, recipe)
    width, height = max(_MIN_CELL, tiles[0].width) + GAP, tiles[0].height + CAPTION + GAP
    columns = math.ceil(math.sqrt(len(tiles)))
    sheet = Image.new("RGB", (columns * width, -(-len(tiles) // columns) * height), (48, 48, 48))
    for index, tile in enumerate(tiles):
        cell = Image.new("RGB", (width - GAP, height - GAP), (24, 24, 24))
        cell.paste(tile)
        ImageDraw.Draw(cell).text((2, tile.height + 1), captions[index])
        sheet.paste(cell, (index % columns * width, index // columns * height))
    return sheet


def _is_cloud(field: Field) -> bool:
    """Rows of a few columns, unlike a grey image."""
    narrow = len(field.shape) == 2 and 3 <= field.shape[1] <= 16
    return narrow and not field.dtype.startswith("complex") and (field.ragged or "float" in field.dtype)


def _is_image(field: Field) -> bool:
    shape = field.shape
    coloured = len(shape) == 3 and (shape[0] in (1, 3, 4) or shape[2] in (1, 3, 4))
    return (len(shape) == 2 or coloured) and not field.ragged and not field.dtype.startswith("complex")


def _pictures(frames: list[Any], recipe: Recipe | None) -> list[Image.Image]:
    small = np.stack([_channels_last(frame) for frame in frames])
    as_sent = not frames[0].is_floating_point()
    if recipe:
        small = (small * np.array(recipe.std) + np.array(recipe.mean)) / (recipe.scale or 1)
        small = small[..., ::-1] if recipe.to == "bgr" else small
        as_sent = as_sent or recipe.scale != 1
    finite = small[np.isfinite(small)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    if not as_sent and low > -0.01 and high < 1.01:
        small = small * 255
    elif low < -2 or high > 257:  # Depths, or values normalised in some way that isn't known here.
        small = (small - low) * (255 / ((high - low) or 1))
    pixels = np.nan_to_num(small, posinf=0).round().clip(0, 255).astype(np.uint8)
    return [Image.fromarray(np.broadcast_to(frame, (*frame.shape[:2], 3))) for frame in pixels]


def _channels_last(frame: Any) -> NDArray[Any]:
    if frame.ndim == 2:
        frame = frame[..., None]
    elif frame.shape[0] in (1, 3, 4):
        frame = frame.permute(1, 2, 0)
    step = -(-max(frame.shape[:2]) // _MAX_TILE)
    return np.asarray(frame[::step, ::step, :3].float().numpy())


def _top_views(frames: list[Any]) -> list[Image.Image]:
    """As in ROS: x is up the page, y is to the left, and colour shows z. All tiles have one scale."""
    clouds = [cloud[np.isfinite(cloud).all(1)] for cloud in (frame[:, :3].double().numpy() for frame in frames)]
    every = np.concatenate([cloud[:: max(1, len(cloud) // 20_000)] for cloud in clouds])
    low, high = np.percentile(every, [0.5, 99.5], axis=0) if len(every) else np.zeros((2, 3))
    centre, span = (low + high) / 2, 1.1 * max((high - low)[:2]) or 1.0
    tiles = []
    for cloud in clouds:
        cloud = cloud[np.argsort(cloud[:, 2])]  # So that the highest point of a pixel is drawn last.
        places = np.floor((0.5 - (cloud[:, :2] - centre[:2]) / span) * _MAX_TILE)
        inside = ((places >= 0) & (places < _MAX_TILE)).all(1)
        heights, stops = cloud[inside, 2], np.linspace(low[2], high[2], len(_HEIGHT_COLOURS))
        pixels = np.zeros((_MAX_TILE, _MAX_TILE, 3), np.uint8)
        pixels[tuple(places[inside].astype(int).T)] = np.stack(
            [np.interp(heights, stops, c) for c in _HEIGHT_COLOURS.T], 1
        )
        tiles.append(Image.fromarray(pixels))
    return tiles
