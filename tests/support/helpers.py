import contextlib
import multiprocessing
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

ROOT = Path(__file__).resolve().parents[2]  # The benchmarks import this through "bench/..", which has other parents.
COMMAND = [sys.executable, "-m", "ringbatch"]
PATIENCE = 30

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["ringbatch.daemon.server", "ringbatch.embedded.ring", "tests.support.helpers"])


def wait_until(condition, patience=PATIENCE):
    limit = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < limit, "the condition never came true"
        time.sleep(0.005)
    return result


def numbered(start, stop, shape=(3, 5, 7)):
    """int32 frames in which every element differs, and says which frame it belongs to."""
    size = torch.Size(shape).numel()
    return torch.arange(start * size, stop * size, dtype=torch.int32).reshape(stop - start, *shape)


def numbers(tensor):
    """The number of each frame, having checked all of its elements."""
    tensor = tensor.cpu()
    found = (tensor.flatten(1)[:, 0] // tensor[0].numel()).tolist()
    assert torch.equal(tensor, torch.cat([numbered(n, n + 1, tensor.shape[1:]) for n in found]))
    return found


def sensor_file(name):
    path = ROOT.parent / "shared" / "data" / name
    if not (ROOT.parent / "shared" / "data").exists():
        pytest.skip("there is no ../shared/data")
    assert path.exists(), f"../shared/data has no {name}"
    return path


def slow(*values):
    """Parameters that plain `pytest` leaves out."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def run_child(environment, function, pipe, arguments):
    os.environ.clear()  # The fork server has the variables of whichever test started it.
    os.environ.update(environment)
    function(pipe, *arguments)


class Child:
    def __init__(self, function, *arguments):
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=run_child, args=(dict(os.environ), function, theirs, arguments))
        self.process.start()
        theirs.close()

    def hear(self):
        assert self.pipe.poll(PATIENCE), "the child said nothing"
        return self.pipe.recv()

    def kill(self):
        self.process.kill()
        self.process.join()


def free_port():
    """Below the range of outgoing connections, which could take it while its daemon is down."""
    while True:
        with (
            contextlib.suppress(OSError),
            socket.create_server(("127.0.0.1", random.SystemRandom().randrange(15000, 32000))) as probe,
        ):
            return probe.getsockname()[1]


def run(*arguments, **options):
    """A `ringbatch` command, to its end."""
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=150, **options)


def freeze(pid):
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: all(psutil.Process(thread.id).status() == "stopped" for thread in psutil.Process(pid).threads()))


def blocks(page, language):
    """The code examples of a page of the manual."""
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)
