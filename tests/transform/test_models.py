"""`rb.stream_for`, against the processors themselves and against timm's steps in Pillow."""

import json
import math

import numpy as np
import PIL.Image
import pytest
import tomli
import torch

import ringbatch as rb
from ringbatch.files.recording.entry import RecordedStream
from ringbatch.transform.conversion import recipe_of
from tests.support import video
from tests.support.helpers import sensor_file
from tests.support.recordings import command

MODELS = "microsoft/resnet-50", "facebook/dinov2-small", "google/vit-base-patch16-224"
TIMM = {"input_size": [3, 64, 64], "crop_pct": 0.95, "interpolation": "bicubic", "mean": [0.5] * 3, "std": [0.25] * 3}


def processor_of(family, **settings):
    """Those that use Pillow have a name of their own in transformers 5."""
    library, name = pytest.importorskip("transformers"), f"{family}ImageProcessor"
    return getattr(library, f"{name}Pil" if hasattr(library, f"{name}Pil") else name)(**settings)


def frames_of(stream, pictures):
    with rb.Ring(**stream, capacity=len(pictures), device="cpu") as ring:
        for picture in pictures:
            ring.push(picture)
        return ring.consumer(len(pictures), copy=True).get().tensor


def grey_levels(stream, frames, expected):
    per_level = stream["convert"]["scale"] / np.reshape(stream["convert"].get("std", 1), (-1, 1, 1))
    return (np.abs(frames.numpy() - np.asarray(expected)) / per_level).mean((1, 2, 3)).max()


def pictures():
    return [video.picture(7, size) for size in [(480, 640), (700, 332), (224, 224), (60, 92)]]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("ConvNext", {"size": {"shortest_edge": 224}, "crop_pct": 0.875}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("Bit", {"size": {"shortest_edge": 232}}),
        ("ViT", {}),
        ("CLIP", {}),
        ("DeiT", {}),
        ("EfficientNet", {}),
        ("MobileViT", {"size": {"shortest_edge": 288}}),
    ],
)
def test_a_recipe_gives_what_the_processor_gives(family, settings):
    processor = processor_of(family, **settings)
    stream = rb.stream_for(processor)
    assert grey_levels(stream, frames_of(stream, pictures()), processor(pictures())["pixel_values"]) < 0.5


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("Detr", {}, "a shape of its own.*mean is .0.485"),
        ("ViT", {"resample": 1}, "lanczos"),
        ("Sam", {"size": {"longest_edge": 64}, "pad_size": {"height": 64, "width": 64}}, "pads"),
        ("VideoMAE", {}, "patches or tiles"),
    ],
)
def test_what_no_recipe_can_do_is_named(family, settings, cause):
    with pytest.raises(rb.ConfigError, match=cause):
        rb.stream_for(processor_of(family, **settings))


@pytest.mark.parametrize("interpolation", ["linear", "cubic"])
def test_a_wide_picture_gets_pillows_very_values(device, interpolation):
    """But for ties. For a tall one, the order of Pillow's two passes depends on its version."""
    picture, recipe = video.picture(7, (480, 640)), {"resize": "stretch", "antialias": True}
    expected = PIL.Image.fromarray(picture).resize((224, 224), PIL.Image.Resampling[f"BI{interpolation.upper()}"])
    with rb.Ring("float32[3,224,224]", 1, device=device, convert=recipe | {"interpolation": interpolation}) as ring:
        ring.push(picture)
        assert np.mean(ring.consumer().get().tensor[0].cpu().permute(1, 2, 0).numpy() != expected) < 0.04


def test_a_timm_config_gives_timms_steps():
    def by_pillow(picture):
        short, (height, width) = math.floor(64 / 0.95), picture.shape[:2]
        height, width = (int(short * side / min(height, width)) for side in (height, width))
        resized = np.asarray(PIL.Image.fromarray(picture).resize((width, height), PIL.Image.BICUBIC))
        top, left = round((height - 64) / 2), round((width - 64) / 2)
        return (resized[top : top + 64, left : left + 64].transpose(2, 0, 1) / 255 - 0.5) / 0.25

    stream = rb.stream_for(TIMM)
    assert grey_levels(stream, frames_of(stream, pictures()), [*map(by_pillow, pictures())]) < 0.5
    with pytest.raises(rb.ConfigError, match="pads"):
        rb.stream_for(TIMM | {"crop_mode": "border"})


def test_init_writes_a_config_from_a_models_folder(tmp_path):
    processor_of("CLIP").save_pretrained(clip := tmp_path / "clip")
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnet18", "pretrained_cfg": TIMM}))
    for folder, model in (clip, processor_of("CLIP")), (tmp_path, TIMM):
        cam = tomli.loads(command("init", "--model", folder).stdout)["streams"]["cam"]
        assert {key: cam[key] for key in ("spec", "convert")} == rb.stream_for(model)


def test_a_recording_of_version_0_1_keeps_its_linear_depth():
    old = RecordedStream.of({"spec": "uint16[1,4,4]", "convert": {"color": "grey", "resize": "stretch"}})
    new = RecordedStream(rb.Ring("uint16[1,4,4]", convert={"color": "grey", "resize": "stretch"}).spec)
    again = RecordedStream.of(new.describe())
    assert [recipe_of(stream.spec).interpolation_for(True) for stream in (old, again)] == ["linear", "nearest"]


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", MODELS)
def test_a_real_model_gets_its_own_input_from_real_pictures(name):
    files = [sensor_file(f"images/{file}") for file in ("butterfly.jpg", "cards.png", "left01.jpg", "squirrel_cls.jpg")]
    photos = [np.asarray(PIL.Image.open(file).convert("RGB")) for file in files]
    photos += [np.ascontiguousarray(photo.swapaxes(0, 1)) for photo in photos]
    loader = pytest.importorskip("transformers.models.auto.image_processing_auto").AutoImageProcessor
    stream, expected = rb.stream_for(name), loader.from_pretrained(name)(photos, return_tensors="pt")["pixel_values"]
    assert expected.dtype == torch.float32 and grey_levels(stream, frames_of(stream, photos), expected) < 0.5
