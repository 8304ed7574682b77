"""A recipe for each field, loans of images, and a meta for each frame of a chunk."""

import numpy as np
import pytest
import torch

import ringbatch as rb
from ringbatch.transform.image import Image
from tests.support.helpers import PATIENCE
from tests.transform.test_converter import converted, noise

RGB = {"color": "bgr", "resize": "letterbox", "max_bytes": 1 << 20}
DEPTH = {"color": "grey", "resize": "stretch", "interpolation": "nearest", "scale": 0.001, "max_bytes": 1 << 20}
SPEC = {"points": "float32[<=9,2]", "rgb": "uint8[3,8,8]", "id": "int64[]", "depth": "float32[1,4,6]"}
BOTH = {"rgb": RGB, "depth": DEPTH}


def frame(number, height=12, width=16):
    return {
        "points": np.full((number % 4, 2), number, np.float32),
        "rgb": noise(height, width, 3) + np.uint8(number),
        "id": np.int64(number),
        "depth": noise(height, width).astype(np.uint16) * 9 + np.uint16(number),
    }


def assert_holds(batch, frames):
    assert len(batch) == len(frames) and list(batch.keys()) == list(SPEC)
    for row, sent in enumerate(frames):
        assert batch["points"][row].tolist() == sent["points"].tolist() and batch["id"][row] == sent["id"]
        assert (batch["rgb"][row].cpu().int() - converted(sent["rgb"], SPEC["rgb"], **RGB)).abs().max() <= 1
        assert torch.allclose(batch["depth"][row].cpu(), converted(sent["depth"], SPEC["depth"], **DEPTH))


def test_rgb_and_depth_travel_as_one_frame_and_other_fields_are_unchanged(make, device):
    rig = make(SPEC, capacity=8, convert=BOTH)
    consumer = rig.consumer(6)
    for lap in range(0, 24, 8):
        frames = [frame(lap + at, 12 + 2 * at) for at in range(4)] + [frame(lap + 1), frame(lap + 5)]
        rig.push(frames[0])
        rig.push({name: torch.tensor(value).to(device) for name, value in frames[1].items()})
        rig.extend(frames[2:4])
        rig.extend({name: np.stack([one[name] for one in frames[4:]]) for name in SPEC})
        assert_holds(batch := consumer.get(PATIENCE), frames)
    assert batch.meta[0]["resize"] == {
        "rgb": {"scale": [0.5, 0.5], "offset": [0, 1]},
        "depth": {"scale": [6 / 16, 4 / 12], "offset": [0, 0]},
    }


def test_a_field_that_passes_through_keeps_bfloat16_and_is_checked(make):
    rig = make("rgb=uint8[3,8,8];gain=bfloat16[2]", capacity=2, convert={"rgb": RGB})
    with pytest.raises(rb.FrameError, match=r"bgr images \[H,W,3 or 4\] for rgb.*gain=float32\[2\]"):
        rig.push({"rgb": noise(4, 4, 3), "gain": torch.ones(2)})
    rig.push({"rgb": noise(4, 4, 3), "gain": torch.tensor([1.5, -2], dtype=torch.bfloat16)})
    assert rig.consumer().get(PATIENCE)["gain"].tolist() == [[1.5, -2]]


@pytest.mark.parametrize("convert", [RGB, {"color": RGB}])
def test_one_named_field_takes_either_form_and_has_a_flat_resize(convert):
    ring = rb.Ring("color=uint8[3,8,8]", 2, device="cpu", convert=convert)
    ring.push({"color": noise(12, 16, 3)})
    assert ring.consumer().get().meta == [{"resize": {"scale": [0.5, 0.5], "offset": [0, 1]}}]


@pytest.mark.parametrize(
    ("convert", "cause"),
    [
        (RGB, r"a table for each field.*convert = \{ rgb = "),
        ({"rgb": RGB, "resize": "crop"}, '"resize" must be inside one of them'),
        ({"colour": RGB}, '"colour", but the spec has no such field'),
        ({"points": RGB}, r"convert.points makes .*\[3,H,W\]"),
        ({"depth": {"mean": [1, 2, 3]}}, "convert.depth: mean must be a number"),
    ],
)
def test_a_mistake_in_the_tables_names_its_field(convert, cause):
    with pytest.raises(rb.ConfigError, match=cause):
        rb.Ring(SPEC, convert=convert)


def test_a_stream_of_several_fields_can_be_derived(device):
    raw = SPEC | {"rgb": "uint8[12,16,3]", "depth": "uint16[12,16]"}
    streams = {"raw": {"spec": raw}, "small": {"spec": SPEC, "from": "raw", "convert": BOTH}}
    with rb.Server({"device": device, "capacity": 8, "streams": streams}), rb.Producer("robot", "raw") as producer:
        producer.extend(frames := [frame(number) for number in range(4)], timeout=PATIENCE)
        with rb.Consumer("robot", "small", 4) as consumer:
            assert_holds(consumer.get(PATIENCE), frames)


