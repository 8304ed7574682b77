"""The conversion kernels: on the host against OpenCV, and on a GPU against the torch version."""

import time
from dataclasses import replace

import numpy as np
import pytest
import torch

import ringbatch as rb
from bench import conversion_ways as ways
from ringbatch.cli.benchmark.harness import Trial
from ringbatch.transform import cuda_kernel, host_kernel, reference
from ringbatch.transform.converter import Converter
from ringbatch.transform.image import Image
from ringbatch.transform.recipe import Recipe
from tests.rehearsal.knobs import REHEARSING

FRAMES = {
    "float32 3x256x224": ways.Job("", (256, 224), "stretch", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "letterboxed float32 3x640x640": ways.Job("", (640, 640), "letterbox"),
}


def in_turn(rounds, **trials):
    results = [[trial() for trial in trials.values()] for _ in range(rounds)]
    return dict(zip(trials, zip(*results, strict=True), strict=True))


@pytest.mark.parametrize("frame", FRAMES)
@pytest.mark.parametrize("color", ways.SHAPES)
def test_on_the_host(compare, color, frame):
    from bench import conversion_opencv as peers

    job = replace(FRAMES[frame], color=color)
    images, slots = job.images(), job.slots()
    kernel = f"{(host_kernel.KERNELS or ['torch'])[0]} kernel"
    converts = {
        kernel: ways.ringbatch(job),
        "OpenCV": peers.opencv(job),
        "OpenCV_and_NumPy": peers.opencv_and_numpy(job),
    }
    for convert, slot in zip(converts.values(), slots, strict=False):
        convert(images[0], slot)
        np.testing.assert_allclose(slot, slots[0], atol=2 / 255 / min(job.std))
    if color == "nv12":
        converts["OpenCV_resizing_first"] = peers.opencv_resizing_nv12_first(job)
    trials = {name: lambda convert=convert: ways.lap(convert, images, slots) for name, convert in converts.items()}
    compare.take(lambda rounds: in_turn(rounds, **trials))
    case = f"1080p {color} to {frame}, frames a CPU second"
    compare.ratio(case, kernel, compare.fastest("OpenCV", "OpenCV_and_NumPy"), at_least=1.2 if color == "bgr" else 2)
    if color == "nv12":
        compare.ratio(case, kernel, "OpenCV_resizing_first")


@pytest.mark.cuda
@pytest.mark.skipif(REHEARSING or not torch.cuda.is_available(), reason="needs a real GPU")
@pytest.mark.parametrize("frame", FRAMES)
@pytest.mark.parametrize("color", ["bgr", "nv12", "bayer_rggb"])
def test_on_a_gpu(compare, color, frame):
    job = replace(FRAMES[frame], color=color)
    converter, image = Converter(job.recipe, job.field), Image.of(torch.from_numpy(job.images(1)[0]).cuda(), job.recipe)
    slots, plan = torch.empty(64, *job.field.shape, device="cuda"), converter.plan(image)
    assert cuda_kernel.kernel_for(slots.device), "the kernel gave way to torch: see the log"
    converter.convert(image, slots[0])
    reference.convert(image, slots[1], plan)
    torch.testing.assert_close(slots[0], slots[1], rtol=0, atol=1 / 255 / min(job.std))

    def lap(convert):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for slot in slots:
            convert(slot)
        torch.cuda.synchronize()
        seconds = (time.perf_counter() - began) / len(slots)
        return Trial(1 / seconds, seconds, 0, [])

    trials = {
        "CUDA_kernel": lambda: lap(lambda slot: converter.convert(image, slot)),
        "torch": lambda: lap(lambda slot: reference.convert(image, slot, plan)),
    }
    compare.take(lambda rounds: in_turn(rounds, **trials))
    compare.ratio(f"1080p {color} on the GPU to {frame}", *trials)


@pytest.mark.parametrize("frame", FRAMES)
@pytest.mark.parametrize("color", ["bgr", "i420"])
def test_a_turned_camera(compare, color, frame):
    job = replace(FRAMES[frame], color=color)
    images, slots = job.images(), job.slots()
    converts = {"turned": Converter(replace(job.recipe, rotate=90), job.field).convert, "upright": ways.ringbatch(job)}
    trials = {name: lambda convert=convert: ways.lap(convert, images, slots) for name, convert in converts.items()}
    compare.take(lambda rounds: in_turn(rounds, **trials))
    compare.ratio(f"1080p {color} to {frame}, CPU time", *trials, at_most=1.3, metric="CPU/frame")


@pytest.mark.parametrize("model", ["microsoft/resnet-50", "facebook/dinov2-small", "google/vit-base-patch16-224"])
def test_a_models_own_input(compare, model):
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    stream, processor = rb.stream_for(model), AutoImageProcessor.from_pretrained(model)
    job = ways.Job("bgr", (224, 224), "")
    images, slots = job.images(), job.slots(32)

    def by_processor(image, slot):
        slot[...] = processor(image)["pixel_values"][0]

    converts = {
        "recipe": Converter(Recipe.checked(stream["convert"], 3), job.field).convert,
        "its_processor": by_processor,
    }
    for convert, slot in zip(converts.values(), slots, strict=False):
        convert(images[0], slot)
    np.testing.assert_allclose(slots[0], slots[1], atol=2 / 255 / min(stream["convert"]["std"]))
    trials = {name: lambda convert=convert: ways.lap(convert, images, slots) for name, convert in converts.items()}
    compare.take(lambda rounds: in_turn(rounds, **trials))
    compare.ratio(f"1080p RGB to the input of {model}, frames a CPU second", *trials, at_least=6)
