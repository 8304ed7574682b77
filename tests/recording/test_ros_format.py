"""`--format ros2`, read by other people's readers, and replayed."""

import av
import numpy as np
import pytest
import torch
from mcap.reader import make_reader
from mcap_ros2.decoder import DecoderFactory
from rosbags.highlevel import AnyReader

import ringbatch as rb
from ringbatch.files.recording.reader import RecordingFile
from tests.support import video
from tests.support.helpers import PATIENCE, slow, wait_until
from tests.support.recordings import command, held, recorded, recording, same

RANDOM = np.random.default_rng(0)
INFO = {"K": [[90, 0, 80], [0, 90, 48], [0, 0, 1]], "D": [0.1, 0, 0, 0, 0], "lens": "wide"}
SMALL = {"spec": "float32[3,6,8]", "convert": {"resize": "letterbox", "scale": 0.01}}


def noise(*shape, dtype=np.uint8):
    return RANDOM.integers(0, 256, shape).astype(dtype)


def converting(**more):
    return SMALL | {"convert": SMALL["convert"] | more}


# A stream, a frame, and the topics that it gets beside its `frame`, with any encoding.
KINDS = {
    "chw": ({"spec": "uint8[3,4,6]"}, noise(3, 4, 6), {"image_raw": "rgb8"}),
    "depth": ({"spec": "uint16[4,20]"}, noise(4, 20, dtype=np.uint16), {"image_raw": "mono16"}),
    "cloud": ({"spec": "float32[<=9,4]"}, noise(5, 4, dtype=np.float32), {"points": None}),
    "empty": ({"spec": "float32[<=9,3]"}, noise(0, 3, dtype=np.float32), {"points": None}),
    "pose": ({"spec": "float64[4,4]"}, np.eye(4), {}),
    "half": ({"spec": "bfloat16[]"}, torch.tensor(1.5, dtype=torch.bfloat16), {}),
    "bgr": (converting(color="bgr", originals=True, max_bytes=999), noise(10, 12, 3), {"image_raw": "bgr8"}),
    "planes": (converting(layout="chw"), noise(4, 10, 12), {"image_raw": "rgba8"}),
    "bayer": (converting(color="bayer_rggb", bits=12), noise(10, 12, dtype=np.uint16), {"image_raw": "bayer_rggb16"}),
    "yuyv": (converting(color="yuyv"), noise(10, 12, 2), {"image_raw": "yuv422_yuy2"}),
    "nv12": (converting(color="nv12", width=9), noise(15, 12), {"image_raw": "nv12"}),
    "i420": (converting(color="i420", range="full"), noise(15, 12), {}),
    "i422": (converting(color="i422"), noise(20, 12), {}),
    "rgbd": (
        {
            "spec": "rgb=uint8[3,6,8];depth=float32[1,6,8];xyz=float32[<=9,3];n=int64[]",
            "convert": {
                "rgb": {"resize": "crop", "originals": True, "max_bytes": 999},
                "depth": {"color": "grey", "resize": "crop", "interpolation": "nearest"},
            },
        },
        {"rgb": noise(10, 12, 3), "depth": noise(10, 12, dtype=np.float32), "xyz": np.ones((2, 3), "f4"), "n": 3},
        {"rgb/image_raw": "rgb8", "depth/image_raw": "32FC1", "xyz/points": None},
    ),
}


def pair(cleanup, streams, **more):
    for name in ("robot", "desk"):
        cleanup.enter_context(rb.Server({"name": name, "streams": streams, "device": "cpu", "capacity": 64} | more))


def by_topic(path):
    """Both readers take the definitions from the file, and must agree on what is there."""
    found = {}
    with path.open("rb") as file:
        reader = make_reader(file, validate_crcs=True, decoder_factories=[DecoderFactory()])
        for _, channel, _, message in reader.iter_decoded_messages():
            found.setdefault(channel.topic, []).append(message)
    with AnyReader([path]) as bag:
        topics = [one.topic for one, _, data in bag.messages() if bag.deserialize(data, one.msgtype)]
    assert {topic: topics.count(topic) for topic in topics} == {topic: len(found[topic]) for topic in found}
    return found


