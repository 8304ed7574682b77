import numpy as np
import pytest
import torch
from PIL import Image

import ringbatch as rb
from ringbatch.cli.viewing.contact_sheet import contact_sheet
from tests.support.helpers import run

IMAGE = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
IMAGENET = {"scale": 1 / 255, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def drawn(spec, frame, convert=None, field=None):
    ring = rb.Ring(spec, device="cpu", convert=convert)
    ring.push(frame)
    return np.asarray(contact_sheet(ring.consumer().get(0), ring.spec, field))


@pytest.mark.parametrize(
    ("spec", "frame", "convert"),
    [
        ("uint8[20,30,3]", IMAGE, None),
        ("float32[3,20,30]", np.float32(IMAGE.transpose(2, 0, 1) / 255), None),
        ("float16[3,20,30]", IMAGE, IMAGENET),
        ("float32[3,20,30]", IMAGE[..., ::-1], {"color": "bgr", "to": "bgr", "mean": [104, 117, 123]}),
    ],
)
def test_an_image_is_drawn_as_the_camera_saw_it(spec, frame, convert):
    assert np.array_equal(drawn(spec, frame, convert)[:20, :30], IMAGE)


def test_depths_are_stretched_and_what_is_not_a_number_is_black():
    depths = np.tile(np.float32([1000, 3000, np.nan]), (2, 6))
    assert drawn("float32[2,18]", depths)[0, :3, 0].tolist() == [0, 255, 0]


def test_a_cloud_is_seen_from_above_with_x_up_and_y_to_the_left():
    points = torch.tensor([[10.0, 0, 2], [-10, 10, 0], [-10, -10, 0]]).repeat(100, 1)
    frame = {"id": 1, "points": torch.cat([points, torch.full((1, 3), torch.nan)])}
    sheet = drawn({"id": "int64[]", "points": "float32[<=999,3]"}, frame)[:480, :480]
    (top, *bottom) = np.argwhere(sheet.any(2)).tolist()
    assert top == [21, 240] and bottom == [[458, 21], [458, 458]] and sheet[21, 240].tolist() == [255, 70, 40]


def test_what_is_no_picture_is_refused():
    with pytest.raises(rb.ConfigError, match=r"can't draw float32\[10\]"):
        drawn("float32[10]", torch.zeros(10))


@pytest.mark.slow
def test_the_command_draws_the_newest_frames_and_replaces_no_file(tmp_path):
    with rb.Server({"streams": {"cam": "uint8[20,30,3]"}, "device": "cpu"}), rb.Producer("robot", "cam") as producer:
        assert "no frame yet" in run("snapshot", "robot", "cam", cwd=tmp_path).stderr
        producer.extend([IMAGE * 0, IMAGE, IMAGE * 0])
        producer.flush()
        for returncode in (0, 1):
            assert run("snapshot", "robot", "cam", "--frames", 2, cwd=tmp_path).returncode == returncode
    assert np.array_equal(np.asarray(Image.open(tmp_path / "snapshot.png"))[:20, :30], IMAGE)
