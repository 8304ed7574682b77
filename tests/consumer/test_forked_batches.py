import contextlib
import faulthandler
import multiprocessing
import os
import signal
import subprocess
import threading

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader

import ringbatch as rb
from ringbatch.consumer.batch import faults, inherited
from tests.support.helpers import PATIENCE, numbered, numbers, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
forking = multiprocessing.get_context("fork")
SPEC = "int32[3,5,7]"


class Forked:
    """Forks now, and runs the function in the child when its result is asked for."""

    def __init__(self, function):
        self.pipe, theirs = forking.Pipe()
        self.process = forking.Process(target=self._run, args=(function, theirs), daemon=True)
        self.process.start()
        theirs.close()

    @staticmethod
    def _run(function, pipe):
        forking.current_process().daemon = False  # So that it can have children.
        faulthandler.enable(os.open(os.devnull, os.O_WRONLY))  # Some of these are meant to crash.
        torch.set_num_threads(1)
        pipe.recv()
        try:
            pipe.send(function())
        except rb.Error as error:
            pipe.send(error)

    def result(self):
        self.pipe.send("now")
        assert self.pipe.poll(PATIENCE)
        try:
            return self.pipe.recv()
        finally:
            self.process.join()


@pytest.fixture(params=["embedded", "daemon"])
def stream(request, cleanup):
    return opened(request.param, cleanup)


def opened(kind, cleanup):
    """A writer, and a consumer of batches of two."""
    if kind == "embedded":
        ring = rb.Ring(SPEC, 8, device="cpu")
        return ring, ring.consumer(2)
    cleanup.enter_context(rb.Server({"streams": {"s": {"spec": SPEC, "capacity": 8}}, "device": "cpu"}))
    return cleanup.enter_context(rb.Producer("robot", "s")), cleanup.enter_context(rb.Consumer("robot", "s", 2))


@pytest.fixture
def over_the_limit(monkeypatch):
    monkeypatch.setattr(inherited, "COPY_LIMIT", 0)


def next_view(stream, first=0):
    writer, consumer = stream
    writer.extend(numbered(first, first + 2))
    batch = consumer.get(PATIENCE)
    assert batch.is_view
    return batch.tensor


def lap(stream):
    writer, consumer = stream
    for first in range(100, 300, 2):  # A page holds many of these frames, so the ring is longer than its capacity.
        writer.extend(numbered(first, first + 2))
        assert numbers(consumer.get(PATIENCE).tensor) == [first, first + 1]


EXPORTS = {
    "tensor": (lambda x: x, lambda x: x),
    "slice": (lambda x: x[:, :, :], lambda x: x),
    "numpy": (lambda x: x.numpy(), torch.tensor),
    **({"numpy from dlpack": (np.from_dlpack, torch.tensor)} if hasattr(np, "from_dlpack") else {}),
    "capsule": (lambda x: x.__dlpack__(), torch.from_dlpack),
}


@pytest.mark.parametrize("form", EXPORTS)
def test_an_inherited_batch_stays_right_after_its_parent_lets_go(stream, form):
    export, load = EXPORTS[form]
    kept = [export(next_view(stream, first)) for first in (0, 2)]
    child = Forked(lambda: [numbers(load(item)) for item in kept])
    kept.clear()
    lap(stream)
    assert child.result() == [[0, 1], [2, 3]]


def test_a_batch_across_the_end_of_the_ring_stays_right():
    ring = rb.Ring("int32[1024]", 3, hold=4, device="cpu")
    consumer = ring.consumer(2)
    for first in range(0, 14, 2):
        ring.extend(numbered(first, first + 2, (1024,)))
        kept = [consumer.get().tensor]
        child = Forked(lambda kept=kept: numbers(kept[0]))
        kept.clear()
        for _ in range(7):
            ring.extend(numbered(98, 100, (1024,)))
            consumer.get()
        assert child.result() == [first, first + 1]


def test_a_grandchild_inherits_it_too(stream):
    kept = [next_view(stream)]
    child = Forked(lambda: Forked(lambda: numbers(kept[0])).result())
    kept.clear()
    lap(stream)
    assert child.result() == [0, 1]


