"""Files as drivers, SDKs and datasets write them."""

import struct

import numpy as np
import pytest
import torch
from PIL import Image
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

import ringbatch as rb
from ringbatch.files.clouds.formats import CloudReader
from tests.support import video
from tests.support.helpers import sensor_file

HEADER = "std_msgs/Header header\n"
RANDOM = np.random.default_rng(0)
LIVOX = {
    "CustomPoint": "uint32 offset_time\nfloat32 x\nfloat32 y\nfloat32 z\nuint8 reflectivity\nuint8 tag\nuint8 line",
    "CustomMsg": f"{HEADER}uint64 timebase\nuint32 point_num\nuint8 lidar_id\nuint8[3] rsvd\nCustomPoint[] points",
}
FFMPEG = {
    1: f"{HEADER}uint8[] data\nint32 img_width\nint32 img_height\nstring encoding",
    2: f"{HEADER}int32 width\nint32 height\nstring encoding\nuint64 pts\nuint8 flags\nbool is_bigendian\nuint8[] data",
}


def write_bag(folder, ros, kind, definitions, rows, trailer=b""):
    """`rows` gives the values after each message's header, given the types."""
    store = get_typestore(Stores.ROS1_NOETIC if ros == 1 else Stores.ROS2_HUMBLE)
    for name, text in definitions.items():
        store.register(get_types_from_msg(text, f"{kind.rpartition('/')[0]}/{name}"))
    path, types = folder / ("a.bag" if ros == 1 else "a"), store.types
    with rosbag1.Writer(path) if ros == 1 else rosbag2.Writer(path, version=8) as writer:
        topic = writer.add_connection("/s", kind, typestore=store)
        for number, values in enumerate(rows(types)):
            time = types["builtin_interfaces/msg/Time"](1, number)
            message = types[kind](types["std_msgs/msg/Header"](*[0] * (ros == 1), time, "frame"), *values)
            data = (store.serialize_ros1 if ros == 1 else store.serialize_cdr)(message, kind)
            writer.write(topic, number + 1, bytes(data) + trailer)
    return path


def frames(path, *spec, **options):
    """Both readers must agree."""
    read, data = list(rb.read(path, *spec, **options)), rb.Recording(path, spec=[*spec, None][0], **options)
    assert [stamp for _, stamp in read] == data.stamps.tolist() == [10**9 + number for number in range(len(read))]
    assert all(np.array_equal(frame, item.frame) for (frame, _), item in zip(read, data, strict=True))
    return [item.frame for item in data]


def ffmpeg_bag(folder, ros, named, clip):
    def rows(_):
        for number, packet in clip:
            data = np.frombuffer(packet, np.uint8)
            yield (data, 160, 96, named) if ros == 1 else (160, 96, named, number, 0, False, data)

    return write_bag(folder, ros, "ffmpeg_image_transport_msgs/msg/FFMPEGPacket", {"FFMPEGPacket": FFMPEG[ros]}, rows)


@pytest.mark.parametrize(
    ("ros", "encoding", "named"),
    [(1, "h264", "h264_nvenc"), (2, "h264", "libx264"), (2, "h265", "libx265"), (2, "h265", "hevc;yuv420p;bgr8;rgb8")],
)
def test_ffmpeg_packets_give_their_frames(tmp_path, ros, encoding, named):
    path = ffmpeg_bag(tmp_path, ros, named, video.clip(encoding))
    assert list(map(video.number_of, frames(path))) == list(range(20))


def test_a_grey_image_in_an_ffmpeg_packet_is_its_luma_unchanged(tmp_path):
    found = frames(ffmpeg_bag(tmp_path, 2, "h264;nv12;mono8;mono8", video.clip("h264")))
    assert found[0].shape == (1, 96, 160) and found[0][0, 0, 0] == 16  # The Y of black.


@pytest.mark.parametrize(
    ("ros", "package"), [(1, "livox_ros_driver"), (2, "livox_ros_driver2"), (2, "livox_interfaces")]
)
def test_livox_clouds_keep_every_column(tmp_path, ros, package):
    clouds = [np.c_[RANDOM.normal(size=(n, 3)), np.arange(n) + 9, np.arange(n) * 5000].astype("f4") for n in (7, 0, 3)]

    def rows(types):
        for cloud in clouds:
            point = types[f"{package}/msg/CustomPoint"]
            points = [point(int(time), x, y, z, int(bright), 0, 1) for x, y, z, bright, time in cloud.tolist()]
            yield 0, len(points), 0, np.zeros(3, np.uint8), points

    path = write_bag(tmp_path, ros, f"{package}/msg/CustomMsg", LIVOX, rows)
    assert all(map(np.array_equal, frames(path, "float32[<=9,5]", fields="x,y,z,intensity,offset_time"), clouds))