@pytest.mark.parametrize("how", ["live", "last"])
def test_raw_input_opens_in_ros_readers_and_gives_the_live_frames_again(cleanup, tmp_path, how):
    pair(cleanup, {name: kind[0] for name, kind in KINDS.items()}, history=60 * (how == "last"))
    path = tmp_path / "run.mcap"

    def send():
        for name, (_, frame, _) in KINDS.items():
            with rb.Producer("robot", name, source="1: é", info={"serial": 7}) as producer:
                for stamp in (-5, 1 << 62):
                    producer.push(frame, stamp=stamp, meta={7: b"\xff"})
                producer.end()
                producer.flush(PATIENCE)

    if how == "live":
        with recording("robot", path):
            send()
    else:
        send()
        rb.record_last("robot", path)
    topics = by_topic(path)
    expected = {
        f"/{name}/n1/{leaf}": encoding
        for name, kind in KINDS.items()
        for leaf, encoding in (kind[2] | {"frame": ""}).items()
    }
    assert {topic: getattr(found[0], "encoding", None) for topic, found in topics.items()} == expected
    assert topics["/chw/n1/image_raw"][0].data == KINDS["chw"][1].transpose(1, 2, 0).tobytes()
    assert [field.name for field in topics["/cloud/n1/points"][0].fields] == ["x", "y", "z", "intensity"]
    assert topics["/pose/n1/frame"][1].fields[0].data == np.eye(4).tobytes()
    assert np.array_equal(next(rb.read(path, topic="/bgr/n1/image_raw")).frame, KINDS["bgr"][1].T.swapaxes(1, 2)[::-1])
    assert command("replay", "desk", path, "--rate", "max").stdout == f"replayed {2 * len(KINDS)} frames\n"
    for name in KINDS:
        same(held("desk", name), held("robot", name))
        same(recorded(path, name), held("robot", name))
    for name in ("bgr", "rgbd"):
        assert torch.equal(rb.peek("desk", name).original(0), rb.peek("robot", name).original(0))


@pytest.mark.parametrize(
    "case",
    [("h264", 0), *slow(("h264", 2), ("h265", 2), ("jpeg", 0), ("png", 0))],
    ids=lambda case: f"{case[0]}-{case[1]}",
)
def test_packets_are_kept_as_they_came_and_decode_with_ffmpeg(cleanup, tmp_path, case):
    (encoding, b_frames), path = case, tmp_path / "run.mcap"
    pair(cleanup, {"cam": {"spec": "float32[3,24,40]", "convert": {"resize": "letterbox"}}}, overflow="block")
    packets = video.clip(encoding, 20, b_frames)
    with recording("robot", path) as result, rb.Producer("robot", "cam", source="door", info=INFO) as producer:
        for number, packet in packets:
            producer.push_encoded(packet, encoding, stamp=number, meta={"n": number})
        producer.end()
    assert ("B-frames" in str(result.notes)) == bool(b_frames) and result.missed == 0
    topics = by_topic(path)
    messages = topics["/cam/door/video" if encoding in video.CODECS else "/cam/door/image_raw/compressed"]
    assert all(
        m.data.endswith(packet) and m.format == encoding for m, (_, packet) in zip(messages, packets, strict=True)
    )
    camera = topics["/cam/door/camera_info"][-1]
    assert (camera.height, camera.width, camera.k[2], camera.d[0], camera.p[6]) == (96, 160, 80, 0.1, 48)
    if encoding in video.CODECS:  # From the second key frame on, which must bring its own parameter sets.
        start = [frame.key for frame in topics["/cam/door/frame"]].index(True, 1)
        decoder = av.CodecContext.create({"h265": "hevc"}.get(encoding, encoding), "r")
        frames = [frame for m in messages[start:] for frame in decoder.decode(av.Packet(m.data))] + decoder.decode(None)
        pixels = [torch.from_numpy(frame.to_ndarray(format="rgb24")).permute(2, 0, 1) for frame in frames]
        assert list(map(video.number_of, pixels)) == list(range(10, 20))
    live = held("robot", "cam")
    assert len(live) == 20
    same(recorded(path, "cam"), live)
    data = rb.Recording(path)
    assert all(torch.equal(data[at].frame, live[at][0][0]) for at in RANDOM.permutation(20))
    assert all(np.array_equal(a.frame, b[0][0]) for a, b in zip(rb.read(path), live, strict=True))
    assert command("replay", "desk", path, "--rate", "max", "--end").stdout == "replayed 20 frames\n"
    wait_until(lambda: len(held("desk", "cam")) == 20)
    same(held("desk", "cam"), live)


