"""An observer on rings and on a daemon, on each device."""

import asyncio
import contextlib
import itertools
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import ringbatch as rb
from tests.support.helpers import PATIENCE, freeze, numbered, numbers, wait_until
from tests.test_interrupts import interrupt_at

MS = 1_000_000
NOW = rb.At([0])


class Robot:
    def __init__(self, cleanup, embedded, device, **streams):
        self._cleanup, self._producers = cleanup, {}
        streams = {name: {"spec": its} if isinstance(its, str) else its for name, its in streams.items()}
        if embedded:
            self.where = {name: cleanup.enter_context(rb.Ring(**its, device=device)) for name, its in streams.items()}
        else:
            self.where, self.config = "robot", {"streams": streams, "device": device}
            self.server = cleanup.enter_context(rb.Server(self.config))

    def send(self, stream, frames, milliseconds, source="s"):
        stamps = [MS * one for one in milliseconds]
        if self.where != "robot":
            return self.where[stream].extend(frames, stamps=stamps, source=source, timeout=PATIENCE)
        if (stream, source) not in self._producers:
            self._producers[stream, source] = self._cleanup.enter_context(rb.Producer("robot", stream, source=source))
        self._producers[stream, source].extend(frames, stamps=stamps, timeout=PATIENCE)
        self._producers[stream, source].flush(PATIENCE)

    def tick(self, stream, milliseconds, source="s"):
        """Each frame is its own stamp."""
        self.send(stream, np.array(milliseconds, np.float32), milliseconds, source)

    def end(self, stream):
        self._producers[stream, "s"].end() if self.where == "robot" else self.where[stream].close()

    def observer(self, inputs, max_age=None, **options):
        return self._cleanup.enter_context(rb.Observer(self.where, inputs, max_age=max_age, **options))


@pytest.fixture(params=["embedded", "daemon"])
def robot(request, cleanup, device):
    return lambda **streams: Robot(cleanup, request.param == "embedded", device, **streams)


