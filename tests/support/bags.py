"""Writes small bags with the awkward layouts that real drivers produce."""

import io

import numpy as np
from mcap.writer import Writer
from PIL import Image
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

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


STORE = get_typestore(Stores.ROS2_HUMBLE)
STORE.register(
    get_types_from_msg(
        "builtin_interfaces/Time timestamp\nstring frame_id\nuint8[] data\nstring format",
        "foxglove_msgs/msg/CompressedVideo",
    )
)


def message(kind, *values, second=1):
    """A ROS 2 sensor message, from the values after its header."""
    time = STORE.types["builtin_interfaces/msg/Time"](second, 0)
    values = [np.frombuffer(value, np.uint8) if isinstance(value, bytes) else value for value in values]
    if kind == "CompressedVideo":
        return STORE.types["foxglove_msgs/msg/CompressedVideo"](time, "frame", *values)
    return STORE.types[f"sensor_msgs/msg/{kind}"](STORE.types["std_msgs/msg/Header"](time, "frame"), *values)


def image(pixels, encoding, second=1):
    big = pixels.dtype.byteorder == ">"
    return message("Image", *pixels.shape[:2], encoding, big, pixels[0].nbytes, pixels.tobytes(), second=second)


def numbered_images(count):
    """Noise, so that compression leaves them large. The first pixel and the stamp count from 1."""
    pixels = np.random.default_rng(0).integers(0, 256, (count, 100, 100), np.uint8)
    pixels[:, 0, 0] = range(1, count + 1)
    return [image(each, "mono8", int(each[0, 0])) for each in pixels]


def write_mcap(path, messages, others=(), finish=True, times=None, **options):
    """`others` are further topics: a type, its schema's encoding, its schema and its messages' encoding."""
    kind = messages[0].__msgtype__
    with path.open("wb") as file:
        writer = Writer(file, **options)
        writer.start("ros2")
        schema = writer.register_schema(kind, "ros2msg", STORE.generate_msgdef(kind, ros_version=2)[0].encode())
        channel = writer.register_channel("/sensor", "cdr", schema)
        for at, (*about, encoding) in enumerate(others):
            writer.add_message(
                writer.register_channel(f"/other{at}", encoding, writer.register_schema(*about)), 0, b"?", 0
            )
        for time, each in zip(times or range(len(messages)), messages, strict=True):
            writer.add_message(channel, time, bytes(STORE.serialize_cdr(each, kind)), time)
        writer.finish() if finish else writer.flush()
    return path


def write_ros2(path, messages, storage="SQLITE3", compression=None):
    writer = rosbag2.Writer(path, version=8, storage_plugin=rosbag2.StoragePlugin[storage])
    if compression:
        writer.set_compression(rosbag2.CompressionMode[compression], rosbag2.CompressionFormat.ZSTD)
    with writer:
        connection = writer.add_connection("/sensor", messages[0].__msgtype__, typestore=STORE)
        for time, each in enumerate(messages):
            writer.write(connection, time, STORE.serialize_cdr(each, each.__msgtype__))
    return path


def write_ros1(path, messages, compression=None):
    """With three of the numbered images in each chunk."""
    writer = rosbag1.Writer(path)
    writer.chunk_threshold = 25_000
    if compression:
        writer.set_compression(rosbag1.Writer.CompressionFormat[compression])
    with writer:
        kind = messages[0].__msgtype__
        connection = writer.add_connection("/sensor", kind, typestore=get_typestore(Stores.ROS1_NOETIC))
        for time, each in enumerate(messages):
            writer.write(connection, time, bytes(4) + STORE.serialize_ros1(each, kind))  # Its header starts with seq.
    return path
