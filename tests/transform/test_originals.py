"""Each frame's source image, kept beside it, against the images that were sent."""

import numpy as np
import pytest
import torch

import ringbatch as rb
from ringbatch.consumer.batch.batch import copy_of_rows
from tests.support.helpers import PATIENCE
from tests.transform.test_converter import converted, noise

SPEC = "float32[3,16,16]"
RECIPE = {"color": "bgr", "resize": "letterbox", "scale": 0.5, "mean": [1, 2, 3], "fill": 114}
KEEP = RECIPE | {"originals": True, "max_bytes": 40 * 64 * 3}


def picture(number, height=32, width=64):
    return noise(height, width, 3) + np.uint8(number)


def assert_originals(batch, images):
    assert len(batch) == len(images)
    for row, image in enumerate(images):
        original = batch.original(row)
        assert original.dtype == torch.uint8 and original.tolist() == image[..., ::-1].transpose(2, 0, 1).tolist()


@pytest.fixture
def batch(device):
    """Two frames at a quarter of their size, with bars of four rows above and below."""
    ring = rb.Ring(SPEC, 4, device=device, convert=KEEP)
    ring.extend([picture(0), picture(1)])
    return ring.consumer(2).get()


def test_views_copies_and_samples_have_their_own_originals_after_many_laps(make):
    rig = make(SPEC, capacity=4, convert=KEEP)
    images = [picture(0), picture(1, 7, 5), picture(2, 40, 33)]
    rig.extend(images)
    view, copy = rig.consumer(3).get(PATIENCE), rig.consumer(3, copy=True, device="cpu").get(PATIENCE)
    into = rig.consumer(3).get(PATIENCE, out=torch.empty(3, 3, 16, 16))
    sample = rig.consumer().sample(2, PATIENCE)
    rig.extend([picture(number, 40) for number in range(10, 30)])
    assert view.is_view
    for batch in view, copy, into:
        assert_originals(batch, images)
    assert_originals(sample, [images[seq] for seq in sample.seqs])
    assert_originals(copy_of_rows([(view, 2, 3), (view, 0, 2)]), [images[2], *images[:2]])


def test_originals_show_in_nothing_else(make):
    rig, plain = make(SPEC, capacity=2, convert=KEEP), make(SPEC, capacity=2, convert=RECIPE)
    consumer = rig.consumer()
    for each in rig, plain:
        each.push(picture(0), meta={"n": 1})
    batch, expected = consumer.get(PATIENCE), plain.consumer().get(PATIENCE)
    assert batch.meta == expected.meta and list(batch.keys()) == [""] and torch.equal(batch.tensor, expected.tensor)
    specs = [rig.ring.spec] if rig.embedded else [rig.status()["spec"], rig.producer().connect()]
    assert {str(spec) for spec in [*specs, consumer.connect()]} == {SPEC}
    with pytest.raises(rb.ConfigError, match="originals = true"):
        expected.original(0)


def test_crops_are_parts_of_the_original_converted_as_frames_are(batch, device):
    boxes = [[1, 2, 5, 6, 11], [0, 0.1, 4.05, 15.95, 12], [0, -9, 0, 3, 6], [1, 6, 11, 2, 5], [0, 3, 5, 3, 5]]
    parts = picture(1)[4:28, 8:24], picture(0), picture(0)[:8, :12], picture(1)[4:28, 8:24], picture(0)[4:5, 12:13]
    expected = torch.stack([converted(part, "float32[3,10,12]", **RECIPE) for part in parts])
    for given in boxes, np.array(boxes), torch.tensor(boxes, requires_grad=True).to(device):
        crops = batch.crops(given, (10, 12))
        assert crops.device == batch.tensor.device and torch.allclose(crops.cpu(), expected, atol=0.5)
    changes = {"resize": "stretch", "mean": 0, "to": "bgr"}
    stretched = converted(parts[0], "float32[3,9,9]", **RECIPE | changes)
    assert torch.allclose(batch.crops(boxes[:1], 9, convert=changes)[0].cpu(), stretched, atol=0.5)


def test_no_boxes_give_an_empty_tensor_and_boxes_off_the_image_give_the_fill(batch):
    for none in [], torch.empty(0, 5):
        assert batch.crops(none, (4, 6)).shape == (0, 3, 4, 6)
    crops = batch.crops([[0, 0, 0, 16, 4], [1, 17, 5, 1e30, 9]], 2)
    assert crops.flatten(2).tolist() == [[[56] * 4, [55] * 4, [54] * 4]] * 2


