"""A picture as it lies in memory: its planes, and what their samples mean. No torch."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from ringbatch.errors import ConfigError, FrameError, quoted
from ringbatch.frames.arrays import Array
from ringbatch.frames.copying import Copy, copy_past_cache
from ringbatch.frames.spec import CARRIERS, notation
from ringbatch.transform.colors import FORMATS, MATRICES
from ringbatch.transform.recipe import Recipe
from ringbatch.transform.view import WHOLE, View

_DTYPE_NAMES = {"B": "uint8", "H": "uint16", "f": "float32"}


@dataclass(frozen=True, eq=False)
class Image:
    """Its planes are NumPy arrays or torch tensors, with any strides. Nothing is copied.

    rgb, bgr            one `[H,W,3 or 4]`, or an `[H,W]` for each channel, such as `tuple(chw)`
    grey, bayer_*       one `[H,W]`
    i420, i422, i444    Y `[H,W]`, then U and V `[h,w]`, whose halved sides are rounded up
    nv12, nv21, p010    Y `[H,W]`, then the pairs of U and V, `[h,w,2]`
    yuyv, uyvy          one `[H,W,2]`, with W even

    `bits` is how many bits of a uint16 sample are used. Where `bits`, `matrix` or `full_range` is None, the recipe's
    holds. If neither has `bits`, the samples are measurements, such as depths, and keep their values.
    """

    color: str
    planes: Sequence[Array]
    bits: int | None = None
    matrix: str | None = "bt601"
    full_range: bool | None = False
    view: View = WHOLE  # What its camera or its video says of it.

    def __post_init__(self) -> None:
        object.__setattr__(self, "planes", tuple(self.planes))
        if self.color not in FORMATS:
            raise FrameError(f"an image's color is one of {', '.join(FORMATS)}, not {quoted(self.color)}.")
        if self.matrix is not None and self.matrix not in MATRICES:
            raise FrameError(f"an image's matrix is one of {', '.join(MATRICES)}, not {quoted(self.matrix)}.")
        if self.bits is not None and self.bits not in range(8, 17):
            raise FrameError(f"an image has 8 to 16 bits, not {quoted(self.bits)}.")
        if not self._planes_fit():
            came = ", ".join(notation(dtype_name(plane), plane.shape) for plane in self.planes[:5])
            dtypes = " or ".join(FORMATS[self.color].dtypes)
            raise FrameError(f"[{came}] are not the planes of one {self.color} image, which are all {dtypes}.")

    @classmethod
    def of(cls, image: "Image | Array", recipe: Recipe) -> "Image":
        """The single array that a driver gives, read as the recipe says. An Image takes what it leaves open."""
        full_range = recipe.range == "full"
        if isinstance(image, Image):
            bits = image.bits or recipe.bits
            if bits == image.bits and image.matrix and image.full_range is not None:
                return image
            full_range = full_range if image.full_range is None else image.full_range
            return replace(image, bits=bits, matrix=image.matrix or recipe.matrix, full_range=full_range)
        size = recipe.size_of(tuple(image.shape))
        if not size:
            came = notation(dtype_name(image), image.shape)
            raise FrameError(f"{came} is not one {recipe.color} image, which is {recipe.shape_text}.")
        return cls(recipe.color, _split(image, size, recipe), recipe.bits, recipe.matrix, full_range)

    @classmethod
    def from_buffers(
        cls, color: str, size: tuple[int, int], buffers: Sequence[tuple[Any, int]], dtype: str = "uint8", **more: Any
    ) -> "Image":
        """From each plane's memory and the bytes from row to row, such as `(plane, plane.line_size)` of PyAV's.

        `color` can also be "rgba" or "bgra". `more` is `bits`, `matrix` and `full_range`.
        """
        channels, color = (4, color[:3]) if color in ("rgba", "bgra") else (3, color)
        form, item = FORMATS[color], np.dtype(dtype).itemsize
        chroma = form.chroma_size(size)
        shapes: dict[str, list[tuple[int, ...]]] = {
            "pixels": [(*size, channels)] if len(buffers) == 1 else [size] * 3,
            "planar": [size, chroma, chroma],
            "semiplanar": [size, (*chroma, 2)],
            "pairs": [(size[0], 2 * chroma[1], 2)],
        }
        try:
            planes: list[Array] = [
                np.ndarray(shape, dtype, memory, 0, (row_bytes, *(item * n for n in (*shape[2:], 1))))
                for shape, (memory, row_bytes) in zip(shapes.get(form.packing, [size]), buffers, strict=False)
            ]
        except (TypeError, ValueError) as error:
            raise FrameError(f"the buffers don't hold a {size[1]}x{size[0]} {color} image: {error}.") from None
        image = cls(color, planes, **more)
        if image.size == tuple(size):
            return image
        luma, *chromas = image.components  # The last pair of an odd row has one pixel.
        return cls("i422", (luma[:, : size[1]], *chromas), **more)

    @property
    def size(self) -> tuple[int, int]:
        """Height and width."""
        height, width = self.planes[0].shape[:2]
        return height, width

    @property
    def dtype(self) -> str:
        return dtype_name(self.planes[0])

    @property
    def is_depth(self) -> bool:
        return self.color == "grey" and self.dtype == "uint16" and not self.bits

    @property
    def components(self) -> Sequence[Array]:
        """Views with two axes: R, G and B, or Y, U and V, or the one plane of a grey or Bayer image."""
        first, packing = self.planes[0], FORMATS[self.color].packing
        if packing == "pixels":
            channels = (first[..., 0], first[..., 1], first[..., 2]) if first.ndim == 3 else self.planes[:3]
            return channels[::-1] if self.color == "bgr" else channels
        if packing == "semiplanar":
            u = int(self.color == "nv21")
            return first, self.planes[1][..., u], self.planes[1][..., 1 - u]
        if packing == "pairs":
            y = int(self.color == "uyvy")
            return first[..., y], first[:, 0::2, 1 - y], first[:, 1::2, 1 - y]
        return self.planes

    @property
    def nbytes(self) -> int:
        """The bytes of its planes without their padding, as `write_to` writes them."""
        return sum(math.prod(plane.shape) for plane in self.planes) * CARRIERS[self.dtype].itemsize

    def with_planes(self, planes: Sequence[Array]) -> "Image":
        """Another picture of the same kind. Nothing checks that the planes are like these."""
        image = object.__new__(Image)
        image.__dict__.update(self.__dict__, planes=tuple(planes))
        return image

    def with_view(self, view: View) -> "Image":
        image = object.__new__(Image)
        image.__dict__.update(self.__dict__, view=view)
        return image

    def on_host(self) -> "Image":
        """With NumPy arrays for planes. Only those on a GPU are copied."""
        if isinstance(self.planes[0], np.ndarray):
            return self
        return replace(self, planes=[plane.numpy(force=True) for plane in self.planes])

    def describe(self) -> list[Any]:
        """What `from_bytes` needs beside the bytes, as values that msgpack takes."""
        shapes = [list(plane.shape) for plane in self.planes]
        return [
            self.color,
            self.dtype,
            shapes,
            self.bits,
            self.matrix,
            self.full_range,
            *[self.view] * (self.view != WHOLE),
        ]

    def write_to(self, flat: Array, copy: Copy = copy_past_cache) -> None:
        """Writes the planes, one after another, to the first `nbytes` of a flat uint8 array or tensor."""
        for target, plane in zip(Image.from_bytes(flat, self.describe()).planes, self.planes, strict=True):
            copy(target, plane)

    @classmethod
    def from_bytes(cls, flat: Array, description: Sequence[Any]) -> "Image":
        """A view of what `write_to` wrote. A tensor must start at a multiple of the size of a sample."""
        try:
            color, dtype, shapes, bits, matrix, full_range, *views = description
            carrier = CARRIERS[dtype] if isinstance(flat, np.ndarray) else getattr(sys.modules["torch"], dtype)
            planes, start = [], 0
            for shape in shapes:
                end = start + math.prod(shape) * CARRIERS[dtype].itemsize
                planes.append(flat[start:end].view(carrier).reshape(shape))
                start = end
            return cls(color, planes, bits, matrix, full_range, *map(View.unpacked, views))
        except (ConfigError, AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise FrameError(f"{len(flat)} bytes don't hold the image {quoted(description)}: {error}") from None

    def _planes_fit(self) -> bool:
        form, shapes = FORMATS[self.color], [tuple(plane.shape) for plane in self.planes]
        if not shapes or len(shapes[0]) < 2 or min(shapes[0]) < 1 or self.dtype not in form.dtypes:
            return False
        if any(plane.dtype != self.planes[0].dtype for plane in self.planes[1:]):
            return False
        size = self.size
        match form.packing:
            case "pixels":
                return shapes in ([(*size, 3)], [(*size, 4)], [size] * 3, [size] * 4)
            case "planar":
                return shapes == [size, *[form.chroma_size(size)] * 2]
            case "semiplanar":
                return shapes == [size, (*form.chroma_size(size), 2)]
            case "pairs":
                return shapes == [(*size, 2)] and not size[1] % 2
        return shapes == [size] and (form.packing == "grey" or min(size) >= 2)


def on_host(array: Array) -> Array:
    """One of a chunk's arrays, or its list of one image, in NumPy. Only what is on a GPU is copied."""
    if isinstance(array, list):
        return [array[0].on_host()]
    return array if isinstance(array, np.ndarray) else array.numpy(force=True)


