"""Conversion in torch's own operations. The kernels are checked against it, and it does what they can't."""

import functools

import torch
from torch.nn import functional

from ringbatch.frames.arrays import Array
from ringbatch.transform.colors import FORMATS, MATRICES, red_site
from ringbatch.transform.image import Image, as_tensor
from ringbatch.transform.levels import Levels
from ringbatch.transform.plan import Plan
from ringbatch.transform.view import Box, Cut


@torch.no_grad()
def convert(image: Image, out: Array, plan: Plan) -> None:
    recipe, field, levels, target = plan.recipe, plan.field, plan.levels, plan.geometry.target
    slot = torch.as_tensor(out).view(getattr(torch, field.dtype))
    planes = _fitted(_upright(_full_planes(image, slot.device), plan.geometry.source), plan)
    if target[2:] != field.shape[1:]:
        for channel, fill in zip(slot, levels.fill, strict=True):
            _store(torch.full((1, 1), fill, device=slot.device), 1, 0, channel)
    channels = _coloured(planes, levels, len(slot))
    if (image.color == "bgr") != (recipe.to == "bgr") and len(slot) == 3:
        channels.reverse()
    elif len(slot) == 1 and len(channels) == 3:
        weights = MATRICES["bt601"][:: -1 if image.color == "bgr" else 1]
        channels = [functools.reduce(torch.add, (plane * w for plane, w in zip(channels, weights, strict=True)))]
    for plane, gain, offset, channel in zip(channels, levels.gain, levels.offset, _part(slot, target), strict=True):
        _store(plane, gain, offset, channel)


def _full_planes(image: Image, device: torch.device) -> torch.Tensor:
    """`[1 or 3,H,W]`: grey, YUV, RGB, or BGR if it came so."""
    image = Image(image.color, [as_tensor(plane).to(device) for plane in image.planes])
    form, first, (height, width) = FORMATS[image.color], image.planes[0], image.size
    if form.packing == "mosaic":
        return _demosaiced(first.float(), red_site(image.color))
    if not form.is_yuv:
        if len(image.planes) > 1:
            return torch.stack([_computable(plane) for plane in image.planes[:3]])
        return torch.as_tensor(first.permute(2, 0, 1)[:3] if first.ndim == 3 else first[None])
    luma, *chromas = map(_computable, image.components)
    down, across = (1 << halved for halved in form.halved)
    planes = luma.new_empty(3, height, width)
    planes[0] = luma
    for plane, chroma in zip(planes[1:], chromas, strict=True):
        wide = torch.stack([chroma] * across, 2).flatten(1)[:, :width]
        for first in range(down):
            plane[first::down] = wide[: len(plane[first::down])]
    return planes


def _computable(plane: torch.Tensor) -> torch.Tensor:
    """Few of torch's operations take uint16."""
    return plane.float() if plane.dtype is torch.uint16 else plane


def _demosaiced(mosaic: torch.Tensor, red: tuple[int, int]) -> torch.Tensor:
    """A colour that a pixel lacks is the mean of its nearest neighbours of that colour. Edges are mirrored."""
    sparse = mosaic.new_zeros(3, *mosaic.shape)
    row, column = red
    for channel, top, left in (0, row, column), (1, row, 1 - column), (1, 1 - row, column), (2, 1 - row, 1 - column):
        sparse[channel, top::2, left::2] = mosaic[top::2, left::2]
    padded = functional.pad(sparse, (1, 1, 1, 1), mode="reflect")
    beside = padded[:, :, :-2] + padded[:, :, 2:]
    sides, corners = beside[:, 1:-1] + padded[:, :-2, 1:-1] + padded[:, 2:, 1:-1], beside[:, :-2] + beside[:, 2:]
    full = sparse + sides / 2 + corners / 4
    full[1] = sparse[1] + sides[1] / 4
    return full


def _upright(planes: torch.Tensor, cut: Cut) -> torch.Tensor:
    planes = _part(planes, cut.box).swapaxes(1, 1 + cut.transposed)
    return (
        _computable(planes).flip([1 + axis for axis in (0, 1) if cut.mirrored[axis]]) if any(cut.mirrored) else planes
    )


