"""Boxes that a model has found in a batch's frames."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ringbatch.errors import ConfigError, quoted
from ringbatch.frames.labels import unpack_meta
from ringbatch.transform.placement import placements_in


def in_source(boxes: Any, metas: Sequence[bytes | None], names: Sequence[str], field: str | None) -> Any:
    """`metas` has one for each row. A tensor gives a tensor on its device, and all else an array."""
    if field is not None and field not in names:
        raise ConfigError(f"this batch has no field {quoted(field)}. It has {quoted(list(names))}.")
    table = checked_boxes(boxes, len(metas)).copy()
    for row in np.unique(table[:, 0]):
        found = dict(zip(names, placements_in(unpack_meta(metas[int(row)]), names), strict=True))
        if field is None and len(resized := [name for name in names if found[name]]) > 1:
            raise ConfigError(f"the fields {quoted(resized)} are images, so field must name the one with the boxes.")
        if placement := next(filter(None, found.values()), None) if field is None else found[field]:
            own = table[:, 0] == row
            table[own, 1:] = placement.in_source(table[own, 1:])
    if not isinstance(boxes, torch.Tensor):
        return table
    # 16-bit floats can't tell a large image's pixels apart.
    return torch.from_numpy(table).to(boxes.device, torch.promote_types(boxes.dtype, torch.float32))


def checked_boxes(boxes: Any, rows: int) -> NDArray[np.float64]:
    form = "boxes are numbers [n,5], each as row, x0, y0, x1, y1"
    try:
        table = np.asarray(boxes.detach().cpu().double() if isinstance(boxes, torch.Tensor) else boxes, np.float64)
    except (TypeError, ValueError, RuntimeError):
        raise ConfigError(f"{form}, not {quoted(boxes)}.") from None
    if table.shape == (0,):
        return table.reshape(0, 5)
    if table.ndim != 2 or table.shape[1] != 5:
        raise ConfigError(f"{form}, but these have the shape {list(table.shape)}.")
    good = np.isin(table[:, 0], np.arange(rows)) & np.isfinite(table).all(1)
    if not good.all():
        raise ConfigError(
            f"{form}, with a row from 0 to {rows - 1} and finite corners, not {table[~good][0].tolist()}."
        )
    return table
