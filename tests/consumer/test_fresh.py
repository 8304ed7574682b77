"""A read that asks for the newest frame gets the newest, whatever came before it."""

import contextlib
import os
import signal
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ringbatch as rb
from ringbatch.consumer import consumer as consumer_module
from ringbatch.consumer import local
from ringbatch.embedded import ring as embedded
from ringbatch.runtime import deadline
from tests.ring.test_accounting import Clock
from tests.support import roles
from tests.support.helpers import PATIENCE, freeze, wait_until

MS = 1_000_000
CONFIG = {"streams": {"s": "int64[]"}, "device": "cpu"}
NEWEST = [{"latest": True}, {"one_per_source": True, "max_wait": 0}, {"sources": ["a"]}]


@contextlib.contextmanager
def made_up_time():
    with pytest.MonkeyPatch.context() as patch:
        clock = Clock()
        for module in (local, embedded, deadline, consumer_module):
            patch.setattr(module, "time", clock)
        yield clock


@settings(max_examples=300)
@given(
    rule=st.sampled_from([*NEWEST, {}, {"step": 1}, {"sources": ["a"], "tolerance": 0}]),
    max_age=st.sampled_from([None, 0.5]),
    overflow=st.sampled_from(["overwrite", "block"]),
    script=st.lists(st.sampled_from(["push", "push", "get", "get", "pause", "restart"]), min_size=4, max_size=40),
)
def test_no_batch_is_stale_after_any_timeout_pause_or_restart(rule, max_age, overflow, script):
    with made_up_time() as clock, rb.Ring("int64[]", 64, device="cpu", overflow=overflow) as ring:
        consumer, arrivals, last = ring.consumer(max_age=max_age, **rule), [], -1
        for action in script:
            if action == "push":
                ring.push(len(arrivals), source="a", stamp=len(arrivals))
                arrivals.append(clock.now)
            elif action == "pause":
                clock.now += 0.7
            elif action == "restart":
                consumer.close()
                consumer, last = ring.consumer(max_age=max_age, **rule), -1
            else:
                fresh = [n for n, at in enumerate(arrivals) if n > last and clock.now - at < (max_age or 1e9)]
                try:
                    batch = consumer.get(0)
                except rb.Timeout:
                    assert not fresh or clock.now - arrivals[-1] > 1
                    continue
                expected = fresh[-1] if rule in NEWEST else fresh[0]
                assert (int(batch.tensor[0]), batch.missed) == (expected, expected - last - 1)
                last = expected


@pytest.mark.parametrize("rule", NEWEST, ids=str)
def test_the_answer_to_a_request_that_timed_out_is_not_given_later(spawn, rule):
    (daemon := spawn(roles.serve, CONFIG)).hear()
    with rb.Producer("robot", "s", source="a") as producer, rb.Consumer("robot", "s", **rule) as consumer:
        producer.push(0)
        consumer.get(PATIENCE)
        producer.push(1)
        producer.flush(PATIENCE)
        freeze(daemon.process.pid)
        with pytest.raises(rb.Timeout):
            consumer.get(0.01)
        os.kill(daemon.process.pid, signal.SIGCONT)
        wait_until(lambda: rb.status("robot")["streams"]["s"]["consumers"][0]["lag"] == 0)
        answered = time.monotonic()
        wait_until(lambda: time.monotonic() - answered > 0.05)
        producer.extend([2, 3, 4])
        producer.flush(PATIENCE)
        batch = consumer.get(PATIENCE)
        assert (batch.tensor.tolist(), batch.missed) == ([4], 3)


@pytest.mark.parametrize(("period", "silence", "is_given"), [(0.1, 0.9, 1), (0.1, 1.1, 0), (2, 5.9, 1), (2, 6.1, 0)])
@pytest.mark.parametrize("rule", [{"one_per_source": True}, {"sources": ["front", "rear"]}], ids=str)
def test_a_dead_cameras_frame_is_passed_over_and_a_slow_ones_is_not(rule, period, silence, is_given):
    with made_up_time() as clock, rb.Ring("int64[]", 16, device="cpu") as ring:
        for number in range(3):
            clock.now += period
            ring.push(number, source="rear", stamp=0)
        clock.now += silence
        ring.push(7, source="front", stamp=0)
        consumer = ring.consumer(2, max_wait=0, **rule)
        batch = consumer.get(0)
        rows = {source for source, present in zip(batch.sources, batch.present, strict=True) if present}
        assert rows == ({"front", "rear"} if is_given else {"front"}) and batch.missed == 3 - is_given