def test_the_realsense_sdk_may_put_its_depth_unit_after_an_image(tmp_path):
    depth = RANDOM.integers(0, 1 << 16, (4, 6), np.uint16)
    values = 4, 6, "mono16", 0, 12, depth.view(np.uint8).ravel()
    path = write_bag(tmp_path, 1, "sensor_msgs/msg/Image", {}, lambda _: [values], struct.pack("<f", 0.001))
    assert np.array_equal(torch.stack(frames(path)), [[depth]])


def test_joints_are_their_positions_and_then_what_else_the_stream_has_room_for(tmp_path):
    values = ["a", "b"], np.array([1.0, 2.0]), np.array([3.0, 4.0]), np.array([])
    path = write_bag(tmp_path, 2, "sensor_msgs/msg/JointState", {}, lambda _: [values])
    assert [frames(path, *spec)[0].tolist() for spec in ((), ["float32[4]"])] == [[1, 2], [1, 2, 3, 4]]
    assert frames(path, "float32[2]", fields="velocity")[0].tolist() == [3, 4]


def test_joints_keep_their_places_whatever_order_a_message_has(tmp_path):
    rows = [
        ([*names], np.array([float(ord(name)) for name in names]), np.array([]), np.array([]))
        for names in ("ba", "ab", "cd")
    ]
    path, errors = write_bag(tmp_path, 2, "sensor_msgs/msg/JointState", {}, lambda _: rows), []
    assert [frame.tolist() for frame, _ in rb.read(path, on_error=errors.append)] == [[98, 97]] * 2
    assert "Name yours with fields" in str(errors[0]) and rb.Recording(path)[1].frame.tolist() == [98, 97]
    assert [frame.tolist() for frame, _ in rb.read(path, "float32[2]", fields="d,c", on_error=errors.append)] == [
        [100, 99]
    ]


def foxglove_types():
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, timestamp_pb2

    """With the numbers that Foxglove's schemas give their fields."""
    kinds = {"timestamp": 11, "fields": 11, "data": 12} | dict.fromkeys(["frame_id", "format", "encoding", "name"], 9)
    layouts = {
        "CompressedVideo": "timestamp frame_id data format",
        "CompressedImage": "timestamp data format frame_id",
        "RawImage": "timestamp width height encoding step data frame_id",
        "PackedElementField": "name offset type",
        "PointCloud": "timestamp frame_id pose point_stride fields data",
    }
    pool, file = (
        descriptor_pool.DescriptorPool(),
        descriptor_pb2.FileDescriptorProto(name="f.proto", package="foxglove"),
    )
    pool.AddSerializedFile(timestamp_pb2.DESCRIPTOR.serialized_pb)
    file.dependency.append(timestamp_pb2.DESCRIPTOR.name)
    for name, layout in layouts.items():
        message = file.message_type.add(name=name)
        for number, key in enumerate(layout.split(), 1):
            field = message.field.add(
                name=key, number=number, type=kinds.get(key, 7), label=3 if key == "fields" else 1
            )
            if field.type == 11:
                field.type_name = ".foxglove.PackedElementField" if key == "fields" else ".google.protobuf.Timestamp"
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"foxglove.{name}")) for name in layouts}


def test_foxgloves_protobuf_messages(tmp_path):
    from mcap_protobuf.writer import Writer

    types, picture = foxglove_types(), video.picture(3)
    points = np.array([(1, 2, 3, 200), (4, 5, 6, 7)], "f4,f4,f4,u1")
    fields = [{"name": n, "offset": 4 * at, "type": 1 if at == 3 else 7} for at, n in enumerate([*"xyz", "intensity"])]

    def written(kind, *rows):
        with (path := tmp_path / f"{kind}.mcap").open("wb") as file, Writer(file) as writer:
            for number, row in enumerate(rows):
                writer.write_message("/s", types[kind](timestamp={"seconds": 1, "nanos": number}, **row), number)
        return path

    clip = written("CompressedVideo", *({"data": data, "format": "h265"} for _, data in video.clip("h265")))
    assert list(map(video.number_of, frames(clip))) == list(range(20))
    raw = written("RawImage", {"width": 160, "height": 96, "encoding": "rgb8", "step": 480, "data": picture.tobytes()})
    png = written("CompressedImage", {"data": video.still(picture, "png"), "format": "png"})
    assert all(np.array_equal(torch.stack(frames(path)), [picture.transpose(2, 0, 1)]) for path in (raw, png))
    cloud = written("PointCloud", {"point_stride": 13, "fields": fields, "data": points.tobytes()})
    assert frames(cloud, "float32[<=4,4]")[0].tolist() == [[1, 2, 3, 200], [4, 5, 6, 7]]


