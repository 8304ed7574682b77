"""A GPU's ceilings, and what users write to get frames there."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

import ringbatch as rb
from ringbatch.cli.benchmark.by_hand import ZmqCatQueue
from ringbatch.cli.benchmark.case import Case, Frames
from ringbatch.cli.benchmark.ours import Lane
from ringbatch.cli.benchmark.way import Way


def _empty_batch(case: Case, **options: Any) -> torch.Tensor:
    return torch.empty(case.batch_size, *case.shape, dtype=getattr(torch, case.dtype), **options)


class PinnedUpload(Way):
    """The ceiling for a GPU ring: whole batches that are in pinned memory already."""

    name = "pinned upload"
    takes_chunks = one_process = True

    def receiver(self, index: int) -> Callable[[], torch.Tensor]:
        batch, draw = _empty_batch(self.case, device=self.case.device), self.pinned_source()
        return lambda: batch.copy_(draw(), non_blocking=True)

    def pinned_source(self) -> Callable[[], torch.Tensor]:
        pinned: dict[int, torch.Tensor] = {}

        def draw() -> torch.Tensor:
            chunk = next(self.source)
            if id(chunk) not in pinned:
                pinned[id(chunk)] = torch.from_numpy(chunk).pin_memory()
            return pinned[id(chunk)]

        return draw


class PinnedExtend(PinnedUpload):
    name = "ringbatch extend of pinned frames"

    def receiver(self, index: int) -> Callable[[], Any]:
        ring = rb.Ring(self.case.spec, self.case.capacity, device=self.case.device)
        consumer, draw = ring.consumer(self.case.batch_size), self.pinned_source()

        def next_batch() -> Any:
            ring.extend(draw())
            return consumer.get().tensor

        return next_batch


class StagedUpload(Way):
    """The ceiling for one thread whose frames are in ordinary memory. Each is uploaded while the next is staged."""

    name = "staged upload"
    one_process = True

    def receiver(self, index: int) -> Callable[[], torch.Tensor]:
        batch, staging = _empty_batch(self.case, device=self.case.device), _empty_batch(self.case, pin_memory=True)

        def next_batch() -> torch.Tensor:
            for target, staged in zip(batch, staging, strict=True):
                staged.numpy()[...] = next(self.source)
                target.copy_(staged, non_blocking=True)
            return batch

        return next_batch


class FromTheGpu(Lane):
    """One model feeds the next: its frames are on the ring's GPU already."""

    name = "ringbatch lane, from the GPU"

    def sender(self) -> Callable[[Any], object]:
        push, pool = super().sender(), torch.from_numpy(Frames(self.case).pool).to(self.case.device)
        frames = itertools.cycle(pool)
        return lambda _: push(self.on_its_way(next(frames)))

    def on_its_way(self, frame: torch.Tensor) -> Any:
        return frame


class ByWayOfTheHost(FromTheGpu):
    name = "ringbatch lane, after cpu()"

    def on_its_way(self, frame: torch.Tensor) -> Any:
        return frame.cpu().numpy()


class CatCudaQueue(ZmqCatQueue):
    """The batching process uploads, and its queue passes a handle to the GPU's memory."""

    name = "zmq + cat + cuda + queue"

    def batcher(self, index: int) -> Callable[[], torch.Tensor]:
        on_host = super().batcher(index)
        return lambda: on_host().to(self.case.device)


class Loans(Lane):
    """A sensor's hardware fills a loan, as it has filled the peer's pinned frames. So this writes only its ends."""

    name = "ringbatch loans"

    def sender(self) -> Callable[[Any], object]:
        producer = rb.Producer("bench", "cam")

        def send(frame: Any) -> None:
            with producer.loan() as slot:
                slot.flat[0], slot.flat[-1] = frame.flat[0], frame.flat[-1]

        return send

    def checker(self, sent: Any) -> Callable[[torch.Tensor], None]:
        frames = Frames(self.case)
        return lambda batch: frames.check(batch.flatten(1)[:, frames.end_columns].cpu().numpy(), whole=False)
