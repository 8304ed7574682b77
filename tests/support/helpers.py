import multiprocessing
import os
import sys
import time
from pathlib import Path

import pytest
import torch

from tests.support import standin

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "ringbatch"]
PATIENCE = 30

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["ringbatch.daemon.server", "ringbatch.ring", "tests.support.helpers"])


def wait_until(condition):
    limit = time.monotonic() + PATIENCE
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
    if not path.exists():
        pytest.skip(f"{name} is not in ../shared/data")
    return path


def run_child(environment, function, pipe, arguments):
    os.environ.update(environment)
    if standin.VARIABLE in environment:
        standin.install()
    function(pipe, *arguments)
