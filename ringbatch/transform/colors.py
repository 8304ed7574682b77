"""The colour formats: the planes of each, and the shape of the single array that a camera's driver gives."""

from typing import NamedTuple


class Format(NamedTuple):
    """`packing` is how samples lie in planes. `halved` is whether U and V have half the rows, and half the columns."""

    packing: str
    shape_text: str
    dtypes: tuple[str, ...]
    halved: tuple[int, int] = (0, 0)

    @property
    def is_yuv(self) -> bool:
        return self.packing in ("planar", "semiplanar", "pairs")

    def chroma_size(self, size: tuple[int, int]) -> tuple[int, int]:
        return (size[0] + self.halved[0]) >> self.halved[0], (size[1] + self.halved[1]) >> self.halved[1]


DTYPES = "uint8", "uint16", "float32"
_PIXELS = Format("pixels", "[H,W,3 or 4]", DTYPES)
_NV12 = Format("semiplanar", "[H*3/2,W]", DTYPES[:1], (1, 1))
_YUYV = Format("pairs", "[H,W,2]", DTYPES[:1], (0, 1))
_BAYER = Format("mosaic", "[H,W]", DTYPES[:2])
FORMATS = {
    "rgb": _PIXELS,
    "bgr": _PIXELS,
    "grey": Format("grey", "[H,W]", DTYPES),
    "nv12": _NV12,
    "nv21": _NV12,
    "p010": _NV12._replace(dtypes=("uint16",)),
    "i420": Format("planar", "[H*3/2,W]", DTYPES[:2], (1, 1)),
    "i422": Format("planar", "[H*2,W]", DTYPES[:2], (0, 1)),
    "i444": Format("planar", "[3,H,W]", DTYPES[:2]),
    "yuyv": _YUYV,
    "uyvy": _YUYV,
    "bayer_rggb": _BAYER,
    "bayer_bggr": _BAYER,
    "bayer_grbg": _BAYER,
    "bayer_gbrg": _BAYER,
}

# The shares of red, green and blue in luma. A grey frame is made with BT.601's.
MATRICES = {"bt601": (0.299, 0.587, 0.114), "bt709": (0.2126, 0.7152, 0.0722), "bt2020": (0.2627, 0.678, 0.0593)}


def red_site(color: str) -> tuple[int, int]:
    """The row and column of red in a Bayer pattern's 2x2 cell."""
    return divmod(color.removeprefix("bayer_").index("r"), 2)
