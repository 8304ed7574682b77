"""An event as a video that any player takes."""

import av
import numpy as np
import pytest
import torch

import ringbatch as rb
from tests.support import video
from tests.support.helpers import PATIENCE
from tests.support.recordings import command

CAMERA = {"spec": "float32[3,64,64]", "convert": {"resize": "letterbox", "mean": 100, "std": 50}, "history": 60}


@pytest.fixture
def camera(cleanup):
    cleanup.enter_context(rb.Server({"streams": {"cam": CAMERA, "imu": "float32[10]"}, "device": "cpu"}))
    return cleanup.enter_context(rb.Producer("robot", "cam", source="door"))


def played(path):
    with av.open(str(path)) as file:
        assert "mp4" in file.format.name
        return [(frame.time, frame.to_ndarray(format="rgb24")) for frame in file.decode(video=0)]


def numbers(frames):
    return [video.number_of(torch.from_numpy(pixels).permute(2, 0, 1)) for _, pixels in frames]


@pytest.mark.parametrize("stamped_as_decoded", [False, True])
@pytest.mark.parametrize(("encoding", "b_frames"), [("h264", 0), ("h264", 2), ("h265", 0), ("h265", 3)])
def test_video_is_copied_with_its_timing(camera, tmp_path, encoding, b_frames, stamped_as_decoded):
    clip, decoder = video.clip(encoding, 30, b_frames), av.CodecContext.create(encoding.replace("h265", "hevc"), "r")
    with rb.Producer("robot", "cam", source="gate") as other:
        other.push(video.picture(49))
    for index, (number, packet) in enumerate(clip):
        stamp = 10**18 + (index if stamped_as_decoded else number) * 40_000_000
        camera.push_encoded(packet, encoding, stamp=stamp, timeout=PATIENCE)
    camera.end(), camera.flush(PATIENCE)
    result = command("record", "robot", "cam", path := tmp_path / "event.MP4", "--source", "door", "--last")
    assert "recorded 30 frames" in result.stdout
    own = [frame for packet in [*(av.Packet(data) for _, data in clip), None] for frame in decoder.decode(packet)]
    frames = played(path)
    assert [round(time * 25) for time, _ in frames] == numbers(frames) == list(range(30))
    assert all(np.array_equal(a, b.to_ndarray(format="rgb24")) for (_, a), b in zip(frames, own, strict=True))
    assert sorted(file.name for file in tmp_path.iterdir()) == ["event.MP4", "sockets"]


def test_a_block_shows_nothing_from_before_it(camera, tmp_path):
    def send(part):
        for number, packet in part:
            camera.push_encoded(packet, "h264", stamp=number * 40_000_000, timeout=PATIENCE)
        camera.flush(PATIENCE)

    send(video.clip("h264", 30)[:14])
    with rb.record("robot", path := tmp_path / "event.mp4"):
        send(video.clip("h264", 30)[14:])
    assert numbers(played(path)) == list(range(14, 30))


@pytest.mark.parametrize("kind", ["jpeg", "odd size", "from the ring"])
def test_other_pictures_are_encoded_with_their_colours(cleanup, tmp_path, kind):
    cleanup.enter_context(rb.Server({"streams": {"cam": CAMERA | {"history": 60 * (kind != "from the ring")}}}))
    with rb.Producer("robot", "cam") as camera:
        for number in range(8):
            pixels = np.full((97, 161, 3) if kind == "odd size" else (96, 160, 3), (200, 20 * number, 40), np.uint8)
            if kind == "jpeg":
                camera.push_encoded(video.still(pixels, "jpeg"), "jpeg", stamp=number * 10**8)
            else:
                camera.push(pixels, stamp=number * 10**8)
    rb.record_last("robot", path := tmp_path / "event.mp4")
    frames = played(path)
    assert [round(time * 10) for time, _ in frames] == list(range(8))
    for number, (_, pixels) in enumerate(frames):
        assert np.abs(pixels.mean((0, 1)) - (200, 20 * number, 40)).max() < 5


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("cam event.avi", "an .mcap file, or an .mp4"),
        ("cam event.bag", "an .mcap file, or an .mp4"),
        ("imu event.mp4", "pictures of one camera"),
        ("cam event.mp4", "Choose one of"),
        ("cam event.mp4 --source door --split-seconds 5", "can't be split"),
        ("cam there.mp4 --source door", "exists already"),
    ],
)
def test_what_cannot_be_written_is_refused_and_leaves_no_file(camera, tmp_path, monkeypatch, words, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "there.mp4").write_text("mine")
    with rb.Producer("robot", "cam", source="gate") as other:
        other.push(video.picture(0)), camera.push(video.picture(0)), camera.flush(PATIENCE)
    result = command("record", "robot", *words.split(), "--last")
    assert result.returncode and cause in result.stderr
    assert [file.read_text() for file in tmp_path.iterdir() if file.is_file()] == ["mine"]


@pytest.mark.parametrize("encoding", ["h264", "h265"])
def test_pictures_that_are_built_on_a_lost_packet_are_left_out(camera, tmp_path, encoding):
    for number, packet in video.clip(encoding, 30):
        if number != 14:
            camera.push_encoded(packet, encoding, stamp=number * 40_000_000, timeout=PATIENCE)
    with pytest.raises(rb.ResourceError):
        camera.flush(PATIENCE)
    assert "24 frames" in command("record", "robot", tmp_path / "event.mp4", "--last").stdout
    frames = played(tmp_path / "event.mp4")
    assert [round(time * 25) for time, _ in frames] == numbers(frames) == [*range(14), *range(20, 30)]
