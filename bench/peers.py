"""Third-party ways to move frames, for the harness in `ringbatch.cli.benchmark`."""

import ctypes
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import iceoryx2 as iox
import imagezmq
import numpy as np
import torch

from ringbatch.cli.benchmark.way import Frame, Way


class ImageZmq(Way):
    """Its default request-reply mode, the one that drops nothing."""

    name = "imagezmq + stack"

    def sender(self) -> Callable[[Frame], object]:
        sender = imagezmq.ImageSender(f"ipc://{self.folder}/hub")
        return lambda frame: sender.send_image("cam", frame)

    def receiver(self, index: int) -> Callable[[], torch.Tensor]:
        hub = imagezmq.ImageHub(f"ipc://{self.folder}/hub")

        def frame() -> torch.Tensor:
            _, image = hub.recv_image()
            hub.send_reply(b"OK")
            return torch.from_numpy(image)

        return lambda: torch.stack([frame() for _ in range(self.case.batch_size)])


class Iceoryx(Way):
    """Zero-copy samples, which each subscriber gathers into one preallocated batch. It polls, for the best speed."""

    buffer: ClassVar[int]

    def sender(self) -> Callable[[Frame], None]:
        size = self.case.field.max_bytes
        publisher = self._service().publisher_builder().initial_max_slice_len(size).create()

        def send(frame: Frame) -> None:
            sample = publisher.loan_slice_uninit(size)
            ctypes.memmove(sample.payload_ptr, frame.ctypes.data, size)
            sample.assume_init().send()

        return send

    def receiver(self, index: int) -> Callable[[], torch.Tensor]:
        case = self.case
        subscriber = self._service().subscriber_builder().create()
        batch = np.ones((case.batch_size, *case.shape), case.dtype)
        rows = [row.ctypes.data for row in batch]

        def next_batch() -> torch.Tensor:
            for row in rows:
                while (sample := subscriber.receive()) is None:
                    os.sched_yield()  # There may be more processes than cores.
                ctypes.memmove(row, sample.payload_ptr, case.field.max_bytes)
                sample.delete()
            return torch.from_numpy(batch)

        return next_batch

    def tidy(self, pids: list[int]) -> None:
        for path in Path("/dev/shm").glob(f"{self._prefix}*"):
            path.unlink()

    @property
    def _prefix(self) -> str:
        return self.folder.name.replace("-", "_") + "_"

    def _service(self) -> Any:
        iox.set_log_level(iox.LogLevel.Fatal)
        config = iox.config.default()
        config.global_cfg.prefix = iox.FileName.new(self._prefix)
        config.global_cfg.root_path = iox.Path.new(str(self.folder))
        builder = iox.NodeBuilder.new().config(config).signal_handling_mode(iox.SignalHandlingMode.Disabled)
        self._node = builder.create(iox.ServiceType.Ipc)
        return (
            self._node.service_builder(iox.ServiceName.new("cam"))
            .publish_subscribe(iox.Slice[ctypes.c_uint8])
            .max_subscribers(self.case.consumers)
            .subscriber_max_buffer_size(self.buffer)
            .enable_safe_overflow(False)
            .open_or_create()
        )


class Iceoryx2(Iceoryx):
    name, buffer = "iceoryx2, buffer 2", 2


class Iceoryx4(Iceoryx):
    name, buffer = "iceoryx2, buffer 4", 4


class Iceoryx16(Iceoryx):
    name, buffer = "iceoryx2, buffer 16", 16


class IceoryxWithListener(Iceoryx):
    """For latency. The subscriber sleeps until it is notified, and uses each sample where it lies."""

    name, buffer = "iceoryx2 with a listener", 4

    def sender(self) -> Callable[[Frame], None]:
        publish, notifier = super().sender(), self._events().notifier_builder().create()

        def send(frame: Frame) -> None:
            publish(frame)
            notifier.notify()

        return send

    def receiver(self, index: int) -> Callable[[], torch.Tensor]:
        case, held = self.case, list[Any]()
        subscriber, listener = self._service().subscriber_builder().create(), self._events().listener_builder().create()

        def next_batch() -> torch.Tensor:
            if held:
                held.pop().delete()
            while (sample := subscriber.receive()) is None:
                listener.blocking_wait()
            held.append(sample)
            memory = (ctypes.c_uint8 * case.field.max_bytes).from_address(sample.payload_ptr)
            return torch.from_numpy(np.ndarray((1, *case.shape), case.dtype, memory))

        return next_batch

    def _events(self) -> Any:
        return self._node.service_builder(iox.ServiceName.new("cam")).event().open_or_create()
