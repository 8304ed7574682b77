"""How much a model that keeps its GPU busy is slowed while a daemon fills a ring there."""

import contextlib
import itertools
import time

import numpy as np
import torch

import ringbatch as rb
from bench.decoding_ways import daemon
from ringbatch.cli.benchmark.harness import Trial
from ringbatch.cli.children import Children
from tests.rehearsal.knobs import REHEARSING
from tests.support.helpers import PATIENCE

LAYERS, WIDTH, SIDE, SECONDS = (1, 8, 8, 0.2) if REHEARSING else (48, 128, 160, 1.0)


def busy_model():
    """A step is convolutions for some tens of milliseconds, on a batch that is on the GPU already."""
    layers = (torch.nn.Conv2d(WIDTH, WIDTH, 3, padding=1) for _ in range(LAYERS))
    network = torch.nn.Sequential(*layers).to("cuda", torch.bfloat16)
    batch = torch.ones(16, WIDTH, SIDE, SIDE, device="cuda", dtype=torch.bfloat16)
    return torch.inference_mode()(lambda: network(batch))


def produce(pipe, shape, rate):
    image, producer = np.random.default_rng(0).integers(0, 256, shape, np.uint8), rb.Producer("bench", "cam")
    producer.connect(PATIENCE)
    began = time.monotonic()
    for index in itertools.count():
        time.sleep(max(0, began + index / rate - time.monotonic()))
        producer.push(image)


def lap(step, consumer=None):
    """The model's steps a second, and the frames a second that it was given meanwhile."""
    steps, frames, began = 0, 0, time.perf_counter()
    while (seconds := time.perf_counter() - began) < SECONDS:
        step()
        torch.cuda.synchronize()
        steps += 1
        with contextlib.suppress(rb.Timeout):
            frames += len(consumer.get(0)) if consumer else 0
    return Trial(steps / seconds, 0, 0, []), frames / seconds


def trials(folder, rounds, stream, rate, shape=None, cameras=()):
    """Frames of `shape` come from two producers, or else from the cameras. `rate` is that of them all."""
    step = busy_model()
    alone = [lap(step)[0] for _ in range(rounds + 1)][1:]
    with (
        daemon(folder, stream, cameras, device="cuda", capacity=128),
        Children({}) as children,
        rb.Consumer("bench", "cam", 32, max_wait=0) as consumer,
    ):
        for _ in range(2 * bool(shape)):
            children.start("producer", produce, shape, rate / 2)
        sources = set()
        while len(sources) < len(cameras) or not sources:
            sources |= {*consumer.get(2 * PATIENCE).sources}
        beside, rates = zip(*[lap(step, consumer) for _ in range(rounds + 2)][2:], strict=True)
    assert REHEARSING or min(rates) > 0.9 * rate, f"the model was given only {rates} frames a second"
    return {"beside_the_ring": beside, "alone": alone}
