"""The types of message that are read from bags, and how their bytes become messages."""

import functools
from collections.abc import Callable
from typing import Any

from ringbatch.errors import import_extra
from ringbatch.files.bags.storage import Topic, decompressed
from ringbatch.files.ros.messages import kind_of_type

VIDEO = "foxglove_msgs/msg/CompressedVideo"
_FOXGLOVE_HEAD = "builtin_interfaces/Time timestamp\nstring frame_id\n"
VIDEO_DEFINITION = f"{_FOXGLOVE_HEAD}uint8[] data\nstring format"
_NESTED = "\n" + "=" * 80 + "\nMSG: "
# For ROS 2, whose bags need not have definitions. Those of sensor_msgs come with the library.
_DEFINITIONS = {
    "CompressedVideo": VIDEO_DEFINITION,
    "CompressedImage": VIDEO_DEFINITION,
    "RawImage": f"{_FOXGLOVE_HEAD}uint32 width\nuint32 height\nstring encoding\nuint32 step\nuint8[] data",
    "PointCloud": f"{_FOXGLOVE_HEAD}geometry_msgs/Pose pose\nuint32 point_stride\nPackedElementField[] fields\n"
    f"uint8[] data{_NESTED}PACKAGE/PackedElementField\nstring name\nuint32 offset\nuint8 type",
    "FFMPEGPacket": "std_msgs/Header header\nint32 width\nint32 height\nstring encoding\nuint64 pts\nuint8 flags\n"
    "bool is_bigendian\nuint8[] data",
    "CustomMsg": "std_msgs/Header header\nuint64 timebase\nuint32 point_num\nuint8 lidar_id\nuint8[3] rsvd\n"
    f"CustomPoint[] points{_NESTED}PACKAGE/CustomPoint\nuint32 offset_time\nfloat32 x\nfloat32 y\nfloat32 z\n"
    "uint8 reflectivity\nuint8 tag\nuint8 line",
}
_ZSTD = b"\x28\xb5\x2f\xfd"


def kind_of(topic: Topic) -> str | None:
    """None for a topic that can't be read."""
    return kind_of_type(topic.type) if topic.encoding in ("cdr", "ros1", "protobuf") else None


@functools.lru_cache(64)
def deserializer(topic: Topic, definition: bytes) -> Callable[[bytes], Any]:
    """`definition` is the file's own. The libraries raise many kinds of error, and so does the result."""
    if topic.encoding == "protobuf":
        schema = import_extra("mcap.records", "sensors").Schema(1, definition, "protobuf", topic.type)
        factory = import_extra("mcap_protobuf.decoder", "sensors").DecoderFactory()
        decode: Callable[[bytes], Any] = factory.decoder_for("protobuf", schema)
        return decode
    library, package, kind = import_extra("rosbags.typesys", "sensors"), topic.type.split("/")[0], str(kind_of(topic))
    store = library.get_typestore(library.Stores.ROS2_HUMBLE if topic.encoding == "cdr" else library.Stores.ROS1_NOETIC)
    if (name := f"{package}/msg/{kind}") not in store.types:
        # FFMPEGPacket has had several layouts in ROS 1.
        own = definition.decode() if topic.encoding == "ros1" else ""
        types = library.get_types_from_msg(own or _DEFINITIONS[kind].replace("PACKAGE", package), name)
        store.register({key: value for key, value in types.items() if key not in store.types})
    if topic.encoding == "cdr":  # ROS 2 can compress each message. One that isn't starts with a 0.
        return lambda data: store.deserialize_cdr(decompressed(data, "zstd") if data[:4] == _ZSTD else data, name)
    # Like ROS 1 itself, this ignores what follows a message. The RealSense SDK puts its depth unit there.
    found = store.get_msgdef(name)
    return lambda data: found.deserialize_ros1(data, 0, found.cls, store)[0]
