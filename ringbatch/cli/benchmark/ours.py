"""ringbatch, in each of its transports."""

import sys
from collections.abc import Callable
from typing import Any

import torch

import ringbatch as rb
from ringbatch.cli.benchmark.by_hand import push_sender
from ringbatch.cli.benchmark.way import Frame, Way
from ringbatch.cli.children import become


class Lane(Way):
    name = "ringbatch lane"
    takes_chunks = True

    def service(self) -> Callable[[], object]:
        """The real command, in place of this process."""
        case = self.case
        (config := self.folder / "bench.toml").write_text(self.config())
        flags = {"name": "bench", "capacity": case.capacity, "device": case.device}
        flags |= {"overflow": "block", "consumers": case.consumers}
        flags |= {kind: f"ipc://{self.folder}/{kind}" for kind in ("listen", "pull")}
        return lambda: become(
            [sys.executable, "-m", "ringbatch", "serve", str(config), *(f"--{k}={v}" for k, v in flags.items())]
        )

    def sender(self) -> Callable[[Frame], object]:
        producer = rb.Producer(self.address(), "cam")
        producer.connect()
        return producer.push if self.case.chunk == 1 else producer.extend

    def receiver(self, index: int) -> Callable[[], Any]:
        consumer = rb.Consumer("bench", "cam", self.case.batch_size)
        consumer.connect()
        return lambda: consumer.get().tensor

    def address(self) -> str:
        return "bench"

    def config(self) -> str:
        return f'[streams.cam]\nspec = "{self.spec()}"\n'

    def spec(self) -> str:
        return self.case.spec


class Zmq(Lane):
    name = "ringbatch zmq"

    def address(self) -> str:
        return f"ipc://{self.folder}/listen"


class Pull(Lane):
    name = "ringbatch pull"

    def sender(self) -> Callable[[Frame], object]:
        return push_sender(self.case, [f"ipc://{self.folder}/pull"], b"cam")


class Embedded(Way):
    name = "ringbatch embedded"
    takes_chunks = one_process = True

    def receiver(self, index: int) -> Callable[[], torch.Tensor]:
        case = self.case
        ring = rb.Ring(case.spec, max(case.capacity, case.batch_size + case.chunk), device=case.device)
        consumer, send = ring.consumer(case.batch_size), ring.push if case.chunk == 1 else ring.extend
        waiting = 0

        def next_batch() -> Any:
            nonlocal waiting
            while waiting < case.batch_size:
                send(next(self.source))
                waiting += case.chunk
            waiting -= case.batch_size
            return consumer.get().tensor

        return next_batch
