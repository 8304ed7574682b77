"""What each of the demo's processes does."""

import itertools
import time
import zlib
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

import ringbatch as rb
from ringbatch.files.pace import Pace
from ringbatch.files.source import Reading
from ringbatch.frames.spec import Spec, notation

NAME, STREAM = "demo", "sensor"
HEIGHT, WIDTH = 256, 224
_PATTERN_RATE = 60


class Job(NamedTuple):
    file: str | None
    topic: str | None
    fields: str | None
    pace: Pace
    seconds: float


class Seen(NamedTuple):
    """The model's report of one batch. `latency` is seconds from the `push` of its last frame."""

    frames: int
    wrong: int
    is_view: bool
    latency: float


def spec_for(natural: Spec | None) -> Spec:
    """Images go at a model's size, and all else as it is."""
    if natural and len(natural.fields[0].shape) != 3:
        return natural
    dtype = natural.fields[0].dtype if natural else "uint8"
    channels = natural.fields[0].shape[0] if natural and dtype != "uint8" else 3
    return Spec.parse(notation(dtype, (channels, HEIGHT, WIDTH)))


def serve(pipe: Connection, spec: Spec, device: str, capacity: int) -> None:
    stream = {"spec": spec, "capacity": capacity, "device": device, "overflow": "block"}
    with rb.Server({"name": NAME, "listen": "tcp://127.0.0.1:*", "streams": {STREAM: stream}}) as server:
        pipe.send(server.listen[0])
        server.wait()


def publish(pipe: Connection, endpoint: str, job: Job) -> None:
    """Reports how many frames it sent, and what it couldn't read."""
    sent, errors = 0, list[rb.Error]()
    with rb.Producer(endpoint, STREAM, source="demo") as producer:
        spec, stop = producer.connect(), time.monotonic() + job.seconds
        readings = job.file and rb.read(job.file, spec, topic=job.topic, fields=job.fields, on_error=errors.append)
        for frame, stamp in readings or _test_pattern():
            job.pace.wait(stamp)
            arrays = [frame[name] for name in spec.names] if isinstance(frame, dict) else [frame]
            producer.push(frame, stamp=stamp, meta={"crc": _checksum(arrays), "sent": time.monotonic()})
            sent += 1
            if time.monotonic() >= stop:
                break
        producer.end()
    pipe.send((sent, errors))


def run_model(pipe: Connection, batch_size: int) -> None:
    import torch

    torch.set_num_threads(1)
    with rb.Consumer(NAME, STREAM, batch_size) as consumer, torch.no_grad():
        spec = consumer.connect()
        first, expected = spec.fields[0], itertools.count()
        # Untrained, so that nothing has to be downloaded. consumers/classify.py runs real weights.
        layer = (
            torch.nn.Conv2d(first.shape[0], 8, 4, 4) if len(first.shape) == 3 else torch.nn.Linear(first.shape[-1], 8)
        )
        model = torch.nn.Sequential(layer, torch.nn.ReLU()).to(consumer.device)
        pipe.send(str(consumer.device))
        for batch in consumer:
            latency = time.monotonic() - batch.meta[-1]["sent"]
            model((batch[first.name].values if first.ragged else batch[first.name]).float())
            sums = [_checksum([batch[name][row].cpu().numpy() for name in spec.names]) for row in range(len(batch))]
            frames = zip(sums, batch.seqs, batch.meta, strict=True)
            wrong = sum(seq != next(expected) or checksum != meta["crc"] for checksum, seq, meta in frames)
            pipe.send(Seen(len(batch), int(wrong), batch.is_view, latency))
    pipe.send("end")


def _checksum(arrays: list[Any]) -> int:
    return zlib.crc32(b"".join(array.tobytes() for array in arrays))


def _test_pattern() -> Iterator[Reading]:
    """Drifting colour ramps."""
    rows, columns = np.indices((HEIGHT, WIDTH))
    ramps = np.stack([rows, columns, rows + columns]).astype(np.uint8)
    for index in itertools.count():
        yield Reading(ramps + np.uint8(index % 256), index * 1_000_000_000 // _PATTERN_RATE)
