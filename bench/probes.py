"""Ways that isolate one step of ringbatch, and their peers."""

from collections.abc import Callable
from typing import Any

import torch

import ringbatch as rb
from ringbatch.bench.ours import Lane
from ringbatch.bench.way import Way


class Handover(Lane):
    """Latency from the moment that the ring has a batch's last frame."""

    def receiver(self, index: int) -> Callable[[], Any]:
        consumer = rb.Consumer("bench", "cam", self.case.batch_size)
        consumer.connect()

        def next_batch() -> Any:
            self._batch = consumer.get()
            return self._batch.tensor

        return next_batch

    def latency_from(self, planned: float) -> float:
        return int(self._batch.arrivals[-1]) / 1e9


class PinnedCopy(Way):
    """The ceiling for a GPU ring: whole batches, from pinned memory."""

    name = "pinned copy"
    takes_chunks = one_process = True

    def receiver(self, index: int) -> Callable[[], torch.Tensor]:
        case = self.case
        batch = torch.empty(case.batch_size, *case.shape, dtype=getattr(torch, case.dtype), device=case.device)
        draw = self.pinned_source()
        return lambda: batch.copy_(draw(), non_blocking=True)

    def pinned_source(self) -> Callable[[], torch.Tensor]:
        pinned: dict[int, torch.Tensor] = {}

        def draw() -> torch.Tensor:
            chunk = next(self.source)
            if id(chunk) not in pinned:
                pinned[id(chunk)] = torch.from_numpy(chunk).pin_memory()
            return pinned[id(chunk)]

        return draw


class PinnedExtend(PinnedCopy):
    name = "ringbatch extend of pinned frames"

    def receiver(self, index: int) -> Callable[[], Any]:
        ring = rb.Ring(self.case.spec, self.case.capacity, device=self.case.device)
        consumer, draw = ring.consumer(self.case.batch_size), self.pinned_source()

        def next_batch() -> Any:
            ring.extend(draw())
            return consumer.get().tensor

        return next_batch
