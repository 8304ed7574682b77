"""Turns a daemon's batches into a file's entries: as they come, or those that its rings hold now."""

import contextlib
import heapq
import select
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ringbatch.consumer.batch.batch import Batch
from ringbatch.consumer.consumer import Consumer, peek
from ringbatch.errors import EndOfStream, Timeout
from ringbatch.files.recording.file import Entry, Writer
from ringbatch.frames.spec import Spec

_BATCH_BYTES = 8 << 20
_MAX_BATCH = 256
_MAX_WAIT = 0.02
# The most that a killed recorder loses of a slow stream, in seconds.
_CHUNK_SECONDS = 0.5


def record_last(name: str, streams: Mapping[str, Any], writer: Writer) -> None:
    """`streams` are as `status` describes them."""
    _write(
        writer, {stream: peek(name, stream, about["capacity"]) for stream, about in streams.items() if about["stored"]}
    )


def record(
    name: str, streams: Mapping[str, Any], writer: Writer, ready: Callable[[], None], stop: Callable[[], bool]
) -> int:
    """Until every stream has ended, or `stop` says so. Returns how many frames it was too slow for."""
    missed = 0
    with contextlib.ExitStack() as stack:
        consumers = {}
        for stream, about in streams.items():
            size = max(1, min(_BATCH_BYTES // writer.specs[stream].max_bytes, _MAX_BATCH, about["capacity"] // 4))
            consumers[stream] = stack.enter_context(
                Consumer(name, stream, size, max_wait=_MAX_WAIT, copy=True, device="cpu")
            )
        poll, chunk_ends = select.poll(), time.monotonic() + _CHUNK_SECONDS
        for consumer in consumers.values():
            poll.register(consumer, select.POLLIN)
        ready()
        while consumers and not stop():
            readable, batches = dict(poll.poll(_CHUNK_SECONDS * 200)), {}
            for stream in [stream for stream, consumer in consumers.items() if consumer.fileno() in readable]:
                try:
                    batches[stream] = consumers[stream].get(0)
                    missed += batches[stream].missed
                except Timeout:
                    pass
                except EndOfStream:
                    poll.unregister(consumers[stream])
                    consumers.pop(stream).close()
            _write(writer, batches)
            if time.monotonic() >= chunk_ends:
                writer.end_chunk()
                chunk_ends = time.monotonic() + _CHUNK_SECONDS
    return missed


def _write(writer: Writer, batches: Mapping[str, Batch]) -> None:
    each = (_entries(stream, writer.specs[stream], batch) for stream, batch in batches.items())
    for entry in heapq.merge(*each, key=lambda entry: entry.arrival):
        writer.write(entry)


def _entries(stream: str, spec: Spec, batch: Batch) -> Iterator[Entry]:
    wall_ahead = time.time_ns() - time.monotonic_ns()
    for row in range(len(batch)):
        tensors = [batch[name][row] for name in spec.names]
        message = {
            "stream": stream,
            "source": batch.sources[row],
            "seq": int(batch.seqs[row]),
            "stamp": int(batch.stamps[row]),
            "meta": batch.meta[row] or None,
            "missed": 0 if row else batch.missed,
            "fields": [
                {"name": field.name, "dtype": field.dtype, "shape": list(tensor.shape)}
                for field, tensor in zip(spec.fields, tensors, strict=True)
            ],
            "payloads": [tensor.reshape(-1).view(torch.uint8).numpy().data for tensor in tensors],
        }
        yield Entry(max(0, int(batch.arrivals[row]) + wall_ahead), message)
