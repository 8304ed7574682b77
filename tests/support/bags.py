"""Writes small bags with the awkward layouts that real drivers produce."""

import io

import numpy as np
from PIL import Image
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

KINDS = "ros1", "sqlite3", "mcap"


def write_bag(folder, kind):
    store = get_typestore(Stores.ROS1_NOETIC if kind == "ros1" else Stores.ROS2_HUMBLE)

    def new(name, *values):
        return store.types[name.replace("/", "/msg/")](*values)

    def header(second):
        return new("std_msgs/Header", *[0] * (kind == "ros1"), new("builtin_interfaces/Time", second, 5), "frame")

    def data(raw):
        return np.frombuffer(raw, np.uint8)

    Image.new("RGB", (2, 2), (255, 102, 0)).save(png := io.BytesIO(), "PNG")
    bgr = bytes([1, 2, 3, 4, 5, 6, 0, 0, 7, 8, 9, 10, 11, 12, 0, 0])
    layout = {"names": ["x", "y", "z", "label"], "formats": [">f4", ">f4", ">f8", ">u2"], "offsets": [0, 4, 8, 18]}
    points = np.array(
        [(1, 2, 3, 7), (np.nan, 0, 0, 0), (4, 5, 6, 300), (7, 8, 9, 9)], np.dtype({**layout, "itemsize": 24})
    )
    fields = [
        new("sensor_msgs/PointField", *field, 1)
        for field in zip(layout["names"], layout["offsets"], (7, 7, 8, 4), strict=True)
    ]
    rows = points.tobytes()[:48] + bytes(8) + points.tobytes()[48:] + bytes(8)
    parts = (
        new("geometry_msgs/Quaternion", 0, 0, 0, 1),
        new("geometry_msgs/Vector3", 1, 2, 3),
        new("geometry_msgs/Vector3", 4, 5, 6),
    )
    messages = [
        ("/cam", new("sensor_msgs/Image", header(1), 2, 2, "bgr8", 0, 8, data(bgr))),
        ("/cam", new("sensor_msgs/Image", header(2), 2, 2, "bgr8", 0, 8, data(bgr[:9]))),
        ("/cam", new("sensor_msgs/Image", header(3), 2, 2, "bgr8", 0, 8, data(bgr))),
        ("/depth", new("sensor_msgs/Image", header(1), 1, 2, "16UC1", 1, 4, data(b"\x01\x02\xff\x00"))),
        ("/png", new("sensor_msgs/CompressedImage", header(1), "png", data(png.getvalue()))),
        ("/lidar", new("sensor_msgs/PointCloud2", header(1), 2, 2, fields, True, 24, 56, data(rows), False)),
        ("/imu", new("sensor_msgs/Imu", header(1), *(value for part in parts for value in (part, np.zeros(9))))),
    ]
    path = folder / ("drive.bag" if kind == "ros1" else "drive")
    if kind == "ros1":
        writer, serialize = rosbag1.Writer(path), store.serialize_ros1
    else:
        writer = rosbag2.Writer(path, version=8, storage_plugin=rosbag2.StoragePlugin[kind.upper()])
        serialize = store.serialize_cdr
    with writer:
        types = {topic: message.__msgtype__ for topic, message in messages}
        connections = {topic: writer.add_connection(topic, name, typestore=store) for topic, name in types.items()}
        for index, (topic, message) in enumerate(messages):
            writer.write(connections[topic], index + 1, serialize(message, types[topic]))
    return next(path.glob("*.mcap")) if kind == "mcap" else path