@pytest.mark.slow
@pytest.mark.parametrize("overflow", ["block", "overwrite"])
@pytest.mark.parametrize("stream", [{"spec": video.SPEC, "convert": video.CONVERT}, {"spec": "uint8[3,96,160]"}])
def test_a_camera_that_is_joined_between_key_frames_loses_nothing(cleanup, tmp_path, overflow, stream):
    pair(cleanup, {"cam": stream}, overflow=overflow)
    path, packets = tmp_path / "run.mcap", video.clip("h264", 20)
    with rb.Producer("robot", "cam", source="door") as producer:
        for number, packet in packets[:3]:
            producer.push_encoded(packet, "h264", stamp=number)
        producer.flush(PATIENCE)
        with recording("robot", path):
            for number, packet in packets[3:]:
                producer.push_encoded(packet, "h264", stamp=number, timeout=PATIENCE)
            producer.end()
    same(recorded(path, "cam"), expected := held("robot", "cam"))
    assert len(by_topic(path)["/cam/door/video"]) == len(expected) == 20
    assert command("replay", "desk", path, "--rate", "max").returncode == 0
    same(held("desk", "cam"), expected)


@pytest.mark.parametrize("format", ["ringbatch", "ros2"])
def test_a_derived_stream_is_replayed_once_and_ros2_stores_only_its_parent(cleanup, tmp_path, format):
    streams = {"raw": "uint8[10,12,3]", "small": SMALL | {"from": "raw"}}
    pair(cleanup, streams)
    path = tmp_path / "run.mcap"
    with recording("robot", path, format), rb.Producer("robot", "raw") as producer:
        producer.extend(noise(3, 10, 12, 3))
        producer.end()
    if format == "ros2":
        assert all(topic.startswith("/raw/") for topic in by_topic(path))
    same(recorded(path, "small"), live := held("robot", "small"))
    assert command("replay", "desk", path, "--rate", "max").stdout == "replayed 3 frames\n"
    wait_until(lambda: len(held("desk", "small")) >= 3)
    same(held("desk", "small"), live)
    with rb.Server({"name": "flat", "streams": streams | {"small": SMALL["spec"]}, "device": "cpu"}):
        assert command("replay", "flat", path, "--rate", "max").stdout == "replayed 6 frames\n"
        same(held("flat", "small"), live)


def test_input_is_converted_for_a_stream_that_has_no_recipe(cleanup, tmp_path):
    cleanup.enter_context(rb.Server({"streams": {"cam": SMALL}, "device": "cpu", "history": 9}))
    cleanup.enter_context(rb.Server({"name": "desk", "streams": {"cam": SMALL["spec"]}, "device": "cpu"}))
    with rb.Producer("robot", "cam") as producer:
        producer.extend(noise(2, 10, 12, 3))
    rb.record_last("robot", path := tmp_path / "run.mcap")
    assert command("replay", "desk", path, "--rate", "max").returncode == 0
    same(held("desk", "cam"), held("robot", "cam"))


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"capacity": 4}, converting(scale=1)], ids=["capacity", "recipe"])
@pytest.mark.parametrize("format", ["ringbatch", "ros2"])
def test_a_recording_goes_on_over_a_reload_unless_the_recipe_changes(cleanup, tmp_path, change, format):
    server = cleanup.enter_context(rb.Server({"streams": {"cam": SMALL}, "device": "cpu"}))
    with recording("robot", path := tmp_path / "run.mcap", format) as result:
        wait_until(lambda: rb.status("robot")["streams"]["cam"]["consumers"])
        with rb.Producer("robot", "cam") as producer:
            producer.extend(noise(2, 10, 12, 3), stamps=[0, 1])
        server.reload({"streams": {"cam": SMALL | change}, "device": "cpu"})
        with rb.Producer("robot", "cam") as producer:
            producer.extend(noise(2, 10, 12, 3), stamps=[2, 3])
            producer.end()
    assert [item.stamp for item in rb.Recording(path)] == [0, 1, 2, 3][: 2 if "convert" in change else 4]
    assert ("has changed its spec or its conversion" in str(result.error)) == ("convert" in change)


