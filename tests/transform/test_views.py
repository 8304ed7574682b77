"""Regions, turns, flips and pixels that aren't square, against NumPy on the whole picture."""

import itertools
from fractions import Fraction

import av
import numpy as np
import PIL.Image
import pytest
import torch

import ringbatch as rb
from tests.support import video
from tests.support.helpers import PATIENCE, run, sensor_file, wait_until
from tests.support.recordings import command
from tests.transform.pictures import upright

TURNS = list(itertools.product([0, 90, 180, 270], ["none", "horizontal", "vertical"]))
REGION = [20, 8, 140, 88]
BOX = [56, 28, 88, 44]


def marked():
    pixels = np.full((96, 160, 3), 30, np.uint8)
    pixels[BOX[1] : BOX[3], BOX[0] : BOX[2]] = 230
    return pixels


def bright_box(frame, row=0):
    rows, columns = np.nonzero(frame[0].cpu().numpy() > 130)
    return [[row, columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]


def write_video(path, pixels, aspect=None, codec="libx264"):
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, 50, options={"g": "5", "qmax": "2"} if codec == "mjpeg" else {"g": "5"})
        (stream.codec_context.height, stream.codec_context.width), stream.codec_context.pix_fmt = (
            pixels.shape[:2],
            "yuvj420p" if codec == "mjpeg" else "yuv420p",
        )
        if aspect:
            stream.codec_context.sample_aspect_ratio = aspect
        for _ in range(10):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        file.mux(stream.encode())
    return str(path)


def converted(image, spec, device="cpu", **recipe):
    with rb.Ring(spec, 2, device=device, convert=recipe) as ring:
        ring.push(image)
        return ring.consumer(copy=True).get(PATIENCE)


@pytest.mark.parametrize(("rotate", "flip"), TURNS)
def test_the_region_is_cut_then_turned_then_flipped(device, rotate, flip):
    image = video.picture(3)
    expected = upright(image.transpose(2, 0, 1)[:, 8:88, 20:140], rotate, flip)
    batch = converted(image, f"uint8{list(expected.shape)}", device, region=REGION, rotate=rotate, flip=flip)
    assert np.array_equal(batch.tensor[0].cpu(), expected)


@pytest.mark.parametrize("resize", [{"resize": "letterbox"}, {"resize": "crop", "crop_fraction": 0.9}])
@pytest.mark.parametrize(("rotate", "flip"), TURNS)
def test_boxes_crops_and_originals_agree(rotate, flip, resize):
    view = {"region": REGION, "rotate": rotate, "flip": flip}
    batch = converted(marked(), "float32[3,170,150]", **view, **resize, originals=True, max_bytes=50_000)
    boxes = bright_box(batch.tensor[0])
    assert batch.source_boxes(boxes)[0].tolist() == pytest.approx([0, *BOX], abs=0.6)
    assert np.array_equal(batch.original(0).permute(1, 2, 0), marked())
    whole = batch.crops(
        [[0, -999, -999, 999, 999]], (120, 80) if rotate % 180 else (80, 120), convert={"resize": "stretch"}
    )
    assert np.array_equal(whole[0], upright(marked().transpose(2, 0, 1)[:, 8:88, 20:140], rotate, flip))
    if rotate % 180:
        assert batch.meta == [{}]
    else:
        resize = batch.meta[0]["resize"]
        corners = np.sort((np.reshape(boxes[0][1:], (2, 2)) - resize["offset"]) / resize["scale"], 0)
        assert corners.ravel().tolist() == pytest.approx(BOX, abs=0.6)


def test_source_boxes_gives_a_tensor_for_a_tensor_and_asks_which_field():
    recipes = {"rgb": {"resize": "stretch"}, "depth": {"color": "grey", "resize": "stretch", "rotate": 90}}
    with rb.Ring({"rgb": "uint8[3,48,80]", "depth": "uint16[1,16,8]", "pose": "float32[2]"}, convert=recipes) as ring:
        ring.push({"rgb": marked(), "depth": np.zeros((8, 16), np.uint16), "pose": [0, 0]})
        batch, boxes = ring.consumer().get(), torch.tensor([[0, 1, 2, 3, 4]], dtype=torch.float16)
    assert torch.equal(batch.source_boxes(boxes, "rgb"), torch.tensor([[0.0, 2, 4, 6, 8]]))
    assert batch.source_boxes(boxes, "depth").tolist() == [[0, 2, 5, 4, 7]]
    assert batch.source_boxes([], "rgb").shape == (0, 5)
    with pytest.raises(rb.ConfigError, match="field must name"):
        batch.source_boxes(boxes)


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        ({"rotate": 45}, "0, 90, 180 or 270"),
        ({"rotate": True}, "0, 90, 180 or 270"),
        ({"flip": True}, "horizontal"),
        ({"region": [10, 10, 5, 20]}, "x0 below x1"),
        ({"region": [0, 0, 0.5, 0.5]}, "whole pixels"),
        ({"region": "all"}, "two corners"),
        ({"resize": "letterbox", "crop_fraction": 0.9}, "needs resize"),
        ({"resize": "crop", "crop_fraction": 87.5}, "such as 0.875"),
    ],
)
def test_a_mistake_is_named(recipe, cause):
    with pytest.raises(rb.ConfigError, match=cause):
        rb.Ring("uint8[3,8,8]", convert=recipe)


