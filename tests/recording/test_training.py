"""`rb.Recording`, and the other readers of recordings."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from mcap.reader import make_reader
from mcap.writer import Writer as TheirWriter
from torch.utils.data import DataLoader

import ringbatch as rb
from ringbatch.files.bags import mcap_records
from ringbatch.files.recording.writer import FORMATS, Writer
from tests.support import bags, video
from tests.support.helpers import PATIENCE, numbers, slow
from tests.support.recordings import command, held, numbered_entry, numbered_options, write_numbered

VERSION_1 = Path(__file__).with_name("version_1.mcap")


@pytest.mark.parametrize("format", FORMATS)
def test_one_frame_costs_one_chunk(tmp_path, monkeypatch, format):
    path, unpacked = write_numbered(tmp_path / "run.mcap", 200, format), []
    monkeypatch.setattr(
        mcap_records, "inside", lambda *given, real=mcap_records.inside: unpacked.append(1) or real(*given)
    )
    data = rb.Recording(path)
    assert (len(data), numbers(data[137].frame[None]), data[137].stamp, len(unpacked)) == (200, [137], 137, 1)
    assert data[-1].seq == data[np.int64(199)].seq == 199
    for wrong in (200, -201, 1.0):
        with pytest.raises(IndexError, match="has 200 items"):
            data[wrong]


def test_clips_keep_to_one_source_and_span_no_gap(tmp_path):
    frames = [("a", 0), ("b", 5), ("a", 1), ("a", 2), ("b", 6), ("a", 3), ("a", 4), ("b", 8), ("a", 0), ("b", 9)]
    with Writer(path := tmp_path / "run.mcap", numbered_options("ringbatch")) as writer:
        for number, (source, seq) in enumerate(frames):
            writer.write(numbered_entry(number, source, seq))
    clips = [(clip.source, clip.seq.tolist(), numbers(clip.frame)) for clip in rb.Recording(path, clip=2, step=2)]
    assert clips == [("a", [0, 1], [0, 2]), ("b", [5, 6], [1, 4]), ("a", [2, 3], [3, 5]), ("b", [8, 9], [7, 9])]
    assert (len(rb.Recording(path, clip=3)), len(rb.Recording(path, clip=6))) == (3, 0)
    assert next(iter(DataLoader(rb.Recording(path, clip=2), 3))).frame.shape == (3, 2, 2)


def test_a_loader_stacks_fields_and_keeps_ragged_ones_and_meta_apart():
    batch = next(iter(DataLoader(rb.Recording(VERSION_1, "lidar"), 3)))
    assert batch.frame["points"].lengths.tolist() == batch.stamp.tolist() == batch.frame["kind"].tolist() == [9, 0, 2]
    assert (batch.source, batch.meta) == (["top"] * 3, [{}] * 3)


@pytest.fixture
def camera(cleanup, tmp_path):
    """Two sources with B-frames, and what the live model saw of them."""
    stream = {"spec": "float32[3,24,40]", "convert": {"resize": "letterbox", "scale": 0.5}, "history": 600}
    cleanup.enter_context(rb.Server({"streams": {"cam": stream}, "device": "cpu", "overflow": "block"}))
    with rb.Producer("robot", "cam", source="h264") as one, rb.Producer("robot", "cam", source="h265") as other:
        for step in range(30):
            for producer in (one, other):
                number, packet = video.clip(producer.source, 30, 2)[step]
                producer.push_encoded(packet, producer.source, stamp=number)
        one.end(), other.end(), one.flush(PATIENCE), other.flush(PATIENCE)
    rb.record_last("robot", path := tmp_path / "run.mcap")
    return path, {(label[0], label[2]): frame for (frame,), label in held("robot", "cam")}


@pytest.mark.slow
@pytest.mark.parametrize(("start", "killed"), [("fork", False), ("spawn", True)])
def test_workers_shuffle_a_video_into_the_tensors_that_the_live_model_saw(camera, start, killed):
    path, live = camera
    if killed:
        path.write_bytes(path.read_bytes()[:-100])
    data, seen = rb.Recording(path), []
    assert data[3].frame.shape == (3, 24, 40)  # So that a fork inherits a decoder.
    for batch in DataLoader(data, 8, shuffle=True, num_workers=2, multiprocessing_context=start):
        keys = list(zip(batch.source, batch.stamp.tolist(), strict=True))
        assert torch.equal(batch.frame, torch.stack([live[key] for key in keys]))
        seen += keys
    assert sorted(seen) == sorted(live) != seen and len(seen) == 60
    assert [clip.stamp.tolist() for clip in rb.Recording(path, clip=10, step=10) if clip.source == "h265"] == [
        list(range(first, first + 10)) for first in (0, 10, 20)
    ]


@pytest.mark.slow
def test_the_input_can_be_converted_for_another_model(camera):
    path, _ = camera
    options = {"resize": "crop", "scale": 1 / 255, "to": "bgr"}
    ring = rb.Ring("float16[3,32,32]", device="cpu", convert=options)
    ring.push_encoded(video.clip("h264", 30, 2)[0][1], "h264")
    ring.close()
    first = next(item for item in rb.Recording(path, spec="float16[3,32,32]", convert=options) if item.source == "h264")
    assert torch.equal(first.frame, ring.consumer().get(0).tensor[0])
    assert all(video.is_whole(item.frame) for item in rb.Recording(path, spec=video.SPEC))


def test_frames_of_a_ring_can_be_converted_too(cleanup, tmp_path):
    cleanup.enter_context(rb.Server({"streams": {"cam": "uint8[3,96,160]"}, "device": "cpu"}))
    with rb.Producer("robot", "cam") as producer:
        producer.push(video.picture(7).transpose(2, 0, 1))
    rb.record_last("robot", path := tmp_path / "run.mcap", format="ringbatch")
    for options in ({}, {"convert": video.CONVERT}):
        frame = rb.Recording(path, spec=video.SPEC, **options)[0].frame
        assert video.number_of(frame) == 7 and video.is_whole(frame)
    assert np.array_equal(next(rb.read(path, "uint8[96,160,3]")).frame, video.picture(7))


@pytest.mark.parametrize("format", FORMATS)
def test_a_file_that_another_tool_has_rewritten_is_not_read_by_its_old_index(tmp_path, format):
    path, copy = write_numbered(tmp_path / "run.mcap", 30, format), tmp_path / "copy.mcap"
    with path.open("rb") as file, copy.open("wb") as output:
        reader, writer = make_reader(file, validate_crcs=True), TheirWriter(output, chunk_size=500)
        writer.start(reader.get_header().profile)
        writer.add_metadata("ringbatch", next(reader.iter_metadata()).metadata)
        for one in reader.get_summary().channels.values():
            writer.register_channel(one.topic, one.message_encoding, 0, one.metadata)
        for *_, message in reader.iter_messages():
            writer.add_message(message.channel_id, message.log_time, message.data, message.publish_time)
        index = next(reader.iter_attachments())
        writer.add_attachment(0, 0, index.name, index.media_type, index.data)
        writer.finish()
    data = pickle.loads(pickle.dumps(rb.Recording(copy)))
    assert [data[at].stamp for at in reversed(range(len(data)))] == list(range(29, -1, -1))


def unindexed_ros1(folder, images):
    data = bytearray(bags.write_ros1(folder / "a.bag", images, "BZ2").read_bytes())
    at = data.index(b"index_pos=") + 10
    data[at : at + 8] = bytes(8)
    (path := folder / "b.bag").write_bytes(data)
    return path


BAGS = {
    "mcap": lambda folder, images: bags.write_mcap(
        folder / "a.mcap", images[::-1], times=range(12, 0, -1), chunk_size=25_000
    ),
    "killed": lambda folder, images: bags.write_mcap(folder / "a.mcap", images, finish=False, chunk_size=25_000),
    "unchunked": lambda folder, images: bags.write_mcap(folder / "a.mcap", images, use_chunking=False),
    "db3": lambda folder, images: bags.write_ros2(folder / "drive", images, compression="MESSAGE"),
    "ros1": lambda folder, images: bags.write_ros1(folder / "a.bag", images, "LZ4"),
    "killed ros1": unindexed_ros1,
}


@pytest.mark.parametrize("kind", BAGS)
def test_a_users_bag_gives_at_random_what_read_gives_in_order(tmp_path, kind):
    path = BAGS[kind](tmp_path, bags.numbered_images(12))
    data, expected = pickle.loads(pickle.dumps(rb.Recording(path, "/sensor"))), list(rb.read(path))
    assert len(data) == len(expected) == 12 and len(rb.Recording(path, clip=5)) == 8
    for at in np.random.default_rng(0).permutation(12):
        assert np.array_equal(data[at].frame, expected[at].frame) and data[at].stamp == expected[at].stamp


def test_a_bags_clouds_and_conversion_and_a_broken_message(tmp_path):
    path = bags.write_bag(tmp_path, "sqlite3")
    assert rb.Recording(path, "/lidar", spec="float32[<=9,1]", fields="label")[0].frame[:, 0].tolist() == [7, 300, 9]
    data = rb.Recording(path, "/cam", spec="float32[3,2,2]", convert={"scale": 0.5})
    assert data[2].frame[:, 0, 0].tolist() == [1.5, 1, 0.5]
    with pytest.raises(rb.FrameError, match="frame 1"):
        data[1]


@pytest.mark.parametrize("encoding", ["h264", *slow("h265")])
def test_a_bags_video_that_begins_anywhere(tmp_path, encoding):
    packets = video.clip(encoding, 30, 2)[2:]
    messages = [bags.message("CompressedVideo", packet, encoding, second=number + 1) for number, packet in packets]
    data = rb.Recording(bags.write_mcap(tmp_path / "a.mcap", messages))
    assert [video.number_of(data[at].frame) for at in reversed(range(len(data)))] == list(range(29, 9, -1))


def test_what_cant_be_opened_says_why(tmp_path):
    (tmp_path / "notes.txt").write_text("no")
    for arguments, options, cause in [
        ([tmp_path / "none.mcap"], {}, "no such file"),
        ([tmp_path / "notes.txt"], {}, "neither a recording nor"),
        ([VERSION_1], {}, r'choose a stream .* "cam" \(float32\[3,4,4\]\), "lidar"'),
        ([VERSION_1, "imu"], {}, 'has no stream "imu"'),
        ([VERSION_1, "cam"], {"step": 2}, "needs clip"),
        ([VERSION_1, "cam"], {"clip": 0}, "clip must be"),
    ]:
        with pytest.raises(rb.Error, match=cause):
            rb.Recording(*arguments, **options)


def test_read_init_and_snapshot_take_the_first_releases_file(tmp_path):
    frames = [frame for frame, _ in rb.read(VERSION_1, topic="lidar")]
    assert [(len(frame["points"]), float(frame["kind"])) for frame in frames] == [(9, 9), (0, 0), (2, 2)]
    assert 'spec = "float32[3,4,4]"' in command("init", VERSION_1, "--topic", "cam").stdout
    assert "with --topic" in command("init", VERSION_1).stderr
    assert command("snapshot", VERSION_1, "cam", tmp_path / "sheet.png").stdout.startswith("drew 4 frames")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["version_1", "version_1_zstd", "version_2"])
def test_a_wrong_byte_anywhere_gives_a_clear_error_or_the_right_labels(tmp_path, name):
    whole, random, errors = VERSION_1.with_stem(name).read_bytes(), np.random.default_rng(0), 0
    streams = ["cam", "lidar", "door"][: 2 + (name == "version_2")]
    right = {
        stream: [(i.source, i.stamp) for i in rb.Recording(VERSION_1.with_stem(name), stream)] for stream in streams
    }
    for number, at in enumerate(random.permutation(len(whole))[:250]):
        path = tmp_path / f"{number}.mcap"
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << number % 8]) + whole[at + 1 :])
        for stream in streams:
            try:
                found = [(item.source, item.stamp) for item in rb.Recording(path, stream)]
                assert all(label in right[stream] for label in found) and len(set(found)) == len(found)
                list(rb.read(path, topic=stream))
            except rb.Error:
                errors += 1
    assert errors
