import functools
import subprocess

import pytest

from tests.c.programs import Scripted, compiled
from tests.support.helpers import ROOT


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    return functools.cache(lambda path, toolchain: compiled(ROOT / path, toolchain, tmp_path_factory.mktemp("c")))


@pytest.fixture
def toolchain():
    return "sanitizers"


@pytest.fixture
def driver_of(build, toolchain, launch):
    """Starts scripted.c. Those that are still running at the end are closed, so that the leak check runs."""
    started = []

    def start(daemon="robot", stream="s", *source, **options):
        command = [*build("tests/c/scripted.c", toolchain), daemon, stream, *source]
        started.append(Scripted(launch(*command, stdin=subprocess.PIPE, errors="surrogateescape", **options)))
        return started[-1]

    yield start
    for program in started:
        if program.process.poll() is None:
            program.close(0)
