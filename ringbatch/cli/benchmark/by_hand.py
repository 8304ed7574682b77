"""The machine's ceilings, and what users write without ringbatch."""

import itertools
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
import torch
import torch.multiprocessing  # Makes queues carry tensors in shared memory.
import zmq

from ringbatch.cli.benchmark.case import Case
from ringbatch.cli.benchmark.way import Frame, Way
from ringbatch.cli.children import context


def _socket(kind: int, case: Case) -> zmq.Socket[bytes]:
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    socket.hwm = 16 if case.field.max_bytes > 4096 else 1000  # The default would queue gigabytes of large frames.
    return socket


def push_sender(case: Case, endpoints: list[str], topic: bytes = b"") -> Callable[[Frame], None]:
    """Without a copy, which is the fastest way, and safe here since the frames never change."""
    sockets = [_socket(zmq.PUSH, case) for _ in endpoints]
    for socket, endpoint in zip(sockets, endpoints, strict=True):
        socket.connect(endpoint)
    more = int(zmq.SNDMORE)

    def send(frame: Frame) -> None:
        header = msgpack.packb({"shape": frame.shape, "dtype": case.dtype, "stamp": time.time_ns()})
        for socket in sockets:
            if topic:
                socket.send(topic, more)
            socket.send(header, more)
            socket.send(np.asarray(frame).data, copy=False)

    return send


class MemoryCopy(Way):
    """The ceiling for any ring: each frame is copied once, and nothing is shared, checked or counted."""

    name = "memory copy"
    one_process = True

    def receiver(self, index: int) -> Callable[[], torch.Tensor]:
        case = self.case
        ring = np.ones((max(1, case.capacity // case.batch_size), case.batch_size, *case.shape), case.field.carrier)
        batches = itertools.cycle(ring)

        def next_batch() -> torch.Tensor:
            batch = next(batches)
            for row in range(case.batch_size):
                batch[row] = next(self.source)
            return torch.from_numpy(batch)

        return next_batch


class ClonesAndCat(Way):
    name = "clones + cat"
    one_process = True

    def receiver(self, index: int) -> Callable[[], torch.Tensor]:
        return lambda: torch.cat([self.frame() for _ in range(self.case.batch_size)])

    def frame(self) -> torch.Tensor:
        """A copy, since a sensor reuses its buffer."""
        return torch.from_numpy(next(self.source)[None]).to(self.case.device, copy=True)


class GrowingCat(ClonesAndCat):
    name = "growing cat"

    def receiver(self, index: int) -> Callable[[], torch.Tensor]:
        def next_batch() -> torch.Tensor:
            batch = self.frame()
            for _ in range(self.case.batch_size - 1):
                batch = torch.cat([batch, torch.from_numpy(next(self.source)[None]).to(self.case.device)])
            return batch

        return next_batch


class ZmqDiscard(Way):
    """The ceiling for ZeroMQ: frames are received and thrown away."""

    name = "zmq discard"

    def sender(self) -> Callable[[Frame], None]:
        return push_sender(self.case, [f"ipc://{self.folder}/{index}" for index in range(self.case.consumers)])

    def receiver(self, index: int) -> Callable[[], Any]:
        socket = self.pull(index)

        def next_batch() -> None:
            for _ in range(self.case.batch_size):
                msgpack.unpackb(socket.recv())
                socket.recv(copy=False)

        return next_batch

    def pull(self, index: int) -> zmq.Socket[bytes]:
        socket = _socket(zmq.PULL, self.case)
        socket.bind(f"ipc://{self.folder}/{index}")
        return socket


class ZmqCat(ZmqDiscard):
    name = "zmq + cat"

    def receiver(self, index: int) -> Callable[[], torch.Tensor]:
        batcher = self.batcher(index)
        return lambda: batcher().to(self.case.device)

    def batcher(self, index: int) -> Callable[[], torch.Tensor]:
        socket = self.pull(index)
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")

        def frame() -> torch.Tensor:
            header = msgpack.unpackb(socket.recv())
            payload: Any = socket.recv(copy=False)
            return torch.from_numpy(np.frombuffer(payload, header["dtype"]).reshape(1, *header["shape"]))

        return lambda: torch.cat([frame() for _ in range(self.case.batch_size)])


class ZmqCatQueue(ZmqCat):
    """One process makes the batches, and hands them to the model processes."""

    name = "zmq + cat + queue"

    def __init__(self, case: Case, folder: Path) -> None:
        super().__init__(case, folder)
        self.queues: list[Any] = [context.Queue(2) for _ in range(case.consumers)]

    def service(self) -> Callable[[], None]:
        batcher = self.batcher(0)

        def run() -> None:
            while True:
                batch = batcher()
                if len(self.queues) > 1:
                    batch.share_memory_()  # Once, before the queues' threads each try to.
                for queue in self.queues:
                    queue.put(batch)

        return run

    def sender(self) -> Callable[[Frame], None]:
        return push_sender(self.case, [f"ipc://{self.folder}/0"])

    def receiver(self, index: int) -> Callable[[], torch.Tensor]:
        return lambda: self.queues[index].get().to(self.case.device)

    def tidy(self, pids: list[int]) -> None:
        for pid in pids:
            for path in Path("/dev/shm").glob(f"torch_{pid}_*"):
                path.unlink(missing_ok=True)
