"""A producer in C, with the same daemon and consumer as the Python one. $C_PRODUCER is c_producer.c, built."""

import os
import subprocess
from pathlib import Path

import ringbatch as rb
from ringbatch.cli.benchmark import ours
from ringbatch.cli.benchmark.case import POOL, Frames
from ringbatch.cli.children import become


class Push(ours.Lane):
    name = "ringbatch C push"
    call = "push"

    def sender(self):
        """The first frame that it is given replaces this process with the program, which has all the frames."""
        program, frames, case = os.environ["C_PRODUCER"], self.folder / "frames", self.case
        Frames(case).pool.tofile(frames)
        command = program, self.call, frames, POOL, case.field.max_bytes, case.rate or 0
        return lambda _: become(list(map(str, command)))

    def receiver(self, index):
        if not self.case.rate:
            return super().receiver(index)
        consumer = rb.Consumer("bench", "cam", self.case.batch_size)
        consumer.connect()

        def next_batch():
            self._batch = consumer.get()
            return self._batch.tensor

        return next_batch

    def latency_from(self, planned):
        return int(self._batch.stamps[-1]) / 1e9


class Loan(Push):
    name = "ringbatch C loan"
    call = "loan"


def built(name: str, folder: Path) -> Path:
    source = Path(__file__).with_name(f"{name}.c")
    subprocess.run(["cc", "-O2", f"-I{rb.get_include()}", source, "-o", folder / name], check=True)
    return folder / name