def test_every_kind_of_input_comes_at_the_moment_of_the_slowest(robot, device):
    arm = {"spec": {"angles": "float32[2]", "mode": "int64[]", "touch": "float32[<=4]"}}
    rig = robot(cam="int32[3,5,7]", arm=arm, lidar="float32[<=9,3]", goal="float32[]", wrist="int32[3,5,7]")
    for number in range(6):
        rig.send("cam", numbered(number, number + 1), [50 * number], "top")
        rig.send("cam", numbered(100 + number, 101 + number), [50 * number + 7], "side")
    ticks = range(0, 300, 20)
    rig.send("arm", [{"angles": [t, -t], "mode": t, "touch": [1.0] * (t // 100 + 1)} for t in ticks], ticks)
    rig.send("lidar", [np.full((n, 3), n, np.float32) for n in range(5)], range(0, 500, 100))
    rig.tick("goal", [-9000, 100, 9000])
    seen = rig.observer(
        {
            "top": rb.At([-0.1, 0], stream="cam", source="top"),
            "side": rb.At(steps=[-1, 0], stream="cam", source="side"),
            "arm": rb.At([-0.055, 0], interpolate=True),
            "lidar": rb.At(steps=range(-1, 1)),
            "goal": rb.At(last=True),
            "wrist": rb.At([-0.1, 0], optional=True),
        }
    ).get(0)
    assert seen.stamp == 250 * MS and 0 < seen.age < PATIENCE and seen["top"].device.type == device
    assert (numbers(seen["top"]), numbers(seen["side"]), seen["goal"].tolist()) == ([3, 5], [103, 104], [100])
    assert seen["arm"]["angles"].tolist() == [[195, -195], [250, -250]] and seen["arm"]["mode"].tolist() == [200, 240]
    assert seen["arm"]["touch"].lengths.tolist() == [3, 3] and seen["lidar"].lengths.tolist() == [1, 2]
    assert seen.stamps["arm"].tolist() == [195 * MS, 250 * MS] and seen.stamps["side"].tolist() == [157 * MS, 207 * MS]
    assert seen["wrist"].shape == (2, 3, 5, 7) and not seen["wrist"].any() and not seen.present["wrist"].any()
    assert all(seen.present[key].all() for key in seen if key != "wrist")


def test_adjacent_rows_are_a_view_that_outlasts_the_ring_and_holds_up_nothing(robot):
    rig = robot(x={"spec": "int32[3,5,7]", "capacity": 4, "overflow": "block", "consumers": 0})
    observer = rig.observer({"x": rb.At(steps=[-1, 0])})
    rig.send("x", numbered(0, 3), range(3))
    kept = observer.get(0)["x"]
    with pytest.raises(rb.ReadOnlyError):
        kept += 1
    rig.send("x", numbered(3, 99), range(3, 99))
    assert (numbers(kept), numbers(observer.get(0)["x"])) == ([1, 2], [97, 98])


def test_each_get_has_a_later_moment_and_waits_for_it(robot):
    rig = robot(a="float32[]", b="float32[]")
    observer = rig.observer({"a": NOW, "b": NOW})
    rig.tick("a", range(0, 100, 10)), rig.tick("b", [0, 30])
    assert observer.get(0).stamp == 30 * MS
    with pytest.raises(rb.Timeout, match='input "b" has no newer stamp'):
        observer.get(0.01)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(observer.get, PATIENCE)
        rig.tick("b", [60])
        assert waiting.result()["a"].tolist() == [60]


def test_a_dead_sensor_is_named_and_an_optional_one_gives_zeros(robot, caplog):
    rig = robot(a="float32[]", b="float32[]")
    rig.tick("a", [10]), rig.tick("b", [10])
    young = {"a": rb.At([0], max_age=PATIENCE)}
    required, optional = (rig.observer(young | {"b": rb.At([0], optional=it)}, max_age=0.001) for it in (False, True))
    time.sleep(0.002)
    with pytest.raises(rb.Timeout, match='input "b" is too old'):
        required.get(0)
    assert (seen := optional.get(0))["b"].tolist() == [0] and seen.present["b"].tolist() == [False]
    with ThreadPoolExecutor(1) as pool:
        loop = pool.submit(list, required.every(0.01))
        wait_until(lambda: 'input "b" is too old' in caplog.text)
        required.close()
        assert loop.result(PATIENCE) == []


def test_no_window_mixes_the_laps_of_a_replay(robot):
    rig, lap = robot(a="float32[]", b="float32[]"), range(0, 500, 10)
    observer = rig.observer(dict.fromkeys("ab", rb.At([-0.02, 0])))
    rig.tick("a", lap), rig.tick("b", lap)
    assert observer.get(0).stamp == 490 * MS
    rig.send("a", np.full(5, -1, np.float32), lap[:5])
    for one in observer, rig.observer(dict.fromkeys("ab", NOW)):
        with pytest.raises(rb.Timeout):
            one.get(0)
    rig.send("b", np.full(2, -2, np.float32), lap[:2])
    with pytest.raises(rb.Timeout, match=r"no frame as early as -0.02 s"):
        observer.get(0)
    rig.send("b", np.full(2, -2, np.float32), lap[2:4])
    assert ((seen := observer.get(0)).stamp, seen["a"].tolist(), seen["b"].tolist()) == (30 * MS, [-1, -1], [-2, -2])


@pytest.mark.parametrize("at", [rb.At([-0.3, 0]), rb.At(steps=[-30, 0])], ids=["offsets", "steps"])
def test_a_window_that_the_ring_cannot_hold_names_a_capacity_that_can(cleanup, at):
    def observed(capacity):
        rig = Robot(cleanup, True, "cpu", x={"spec": "float32[]", "capacity": capacity})
        for tick in range(0, 1000, 10):
            rig.tick("x", [tick], "other"), rig.tick("x", [tick])
        return rig.observer({"x": rb.At(**vars(at) | {"source": "s"})}).get(0)

    with pytest.raises(rb.ConfigError, match="capacity from 16 to at least") as refusal:
        observed(16)
    assert 61 <= (needed := int(re.findall(r"\d+", str(refusal.value))[-1])) <= 70
    assert observed(needed)["x"].tolist() == [690, 990]


def test_a_ring_that_cannot_cover_a_late_sensor_is_an_error_only_if_that_lasts(robot):
    rig = robot(fast={"spec": "float32[]", "capacity": 8}, late="float32[]")
    observer = rig.observer({"fast": NOW, "late": NOW})
    rig.tick("fast", range(50)), rig.tick("late", [20])
    with pytest.raises(rb.Timeout, match=r'"late" is 0.029 s behind it. Raise its capacity from 8 to at least 3\d'):
        observer.get(0)
    rig.tick("late", [45])
    assert observer.get(0).stamp == 45 * MS
    with pytest.raises(rb.ConfigError, match="capacity"):
        for tick in range(100, 100_000, 20):
            rig.tick("fast", range(tick, tick + 20)), rig.tick("late", [tick])
            with contextlib.suppress(rb.Timeout):
                observer.get(0.05)


def test_two_live_sources_are_an_error(robot):
    rig = robot(x="float32[]")
    rig.tick("x", [0], "left"), rig.tick("x", [0], "right")
    with pytest.raises(rb.ConfigError, match=r'"left" and "right".*source='):
        rig.observer({"x": NOW}).get(0)
    with pytest.raises(rb.Timeout, match=r'source "top", only of.*right.*left'):
        rig.observer({"x": rb.At([0], source="top")}).get(0)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_loop_skips_the_ticks_that_it_missed_and_ends_with_its_stream(robot, is_async):
    rig, stop, times = robot(x="float32[]"), threading.Event(), []

    def sensor():
        for tick in itertools.takewhile(lambda _: not stop.wait(0.002), itertools.count()):
            rig.tick("x", [tick])
        rig.end("x")

    def step(seen):
        times.append((time.monotonic(), seen.stamp))
        time.sleep(0.17 * (len(times) == 2))
        if len(times) == 6:
            stop.set()

    async def loop(ticks):
        async for seen in ticks:
            step(seen)

    with ThreadPoolExecutor(1) as pool:
        sending, ticks = pool.submit(sensor), rig.observer({"x": NOW}).every(0.04, PATIENCE)
        asyncio.run(loop(ticks)) if is_async else list(map(step, ticks))
        sending.result()
    assert len(times) >= 6 and (np.diff(times, axis=0) > (0.015, 0)).all()


def test_a_flood_through_a_small_ring_tears_and_starves_nothing(robot):
    rig, stop = robot(x={"spec": "int32[3,5,7]", "capacity": 64}), threading.Event()

    def flood():
        for first in itertools.takewhile(lambda _: not stop.is_set(), itertools.count(0, 50)):
            rig.send("x", numbered(first, first + 50), range(first, first + 50))

    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as stack:
        stack.callback(stop.set), pool.submit(flood)
        for seen in itertools.islice(rig.observer({"x": rb.At([-0.007, -0.003, 0])}).every(0.001, PATIENCE), 50):
            assert numbers(seen["x"]) == [seen.stamp // MS + offset for offset in (-7, -3, 0)]


def test_it_goes_on_through_a_reload_and_through_restarts(cleanup, device):
    rig = Robot(cleanup, False, device, x="float32[]")
    observer = rig.observer({"x": rb.At(steps=[-1, 0])})

    def restarted_sensor(ticks):
        with rb.Producer("robot", "x") as producer:
            producer.extend(np.array(ticks, np.float32), stamps=ticks)
            producer.flush(PATIENCE)
        wait_until(lambda: not rb.status("robot")["streams"]["x"]["producers"])
        return observer.get(PATIENCE)["x"].tolist()

    assert [restarted_sensor(ticks) for ticks in ([5, 6], [7, 8], [1, 2])] == [[5, 6], [7, 8], [1, 2]]
    rig.tick("x", [10])
    rig.server.reload(rig.config | {"capacity": 9})
    rig.tick("x", [11])
    assert observer.get(PATIENCE)["x"].tolist() == [10, 11]
    rig._producers["x", "s"].close()  # Else it would join the next daemon too.
    rig.server.close()
    with pytest.raises(rb.Timeout, match="ringbatch serve"):
        observer.get(0)
    cleanup.enter_context(rb.Server(rig.config))
    assert restarted_sensor([20, 21]) == [20, 21]


def test_a_daemon_that_was_frozen_gives_the_present(serve, cleanup):
    daemon, producer = serve("--stream", "x:float32[]"), cleanup.enter_context(rb.Producer("robot", "x"))
    observer = cleanup.enter_context(rb.Observer("robot", {"x": NOW}, max_age=None))
    producer.push(1.0), producer.flush(PATIENCE)
    freeze(daemon.pid)
    with pytest.raises(rb.Timeout):
        observer.get(0)
    daemon.send_signal(signal.SIGCONT)
    producer.push(2.0), producer.flush(PATIENCE)
    assert observer.get(PATIENCE)["x"].tolist() == [2]


@pytest.mark.parametrize("embedded", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_next_observation_is_right_after_ctrl_c_at_any_line(cleanup, embedded):
    rig = Robot(cleanup, embedded, "cpu", x="float32[]")
    observer = rig.observer({"x": rb.At(steps=[-1, 0])})
    for line in itertools.count():
        rig.tick("x", [3 * line, 3 * line + 1])
        with interrupt_at(line) as caught:
            observer.get(PATIENCE)
        rig.tick("x", [3 * line + 2])
        assert observer.get(PATIENCE)["x"].tolist() == [3 * line + 1, 3 * line + 2], caught
        if not caught:
            break
    assert line > 100


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: {"x": rb.At()}, "one of offsets, steps and last"),
        (lambda: {"x": rb.At(steps=[0.5])}, "whole numbers"),
        (lambda: {"x": rb.At([float("nan")])}, "seconds"),
        (lambda: {"x": rb.At(steps=range(-(10**12), 0))}, "1 to 4096"),
        (lambda: {"x": rb.At([0.1])}, "the future"),
        (lambda: {"x": rb.At(last=True)}, "neither optional nor last"),
        (lambda: {"x": rb.At([0], interpolate=True)}, "needs floats"),
        (lambda: {"y": NOW}, '"y"'),
        (lambda: {"x": [0]}, "rb.At"),
    ],
)
def test_inputs_that_cannot_work_are_refused(robot, make, cause):
    (rig := robot(x="int64[]")).send("x", torch.tensor([1]), [0])
    with pytest.raises(rb.ConfigError, match=cause):
        rig.observer(make()).get(PATIENCE)


def test_nothing_is_blended_with_infinity(robot):
    rig = robot(scan="float32[3]")
    rig.send("scan", np.float32([[np.inf, np.inf, 0], [np.inf, 2, 4]]), [0, 100])
    seen = rig.observer({"scan": rb.At([-0.075, -0.025], interpolate=True)}).get(PATIENCE)
    assert seen["scan"].tolist() == [[np.inf, np.inf, 1], [np.inf, 2, 3]]


def test_sensors_on_two_clocks_are_told_so(robot):
    rig = robot(a="float32[]", b={"spec": "float32[]", "capacity": 4})
    rig.tick("a", [0, 10])
    rig.tick("b", range(10**9, 10**9 + 80, 10))
    with pytest.raises(rb.Timeout, match="one clock"):
        rig.observer({"a": NOW, "b": NOW}).get(0.05)
