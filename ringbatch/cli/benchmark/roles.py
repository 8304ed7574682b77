"""What each process of a trial does."""

import time
from multiprocessing.connection import Connection
from typing import Any

import torch

from ringbatch.cli.benchmark.case import Frames
from ringbatch.cli.benchmark.way import Way


def serve(pipe: Connection, way: Way) -> None:
    torch.set_num_threads(1)
    pipe.send("started")
    pipe.recv()
    run = way.service()
    pipe.send("ready")
    if run:
        run()


def produce(pipe: Connection, way: Way, index: int) -> None:
    frames, send = Frames(way.case), way.sender()
    pipe.send("ready")
    for item in frames.source(pipe.recv(), index, way.case.chunk if way.takes_chunks else 1):
        send(item)


def consume(pipe: Connection, way: Way, index: int) -> None:
    """Reports "warm", then its frames, seconds and latencies, and reads on so as not to hold the others up."""
    case, frames = way.case, Frames(way.case)
    if not way.one_process:
        torch.set_num_threads(1)  # The other cores have the other processes to run.
    next_batch, own_check = way.receiver(index), way.checker(frames.pool)
    pipe.send("ready")
    start = pipe.recv()
    way.source = frames.source(start, 0, case.chunk if way.takes_chunks else 1)
    received, latencies = 0, []

    def step(whole: bool = False) -> float:
        nonlocal received
        batch = next_batch()
        if case.device != "cpu":
            torch.cuda.current_stream().synchronize()
        now = time.monotonic()
        received += case.batch_size
        if case.reads and batch is not None:
            _rows(batch, slice(None)).max()
        if batch is not None and own_check:
            own_check(batch)
        elif batch is not None:
            frames.check(_rows(batch, slice(None) if whole else frames.end_columns), whole)
        return now

    warm_until = step() + case.seconds / 3
    # At full speed a ring also goes all the way round first, since a consumer maps its pages on the first lap.
    while (began := step()) < warm_until or (way.takes_chunks and not case.rate and received < 2 * case.capacity):
        pass
    pipe.send("warm")
    before, now = received, began
    while now < began + case.seconds:
        now = step()
        if case.rate:
            latencies.append(now - way.latency_from(frames.planned(start, received)))
    pipe.send((received - before, now - began, latencies))
    step(whole=True)
    pipe.send("checked")
    while True:
        step()


def _rows(batch: torch.Tensor, columns: slice) -> Any:
    with torch._C.DisableTorchFunctionSubclass():  # The check is the harness's work, and costs every way the same.
        if batch.is_cpu:
            return batch.numpy().reshape(len(batch), -1).view("uint8")[:, columns]
        return batch.view(len(batch), -1).view(torch.uint8)[:, columns].cpu().numpy()