def _fitted(planes: torch.Tensor, plan: Plan) -> torch.Tensor:
    _, resized, skip, target = plan.geometry
    if not plan.geometry.resizes:
        return _part(planes, (*skip, *target[2:]))
    if resized == target[2:] and not plan.rounds_as_pillow:
        planes = _resized(planes, resized, plan)
    else:
        across = int(not plan.geometry.source.transposed)
        for axis in across, 1 - across:
            size = (planes.shape[1], resized[1]) if axis else (resized[0], planes.shape[2])
            planes = _resized(planes.float(), size, plan).narrow(1 + axis, skip[axis], target[2 + axis])
            planes = (planes.clamp(0, 255) + 0.5).floor() if plan.rounds_as_pillow else planes
    overshoots = plan.interpolation == "cubic" and not plan.levels.to_rgb and plan.dtype != "float32"
    return planes.clamp(0, plan.levels.white) if overshoots else planes


def _resized(planes: torch.Tensor, size: tuple[int, ...], plan: Plan) -> torch.Tensor:
    planes, antialias = _computable(planes), plan.recipe.antialias
    if plan.interpolation == "nearest":  # As torch's "nearest-exact", in whole numbers so that ties fall one way.
        for axis, count in enumerate(size, 1):
            centres = torch.arange(1, 2 * count, 2, device=planes.device) * planes.shape[axis]
            planes = planes.index_select(axis, centres // (2 * count))
        return planes
    if antialias and size[1] == 1 < size[0]:  # Torch would give every row the first one's value.
        return _resized(planes.mT, size[::-1], plan).mT
    if plan.interpolation == "cubic":
        return functional.interpolate(planes[None].float(), size, mode="bicubic", antialias=antialias)[0]
    # Resizing bytes is faster but rounds, and YUV's matrix would magnify that.
    if planes.dtype is not torch.uint8 or not planes.is_cpu or plan.levels.to_rgb:
        if planes.is_cpu and not antialias and planes.shape[1] > 2 * size[0]:
            planes = _fewer_rows(planes, size[0])
        return functional.interpolate(planes[None].float(), size, mode="bilinear", antialias=antialias)[0]
    # Adding the batch axis this way lets torch see that HWC pixels are channels-last, which is faster.
    batch = planes.permute(1, 2, 0)[None].permute(0, 3, 1, 2)
    resize = functools.partial(functional.interpolate, mode="bilinear", antialias=antialias)
    if batch.shape[2] > 2 * size[0]:
        batch = resize(batch, (size[0], batch.shape[3]))  # Rows first, so that most of them are never read.
    return resize(batch, size)[0]


def _fewer_rows(planes: torch.Tensor, count: int) -> torch.Tensor:
    """Under half as many, so that only the rows that are needed become floats."""
    places = (torch.arange(count, dtype=torch.float64, device=planes.device) + 0.5) * planes.shape[1] / count - 0.5
    upper, lower = (planes.index_select(1, places.long() + step).float() for step in (0, 1))
    return upper.lerp_(lower, places.frac().float()[:, None])


def _coloured(planes: torch.Tensor, levels: Levels, channels: int) -> list[torch.Tensor]:
    if len(planes) == 1:
        return [planes[0]] * channels
    if not levels.to_rgb:
        return [_computable(plane) for plane in planes]
    # Not as a matrix product, whose precision on a GPU depends on the program's settings.
    y, u, v = planes.float()
    return [(y * a + u * b + v * c + d).clamp_(0, levels.white) for a, b, c, d in levels.to_rgb]


def _store(plane: torch.Tensor, gain: float, offset: float, out: torch.Tensor) -> None:
    if (gain, offset) != (1, 0):
        plane = out.copy_(plane) if out.dtype is torch.float32 else plane.to(torch.float32, copy=True)
        plane.mul_(gain).add_(offset)
    if not out.is_floating_point() and plane.dtype is not out.dtype:
        limits = torch.iinfo(out.dtype)
        plane = plane.float().nan_to_num(0).round_().clamp_(limits.min, limits.max)
    if plane is not out:
        out.copy_(plane)


def _part(planes: torch.Tensor, box: Box) -> torch.Tensor:
    top, left, height, width = box
    return planes[:, top : top + height, left : left + width]
