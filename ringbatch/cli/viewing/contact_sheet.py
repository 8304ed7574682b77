"""Draws a batch for a person to look at: a tile for each frame, oldest first."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw

from ringbatch.cli.viewing import looks
from ringbatch.consumer.batch.batch import Batch
from ringbatch.errors import ConfigError, quoted
from ringbatch.frames.spec import Spec
from ringbatch.transform.conversion import recipe_of
from ringbatch.transform.recipe import Recipe

_MAX_TILE = 480
_MIN_CELL = 160
CAPTION = 14
GAP = 2


def contact_sheet(batch: Batch, spec: Spec, name: str | None) -> Image.Image:
    ages = (time.monotonic_ns() - batch.arrivals) / 1e9
    captions = [caption(*about) for about in zip(batch.seqs, ages, batch.sources, strict=True)]
    return sheet_of(lambda field: [batch[field][row] for row in range(len(batch))], captions, spec, name)


def caption(seq: int, age: float, source: str) -> str:
    return f"#{seq}  {age:.2f} s  {ascii(source)[1:-1]}"


def sheet_of(frames_of: Callable[[str], list[Any]], captions: list[str], spec: Spec, name: str | None) -> Image.Image:
    fields = [
        field
        for field in spec.fields
        if name in (None, field.name) and (looks.is_image(field) or looks.is_cloud(field))
    ]
    if not fields:
        which = f"field {quoted(name)} of " * bool(name)
        raise ConfigError(
            f"can't draw {which}{spec}. It takes images with 1, 3 or 4 channels, or points with x, y and z."
        )
    frames = frames_of(fields[0].name)
    recipe = recipe_of(spec, spec.fields.index(fields[0]))
    tiles = _top_views(frames) if looks.is_cloud(fields[0]) else _pictures(frames, recipe)
    width, height = max(_MIN_CELL, tiles[0].width) + GAP, tiles[0].height + CAPTION + GAP
    columns = math.ceil(math.sqrt(len(tiles)))
    sheet = Image.new("RGB", (columns * width, -(-len(tiles) // columns) * height), (48, 48, 48))
    for index, tile in enumerate(tiles):
        cell = Image.new("RGB", (width - GAP, height - GAP), (24, 24, 24))
        cell.paste(tile)
        ImageDraw.Draw(cell).text((2, tile.height + 1), captions[index])
        sheet.paste(cell, (index % columns * width, index // columns * height))
    return sheet


def _pictures(frames: list[Any], recipe: Recipe | None) -> list[Image.Image]:
    images = [looks.channels_last(frame) for frame in frames]
    step = -(-max(images[0].shape[:2]) // _MAX_TILE)
    pixels = looks.as_bytes(torch.stack([image[::step, ::step] for image in images]), recipe)
    return [Image.fromarray(np.broadcast_to(frame, (*frame.shape[:2], 3))) for frame in pixels]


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
        pixels = np.zeros((_MAX_TILE, _MAX_TILE, 3), np.uint8)
        pixels[tuple(places[inside].astype(int).T)] = looks.height_colours(cloud[inside, 2], low[2], high[2])
        tiles.append(Image.fromarray(pixels))
    return tiles
