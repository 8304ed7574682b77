"""What each of the demo's processes does."""

import itertools
import time
import zlib
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import ringbatch as rb
from ringbatch.sources.pace import paced
from ringbatch.sources.video import Picture, Video

NAME, STREAM = "demo", "cam"
HEIGHT, WIDTH = 256, 224
SPEC = f"uint8[3,{HEIGHT},{WIDTH}]"
_PATTERN_RATE = 60


class Seen(NamedTuple):
    """The model's report of one batch. `latency` is seconds from the `push` of its last frame."""

    frames: int
    wrong: int
    is_view: bool
    latency: float


def serve(pipe: Connection, device: str, capacity: int) -> None:
    stream = {"spec": SPEC, "capacity": capacity, "device": device, "overflow": "block"}
    with rb.Server({"name": NAME, "listen": "tcp://127.0.0.1:*", "streams": {STREAM: stream}}) as server:
        pipe.send(server.listen[0])
        server.wait()


def publish(pipe: Connection, endpoint: str, file: Path | None, rate: float | None, seconds: float) -> None:
    sent = 0
    with rb.Producer(endpoint, STREAM, source="demo") as producer:
        picture = Picture(producer.connect())
        stop = time.monotonic() + seconds
        for frame in paced(Video(file).read(picture) if file else _test_pattern(), rate):
            frame = np.ascontiguousarray(frame)
            producer.push(frame, meta={"crc": zlib.crc32(frame.data)})
            sent += 1
            if time.monotonic() >= stop:
                break
        producer.end()
    pipe.send(sent)


def run_model(pipe: Connection, batch_size: int) -> None:
    import torch
    from torch import nn

    torch.set_num_threads(1)
    with rb.Consumer(NAME, STREAM, batch_size) as consumer, torch.inference_mode():
        # Untrained, so that nothing has to be downloaded. consumers/classify.py runs real weights.
        model = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4))
        model.to(consumer.device)(torch.zeros(batch_size, 3, HEIGHT, WIDTH, device=consumer.device))
        pipe.send(str(consumer.device))
        expected = itertools.count()
        for batch in consumer:
            latency = (time.time_ns() - int(batch.stamps[-1])) / 1e9
            model(batch.tensor.float() / 255)
            frames = zip(batch.tensor.cpu().numpy(), batch.seqs, batch.meta, strict=True)
            wrong = sum(seq != next(expected) or zlib.crc32(frame) != meta["crc"] for frame, seq, meta in frames)
            pipe.send(Seen(len(batch), int(wrong), batch.is_view, latency))
    pipe.send("end")


def _test_pattern() -> Iterator[tuple[float, NDArray[Any]]]:
    """Drifting colour ramps."""
    rows, columns = np.indices((HEIGHT, WIDTH))
    ramps = np.stack([rows, columns, rows + columns]).astype(np.uint8)
    for index in itertools.count():
        yield index / _PATTERN_RATE, ramps + np.uint8(index % 256)
