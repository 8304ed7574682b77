"""Random conversions, and the obvious slow way to do them: in float64, at full size, one step after another."""

from dataclasses import dataclass

import numpy as np
import PIL.Image
import torch
from torch.nn.functional import interpolate

from ringbatch.frames.spec import Field
from ringbatch.transform.colors import FORMATS
from ringbatch.transform.converter import Converter
from ringbatch.transform.image import Image
from ringbatch.transform.recipe import Recipe

FRAME_DTYPES = "float32", "uint8", "uint16", "float16", "bfloat16"
LAYOUTS = {
    "dense": lambda plane: plane,
    "padded": lambda plane: np.concatenate([plane, plane[:, :3]], 1)[:, : plane.shape[1]],
    "upside down": lambda plane: plane[::-1].copy()[::-1],
    "mirrored": lambda plane: plane[:, ::-1].copy()[:, ::-1],
    "transposed": np.asfortranarray,
    "big-endian": lambda plane: plane.astype(plane.dtype.newbyteorder(">")),
    "unaligned": lambda plane: np.ndarray(plane.shape, plane.dtype, b"\0" + plane.tobytes(), 1),
}
KR_KB = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722), "bt2020": (0.2627, 0.0593)}


@dataclass
class Conversion:
    """`samples` are the components as numbers: R, G and B, or Y, U and V, or one plane."""

    samples: list
    image: Image
    recipe: Recipe
    field: Field
    crop: tuple | None

    @property
    def plan(self):
        return Converter(self.recipe, self.field).plan(self.image, self.crop)

    def blank(self):
        return np.full(self.field.shape, 77, self.field.carrier)

    def check(self, out, levels=0.01):
        """To within that many grey levels of 255, beside the rounding to the frame's dtype."""
        got = torch.from_numpy(out).view(getattr(torch, self.field.dtype)).double().numpy()
        expected, white = self._expected()
        levels = 2.01 if self.plan.rounds_as_pillow else levels  # A tie may fall either way, in each pass.
        atol = levels * white / 255 * self.recipe.scale / min(self.recipe.std)
        if self.field.dtype in ("uint8", "uint16"):
            expected, atol = expected.clip(0, np.iinfo(out.dtype).max), atol + 0.5
        rtol = {"float16": 2**-11, "bfloat16": 2**-8}.get(self.field.dtype, 0)
        np.testing.assert_allclose(got, expected, rtol, atol)

    def _expected(self):
        recipe, image, (channels, *frame) = self.recipe, self.image, self.field.shape
        (box, *_), resized, skip, (y, x, *size) = recipe.geometry(image.size, tuple(frame), self.crop)
        planes = upright(
            self._full_size()[:, box[0] : box[0] + box[2], box[1] : box[1] + box[3]], recipe.rotate, recipe.flip
        )
        if self.plan.interpolation == "nearest":
            rows, columns = (
                (2 * np.arange(n) + 1) * of // (2 * n) for n, of in zip(resized, planes.shape[1:], strict=True)
            )
            planes = planes[:, rows][:, :, columns]
        elif self.plan.rounds_as_pillow:  # It resizes the image as that lies in memory, and not upright.
            kind, order = PIL.Image.Resampling[f"BI{self.plan.interpolation.upper()}"], 1 if recipe.rotate % 180 else -1
            planes = planes.swapaxes(1, 2) if order == 1 else planes
            pictures = [PIL.Image.fromarray(it.astype("u1")).resize(resized[::order], kind) for it in planes]
            planes = np.array([np.asarray(it) for it in pictures], float)
            planes = planes.swapaxes(1, 2) if order == 1 else planes
        elif recipe.antialias:
            kind = PIL.Image.Resampling[f"BI{self.plan.interpolation.upper()}"]
            pictures = [PIL.Image.fromarray(it.astype("f4")).resize(resized[::-1], kind) for it in planes]
            planes = np.array([np.asarray(it) for it in pictures], float)
        else:
            mode = f"bi{self.plan.interpolation}"
            planes = interpolate(torch.from_numpy(planes.copy())[None], resized, mode=mode)[0].numpy()
        planes = planes[:, skip[0] : skip[0] + size[0], skip[1] : skip[1] + size[1]]
        bits = 8 if image.dtype == "uint8" else image.bits
        white = 2**bits - 1 if bits else 255
        if FORMATS[image.color].is_yuv:
            planes = from_yuv(*planes, bits, image.matrix, image.full_range) * white
        elif image.dtype != "float32":
            planes = planes.clip(0, white if bits else None)
        if self.field.dtype != "uint16":
            planes, white = planes * 255 / white, 255
        if channels == 1 and len(planes) == 3:
            planes = np.tensordot([0.299, 0.587, 0.114], planes, 1)[None]
        pixels = np.full(self.field.shape, recipe.fill, float)
        pixels[:, y : y + size[0], x : x + size[1]] = planes[::-1] if recipe.to == "bgr" else planes
        mean, std = (np.reshape(values, (-1, 1, 1)) for values in (recipe.mean, recipe.std))
        return (pixels * recipe.scale - mean) / std, white

    def _full_size(self):
        color, (height, width) = self.image.color, self.image.size
        if color.startswith("bayer"):
            return demosaiced(self.samples[0], color[-4:])
        first, *others = self.samples
        down, across = FORMATS[color].halved
        others = [plane[np.arange(height) >> down][:, np.arange(width) >> across] for plane in others]
        return np.array([first, *others], float)


