"""The kinds of message that are read, and those that become tables."""

import re
from collections.abc import Callable, Mapping
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import numpy as np

from ringbatch.errors import FrameError, quoted
from ringbatch.files.columns import Table, fit, parse_choice
from ringbatch.files.picture import Picture
from ringbatch.files.ros import images
from ringbatch.files.ros.grid import grid
from ringbatch.files.ros.joints import joint_state
from ringbatch.files.source import Reading
from ringbatch.frames.spec import Spec

# By PointField's datatype.
_POINT_TYPES = dict(enumerate(["i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8", "i8", "u8", "u1"], 1))
# Foxglove numbers each unsigned type before the signed one.
_FOXGLOVE_TYPES = {1: 2, 2: 1, 3: 4, 4: 3, 5: 6, 6: 5, 7: 7, 8: 8}
_LIVOX_POINT = np.dtype(
    {
        "names": ["x", "y", "z", "reflectivity", "tag", "line", "offset_time"],
        "formats": ["f4"] * 3 + ["u1"] * 3 + ["u4"],
    }
)
_TYPE = re.compile(
    r"sensor_msgs/(?:msg/)?(Image|CompressedImage|PointCloud2|LaserScan|Imu|JointState)"
    r"|foxglove(?:\.|_msgs/(?:msg/)?)(CompressedVideo|CompressedImage|RawImage|PointCloud)"
    r"|\w+/(?:msg/)?(FFMPEGPacket)|livox\w*/(?:msg/)?(CustomMsg)"
)


def kind_of_type(name: str) -> str | None:
    """The key of `DECODERS` for a type's full name, such as sensor_msgs/msg/Image or foxglove.RawImage."""
    return found[found.lastindex or 0] if (found := _TYPE.fullmatch(name)) else None


def from_ros(message: Any, spec: str | Mapping[str, str] | Spec, *, fields: str | None = None) -> Reading:
    """A sensor's message as `(frame, stamp)`, fitted to `spec` as a bag's messages are.

    The frame may view the message. The stamp is the header's, or None if that is 0.
    """
    kind, spec = type(message).__name__.rpartition("_")[2], Spec.parse(spec)
    if kind not in DECODERS or (kind == "PointCloud" and not hasattr(message, "point_stride")):
        raise FrameError(f"{quoted(type(message).__name__)} is not one of ROS's {', '.join(DECODERS)}.")
    try:
        data = DECODERS[kind](message)
        frame = fit(data, spec, parse_choice(fields)) if isinstance(data, Table) else Picture(spec).fit(data)
    except FrameError as error:
        raise FrameError(f"can't use this {kind}: {error}") from None
    return Reading(frame, stamp(message) or None)


def stamp(message: Any) -> int:
    time = message.header.stamp if hasattr(message, "header") else message.timestamp
    if hasattr(time, "nanos"):  # Protobuf has other names than ROS.
        return int(time.seconds) * 1_000_000_000 + int(time.nanos)
    return int(time.sec) * 1_000_000_000 + int(time.nanosec)


def point_cloud(message: Any) -> Table:
    # Some drivers leave row_step at 0.
    row_step = (message.height > 1 and message.row_step) or message.width * message.point_step
    columns = {}
    for field in message.fields:
        if field.datatype in _POINT_TYPES:  # Any other is missed only if it is asked for.
            count = max(1, field.count)
            values = grid(message, _POINT_TYPES[field.datatype], row_step, message.point_step, field.offset, count)
            columns[field.name] = values.reshape(-1, count)
    if message.height * message.width and not columns:
        raise FrameError("it has points, but no field of a known datatype.")
    return Table(columns, (message.height, message.width))


def packed_cloud(message: Any) -> Table:
    """Foxglove's. Its points stay as they are, whatever its `pose`."""
    data, step = message.data, message.point_stride
    if len(data) and (not step or len(data) % step):
        raise FrameError(f"its {len(data)} bytes are not whole points of {step}.")
    fields = [
        SimpleNamespace(name=field.name, offset=field.offset, datatype=_FOXGLOVE_TYPES.get(field.type), count=1)
        for field in message.fields
    ]
    return point_cloud(
        SimpleNamespace(height=1, width=len(data) // (step or 1), point_step=step, fields=fields, data=data)
    )


def livox_cloud(message: Any) -> Table:
    names = _LIVOX_POINT.names or ()
    points = np.fromiter(map(attrgetter(*names), message.points), _LIVOX_POINT, len(message.points))
    return Table({name: points[name] for name in names} | {"intensity": points["reflectivity"]})


def laser_scan(message: Any) -> Table:
    """A beam whose range is outside the scanner's limits has no position."""
    ranges = np.asarray(message.ranges, np.float32)
    beams = np.arange(len(ranges))
    angles = message.angle_min + beams * message.angle_increment
    valid = np.isfinite(ranges) & (ranges >= message.range_min) & (ranges <= (message.range_max or np.inf))
    seen = np.where(valid, ranges, np.nan)
    columns = {"x": seen * np.cos(angles), "y": seen * np.sin(angles), "z": seen * 0, "range": ranges}
    columns |= {"angle": angles, "time": beams * message.time_increment}
    if len(message.intensities) == len(ranges):
        columns["intensity"] = np.asarray(message.intensities)
    return Table({name: values.astype(np.float32) for name, values in columns.items()}, is_scan=True)


def imu(message: Any) -> Table:
    parts = {"orientation": "xyzw", "angular_velocity": "xyz", "linear_acceleration": "xyz"}
    return Table(
        {name: np.array([[getattr(getattr(message, name), axis) for axis in axes]]) for name, axes in parts.items()}
    )


IMAGES = dict.fromkeys(["Image", "RawImage"], images.raw) | {"CompressedImage": images.compressed}
IMAGES |= dict.fromkeys(["CompressedVideo", "FFMPEGPacket"], images.key_frame)
_CLOUDS = {"PointCloud2": point_cloud, "PointCloud": packed_cloud, "CustomMsg": livox_cloud, "LaserScan": laser_scan}
DECODERS: dict[str, Callable[[Any], Any]] = {**IMAGES, **_CLOUDS, "Imu": imu, "JointState": joint_state}