def test_an_inherited_batch_is_still_read_only(stream):
    x = next_view(stream)
    assert isinstance(Forked(x.zero_).result(), rb.ReadOnlyError)


def test_dataloader_workers_can_read_kept_batches(stream):
    kept = [next_view(stream, first) for first in (0, 2)]
    assert [numbers(x) for x in DataLoader(kept, batch_size=None, num_workers=2)] == [[0, 1], [2, 3]]


def test_a_child_holds_no_frames_of_its_parent():
    with rb.Server({"streams": {"s": SPEC}, "device": "cpu"}), rb.Producer("robot", "s") as producer:
        kept = [next_view((producer, rb.Consumer("robot", "s", 2)))]
        child = Forked(lambda: numbers(kept[0]))
        kept.clear()
        wait_until(lambda: rb.status("robot")["streams"]["s"]["held"] == 0)
        assert child.result() == [0, 1]


def test_the_parent_keeps_no_copy():
    ring = rb.Ring("uint8[8000000]", 1, device="cpu")
    ring.push(np.ones(8_000_000, np.uint8))
    x = ring.consumer(1).get().tensor
    assert Forked(lambda: int(x[0, -1])).result() == 1
    before = psutil.Process().memory_info().rss
    for _ in range(4):
        Forked(int).result()
    assert psutil.Process().memory_info().rss - before < x.nbytes


@pytest.mark.parametrize("kind", ["embedded", "daemon"])
def test_threads_can_fork_at_once_while_another_takes_batches(spawn, kind):
    # In a process of its own: PyAV, which other tests use, hangs a child that was forked by another thread.
    assert spawn(fork_in_two_threads, kind).hear() == [0] * 12


def fork_in_two_threads(pipe, kind):
    stream = opened(kind, contextlib.ExitStack())
    (writer, consumer), latest, results = stream, [(0, next_view(stream).numpy())], []

    def fork():
        for _ in range(6):
            if not (child := os.fork()):
                first, array = latest[0]
                os._exit(array[:, 0, 0, 0].tolist() != [first * 105, (first + 1) * 105])
            results.append(os.waitpid(child, 0)[1])

    threads = [threading.Thread(target=fork) for _ in range(2)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        writer.extend(numbered(first := latest[0][0] + 2, first + 2))
        latest[0] = first, consumer.get(PATIENCE).tensor.numpy()
    pipe.send(results)


@pytest.mark.usefixtures("over_the_limit")
class TestPastTheLimit:
    @pytest.mark.parametrize(
        "use",
        [torch.sum, repr, np.asarray, torch.from_dlpack, lambda x: torch.cat([x, x]), lambda x: Forked(x.sum).result()],
    )
    def test_use_is_an_error(self, stream, use):
        x = next_view(stream)[1:]
        error = Forked(lambda: use(x)).result()
        assert isinstance(error, rb.ClosedError) and "copy=True" in str(error)
        assert numbers(x) == [1]

    @pytest.mark.parametrize("form", ["numpy", "capsule"])
    def test_an_export_ends_the_child_and_names_the_fork(self, stream, form, capfd):
        export, load = EXPORTS[form]
        kept = export(next_view(stream))
        child = Forked(lambda: numbers(load(kept)))
        with pytest.raises(EOFError):
            child.result()
        assert child.process.exitcode == -signal.SIGSEGV
        assert not faults._native or "A forked child" in capfd.readouterr().err

    def test_a_child_that_leaves_the_batch_alone_is_unharmed(self, stream):
        def use_a_new_ring():
            ring = rb.Ring(SPEC, 8, device="cpu")
            return numbers(next_view((ring, ring.consumer(2)), 4))

        x = next_view(stream)
        assert Forked(use_a_new_ring).result() == [4, 5]
        assert list(DataLoader(range(3), batch_size=None, num_workers=1)) == [0, 1, 2]
        assert subprocess.run(["true"], preexec_fn=os.getpid).returncode == 0 and numbers(x) == [0, 1]


@pytest.mark.cuda
def test_an_inherited_view_of_a_gpu_is_an_error():
    ring = rb.Ring(SPEC, 8, device="cuda")
    x = next_view((ring, ring.consumer(2)))
    assert isinstance(Forked(x.cpu).result(), rb.ClosedError)