def test_wrong_boxes_and_rows_are_explained(batch):
    for call, cause in [
        (lambda: batch.crops([[0, 0, 4, 4]], 4), r"\[n,5\].*\[1, 4\]"),
        (lambda: batch.crops([[2, 0, 0, 4, 4]], 4), "a row from 0 to 1"),
        (lambda: batch.crops([[0.5, 0, 0, 4, 4]], 4), "a row from 0 to 1"),
        (lambda: batch.crops([[0, 0, np.nan, 4, 4]], 4), "finite"),
        (lambda: batch.crops("box", 4), "numbers"),
        (lambda: batch.crops([], (0, 4)), "size must be"),
        (lambda: batch.crops([], (3, 4, 4)), "a height and a width"),
        (lambda: batch.crops([], 4, convert={"color": "grey"}), '"color" is not a key'),
        (lambda: batch.original(2), "rows 0 to 1"),
    ]:
        with pytest.raises(rb.ConfigError, match=cause):
            call()


def test_the_row_of_an_absent_source_has_no_original_and_spoils_no_other(make):
    rig = make(SPEC, capacity=4, convert=KEEP)
    consumer = rig.consumer(2, sources=["left", "right"], max_wait=0)
    rig.push(picture(5), source="right")
    batch = consumer.get(PATIENCE)
    assert batch.present.tolist() == [False, True]
    assert batch.original(-1).tolist() == picture(5)[..., ::-1].transpose(2, 0, 1).tolist()
    assert batch.crops([[0, 0, 4, 16, 12]], 1).flatten().tolist() == [56, 55, 54]
    with pytest.raises(rb.FrameError, match='source "left" had no frame'):
        batch.original(0)


def test_each_field_keeps_its_own_original_and_depths_keep_their_values(make):
    yuv, depth = noise(9, 10), noise(5, 7).astype(np.uint16) * 200
    keep = {"resize": "stretch", "originals": True, "max_bytes": 90}
    convert = {"rgb": keep | {"color": "nv12"}, "depth": keep | {"color": "grey", "interpolation": "nearest"}}
    rig = make("rgb=uint8[3,4,4];n=int8[<=2];depth=uint16[1,4,4]", capacity=2, convert=convert)
    rig.push({"rgb": yuv, "n": [3], "depth": depth})
    batch = rig.consumer().get(PATIENCE)
    assert (batch.original(0, "rgb").cpu().int() - converted(yuv, "uint8[3,6,10]", color="nv12")).abs().max() <= 1
    assert batch.original(0, "depth").tolist() == [depth.tolist()] and batch["n"][0].tolist() == [3]
    assert batch.crops([[0, 0, 0, 4, 4]], (5, 7), "depth").tolist() == [[depth.tolist()]]
    with pytest.raises(rb.ConfigError, match="field must name one"):
        batch.original(0)


def test_a_derived_stream_has_its_parents_frames_for_originals_and_no_more(device):
    streams = {
        "cam": {"spec": "uint8[3,32,64]", "convert": {"color": "bgr", "originals": True, "max_bytes": 8000}},
        "small": {"spec": SPEC, "from": "cam", "convert": KEEP | {"color": "rgb", "layout": "chw"}},
        "same": {"spec": "uint8[3,32,64]", "from": "cam"},
    }
    with rb.Server({"device": device, "capacity": 4, "streams": streams}), rb.Producer("robot", "cam") as producer:
        producer.extend(images := [picture(0), picture(1)], timeout=PATIENCE)
        with rb.Consumer("robot", "small", 2) as small, rb.Consumer("robot", "same", 2) as same:
            assert_originals(small.get(PATIENCE), images)
            assert same.get(PATIENCE).meta == [{}, {}]


def test_finished_frames_have_no_original_and_say_why(make_served):
    class Replay(rb.Producer):
        _sends_finished_frames = True

    rig, frames = make_served(SPEC, capacity=8, convert=KEEP), noise(3, 3, 16, 16).astype(np.float32)
    with Replay(rig.address, "s", source="tape") as replay:
        replay.extend(frames, timeout=PATIENCE)
        replay.flush(PATIENCE)
    rig.push(picture(0))
    batch = rig.consumer(4).get(PATIENCE)
    assert batch.tensor[:3].tolist() == frames.tolist() and batch.original(3).shape == (3, 32, 64)
    for call in lambda: batch.original(1), lambda: batch.crops([[2, 0, 0, 9, 9]], 4):
        with pytest.raises(rb.FrameError, match=r'"tape" sent a frame that was converted already.*replay'):
            call()


def test_a_ring_whose_originals_do_not_fit_is_refused_with_the_setting_to_lower():
    with pytest.raises(rb.ResourceError, match=r"originals of 1.1 GB a frame.*convert.max_bytes"):
        rb.Ring(SPEC, 100_000, device="cpu", convert=KEEP | {"max_bytes": 1 << 30})