def test_an_image_that_lacks_the_region_is_refused():
    with pytest.raises(rb.FrameError, match=r"region \[0, 0, 200, 50\] reaches past its 160x96"):
        converted(marked(), "uint8[3,8,8]", resize="crop", region=[0, 0, 200, 50])


def site(url, **view):
    cam = {"spec": "uint8[3,120,120]", "convert": {"resize": "letterbox", "flip": "vertical"}, "history": 60}
    small = {"spec": "uint8[3,80,60]", "from": "cam", "convert": {"layout": "chw", "resize": "stretch", "rotate": 90}}
    return {"device": "cpu", "streams": {"cam": cam, "small": small}, "cameras": {"door": {"url": url, **view}}}


@pytest.mark.parametrize("codec", ["libx264", "mjpeg", "mpeg4"])
def test_a_camera_turns_at_a_reload_and_its_recordings_agree(cleanup, tmp_path, codec):
    url = write_video(tmp_path / "door.mkv", marked(), codec=codec)
    server = cleanup.enter_context(rb.Server(site(url)))
    consumer, frames = cleanup.enter_context(rb.Consumer("robot", "cam", copy=True)), {}

    def is_tall():
        batch = consumer.get(PATIENCE)
        frames[int(batch.seqs[0])], boxes = batch.tensor[0], bright_box(batch.tensor[0])
        assert batch.source_boxes(boxes)[0].tolist() == pytest.approx([0, *BOX], abs=1.5)
        return boxes[0][4] - boxes[0][2] > boxes[0][3] - boxes[0][1]

    assert not is_tall()
    server.reload(site(url, region=REGION, rotate=90))
    wait_until(is_tall)
    assert all(is_tall() for _ in range(6)) and not rb.status("robot")["cameras"]["door"]["reconnects"]
    derived = rb.peek("robot", "small", 1)
    assert derived.source_boxes(bright_box(derived.tensor[0]))[0].tolist() == pytest.approx([0, *BOX], abs=2.5)
    rb.record_last("robot", path := tmp_path / "run.mcap", streams=["cam"], format="ros2")
    items = {item.seq: item for item in rb.Recording(path, "cam")}
    assert all(torch.equal(items[seq].frame, frame) for seq, frame in frames.items())
    assert not any("ringbatch" in key for item in items.values() for key in item.meta)


@pytest.mark.parametrize(
    ("rotate", "flip", "codec"),
    [(90, "none", "libx264"), (270, "horizontal", "libx264"), (0, "horizontal", "libx264"), (90, "none", "mjpeg")],
)
def test_an_event_plays_as_the_model_saw_it(cleanup, tmp_path, rotate, flip, codec):
    cleanup.enter_context(
        rb.Server(site(write_video(tmp_path / "door.mkv", marked(), codec=codec), rotate=rotate, flip=flip))
    )
    wait_until(lambda: rb.status("robot")["streams"]["cam"]["frames"] > 3)
    command("record", "robot", "cam", path := tmp_path / "event.mp4", "--last")
    expected = upright(upright(marked().transpose(2, 0, 1), rotate, flip), flip="vertical")
    assert np.abs(next(iter(rb.read(path))).frame.astype(int) - expected).mean() < 3


@pytest.mark.parametrize("format", ["ringbatch", "ros2"])
def test_a_recording_read_with_its_own_turn_is_turned_once(cleanup, tmp_path, format):
    recipe = {"resize": "letterbox", "region": REGION, "rotate": 90}
    cleanup.enter_context(
        rb.Server({"streams": {"cam": {"spec": "uint8[3,120,120]", "convert": recipe, "history": 9}}})
    )
    with rb.Producer("robot", "cam") as producer:
        producer.push(marked())
    rb.record_last("robot", path := tmp_path / "run.mcap", format=format)
    for convert in recipe | {"resize": "stretch"}, None:
        item = rb.Recording(path, spec="uint8[3,120,80]", convert=convert)[0]
        assert np.array_equal(item.frame, upright(marked().transpose(2, 0, 1)[:, 8:88, 20:140], 90))


def disc_size(frame):
    bright = np.asarray(frame)[0] > 128
    return [bright.any(0).sum(), bright.any(1).sum()]


