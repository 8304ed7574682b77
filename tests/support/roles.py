"""What child processes do in tests."""

import itertools
import os
import threading

import numpy as np
import torch

import ringbatch as rb
from tests.support.helpers import numbered, numbers


def serve(pipe, config):
    with rb.Server(config) as server:
        pipe.send(server.listen)
        server.wait()


def produce(pipe, address, source, start, stop):
    with rb.Producer(address, "s", source=source) as producer:
        producer.connect()
        pipe.send("connected")
        pipe.recv()
        for number in range(start, stop) if stop else itertools.count(start):
            producer.push(numbered(number, number + 1))
        producer.end()


def read_all(pipe, name, options):
    with rb.Consumer(name, "s", **options) as consumer:
        consumer.connect()
        pipe.send("attached")
        pipe.send([pair for batch in consumer for pair in zip(batch.sources, numbers(batch.tensor), strict=True)])


def keep_batches(pipe, name, count, options):
    consumer = rb.Consumer(name, "s", **options)
    pipe.send("attached")
    kept = [consumer.get() for _ in range(count)]
    pipe.send([numbers(batch.tensor) for batch in kept])
    threading.Event().wait()


def fork_with_a_batch(pipe, name):
    """The grandchild drops its copy of the batch, and outlives its parent."""
    consumer = rb.Consumer(name, "s", 4)
    batch = consumer.get()
    if not os.fork():
        del batch
        try:
            consumer.get(0)
        except rb.ClosedError:
            pipe.send("refused")
        pipe.recv()
        os._exit(0)
    threading.Event().wait()


def write_past_the_guard(pipe, name):
    batch = rb.Consumer(name, "s", 4).get()
    pipe.send("writing")
    torch.from_dlpack(batch.tensor).zero_()
    torch.from_dlpack(batch.tensor).cpu()  # A GPU reports the fault here.


def half_fill_a_loan(pipe, address, shape=(3, 5, 7)):
    producer = rb.Producer(address, "s")
    producer.push(numbered(0, 1, shape))
    producer.flush()
    with producer.loan() as frame:
        frame[0] = np.int32(-1)
        pipe.send("half way")
        threading.Event().wait()


def name_the_gpu(pipe, name):
    tensor = rb.Consumer(name, "s", 4).get().tensor
    pipe.send((tensor.device.index, numbers(tensor)))