def sweep(points):
    """Of 16 beams that take turns looking down and up."""
    up = np.radians(np.c_[-15:1:2, 1:17:2].ravel())[np.arange(points) % 16]
    around = np.linspace(0, 2 * np.pi, points)
    ranges = np.minimum(np.where(up < 0, 1.5 / np.abs(np.sin(up)), 99), 20 + 10 * np.sin(5 * around))
    return (ranges * [np.cos(up) * np.cos(around), np.cos(up) * np.sin(around), np.sin(up)]).T


ROOM = RANDOM.uniform(-4, 4, (6000, 3))
BINS = {
    "KITTI": np.c_[sweep(6000), RANDOM.random(6000)],
    "Lyft": np.c_[sweep(6000), np.full(6000, 100), np.ones(6000)],
    "Waymo": np.c_[sweep(6000), RANDOM.random((6000, 2)), -np.ones(6000)],
    "ScanNet": np.c_[ROOM, RANDOM.integers(0, 256, (6000, 3))],
    "SUN RGB-D": np.c_[ROOM, RANDOM.random((6000, 3))],
    "radar": np.c_[ROOM[:120], RANDOM.normal(0, (10, 2, 2, 0), (120, 4))],
}


@pytest.mark.parametrize("name", BINS)
def test_a_bin_file_is_cut_into_points_of_its_own_width(tmp_path, name):
    (points := BINS[name].astype("f4")).tofile(path := tmp_path / "0.bin")
    points[:2].tofile(tmp_path / "1.bin")
    assert [frame.tolist() for frame, _ in rb.read(tmp_path)] == [points[:, :3].tolist(), points[:2, :3].tolist()]
    for width in range(3, points.shape[1] + 1):
        assert np.array_equal(next(rb.read(path, f"float32[<=6000,{width}]")).frame, points[:, :width])


@pytest.mark.parametrize("names", ["x y z", "x y z intensity", "x y z intensity ring", "x y z intensity ring azimuth"])
def test_a_real_scan_as_a_bin_file(tmp_path, names):
    columns = CloudReader(None).read(sensor_file("clouds/vlp16/1673400472138016708.pcd")).columns
    (points := np.hstack([columns[name] for name in names.split()])[:12_000].astype("f4")).tofile(tmp_path / "a.bin")
    assert np.array_equal(next(rb.read(tmp_path / "a.bin")).frame, points[:, :3])


@pytest.mark.parametrize("points", [RANDOM.random((600, 5)), np.c_[ROOM, BINS["ScanNet"][::-1]]], ids=["alike", "wide"])
def test_a_bin_file_in_doubt_is_refused_until_its_columns_are_named(tmp_path, points):
    (points := points.astype("f4")).tofile(path := tmp_path / "a.bin")
    with pytest.raises(rb.FrameError, match="Name all its columns"):
        next(rb.read(path))
    names = ",".join(["x,y,z,intensity", *(f"c{at}" for at in range(4, points.shape[1]))])
    assert np.array_equal(next(rb.read(path, fields=names)).frame, points)


@pytest.mark.parametrize("mode", ["P", "CMYK", "YCbCr", "HSV"])
def test_a_pil_image_arrives_with_its_true_colours_or_is_refused(mode):
    image = Image.fromarray(video.picture(9)).convert(mode)
    ring = rb.Ring("uint8[3,96,160]", 2, device="cpu", convert={"color": "rgb"})
    ring.push(image)
    assert np.array_equal(ring.consumer().get(0).tensor[0].permute(1, 2, 0), image.convert("RGB"))
    with pytest.raises(rb.FrameError, match=f"mode {mode}"):
        rb.Ring("uint8[96,160]", 2, device="cpu").push(image)


@pytest.mark.parametrize("was", ["f4", "f8"])
def test_a_bin_file_of_float64_is_refused(tmp_path, was):
    BINS["KITTI"].astype(was).astype("f8").tofile(tmp_path / "a.bin")
    with pytest.raises(rb.FrameError, match="float64"):
        next(rb.read(tmp_path / "a.bin"))