@pytest.mark.parametrize(
    ("codec", "name"), [("libx264", "a.mp4"), ("libx264", "a.ts"), ("mpeg4", "a.avi"), ("mjpeg", "a.mkv")]
)
@pytest.mark.parametrize(
    ("resize", "rotate", "diameter"), [("letterbox", 0, 60), ("letterbox", 90, 60), ("crop", 0, 100)]
)
def test_a_disc_stays_a_disc_where_pixels_are_not_square(tmp_path, codec, name, resize, rotate, diameter):
    y, x = np.mgrid[:96, :80]
    disc = np.repeat((255 * ((2 * x - 79) ** 2 + (y - 47.5) ** 2 < 30**2)).astype("u1")[..., None], 3, 2)
    url = write_video(tmp_path / name, disc, Fraction(2), codec)
    cam = {"spec": "uint8[3,160,160]", "convert": {"resize": resize, "rotate": rotate}}
    with rb.Server(
        {"device": "cpu", "streams": {"cam": cam, "sent": cam}, "cameras": {"dvr": {"url": url, "streams": "cam"}}}
    ):
        if not rotate and resize == "letterbox":
            assert run("publish", "robot", "sent", url, "--rate", "max").returncode == 0
        for stream in ["cam", "sent"] if not rotate and resize == "letterbox" else ["cam"]:
            with rb.Consumer("robot", stream, copy=True) as consumer:
                assert disc_size(consumer.get(PATIENCE).tensor[0]) == pytest.approx([diameter] * 2, abs=3)


def test_depth_is_not_blended_unless_the_recipe_says_so(device):
    depth = np.tile(np.array([0, 1000], np.uint16), (4, 4))
    values = {
        how: set(
            converted(depth, "float32[1,2,4]", device, color="grey", resize="stretch", **recipe)
            .tensor.flatten()
            .tolist()
        )
        for how, recipe in {
            "default": {},
            "linear": {"interpolation": "linear"},
            "picture": {"bits": 16, "scale": 257},
        }.items()
    }
    assert values["default"] == {1000} and values["linear"] == {500} and [*values["picture"]] == [pytest.approx(500)]


def test_a_real_depth_image_gains_no_value():
    depth = np.asarray(PIL.Image.open(sensor_file("depth_16uc1.png")), np.uint16)
    frame = converted(depth, "uint16[1,101,133]", color="grey", resize="crop").tensor.numpy()
    assert len(np.unique(frame)) > 10 and np.isin(frame, depth).all()


def test_with_antialias_a_jpeg_gives_the_frame_of_its_pixels():
    jpeg, recipe = video.still(video.picture(3, (480, 640)), "jpeg"), {"resize": "crop", "antialias": True}
    with rb.Ring("uint8[3,56,56]", convert=recipe, device="cpu") as ring:
        ring.push_encoded(jpeg, "jpeg")
        ring.push(pytest.importorskip("simplejpeg").decode_jpeg(jpeg))
        assert torch.equal(*ring.consumer(2).get().tensor)


@pytest.mark.parametrize(("scale", "warns"), [({}, True), ({"scale": 1}, False), ({"scale": 1 / 255}, False)])
def test_imagenets_numbers_without_a_scale_get_a_warning(caplog, scale, warns):
    rb.Ring("float32[3,4,4]", convert={"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225], **scale}).close()
    assert ("without scale" in caplog.text) == warns


def test_a_published_video_keeps_its_own_pixels_for_boxes(tmp_path):
    url, cam = write_video(tmp_path / "a.avi", marked(), Fraction(2), "mpeg4"), {"resize": "letterbox"}
    with rb.Server({"device": "cpu", "streams": {"cam": {"spec": "uint8[3,320,320]", "convert": cam}}}):
        assert command("publish", "robot", "cam", url, "--rate", "max").returncode == 0
        batch = rb.peek("robot", "cam")
    assert batch.meta == [{"resize": {"scale": [2, 1], "offset": [0, 112]}}]
    assert batch.source_boxes(bright_box(batch.tensor[0]))[0].tolist() == pytest.approx([0, *BOX], abs=1)


def test_converted_frames_are_replayed_to_a_stream_that_keeps_originals(cleanup, tmp_path):
    cam = {"spec": "uint8[3,60,60]", "convert": {"resize": "letterbox", "originals": True, "max_bytes": 50_000}}
    cleanup.enter_context(rb.Server({"device": "cpu", "streams": {"cam": cam}}))
    with rb.record("robot", path := tmp_path / "run.mcap", format="ringbatch"), rb.Producer("robot", "cam") as producer:
        producer.push(marked())
    assert command("replay", "robot", path).returncode == 0
    assert torch.equal(*rb.peek("robot", "cam", 2).tensor)