NORMALISED = {"resize": "letterbox", "to": "bgr", "scale": 1 / 255, "mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4]}


@pytest.fixture(params=["float32", "bfloat16"])
def begins_converted(tmp_path, request):
    """One picture twice: first from the ring, as it came before the recorder, and then as it was sent."""
    image = np.full((50, 128, 3), (200, 100, 30), np.uint8)
    streams = {"cam": {"spec": f"{request.param}[3,64,64]", "convert": NORMALISED}}
    with rb.Server({"streams": streams, "device": "cpu"}), rb.Producer("robot", "cam") as producer:
        producer.push(image, meta={"n": 1})
        producer.flush(PATIENCE)
        with recording("robot", path := tmp_path / "run.mcap"):
            producer.push(image, meta={"n": 1})
            producer.end()
    assert [entry.finished for entry in RecordingFile(path).entries(pytest.fail, pytest.fail)] == [True, False]
    return path


@pytest.mark.parametrize("convert", [NORMALISED, {"resize": "stretch"}, {"resize": "letterbox", "fill": 9}, None])
def test_frames_that_were_stored_converted_follow_another_recipe_as_the_rest_do(begins_converted, convert):
    first, second = rb.Recording(begins_converted, spec="float32[3,32,32]", convert=convert)
    frames = [(first.frame, first.meta), (second.frame, second.meta)]
    if convert:
        with rb.Server({"streams": {"cam": {"spec": "float32[3,32,32]", "convert": convert}}, "device": "cpu"}):
            assert command("replay", "robot", begins_converted, "--rate", "max").stdout == "replayed 2 frames\n"
            frames += [(tensors[0], label[3]) for tensors, label in held("robot", "cam")]
    assert second.meta.keys() == ({"n", "resize"} if convert else {"n"})
    for frame, meta in frames:
        assert torch.allclose(frame, second.frame, atol=0.03 * float(second.frame.abs().max()))
        assert meta.keys() == second.meta.keys()
        for key, value in meta.get("resize", {}).items():
            assert value == pytest.approx(second.meta["resize"][key])


def test_a_recording_of_bgr_images_is_read_as_arrays_that_torch_takes(tmp_path):
    streams, image = {"cam": converting(color="bgr")}, noise(10, 12, 3)
    with rb.Server({"streams": streams, "device": "cpu", "history": 9}), rb.Producer("robot", "cam") as producer:
        producer.push(image)
        producer.flush(PATIENCE)
        rb.record_last("robot", path := tmp_path / "run.mcap")
    ((frame, _),) = rb.read(path, "uint8[10,12,3]")
    assert torch.as_tensor(frame).tolist() == image[..., ::-1].tolist()


def test_a_camera_info_keeps_its_binning_region_and_frame(cleanup, tmp_path):
    roi = {"x_offset": 32, "y_offset": 8, "width": 128, "height": 80, "do_rectify": True}
    info = {"frame_id": "optical", "width": 192, "height": 96, "K": [1] * 9, "binning_x": 2, "binning_y": 4, "roi": roi}
    cleanup.enter_context(rb.Server({"streams": {"cam": "uint8[3,20,64]"}, "device": "cpu"}))
    with rb.Producer("robot", "cam", source="/front/image_raw", info=info) as producer:
        producer.push(np.zeros((3, 20, 64), np.uint8))
    rb.record_last("robot", path := tmp_path / "run.mcap")
    with path.open("rb") as file:
        rows = make_reader(file, decoder_factories=[DecoderFactory()]).iter_decoded_messages()
        found = {channel.topic.rpartition("/")[2]: message for _, channel, _, message in rows}
    camera = found["camera_info"]
    assert (camera.binning_x, camera.binning_y, camera.width) == (2, 4, 192)
    assert {key: getattr(camera.roi, key) for key in roi} == roi
    assert camera.header.frame_id == found["image_raw"].header.frame_id == "optical"
    assert rb.Recording(path)[0].source == "/front/image_raw"
