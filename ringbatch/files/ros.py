"""ROS sensor messages as arrays. It needs only their attributes, so it takes those of rosbags and of rclpy alike."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringbatch.errors import FrameError, quoted
from ringbatch.files.columns import Columns, fit, parse_choice
from ringbatch.files.picture import Picture
from ringbatch.files.source import Reading
from ringbatch.frames.spec import Spec
from ringbatch.transform.images import decode_image

# The dtype of a value, the values in a pixel, and which of them make it RGB or grey.
_ENCODINGS: dict[str, tuple[str, int, Any]] = {
    "rgb8": ("u1", 3, slice(3)),
    "rgba8": ("u1", 4, slice(3)),
    "bgr8": ("u1", 3, slice(2, None, -1)),
    "bgra8": ("u1", 4, slice(2, None, -1)),
    "8uc3": ("u1", 3, slice(2, None, -1)),  # OpenCV's order.
    "mono8": ("u1", 1, 0),
    "8uc1": ("u1", 1, 0),
    "mono16": ("u2", 1, 0),
    "16uc1": ("u2", 1, 0),
    "32fc1": ("f4", 1, 0),
}
# By PointField's datatype.
_POINT_TYPES = dict(enumerate(["i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8"], 1))


def from_ros(message: Any, spec: str | Mapping[str, str] | Spec, *, fields: str | None = None) -> Reading:
    """An Image, CompressedImage, PointCloud2 or Imu as `(frame, stamp)`, fitted to `spec` as a bag's messages are.

    The frame may view the message. The stamp is the header's, or None if that is 0.
    """
    kind, spec = type(message).__name__.rpartition("_")[2], Spec.parse(spec)
    if kind not in DECODERS:
        raise FrameError(f"{quoted(type(message).__name__)} is not one of ROS's {', '.join(DECODERS)}.")
    try:
        data = DECODERS[kind](message)
        frame = Picture(spec).fit(data) if kind.endswith("Image") else fit(data, spec, parse_choice(fields))
    except FrameError as error:
        raise FrameError(f"can't use this {kind}: {error}") from None
    return Reading(frame, stamp(message) or None)


def stamp(message: Any) -> int:
    return int(message.header.stamp.sec) * 1_000_000_000 + int(message.header.stamp.nanosec)


def image(message: Any) -> NDArray[Any]:
    if message.encoding.lower() not in _ENCODINGS:
        raise FrameError(f"its encoding is {quoted(message.encoding)}, not one of {', '.join(_ENCODINGS)}.")
    code, channels, chosen = _ENCODINGS[message.encoding.lower()]
    size = np.dtype(code).itemsize
    return _grid(message, code, message.step, channels * size, 0, channels)[..., chosen]


def compressed_image(message: Any) -> NDArray[Any]:
    return decode_image(bytes(message.data), f"its {quoted(message.format)} image", ("JPEG", "PNG"))


def point_cloud(message: Any) -> Columns:
    # Some drivers leave row_step at 0 for a cloud of one row.
    row_step = message.row_step if message.height > 1 else message.width * message.point_step
    columns = {}
    for field in message.fields:
        if field.datatype not in _POINT_TYPES:
            raise FrameError(f"its field {quoted(field.name)} has the unknown datatype {field.datatype}.")
        count = max(1, field.count)
        grid = _grid(message, _POINT_TYPES[field.datatype], row_step, message.point_step, field.offset, count)
        columns[field.name] = grid.reshape(-1, count)
    return columns


def imu(message: Any) -> Columns:
    parts = {"orientation": "xyzw", "angular_velocity": "xyz", "linear_acceleration": "xyz"}
    return {name: np.array([[getattr(getattr(message, name), axis) for axis in axes]]) for name, axes in parts.items()}


DECODERS: dict[str, Callable[[Any], Any]] = {
    "Image": image,
    "CompressedImage": compressed_image,
    "PointCloud2": point_cloud,
    "Imu": imu,
}


def _grid(message: Any, code: str, row_step: int, step: int, offset: int, count: int) -> NDArray[Any]:
    """`[height, width, count]` values, in this machine's byte order, without the padding of rows and points."""
    dtype = np.dtype((">" if message.is_bigendian else "<") + code)
    shape, data = (message.height, message.width, count), memoryview(message.data)
    if offset + count * dtype.itemsize > step or message.width * step > row_step:
        raise FrameError(f"its values don't fit its steps of {step} and {row_step} bytes.")
    if not message.height * message.width:
        return np.empty(shape, code)
    if data.nbytes < (message.height - 1) * row_step + message.width * step:
        raise FrameError(f"it has {data.nbytes} bytes, too few for {message.height} rows of {row_step}.")
    return np.ndarray(shape, dtype, data, offset, (row_step, step, dtype.itemsize)).astype(code, copy=False)
