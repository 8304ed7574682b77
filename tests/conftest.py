import contextlib
import functools
import gc
import signal
import subprocess

import pytest
import torch
from hypothesis import settings

from tests.rehearsal.knobs import REHEARSING, Knobs
from tests.support.helpers import COMMAND, Child
from tests.support.rig import Rig

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A script's background job starts with Ctrl-C ignored, and so would every process that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "driver" in item.fixturenames:
            item.add_marker(pytest.mark.cuda)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        assert not REHEARSING, "torch doesn't find the rehearsal's GPUs"
        pytest.skip("needs a GPU, or the rehearsal: see docs/gpu.md")


def pytest_collection_finish():
    gc.freeze()  # Closing a server collects garbage, and torch's own objects would make that slow.


@pytest.fixture(autouse=True)
def socket_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RINGBATCH_DIR", str(tmp_path / "sockets"))
    return tmp_path / "sockets"


@pytest.fixture(autouse=REHEARSING)
def no_rule_of_the_driver_is_broken():
    before = Knobs().broken_rules
    yield
    assert Knobs().broken_rules == before


@pytest.fixture
def driver():
    """The switches and counters of the rehearsal's driver."""
    if not REHEARSING:
        pytest.skip("needs the rehearsal: see docs/gpu.md")
    yield (knobs := Knobs())
    knobs.reset()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture(params=["embedded", "lane", "zmq"])
def make(request, device, cleanup):
    return functools.partial(Rig, cleanup, request.param, device)


@pytest.fixture(params=["lane", "zmq"])
def make_served(request, device, cleanup):
    return functools.partial(Rig, cleanup, request.param, device)


@pytest.fixture
def spawn(cleanup):
    def start(function, *arguments):
        child = Child(function, *arguments)
        cleanup.callback(child.kill)
        return child

    return start


@pytest.fixture
def launch(cleanup):
    """Starts a program, which is killed when the test ends."""

    def start(*arguments, **options):
        process = subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)
        cleanup.enter_context(process)
        cleanup.callback(process.kill)
        return process

    return start


@pytest.fixture
def serve(launch):
    """Starts `ringbatch serve`, and waits for it to be ready."""

    def start(*arguments):
        process = launch(*COMMAND, "serve", "--device", "cpu", *arguments)
        process.banner = []
        while "ready" not in (line := process.stdout.readline()):
            assert line, process.stderr.read()
            process.banner.append(line.strip())
        return process

    return start
