"""Ways that isolate one step of ringbatch, and their peers."""

import contextlib
import itertools
import os
import pty
import subprocess
import sys
import threading
import time
import urllib.request
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

import ringbatch as rb
from ringbatch.cli.benchmark.case import Frames
from ringbatch.cli.benchmark.harness import Trial
from ringbatch.cli.benchmark.ours import Lane
from ringbatch.cli.benchmark.way import Frame, Way
from ringbatch.frames.spec import notation

CLIP = 16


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


class Loaned(Lane):
    """The sensor fills the loan before its frame is due, as a driver does during the exposure.

    Its peer's frame is ready in memory at that moment too. Latency counts from there, to the batch in hand.
    """

    def sender(self) -> Callable[[Frame], object]:
        producer, frames = rb.Producer("bench", "cam"), itertools.cycle(Frames(self.case).pool)

        def sensor() -> Iterator[None]:
            for frame in frames:
                with producer.loan() as slot:
                    slot[...] = frame
                    yield
                time.sleep(0.5 / (self.case.rate or 1))  # Till the next exposure.

        next(steps := sensor())
        return lambda _: next(steps)


class RaggedLane(Lane):
    """The same bytes as `Lane`, as clouds whose lengths the ring can't know ahead. They stay under their bound."""

    def spec(self) -> str:
        length, *row = self.case.shape
        return notation(self.case.dtype, [f"<={length * 6 // 5}", *row])

    def receiver(self, index: int) -> Callable[[], Any]:
        ragged = super().receiver(index)
        return lambda: ragged().values.view(self.case.batch_size, *self.case.shape)


class Clips(Way):
    """Each new frame gives a window of the last `CLIP`. The harness checks its newest frame."""

    name = "ringbatch clips"
    one_process = True

    def receiver(self, index: int) -> Callable[[], Any]:
        ring = rb.Ring(self.case.spec, self.case.capacity, device=self.case.device)
        consumer = ring.consumer(CLIP, step=1)
        ring.extend(np.zeros((CLIP - 1, *self.case.shape), self.case.dtype))

        def next_clip() -> Any:
            ring.push(next(self.source))
            return consumer.get().tensor[-1:]

        return next_clip


class DequeAndStack(Way):
    name = "deque + stack"
    one_process = True

    def receiver(self, index: int) -> Callable[[], torch.Tensor]:
        frames: deque[torch.Tensor] = deque(maxlen=CLIP)

        def next_clip() -> torch.Tensor:
            frames.append(torch.from_numpy(next(self.source)).clone())
            return torch.stack(list(frames))[-1:]

        return next_clip


class Watched(Lane):
    """With metrics on and scraped every second, and `ringbatch top` open in a terminal."""

    def config(self) -> str:
        return f'metrics = "*"\n{super().config()}'

    def receiver(self, index: int) -> Callable[[], Any]:
        next_batch, (screen, terminal) = super().receiver(index), pty.openpty()
        top = ["setsid", "--ctty", sys.executable, "-m", "ringbatch", "top", "bench"]  # It ends with its terminal.
        subprocess.Popen(top, stdin=terminal, stdout=terminal, env=os.environ | {"TERM": "xterm"})
        os.read(screen, 1)  # Its start is not what is measured.
        threading.Thread(target=self._watch, args=(screen, rb.status("bench")["metrics"]), daemon=True).start()
        return next_batch

    @staticmethod
    def _watch(screen: int, url: str) -> None:
        fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
        while True:
            assert b"ringbatch_stream_frames_total" in fetch(url).read()
            os.read(screen, 1 << 16)
            time.sleep(1)


def many_sources(rule: str, counts: tuple[int, ...], rounds: int) -> dict[str, list[Trial]]:
    """Every source sends a frame in turn, and a consumer that waits for them all looks after each frame."""
    trials: dict[str, list[Trial]] = {f"{count} sources": [] for count in counts}
    for count in counts * rounds:
        names = [f"camera {number}" for number in range(count)]
        options: dict[str, Any] = {"sources": names, rule: 0} if rule == "tolerance" else {rule: True}
        with rb.Ring("float32[16]", 2048, device="cpu") as ring:
            consumer, frame, began = ring.consumer(count, **options), np.zeros(16, np.float32), time.process_time()
            for tick in range(laps := 12_000 // count):
                for name in names:
                    ring.push(frame, source=name, stamp=tick)
                    with contextlib.suppress(rb.Timeout):
                        consumer.get(0)
            cost = (time.process_time() - began) / (laps * count)
        trials[f"{count} sources"].append(Trial(1 / cost, cost, 0, []))
    return trials
