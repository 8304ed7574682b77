"""Converts one image into its slot, on the ring's device."""

import functools
import warnings

import numpy as np
import torch
from torch.nn import functional

from ringbatch.frames.arrays import Array
from ringbatch.frames.spec import Field
from ringbatch.transform.recipe import Recipe

# BT.601. Cameras' YUV is limited range: Y from 16 to 235, and U and V within 112 of 128.
_LUMA = 0.299, 0.587, 0.114
_YUV_OFFSET = 16.0, 128.0, 128.0
_YUV_TO_RGB = (1.164384, 0.0, 1.596027), (1.164384, -0.391762, -0.812968), (1.164384, 2.017232, 0.0)

# Images are only read, so it is safe to view a message's bytes.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)


class Converter:
    def __init__(self, recipe: Recipe, field: Field) -> None:
        self._recipe, (self._channels, *size) = recipe, field.shape
        self._size, self._dtype = tuple(size), getattr(torch, field.dtype)

    @torch.no_grad()
    def convert(self, image: Array, out: Array) -> None:
        recipe, slot = self._recipe, torch.as_tensor(out).view(self._dtype)
        planes = self._planes(_tensor(image).to(slot.device))
        source, target = recipe.geometry((planes.shape[1], planes.shape[2]), self._size)
        planes = self._resized(_part(planes, source), target[2:])
        if target[2:] != self._size:
            for channel in range(self._channels):
                self._normalise(torch.full((1, 1), recipe.fill, device=slot.device), channel, slot[channel])
        for channel, plane in enumerate(self._coloured(planes)):
            self._normalise(plane, channel, _part(slot, target)[channel])

    def _planes(self, image: torch.Tensor) -> torch.Tensor:
        """`[1 or 3,H,W]`, in the image's own dtype and colours."""
        color = self._recipe.color
        if color == "grey":
            return image[None]
        if color == "nv12":
            luma, chroma = image.split(len(image) // 3 * 2)
            chroma = chroma.repeat_interleave(2, 0)
        elif color == "yuyv":
            luma, chroma = image.unbind(2)
        else:
            return (image if self._recipe.channels_first else image.permute(2, 0, 1))[:3]
        return torch.stack([luma, *(chroma[:, first::2].repeat_interleave(2, 1) for first in (0, 1))])

    def _resized(self, planes: torch.Tensor, size: tuple[int, ...]) -> torch.Tensor:
        if planes.shape[1:] == size:
            return planes
        if planes.dtype is not torch.uint8 or not planes.is_cpu:  # Only there can torch resize bytes.
            planes = planes.float()
        # Adding the batch axis this way lets torch see that HWC pixels are channels-last, which is faster.
        batch = planes.permute(1, 2, 0)[None].permute(0, 3, 1, 2)
        resize = functools.partial(functional.interpolate, mode="bilinear", antialias=self._recipe.antialias)
        if batch.dtype is torch.uint8 and batch.shape[2] > 2 * size[0]:
            batch = resize(batch, (size[0], batch.shape[3]))  # Rows first, so that most of them are never read.
        return resize(batch, size)[0]

    def _coloured(self, planes: torch.Tensor) -> list[torch.Tensor]:
        color = self._recipe.color
        if color == "grey":
            return [planes[0]] * self._channels
        if color in ("nv12", "yuyv"):
            offset, matrix = (torch.tensor(values, device=planes.device) for values in (_YUV_OFFSET, _YUV_TO_RGB))
            planes = torch.tensordot(matrix, planes - offset[:, None, None], 1).clamp_(0, 255)
        red, green, blue = reversed(planes.unbind()) if color == "bgr" else planes.unbind()
        if self._channels == 1:
            return [red.float() * _LUMA[0] + green.float() * _LUMA[1] + blue.float() * _LUMA[2]]
        return [red, green, blue] if self._recipe.to == "rgb" else [blue, green, red]

    def _normalise(self, plane: torch.Tensor, channel: int, out: torch.Tensor) -> None:
        recipe = self._recipe
        mean, std = (values[channel % len(values)] for values in (recipe.mean, recipe.std))
        if (recipe.scale, mean, std) != (1, 0, 1):
            plane = out.copy_(plane) if out.dtype is torch.float32 else plane.to(torch.float32, copy=True)
            plane.mul_(recipe.scale / std).sub_(mean / std)
        if not out.is_floating_point() and plane.dtype is not out.dtype:
            limits = torch.iinfo(out.dtype)
            plane = plane.float().round().clamp_(limits.min, limits.max)
        if plane is not out:
            out.copy_(plane)


def _tensor(image: Array) -> torch.Tensor:
    if isinstance(image, np.ndarray):
        viewable = image.dtype.isnative and image.flags.aligned and min(image.strides) >= 0
        return torch.from_numpy(image if viewable else image.astype(image.dtype.newbyteorder("="), order="C"))
    return torch.as_tensor(image)


def _part(planes: torch.Tensor, box: tuple[int, int, int, int]) -> torch.Tensor:
    top, left, height, width = box
    return planes[:, top : top + height, left : left + width]