@pytest.mark.parametrize("max_age", [None, 0.3])
@pytest.mark.parametrize("has_company", [False, True])
def test_a_frame_never_goes_stale_by_waiting_for_another_source(max_age, has_company):
    with made_up_time() as clock, rb.Ring("int64[]", 16, device="cpu") as ring:
        consumer, given = ring.consumer(8, one_per_source=True, max_age=max_age), []
        for source in "silent", "fast":
            ring.push(0, source=source, stamp=0)
        assert consumer.get(0).sources == ["silent", "fast"]
        for source in ["slow"] * has_company + ["fast"]:
            with pytest.raises(rb.Timeout):
                consumer.get(0)
            ring.push(1, source=source, stamp=0)
        for _ in range(20):
            with contextlib.suppress(rb.Timeout):
                given += consumer.get(0).sources
            clock.now += 0.11
        assert given == ["slow"] * has_company + ["fast"]


def test_info_belongs_to_the_producer_that_gave_it(make_served):
    rig = make_served("int64[]")
    consumer = rig.consumer()
    with rb.Producer(rig.address, "s", source="front", info={"K": 1}) as producer:
        producer.push(0)
        assert consumer.get(PATIENCE).info == [{"K": 1}]
    with rb.Producer(rig.address, "s", source="front") as producer:
        for info in None, {"K": 2}, None, {"K": 3}, {}:
            producer.info = info
            producer.push(1)
            assert consumer.get(PATIENCE).info == [info or {}]


def rings(cleanup, *names, **settings):
    return [cleanup.enter_context(rb.Ring("int64[]", device="cpu", **settings)) for _ in names]


def test_sync_gives_the_newest_match_after_a_timeout(cleanup):
    a, b = rings(cleanup, "a", "b", capacity=256)
    sync = rb.Sync({"a": a.consumer(latest=True), "b": b.consumer()}, on="a", tolerance=0.02)
    a.push(0, stamp=0)
    with pytest.raises(rb.Timeout):
        sync.get(0)
    for ring, first in (a, 1), (b, 0):
        ring.extend(list(range(first, 150)), stamps=[33 * MS * k for k in range(first, 150)])
    assert [batch.tensor.item() for batch in sync.get(PATIENCE).values()] == [149, 149]


def test_sync_matches_latest_consumers_whose_frames_come_late_by_different_amounts(cleanup):
    early, late = rings(cleanup, "early", "late", capacity=32)
    sync = rb.Sync({"early": early.consumer(latest=True), "late": late.consumer(latest=True)}, "late", 0.001)
    for k in range(4, 20):
        early.push(k, stamp=k * 33 * MS)
        if k >= 8:
            late.push(k - 4, stamp=(k - 4) * 33 * MS)
            assert [batch.tensor.item() for batch in sync.get(0).values()] == [k - 4, k - 4]


def test_sync_warns_of_stamps_that_are_ahead_of_their_arrival(cleanup):
    cam, joints = rings(cleanup, "cam", "joints")
    sync = rb.Sync({"cam": cam.consumer(), "joints": joints.consumer()}, "cam", 0.02, between=["joints"])
    with pytest.warns(RuntimeWarning, match='"joints" are 3.* s ahead of their own arrival'):
        for k in range(5):
            joints.push(k, stamp=time.time_ns() + 30_000 * MS)
            cam.push(k)
            sync.get(PATIENCE)


def test_a_block_camera_goes_on_between_triggers_and_a_late_trigger_finds_its_image(cleanup):
    trigger, camera = rings(cleanup, "trigger", "camera", capacity=8, overflow="block")
    sync = rb.Sync({"trigger": trigger.consumer(), "camera": camera.consumer()}, "trigger", 0.0001)
    for k in range(100):
        camera.push(k, stamp=k * MS, timeout=0)
        with pytest.raises(rb.Timeout):
            sync.get(0)
    trigger.push(0, stamp=80 * MS)
    assert sync.get(PATIENCE)["camera"].tensor.item() == 80
    assert sync.unmatched == {"trigger": 0, "camera": 80}


def test_sync_reads_a_backlog_in_steps_that_keep_its_timeout(cleanup):
    cam, imu = rings(cleanup, "cam", "imu", capacity=4096)
    imu.extend(list(range(3000)), stamps=[k * MS for k in range(3000)])
    cam.push(0, stamp=2990 * MS)
    sync = rb.Sync({"cam": cam.consumer(), "imu": imu.consumer()}, "cam", 0.01)
    with pytest.raises(rb.Timeout, match='backlog of "imu"'):
        sync.get(0)
    assert sync.get(PATIENCE)["imu"].tensor.item() == 2990


def test_a_batch_that_goes_stale_while_sync_waits_for_its_partner_is_not_given(cleanup):
    a, b = rings(cleanup, "a", "b")
    sync = rb.Sync({"a": a.consumer(max_age=0.05), "b": b.consumer()}, on="a", tolerance=0.02)
    a.push(0, stamp=0)
    with pytest.raises(rb.Timeout):
        sync.get(0.06)
    b.push(0, stamp=0)
    with pytest.raises(rb.Timeout):
        sync.get(0)