def test_a_ring_converts_planes_in_the_format_that_they_state(device):
    packed = noise(18, 16)
    planes = Image("nv12", [packed[:12], packed[12:].reshape(6, 8, 2)], matrix="bt709")
    ring = rb.Ring("uint8[3,8,8]", 2, device=device, convert=RGB | {"max_bytes": 288, "originals": True})
    ring.push(planes)
    batch = ring.consumer().get()
    expected = converted(packed, "uint8[3,8,8]", color="nv12", matrix="bt709", resize="letterbox")
    assert (batch.tensor[0].cpu().int() - expected).abs().max() <= 1
    assert (
        batch.original(0).cpu().int() - converted(packed, "uint8[3,12,16]", color="nv12", matrix="bt709")
    ).abs().max() <= 1
    with pytest.raises(rb.FrameError, match=r"17x17 grey image.*max_bytes, 288"):
        ring.push(Image("grey", [noise(17, 17)]))


@pytest.mark.parametrize("shape", [(12, 16, 3), (300, 200, 4)])
def test_a_converting_stream_lends_an_image_of_the_shape_asked_for(make_served, shape):
    rig = make_served("uint8[3,8,8]", capacity=8, convert=RGB)
    producer, images = rig.producer(), [noise(*shape) + np.uint8(number) for number in range(6)]
    for number, image in enumerate(images):
        how = {"length": shape} if number % 2 else {"shape": list(shape), "dtype": torch.uint8}
        with producer.loan(**how, timeout=PATIENCE) as lent:
            assert (lent.shape, lent.dtype) == (shape, np.uint8)
            lent[...] = image
    expected = torch.stack([converted(image, "uint8[3,8,8]", **RGB) for image in images])
    assert (rig.consumer(6).get(PATIENCE).tensor.cpu().int() - expected).abs().max() <= 1


def test_a_loan_of_several_fields_takes_dicts(make_served):
    rig = make_served(SPEC, capacity=4, convert=BOTH)
    frames, shapes = [frame(3, 200, 200), frame(4, 200, 200)], {"rgb": (200, 200, 3), "depth": (200, 200)}
    for sent, how in zip(frames, [{"length": 3, "shape": shapes}, {"length": shapes | {"points": 0}}], strict=True):
        with rig.producer().loan(**how, dtype={"depth": np.uint16}, timeout=PATIENCE) as lent:
            for name, array in lent.items():
                array[...] = sent[name]
    assert_holds(rig.consumer(2).get(PATIENCE), frames)


def test_a_wrong_loan_is_refused_before_its_block_runs():
    streams = {"cam": {"spec": "uint8[3,8,8]", "convert": RGB}, "raw": "uint8[4,4]"}
    with rb.Server({"device": "cpu", "capacity": 2, "streams": streams}):
        with rb.Producer("robot", "cam") as producer:
            for how, cause in [
                ({}, r"loan\(shape="),
                ({"shape": (1 << 20, 1 << 20, 3)}, "convert.max_bytes"),
                ({"shape": (4, 4)}, "convert.color"),
                ({"shape": (1, 4, 4, 3)}, "one frame"),
                ({"shape": (4, -4, 3)}, "shape must be"),
                ({"shape": (4, 4, 3), "dtype": "int8"}, "uint8 or uint16"),
                ({"shape": (4, 4, 3), "dtype": "pixel"}, "dtype must be"),
                ({"shape": {"rgb": (4, 4, 3)}}, "the fields"),
            ]:
                with pytest.raises(rb.Error, match=cause), producer.loan(**how, timeout=PATIENCE):
                    pytest.fail("it was lent")
        with rb.Producer("robot", "raw") as producer:
            with pytest.raises(rb.FrameError, match=r"uint8\[4,5\]"), producer.loan((4, 5), timeout=PATIENCE):
                pytest.fail("it was lent")
            with producer.loan((4, 4), timeout=PATIENCE) as lent:
                lent[...] = 7
            assert rb.Consumer("robot", "raw").get(PATIENCE).tensor.unique().tolist() == [7]


@pytest.mark.parametrize("convert", [None, {"layout": "chw", "max_bytes": 12}])
def test_extend_takes_a_meta_for_each_frame(make, convert):
    rig, frames = make("uint8[3,2,2]", capacity=8, convert=convert), noise(3, 3, 2, 2)
    metas = [{"exposure": 1}, None, {"exposure": 3}]
    with pytest.raises(rb.FrameError, match="3 frames with a list of 2"):
        rig.extend(frames, meta=metas[:2])
    with pytest.raises(rb.FrameError, match="meta must be a dict"):
        rig.extend(frames, meta=[{}, {}, 3])
    rig.extend(frames, meta=metas, stamps=[1, 2, 3])
    rig.extend(list(frames), meta=metas, stamps=[4, 5, 6])
    batch = rig.consumer(6).get(PATIENCE)
    assert batch.meta == [meta or {} for meta in metas] * 2 and batch.tensor.tolist() == frames.tolist() * 2
    assert batch.stamps.tolist() == [1, 2, 3, 4, 5, 6] and batch.seqs.tolist() == [0, 1, 2, 3, 4, 5]
