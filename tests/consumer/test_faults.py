"""Writes that the guard can't see, and faults that are none of ringbatch's business."""

import ctypes
import faulthandler
import gc
import mmap
import os
import resource
import signal
import sys

import pytest
import torch

import ringbatch as rb
from tests.support.helpers import PATIENCE, Child
from tests.support.isolation import isolated

pytest.importorskip("ringbatch.consumer._native", reason="the C module isn't built")

LINE = "read-only view of the ring"
TRACEBACK = "Fatal Python error: Segmentation fault"
KEPT = []


def view(frames=2):
    ring = rb.Ring("float32[3,128,128]", frames, device="cpu")
    ring.extend(torch.ones(frames, 3, 128, 128))
    return ring.consumer(frames).get().tensor


def own_below(x):
    """The address of new memory as large as the view, and below it. Linux hands out addresses from the top down."""
    while True:
        KEPT.append(mmap.mmap(-1, x.nbytes))
        if (address := ctypes.addressof(ctypes.c_char.from_buffer(KEPT[-1]))) < x.data_ptr():
            return address


def run_statements(pipe, statements, log):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    modules = {module.__name__: module for module in (ctypes, faulthandler, gc, os, signal, torch)}
    exec(statements, {**globals(), **modules})


@pytest.fixture
def outcome(tmp_path):
    """The exit code and the stderr of a process that runs the statements."""

    def run(statements):
        child = Child(run_statements, statements, tmp_path / "stderr")
        child.process.join(PATIENCE)
        child.kill()
        return child.process.exitcode, (tmp_path / "stderr").read_text()

    return run


@pytest.mark.parametrize(
    "write",
    [
        "torch.FloatTensor(x).div_(255)",
        "torch.from_dlpack(x).zero_()",
        "x.as_subclass(torch.Tensor)[-1, -1, -1, -1] = 0",
        "x.untyped_storage().fill_(0)",
        "ctypes.memset(x.data_ptr(), 0, 1)",
        "torch.set_num_threads(8); torch.FloatTensor(view(16)).add_(1)",
    ],
)
def test_a_write_past_the_guard_ends_with_one_line(outcome, write):
    code, errors = outcome(f"x = view(); {write}")
    (line,) = errors.splitlines()
    assert code == -signal.SIGSEGV and LINE in line and "copy=True" in line


def test_a_write_on_an_openmp_thread_alone_is_explained(outcome):
    # The calling thread takes the first row, which is the program's own memory. The other thread takes the view.
    code, errors = outcome(
        "faulthandler.enable(); torch.set_num_threads(2); x = view(); own = own_below(x)\n"
        "span = (ctypes.c_char * (x.data_ptr() + x.nbytes - own)).from_address(own)\n"
        "rows = torch.frombuffer(span, dtype=torch.uint8).as_strided((2, x.nbytes), (len(span) - x.nbytes, 1))\n"
        "rows.add_(1)"
    )
    assert code == -signal.SIGSEGV and errors.count(LINE) == 1
    assert "Current thread" not in errors  # faulthandler says that only of a thread that Python knows.


def test_a_write_to_a_daemons_ring_is_explained(outcome):
    with rb.Server({"streams": {"s": "float32[4]"}, "device": "cpu"}), rb.Producer("robot", "s") as producer:
        producer.push(torch.ones(4))
        code, errors = outcome("torch.FloatTensor(rb.Consumer('robot', 's').get().tensor).zero_()")
    assert code == -signal.SIGSEGV and errors.count(LINE) == 1


ORDERS = [
    "faulthandler.enable(); x = view()",
    "x = view(); faulthandler.enable()",
    "y = view(); faulthandler.enable(); x = view()",
    "faulthandler.enable(); y = view(); faulthandler.disable(); faulthandler.enable(); x = view()",
]


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("fault", "lines"), [("torch.FloatTensor(x)[0, 0].zero_()", 1), ("ctypes.string_at(8)", 0)])
def test_faulthandler_gets_every_fault_whichever_came_first(outcome, order, fault, lines):
    code, errors = outcome(f"{order}; {fault}")
    assert (code, errors.count(TRACEBACK), errors.count(LINE)) == (-signal.SIGSEGV, 1, lines)


def test_faulthandler_still_reports_a_stack_overflow(outcome):
    code, errors = outcome("faulthandler.enable(); x = view(); faulthandler._stack_overflow()")
    assert code == -signal.SIGSEGV and TRACEBACK in errors and LINE not in errors


@pytest.mark.parametrize(
    "fault",
    [
        "ctypes.string_at(8)",
        "os.kill(os.getpid(), signal.SIGSEGV)",
        "y = view(); address = y.data_ptr(); del y; gc.collect(); ctypes.memset(address, 0, 1)",
    ],
)
def test_other_faults_end_the_process_as_before(outcome, fault):
    assert outcome(f"x = view(); {fault}") == (-signal.SIGSEGV, "")


@pytest.mark.parametrize("handler", ["signal.SIG_IGN", "lambda *_: None"])
def test_an_earlier_handler_can_survive_a_signal_but_not_a_write(outcome, handler):
    code, errors = outcome(
        f"signal.signal(signal.SIGSEGV, {handler}); x = view()\n"
        "signal.raise_signal(signal.SIGSEGV); signal.raise_signal(signal.SIGSEGV); os.write(2, b'alive')\n"
        "torch.FloatTensor(x).zero_()"
    )
    assert code == -signal.SIGSEGV and errors.startswith("aliveringbatch: ")


def test_a_handler_that_passes_nothing_on_is_overtaken_by_the_next_consumer(outcome):
    code, errors = outcome("view(); torch._C._set_worker_signal_handlers(); torch.FloatTensor(view())[0, 0].zero_()")
    assert code == -signal.SIGSEGV and LINE in errors and "encountered in worker" in errors


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "lines"), [("torch.FloatTensor(x)[0, 0].zero_()", 1), ("ctypes.string_at(8)", 0)])
@pytest.mark.parametrize("order", ["{ray}; x = view()", "x = view(); {ray}"])
def test_rays_handler_gets_every_fault_whichever_came_first(order, fault, lines):
    pytest.importorskip("ray")
    start = "ray.init(num_cpus=0, include_dashboard=False, object_store_memory=80 << 20)"
    program = f"from tests.consumer.test_faults import *; import ray; {order.format(ray=start)}; {fault}"
    output = isolated("sh", "-c", 'ulimit -c 0; "$@" 2>&1; echo "status $?"', "sh", sys.executable, "-c", program)
    assert f"status {128 + signal.SIGSEGV}" in output and "SIGSEGV received" in output and output.count(LINE) == lines
