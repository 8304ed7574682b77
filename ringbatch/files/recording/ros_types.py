"""Arrays as ROS 2's own messages, where one fits. Each keeps every byte, so the array can be had back."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringbatch.errors import import_extra
from ringbatch.files.bags.types import VIDEO, VIDEO_DEFINITION
from ringbatch.frames.spec import Field
from ringbatch.transform.colors import FORMATS
from ringbatch.transform.recipe import Recipe

FRAME, TENSOR = "ringbatch_msgs/msg/Frame", "ringbatch_msgs/msg/Tensor"
IMAGE, COMPRESSED, CLOUD, CAMERA = (
    f"sensor_msgs/msg/{name}" for name in ("Image", "CompressedImage", "PointCloud2", "CameraInfo")
)
# These two are part of the format: see docs/recording.md.
_DEFINITIONS = {
    VIDEO: VIDEO_DEFINITION,
    TENSOR: "string name\nstring dtype\nuint64[] shape\nstring topic\nbool channels_first\nuint8[] data",
    FRAME: "std_msgs/Header header\nint64 stamp\nuint64 seq\nuint64 missed\nbool finished\nstring encoding\n"
    "bool key\nbool shown\nuint8[] meta\nuint8[] info\nringbatch_msgs/Tensor[] fields",
}
_PAIRS = {"yuyv": "yuv422_yuy2", "uyvy": "yuv422"}
_POINT_TYPES = {"float32": 7, "float64": 8}
# Rows of up to this many numbers are points, and longer ones are pixels.
_MAX_COLUMNS = 16
# Fewer rows than this, in a field of fixed size, are more likely a pose or a matrix.
_MIN_POINTS = 64


class Fit(NamedTuple):
    """A message's type, the end of its topic, and its fields beside the header."""

    kind: str
    leaf: str
    values: dict[str, Any]
    channels_first: bool = False


@functools.cache
def store() -> Any:
    library = import_extra("rosbags.typesys", "record")
    types = library.get_typestore(library.Stores.ROS2_HUMBLE)
    for name, definition in _DEFINITIONS.items():
        types.register(library.get_types_from_msg(definition, name))
    return types


@functools.cache
def schema(kind: str) -> tuple[str, str]:
    return kind, store().generate_msgdef(kind, ros_version=2)[0]


def make(kind: str, /, **values: Any) -> Any:
    return store().types[kind](**values)


def header(stamp: int, frame_id: str) -> Any:
    seconds, nanoseconds = divmod(min(max(stamp, 0), (1 << 31) * 10**9 - 1), 10**9)
    time = make("builtin_interfaces/msg/Time", sec=seconds, nanosec=nanoseconds)
    return make("std_msgs/msg/Header", stamp=time, frame_id=frame_id)


def flat(array: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def fit_input(array: NDArray[Any], recipe: Recipe) -> Fit | None:
    """An image that is yet to be converted."""
    packing, bits = FORMATS[recipe.color].packing, {"uint8": 8, "uint16": 16}.get(array.dtype.name)
    if packing in ("pixels", "grey"):
        return _picture(array, recipe.color, recipe.channels_first)
    if packing == "mosaic" and bits:
        return _image(array, f"{recipe.color}{bits}")
    if packing == "pairs":
        return _image(array, _PAIRS[recipe.color])
    if recipe.color in ("nv12", "nv21"):
        return _image(array, recipe.color, height=len(array) * 2 // 3)
    return None


def fit_frame(array: NDArray[Any], field: Field, recipe: Recipe | None) -> Fit | None:
    """A field as the ring holds it. Three channels are taken for RGB, unless a recipe says otherwise."""
    shape = field.shape
    if len(shape) == 2 and shape[1] <= _MAX_COLUMNS:
        is_cloud = shape[1] >= 3 and field.dtype in _POINT_TYPES and (field.ragged or shape[0] >= _MIN_POINTS)
        return _cloud(array) if is_cloud else None
    if field.ragged or len(shape) not in (2, 3):
        return None
    return _picture(array, recipe.to if recipe else "rgb", len(shape) == 3 and shape[0] in (1, 3))


def camera_info(info: dict[Any, Any], size: Callable[[], tuple[int, int]]) -> Fit | None:
    """From a source's `info` that has a camera matrix. `size` gives the height and width, unless that says its own."""
    given = {str(key).lower(): value for key, value in info.items()}
    try:
        k = np.array(given["k"], float).reshape(3, 3)
        height, width = (int(given["height"]), int(given["width"])) if "width" in given else size()
        values = {
            "k": k.ravel(),
            "d": np.array(given.get("d", [0.0] * 5), float).ravel(),
            "r": np.array(given.get("r", np.eye(3)), float).reshape(9),
            "p": np.array(given.get("p", np.c_[k, np.zeros(3)]), float).reshape(12),
        }
        sizes = {"height": height, "width": width} | {key: int(given.get(key, 0)) for key in ("binning_x", "binning_y")}
        region = given.get("roi") or {}
        roi = {key: int(region.get(key, 0)) for key in ("x_offset", "y_offset", "height", "width")}
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
        return None
    if not all(0 <= number < 1 << 32 for number in (*sizes.values(), *roi.values())):
        return None
    part = make("sensor_msgs/msg/RegionOfInterest", **roi, do_rectify=bool(region.get("do_rectify")))
    model = str(given.get("distortion_model", "plumb_bob"))
    return Fit(CAMERA, "camera_info", values | sizes | {"distortion_model": model, "roi": part})


def _picture(array: NDArray[Any], color: str, channels_first: bool) -> Fit | None:
    pixels = np.moveaxis(array, 0, 2) if channels_first else array
    channels, bits = pixels.shape[2] if pixels.ndim == 3 else 1, {"uint8": 8, "uint16": 16}.get(array.dtype.name)
    if channels == 1 and (bits or array.dtype == np.float32):
        return _image(pixels, f"mono{bits}" if bits else "32FC1")._replace(channels_first=channels_first)
    if channels in (3, 4) and bits:
        return _image(pixels, f"{color}{'a' * (channels == 4)}{bits}")._replace(channels_first=channels_first)
    return None


def _image(pixels: NDArray[Any], encoding: str, height: int | None = None) -> Fit:
    sizes = {"height": height or len(pixels), "width": pixels.shape[1], "step": pixels[0].nbytes}
    return Fit(IMAGE, "image_raw", {**sizes, "encoding": encoding, "is_bigendian": 0, "data": flat(pixels)})


def _cloud(points: NDArray[Any]) -> Fit:
    """A spec doesn't name its columns, so they get the usual names."""
    (rows, columns), size = points.shape, points.itemsize
    names = ["x", "y", "z", *(["intensity"] if columns == 4 else (f"column_{at}" for at in range(3, columns)))]
    fields = [
        make(
            "sensor_msgs/msg/PointField", name=name, offset=at * size, datatype=_POINT_TYPES[points.dtype.name], count=1
        )
        for at, name in enumerate(names)
    ]
    sizes = {"height": 1, "width": rows, "point_step": columns * size, "row_step": points.nbytes}
    rest = {"fields": fields, "is_bigendian": False, "is_dense": False, "data": flat(points)}
    return Fit(CLOUD, "points", sizes | rest)
