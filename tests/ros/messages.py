"""Messages as drivers publish them."""

import array
import io

import numpy as np
import PIL.Image
from sensor_msgs.msg import CameraInfo, CompressedImage, Image, Imu, LaserScan, PointCloud2, PointField

PIXELS = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
STAMP = 1_700_000_000_123_456_789


def stamped(message, stamp=STAMP):
    message.header.stamp.sec, message.header.stamp.nanosec = divmod(stamp, 10**9)
    message.header.frame_id = "base"
    return message


def image(pixels=PIXELS, stamp=STAMP, encoding="bgr8"):
    """Each row is padded."""
    ordered = pixels[..., ::-1] if pixels.ndim == 3 else pixels
    rows = np.pad(ordered.reshape(len(pixels), -1).view(np.uint8), ((0, 0), (0, 8)))
    data = array.array("B", rows.tobytes())
    return stamped(
        Image(height=len(rows), width=pixels.shape[1], step=rows.shape[1], encoding=encoding, data=data), stamp
    )


def packet(data, form, stamp=STAMP):
    return stamped(CompressedImage(format=form, data=array.array("B", data)), stamp)


def encoded(pixels, kind="PNG"):
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


def cloud():
    """The second of its three points had no echo."""
    points = np.float32([[1, 2, 3, 0, 9], [np.nan, 0, 0, 0, 0], [4, 5, 6, 0, 8]])
    offsets = {"x": 0, "y": 4, "z": 8, "intensity": 16}
    fields = [PointField(name=name, offset=at, datatype=PointField.FLOAT32, count=1) for name, at in offsets.items()]
    data = array.array("B", points.tobytes())
    return stamped(PointCloud2(height=1, width=3, point_step=20, row_step=60, fields=fields, data=data))


def scan():
    return stamped(LaserScan(angle_increment=np.pi / 2, range_max=10.0, ranges=[2.0, 3.0, 99.0]))


def imu(stamp=STAMP):
    message = Imu()
    message.orientation.w, message.angular_velocity.x, message.linear_acceleration.z = 1.0, 0.5, 9.75
    return stamped(message, stamp)


def camera_info(focal):
    k = [float(value) for value in (focal, 0, 32, 0, focal, 24, 0, 0, 1)]
    return stamped(CameraInfo(width=64, height=48, distortion_model="plumb_bob", d=[0.25, 0.0, 0.0, 0.0, 0.0], k=k))