def upright(planes, rotate=0, flip="none"):
    """For `[C,H,W]`."""
    axes = {"none": (), "vertical": (1,), "horizontal": (2,), "both": (1, 2)}[flip]
    return np.flip(np.rot90(planes, -rotate // 90, (1, 2)), axes)


def from_yuv(y, u, v, bits, matrix, full_range):
    step, (kr, kb) = 2 ** (bits - 8), KR_KB[matrix]
    y = y / (2**bits - 1) if full_range else (y / step - 16) / 219
    u, v = ((plane - 128 * step) / (2**bits - 1 if full_range else 224 * step) for plane in (u, v))
    red, blue = y + 2 * (1 - kr) * v, y + 2 * (1 - kb) * u
    return np.clip([red, (y - kr * red - kb * blue) / (1 - kr - kb), blue], 0, 1)


def demosaiced(mosaic, pattern):
    height, width = mosaic.shape
    colors = np.tile(np.reshape(list(pattern), (2, 2)), (height, width))[:height, :width]

    def mean_of_neighbours(mask):
        windows = np.lib.stride_tricks.sliding_window_view
        sums = [windows(np.pad(part, 1, "reflect"), (3, 3)).sum((2, 3)) for part in (mosaic * mask, mask)]
        return np.where(mask, mosaic, sums[0] / sums[1])

    return np.array([mean_of_neighbours(colors == color) for color in "rgb"], float)


def planes_of(color, samples, random):
    first, *others = samples
    if color in ("rgb", "bgr"):
        channels = [*(samples if color == "rgb" else samples[::-1]), *[first] * random.integers(2)]
        return channels if random.random() < 0.25 else [np.stack(channels, 2)]
    if color in ("nv12", "nv21", "p010"):
        return [first, np.stack(others[::-1] if color == "nv21" else others, 2)]
    if color in ("yuyv", "uyvy"):
        pair = [first, np.stack(others, 2).reshape(first.shape)]
        return [np.stack(pair if color == "yuyv" else pair[::-1], 2)]
    return samples


def random_conversion(color, seed):
    random, form = np.random.default_rng(seed), FORMATS[color]

    def one_of(*values):
        return values[random.integers(len(values))]

    def sides(least=1):
        return tuple(int(max(least, one_of(1, 2, *random.integers(1, most, 5)))) for most in (24, 150))

    height, width = sides(2 if form.packing == "mosaic" else 1)
    size, dtype = (height, width + width % 2 * (form.packing == "pairs")), one_of(*form.dtypes)
    bits = one_of(8, 10, 12, 16, *[None] * (not form.is_yuv)) if dtype == "uint16" else None
    shapes = [size, *[form.chroma_size(size)] * 2][: 1 if form.packing in ("grey", "mosaic") else 3]
    samples = [random.integers(0, 2 ** (bits or 8), shape).astype(dtype) for shape in shapes]
    layout = one_of(*LAYOUTS, *["dense", "padded"] * 4)
    stored = [plane << (16 - bits) for plane in samples] if color == "p010" else samples
    planes = [LAYOUTS[layout](plane) for plane in planes_of(color, stored, random)]
    image = Image(color, planes, bits, one_of(*KR_KB), one_of(False, True))

    field = Field("", one_of(*FRAME_DTYPES), (one_of(1, 3, 3), *one_of(size, sides(), sides(), sides())))
    table = {"to": one_of("rgb", "bgr"), "resize": one_of("stretch", "crop", "letterbox"), "fill": one_of(0, 114)}
    table |= {"interpolation": one_of("auto", "linear", "cubic", "cubic", "nearest")}
    table |= {"antialias": table["interpolation"] != "nearest" and one_of(False, True)}
    table |= {"crop_fraction": None if table["resize"] == "letterbox" else one_of(None, None, 0.875, 0.5, 1)}
    table |= {"rotate": one_of(0, 0, 90, 180, 270), "flip": one_of("none", "none", "horizontal", "vertical")}
    if random.random() < 0.5:
        mean, std = random.uniform(0.2, 0.9, (2, field.shape[0])).tolist()
        table |= {"scale": one_of(1 / 255, 0.5), "mean": mean, "std": std}
    top, left = (int(random.integers(side)) for side in size)
    crop = top, left, *(int(random.integers(room) + 1) for room in (size[0] - top, size[1] - left))
    return Conversion(samples, image, Recipe.checked(table, field.shape[0]), field, one_of(None, None, crop))
