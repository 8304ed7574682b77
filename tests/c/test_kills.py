"""producers/raw_pipe.c under the address sanitizer, while it or its daemon is killed or frozen."""

import array
import fcntl
import os
import signal
import subprocess
import termios

import pytest

import ringbatch as rb
from tests.c.programs import numbers_of, pattern
from tests.support import roles
from tests.support.helpers import PATIENCE, freeze, wait_until

pytestmark = pytest.mark.slow
SIZE = 1_100_001
CONFIG = {"streams": {"s": f"uint8[{SIZE}]"}, "device": "cpu", "overflow": "block", "capacity": 8, "hold": 8}


class Camera:
    def __init__(self, process):
        self.process, self._input = process, process.stdin.buffer

    def expose(self, *numbers, part=slice(None)):
        """Returns once the program has read the bytes."""
        for number in numbers:
            self._input.write(pattern(number, SIZE)[part].tobytes())
        self._input.flush()
        unread = array.array("i", [0])
        wait_until(lambda: not fcntl.ioctl(self._input, termios.FIONREAD, unread) and not unread[0])

    def finish(self):
        errors = self.process.communicate(timeout=PATIENCE)[1]
        return self.process.returncode, errors


@pytest.fixture
def camera(build, launch):
    program = build("producers/raw_pipe.c", "sanitizers")
    return lambda source, size=SIZE: Camera(launch(*program, "robot", "s", str(size), source, stdin=subprocess.PIPE))


@pytest.fixture
def daemon(spawn):
    def start():
        (child := spawn(roles.serve, CONFIG)).hear()
        return child

    return start


def read(consumer, count):
    return [number for _ in range(count) for number in numbers_of(consumer.get(PATIENCE).tensor)]


def producers():
    return rb.status("robot")["streams"]["s"]["producers"]


def test_a_killed_daemon_loses_no_unconfirmed_frame_even_if_no_more_come(camera, daemon):
    front, serving = camera("front"), daemon()
    for start in range(0, 15, 5):
        wait_until(producers), freeze(serving.process.pid)
        front.expose(*range(start, start + 5))
        serving.kill()
        serving = daemon()
        with rb.Consumer("robot", "s") as consumer:
            assert read(consumer, 5) == list(range(start, start + 5))
    assert front.finish() == (0, "")


def test_a_daemon_killed_in_mid_frame_costs_nothing(camera, daemon):
    front, serving = camera("front"), daemon()
    front.expose(9, part=slice(500_000))
    serving.kill(), daemon()
    front.expose(9, part=slice(500_000, None)), front.expose(10)
    assert front.finish() == (0, "")
    assert [numbers_of(batch.tensor) for batch in rb.Consumer("robot", "s", 4)] == [[9, 10]]


def test_a_producer_killed_in_mid_frame_publishes_none_of_it(camera, daemon):
    daemon()
    victim = camera("victim")
    victim.expose(0), victim.expose(99, part=slice(500_000))
    victim.process.kill()
    wait_until(lambda: not producers())
    (heir := camera("heir")).expose(1, 2, 3)
    batch = rb.Consumer("robot", "s", 4).get(PATIENCE)
    assert batch.is_view and numbers_of(batch.tensor) == [0, 1, 2, 3] and heir.finish() == (0, "")


def test_others_go_round_a_frozen_producer_and_its_frame_still_arrives(camera, daemon):
    daemon()
    consumer, slow = rb.Consumer("robot", "s"), camera("slow")
    slow.expose(200, part=slice(500_000))
    freeze(slow.process.pid)
    fast = camera("fast")
    for number in range(50):
        fast.expose(number)
        assert read(consumer, 1) == [number]
    os.kill(slow.process.pid, signal.SIGCONT)
    slow.expose(200, part=slice(500_000, None)), slow.expose(201)
    assert read(consumer, 2) == [200, 201] and slow.finish() == fast.finish() == (0, "")


def test_a_second_producer_tears_no_frame_and_each_keeps_its_order(camera, daemon):
    daemon()
    consumer, first = rb.Consumer("robot", "s", 4), camera("first")
    first.expose(0, 1, 2, 3)
    found = read(consumer, 1)
    second = camera("second")
    for number in range(4, 40, 2):
        first.expose(number, part=slice(1000)), second.expose(100 + number, 101 + number)
        first.expose(number, part=slice(1000, None)), first.expose(number + 1)
        found += read(consumer, 1)
    assert [n for n in found if n < 100] == list(range(40)) and [n for n in found if n >= 100] == list(range(104, 140))
    assert first.finish() == second.finish() == (0, "") and not list(consumer)


def test_input_that_does_not_fit_is_named(camera, daemon):
    daemon()
    (short := camera("short")).expose(0, part=slice(10))
    assert short.finish() == (1, "the input ended 10 bytes into a frame, which was left out.\n")
    result, errors = camera("wrong", 5).finish()
    assert result == 1 and f'takes uint8[{SIZE}], but source "wrong" sent 5 bytes' in errors