def as_tensor(plane: Array) -> Array:
    """For callers that have imported torch. It is a view unless torch can't address the plane."""
    if not isinstance(plane, np.ndarray):
        return plane
    if not (plane.dtype.isnative and plane.flags.aligned and min(plane.strides) >= 0):
        plane = plane.astype(plane.dtype.newbyteorder("="), order="C")
    if not plane.flags.writeable:  # Images are only read, but torch would warn that it can't enforce that.
        about = plane.__array_interface__
        plane = np.asarray(SimpleNamespace(__array_interface__=about | {"data": (about["data"][0], False)}, base=plane))
    return sys.modules["torch"].from_numpy(plane)


def dtype_name(plane: Array) -> str:
    if isinstance(plane, np.ndarray):
        return _DTYPE_NAMES.get(plane.dtype.char) or plane.dtype.name
    return str(plane.dtype).removeprefix("torch.")


def _split(array: Array, size: tuple[int, int], recipe: Recipe) -> list[Array]:
    """The planes of a driver's array, without the padding at the end of their rows."""
    form, (height, width) = FORMATS[recipe.color], size
    chroma_height, chroma_width = form.chroma_size(size)
    if recipe.channels_first:
        return [plane[:, :width] for plane in array]
    if form.packing == "semiplanar":
        return [array[:height, :width], array[height:, : 2 * chroma_width].reshape(chroma_height, chroma_width, 2)]
    if form.packing == "planar":
        return [array[:height, :width], *array[height:].reshape(2, chroma_height, -1)[:, :, :chroma_width]]
    return [array[:, :width, 0] if array.ndim > recipe.rank else array[:, :width]]
