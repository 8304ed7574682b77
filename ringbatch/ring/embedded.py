"""The embedded ring: a stream that threads of one process share."""

import threading
import time
from collections.abc import Mapping
from typing import Any

import torch

from ringbatch import deadline, forks
from ringbatch.consumer.batch.batch import Batch
from ringbatch.consumer.consumer import Consumer, Sampler
from ringbatch.consumer.local import LocalLink, Shared
from ringbatch.errors import ClosedError, ConfigError, Timeout
from ringbatch.frames import labels
from ringbatch.frames.chunk import Chunk, Label
from ringbatch.frames.spec import Spec
from ringbatch.graph_capture import relaxed_if_torch_uses_cuda
from ringbatch.ring.placement import Run
from ringbatch.ring.settings import DEFAULT_CAPACITY, RingSettings
from ringbatch.ring.stream import Stream

# Finalizers can't wake anyone, so a waiting writer looks this often for ended leases and for abandoned consumers.
_LEASE_POLL = 0.002
_CONSUMER_POLL = 0.25


class Ring:
    """A preallocated ring of frames. Any thread may push, and any thread may read through `consumer()`."""

    def __init__(
        self,
        spec: str | Mapping[str, str] | Spec,
        capacity: int = DEFAULT_CAPACITY,
        *,
        hold: int | None = None,
        device: str | torch.device = "auto",
        overflow: str = "overwrite",
        consumers: int = 1,
        consumer_timeout: float | None = None,
        convert: Mapping[str, Any] | None = None,
    ) -> None:
        settings = RingSettings.checked(spec, capacity, hold, device, overflow, consumers, convert, consumer_timeout)
        self._stream = Stream("", settings, shared=False)
        self._shared = Shared(self._stream)
        # Held for a whole push. The ledger's lock is not, so consumers go on during the copy.
        self._writing = threading.Lock()
        forks.disown_in_children(self._shared)

    @property
    def spec(self) -> Spec:
        return self._stream.settings.spec

    @property
    def capacity(self) -> int:
        return self._stream.settings.capacity

    @property
    def device(self) -> torch.device:
        return torch.device(self._stream.store.device)

    @property
    def shape(self) -> tuple[int, ...]:
        """`(capacity, *frame shape)`, with a ragged axis at its bound."""
        if len(self.spec.fields) > 1:
            raise ConfigError(f"a ring of several fields ({self.spec}) has no one shape. See ring.spec.fields.")
        return (self.capacity, *self.spec.fields[0].shape)

    def push(
        self,
        frame: Any,
        *,
        stamp: int | None = None,
        meta: Mapping[Any, Any] | None = None,
        source: str = "",
        timeout: float | None = None,
    ) -> None:
        """Copies in one frame. The caller's buffer is free again on return."""
        label = Label(labels.source(source), None, labels.stamp(stamp), labels.pack_meta(meta))
        with relaxed_if_torch_uses_cuda():
            self._write([self._stream.gate.frame(frame, label)], timeout)

    def extend(
        self,
        frames: Any,
        *,
        stamps: Any = None,
        meta: Mapping[Any, Any] | None = None,
        source: str = "",
        timeout: float | None = None,
    ) -> None:
        """Copies in any number of frames, stacked or in a list. If one is refused, none is written."""
        label = Label(labels.source(source), None, labels.stamps(stamps), labels.pack_meta(meta))
        with relaxed_if_torch_uses_cuda():
            self._write(self._stream.gate.chunks(frames, label), timeout)

    def consumer(self, batch_size: int = 1, **options: Any) -> Consumer:
        """Takes the options of `Consumer`."""
        return Consumer(LocalLink(self._shared), "", batch_size, **options)

    def sample(self, n: int, timeout: float | None = None) -> Batch:
        """As `Consumer.sample`."""
        return Sampler(LocalLink(self._shared), "", n, copy=True).get(timeout)

    def close(self) -> None:
        """Ends the stream: consumers get what is left, and their loops finish. Batches in hand stay valid."""
        shared = self._shared
        if not shared.inherited:
            with shared.lock:
                shared.closed = True
                shared.ledger.end(time.monotonic())
                shared.room.notify_all()

    def __enter__(self) -> "Ring":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f'Ring("{self.spec}", capacity={self.capacity}, device="{self.device}")'

    def _write(self, chunks: list[Chunk], timeout: float | None) -> None:
        stream, shared, until = self._stream, self._shared, deadline.after(timeout)
        self._check_open()
        if not deadline.acquire(self._writing, until):
            raise Timeout(f"another thread was still writing after {timeout} s. Nothing was written.")
        try:
            written = 0
            for chunk in chunks:
                start = 0
                while start < chunk.count:
                    with shared.lock:
                        place = stream.reserve(chunk, start) or self._wait_for_room(chunk, start, until)
                    if not place:
                        raise Timeout(
                            f"the ring was still full after {timeout} s, with {written + start} of "
                            f"{sum(chunk.count for chunk in chunks)} frames written. A consumer is slow or absent."
                        )
                    run, piece = place
                    try:
                        stream.write(run, piece)
                    finally:
                        stream.store.finish()
                    with shared.lock:
                        self._check_open()
                        stream.publish(run, piece)
                    start += run.frames
                written += start
        finally:
            self._writing.release()

    def _wait_for_room(self, chunk: Chunk, start: int, until: float) -> tuple[Run, Chunk] | None:
        shared = self._shared
        while True:
            self._check_open()
            shared.collect()
            shared.ledger.time_out(time.monotonic())
            if (place := self._stream.reserve(chunk, start)) or deadline.passed(until):
                return place
            shared.room.wait(deadline.left(until, _LEASE_POLL if shared.ledger.room(1) else _CONSUMER_POLL))

    def _check_open(self) -> None:
        self._shared.check_owner()
        if self._shared.closed:
            raise ClosedError("the ring is closed, and takes no more frames.")
