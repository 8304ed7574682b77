import contextlib
import shutil
import sqlite3

import numpy as np
import pytest

import ringbatch as rb

bags = pytest.importorskip("tests.support.bags")
av, mcap = pytest.importorskip("av"), pytest.importorskip("mcap.writer")


@pytest.fixture(params=bags.KINDS)
def bag(request, tmp_path):
    return bags.write_bag(tmp_path, request.param)


def only(bag, topic, spec=None):
    ((frame, stamp),) = rb.read(bag, spec, topic=topic)
    assert stamp == 1_000_000_005
    return frame


def test_images_lose_their_padding_and_a_broken_one_spoils_no_other(bag):
    errors = []
    readings = list(rb.read(bag, "uint8[2,2,3]", topic="cam", on_error=errors.append))
    assert [stamp // 10**9 for _, stamp in readings] == [1, 3]
    assert readings[1].frame.tolist() == [[[3, 2, 1], [6, 5, 4]], [[9, 8, 7], [12, 11, 10]]]
    assert len(errors) == 1 and "/cam, message 1" in str(errors[0]) and "9 bytes" in str(errors[0])
    assert only(bag, "/depth").tolist() == [[[0x0102, 0xFF00]]]
    assert only(bag, "/png")[:, 0, 0].tolist() == [255, 102, 0]


def test_clouds_with_padding_and_mixed_types(bag):
    frame = only(bag, "/lidar", "points=float32[n<=4,3];labels=int64[n<=4]")
    assert frame["points"].tolist() == [[1, 2, 3], [4, 5, 6], [7, 8, 9]] and frame["labels"].tolist() == [7, 300, 9]


def test_imu(bag):
    assert only(bag, "/imu").tolist() == [0, 0, 0, 1, 1, 2, 3, 4, 5, 6]
    assert only(bag, "/imu", "float64[6]").tolist() == [1, 2, 3, 4, 5, 6]
    assert only(bag, "/imu", {"linear_acceleration": "float32[3]"})["linear_acceleration"].tolist() == [4, 5, 6]


def test_a_bag_of_several_topics_lists_them(bag):
    with pytest.raises(rb.ConfigError, match=r'--topic.*"/lidar" \(PointCloud2\)'):
        rb.read(bag)


def numbers(path):
    """Of the numbered images that are read, having checked their pixels, and the errors."""
    errors, expected = [], bags.numbered_images(12)
    readings = list(rb.read(path, on_error=errors.append))
    assert all(frame.tobytes() == expected[stamp // 10**9 - 1].data.tobytes() for frame, stamp in readings)
    return [stamp // 10**9 for _, stamp in readings], [str(error) for error in errors]


ALL = list(range(1, 13))


def cut(path, share):
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    return path


def test_odd_topics_spoil_no_other_and_are_listed(tmp_path):
    others = [
        ("my/msg/X", "unknown", b"", "cdr"),
        ("std_srvs/srv/SetBool_Event", "ros2msg", b"bool data\n---\nbool success\n", "cdr"),
        ("sensor_msgs/msg/Image", "jsonschema", b"{}", "json"),
    ]
    path = bags.write_mcap(tmp_path / "a.mcap", bags.numbered_images(12), others)
    assert numbers(path) == (ALL, [])
    with pytest.raises(rb.ConfigError, match=r'"/cam".*"/sensor" \(Image\) with 12 messages.*my/msg/X.*SetBool.*json'):
        rb.read(path, topic="/cam")


@pytest.mark.parametrize("storage", ["SQLITE3", "MCAP"])
@pytest.mark.parametrize("compression", [None, "FILE", "MESSAGE"])
def test_a_ros_2_bag_needs_no_metadata(tmp_path, storage, compression):
    path = bags.write_ros2(tmp_path / "drive", bags.numbered_images(12), storage, compression).rename(
        tmp_path / "drive #1?"
    )
    metadata = path / "metadata.yaml"
    metadata.write_text(metadata.read_text().replace(f"identifier: {storage.lower()}", "identifier: ''"))
    assert numbers(path) == numbers(metadata) == (ALL, [])
    metadata.write_text("")
    assert numbers(path) == (ALL, [])
    metadata.unlink()
    assert numbers(path) == (ALL, [])


def test_a_split_bag_comes_in_order_and_its_lost_files_are_named(tmp_path):
    for index, image in enumerate(bags.numbered_images(12)):
        bags.write_mcap(tmp_path / f"drive_{index}.mcap", [image])
    names = [f"drive_{index}.mcap" for index in range(13)]
    (tmp_path / "metadata.yaml").write_text(f"rosbag2_bagfile_information:\n  relative_file_paths: {names}")
    (tmp_path / "drive_3.mcap").write_bytes(b"")
    got, errors = numbers(tmp_path)
    assert got == ALL[:3] + ALL[4:] and "drive_3.mcap" in errors[0] and "drive_12.mcap" in errors[1]


@pytest.mark.parametrize(
    "options", [{"use_chunking": False}, *({"compression": kind} for kind in mcap.CompressionType)]
)
def test_an_unfinished_mcap_gives_all_that_is_whole(tmp_path, options, caplog):
    path = bags.write_mcap(tmp_path / "a.mcap", bags.numbered_images(12), finish=False, chunk_size=25_000, **options)
    assert numbers(path) == (ALL, []) and "no index" in caplog.text
    got, (error,) = numbers(cut(path, 0.7))
    compressed = options.get("compression", mcap.CompressionType.NONE) != mcap.CompressionType.NONE
    assert got in (ALL[:8], ALL[: 6 if compressed else 8]) and "cut off" in error


def test_an_mcaps_messages_come_in_the_order_of_recording(tmp_path):
    times = [3, 0, 7, 1, 2, 11, 4, 6, 5, 10, 9, 8]
    images = [bags.numbered_images(12)[time] for time in times]
    assert numbers(bags.write_mcap(tmp_path / "a.mcap", images, times=times, chunk_size=25_000)) == (ALL, [])


def test_a_damaged_chunk_costs_only_its_own_messages(tmp_path):
    images = bags.numbered_images(12)
    for path in (
        bags.write_mcap(tmp_path / "a.mcap", images, chunk_size=25_000),
        bags.write_ros1(tmp_path / "a.bag", images, "BZ2"),
    ):
        data = bytearray(path.read_bytes())
        data[len(data) * 4 // 10] ^= 0xFF
        path.write_bytes(data)
        got, (error,) = numbers(path)
        assert got == ALL[:3] + ALL[6:] and "damaged" in error


@pytest.mark.parametrize("compression", [None, "BZ2", "LZ4"])
def test_a_killed_ros_1_recorders_bag_gives_all_that_is_whole(tmp_path, compression):
    data = bytearray(bags.write_ros1(tmp_path / "a.bag", bags.numbered_images(12), compression).read_bytes())
    at = data.index(b"index_pos=") + 10
    data[at : at + 8] = bytes(8)
    (path := tmp_path / "b.bag.active").write_bytes(data)
    assert numbers(path) == (ALL, [])
    at = data.rindex(b"size=") + 5  # The last chunk's sizes are written when it is closed.
    data[at : at + 8] = bytes(8)
    path.write_bytes(data[: at + 15_000])
    got, (error,) = numbers(path)
    assert got == ALL[: 9 if compression else 10] and "cut off" in error


def test_a_db3_is_read_with_its_log_or_up_to_where_it_is_cut(tmp_path):
    images = bags.numbered_images(12)
    path = next(bags.write_ros2(tmp_path / "drive", images[:11]).glob("*.db3"))
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as recorder:
        recorder.execute("PRAGMA journal_mode=WAL")
        data = bytes(bags.STORE.serialize_cdr(images[11], images[11].__msgtype__))
        recorder.execute("INSERT INTO messages (topic_id, timestamp, data) VALUES (1, 11, ?)", [data])
        killed = shutil.copytree(path.parent, tmp_path / "killed")
    assert numbers(killed) == (ALL, [])
    got, errors = numbers(cut(path, 0.8))
    assert len(got) >= 7 and got == ALL[: len(got)] and errors


def test_empty_clouds_at_the_start_are_frames_with_no_points(tmp_path):
    fields = [bags.STORE.types["sensor_msgs/msg/PointField"](name, 4 * at, 7, 1) for at, name in enumerate("xyz")]
    full = bags.message("PointCloud2", 1, 50, fields, False, 12, 600, bytes(600), True)
    empty = bags.message("PointCloud2", 0, 0, [], False, 0, 0, b"", False)
    path = bags.write_mcap(tmp_path / "a.mcap", [empty] * 25 + [full, empty])
    assert [frame.shape for frame, _ in rb.read(path)] == [(0, 3)] * 25 + [(50, 3), (0, 3)]


@pytest.mark.parametrize(
    ("name", "encoder", "options"),
    [
        ("h264", "libx264", {"x264-params": "keyint=4:scenecut=0:bframes=0"}),
        ("h265", "libx265", {"x265-params": "keyint=4:scenecut=0:bframes=0:log-level=none"}),
        ("vp9", "libvpx-vp9", {"g": "4", "keyint_min": "4"}),
    ],
)
def test_a_video_topic_is_read_from_its_first_key_frame(tmp_path, name, encoder, options):
    codec = av.CodecContext.create(encoder, "w")
    codec.width, codec.height, codec.pix_fmt, codec.framerate, codec.options = 64, 64, "yuv420p", 10, options
    pictures = [av.VideoFrame.from_ndarray(np.full((64, 64, 3), 20 * n, np.uint8)) for n in range(12)]
    packets = [bytes(packet) for picture in [*pictures, None] for packet in codec.encode(picture)]
    messages = [bags.message("CompressedVideo", data, name, second=n) for n, data in enumerate(packets)]
    readings = list(rb.read(bags.write_mcap(tmp_path / "a.mcap", messages[2:])))
    assert [(round(frame.mean() / 20), stamp) for frame, stamp in readings] == [(n, n * 10**9) for n in range(4, 12)]
    assert rb.from_ros(messages[4], "uint8[3,8,8]").frame.mean() == pytest.approx(80, abs=3)
    with pytest.raises(rb.FrameError, match="key frame"):
        rb.from_ros(messages[5], "uint8[3,8,8]")
