"""Conversion against the plain torch expression, and against OpenCV for camera formats."""

import threading

import numpy as np
import pytest
import torch
from torch.nn.functional import interpolate

import ringbatch as rb
from ringbatch.transform.converter import Converter
from tests.support.helpers import PATIENCE

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def converted(image, spec, **recipe):
    ring = rb.Ring(spec, 2, device="cpu", convert=recipe)
    ring.push(image)
    return ring.consumer().get().tensor[0]


def test_cameras_of_different_sizes_feed_one_normalised_stream(make):
    recipe = {"color": "bgr", "resize": "stretch", "scale": 1 / 255, "mean": MEAN, "std": STD}
    rig = make("float32[3,32,28]", capacity=8, convert=recipe)
    images = [noise(135, 241, 3), noise(20, 10, 4)[::-1], noise(32, 28, 3), noise(32, 28, 3)[..., ::-1]]
    rig.push(torch.from_numpy(images[0]), meta={"n": 0})
    rig.push(images[1])
    rig.extend(np.stack(images[2:]), stamps=[5, 6])
    batch = rig.consumer(4).get(PATIENCE)
    mean, std = torch.tensor([MEAN, STD]).view(2, 3, 1, 1)
    for frame, image in zip(batch.tensor.cpu(), images, strict=True):
        planes = torch.from_numpy(image[..., [2, 1, 0]]).permute(2, 0, 1).float()
        expected = (interpolate(planes[None], (32, 28), mode="bilinear")[0] / 255 - mean) / std
        assert ((frame - expected) * std * 255).abs().max() <= 1.001
    assert batch.is_view and batch.meta[0]["n"] == 0 and batch.stamps[2:].tolist() == [5, 6]


@pytest.mark.parametrize(("resize", "size"), [("letterbox", (60, 200)), ("letterbox", (90, 30)), ("crop", (60, 200))])
def test_meta_maps_a_box_back_to_the_image(resize, size):
    image = np.zeros(size, np.uint8)
    top, left = size[0] // 3, size[1] // 2 - 6
    image[top : top + 21, left : left + 12] = 200
    ring = rb.Ring("uint8[1,120,120]", 2, device="cpu", convert={"color": "grey", "resize": resize, "fill": 7})
    ring.push(image)
    batch = ring.consumer().get()
    rows, columns = (batch.tensor[0, 0] > 100).nonzero().T.numpy()
    corners = np.array([[columns.min(), rows.min()], [columns.max() + 1, rows.max() + 1]])
    geometry = batch.meta[0]["resize"]
    assert (corners - geometry["offset"]) / geometry["scale"] == pytest.approx(
        np.array([[left, top], [left + 12, top + 21]]), abs=1
    )
    assert batch.tensor[0, 0, 0, 0] == (7 if resize == "letterbox" else 0)


@pytest.mark.parametrize(
    ("color", "shape", "code"),
    [
        ("nv12", (24, 20), "YUV2RGB_NV12"),
        ("yuyv", (16, 20, 2), "YUV2RGB_YUYV"),
        ("bgr", (16, 20, 3), "BGR2GRAY"),
        ("grey", (16, 20), "GRAY2RGB"),
    ],
)
def test_colours_agree_with_opencv(color, shape, code):
    cv2 = pytest.importorskip("cv2")
    image = noise(*shape).clip(16, 235)
    expected = np.atleast_3d(cv2.cvtColor(image, getattr(cv2, f"COLOR_{code}"))).transpose(2, 0, 1)
    assert (
        np.abs(converted(image, f"uint8[{len(expected)},16,20]", color=color).numpy() - expected.astype(int)).max() <= 1
    )


def test_without_resizing_values_are_exact():
    image, depth = noise(3, 4, 5), noise(4, 5).astype(">u2") * 200
    assert converted(image, "uint8[3,4,5]", layout="chw", to="bgr").tolist() == image[::-1].tolist()
    assert converted(image, "bfloat16[3,4,5]", layout="chw").tolist() == image.tolist()
    assert converted(depth, "float32[1,4,5]", color="grey", scale=0.5)[0].tolist() == (depth / 2).tolist()
    assert converted(depth, "uint8[1,4,5]", color="grey")[0].tolist() == depth.clip(0, 255).tolist()


def test_an_image_that_does_not_fit_is_refused_with_the_setting_to_change(make):
    rig = make("uint8[3,4,6]", convert={"max_bytes": 100})
    for wrong, cause in [
        (noise(3, 4, 6), r"rgb images \[H,W,3 or 4\].*convert.layout"),
        (noise(5, 6, 3), "convert.resize"),
        (noise(4, 6, 3).astype("uint16"), "convert.max_bytes"),
        (noise(4, 6, 3).astype("int8"), "uint8 or uint16 or float32"),
    ]:
        with pytest.raises(rb.FrameError, match=cause):
            rig.push(wrong)
    with pytest.raises(rb.FrameError, match=r'convert = \{ layout = "hwc" \}'):
        make("uint8[3,4,6]").push(noise(480, 640, 3))


@pytest.mark.parametrize(
    ("spec", "recipe", "cause"),
    [
        ("uint8[4,6,3]", {}, r"\[3,H,W\] or \[1,H,W\]"),
        ("uint8[3,4,6]", {"colour": "bgr"}, '"colour" is not a key.*color, layout'),
        ("uint8[3,4,6]", {"resize": True}, "resize must be .*letterbox"),
        ("uint8[3,4,6]", {"mean": [1, 2]}, "mean must be a number or a list of 3"),
        ("uint8[3,4,6]", {"std": 0}, "std can't be 0"),
    ],
)
def test_a_mistake_in_the_recipe_is_named(spec, recipe, cause):
    with pytest.raises(rb.ConfigError, match=cause):
        rb.Ring(spec, convert=recipe)


def test_a_conversion_that_is_slow_or_fails_holds_up_no_other_stream(monkeypatch):
    started, go_on = threading.Event(), threading.Event()

    def stall(*_, **__):
        started.set()
        go_on.wait(PATIENCE)
        raise MemoryError

    monkeypatch.setattr(Converter, "convert", stall)
    config = {"streams": {"cam": {"spec": "uint8[3,4,6]", "convert": {}}, "imu": "int64[]"}, "device": "cpu"}
    with rb.Server(config), rb.Producer("robot", "cam") as cam, rb.Producer("robot", "imu") as imu:
        cam.push(noise(4, 6, 3))
        assert started.wait(PATIENCE)
        imu.push(5)
        assert rb.Consumer("robot", "imu").get(PATIENCE).tensor.tolist() == [5]
        go_on.set()
        with pytest.raises(rb.ResourceError, match=r"1 frames were dropped.*couldn't write"):
            cam.flush(PATIENCE)
        status = rb.status("robot")["streams"]["cam"]
    assert (status["frames"], status["refused"], status["gaps"], cam.dropped) == (0, 1, 1, 1)
