"""Usual frames take a short way through the lane, and at a high rate they wake the daemon seldom."""

import contextlib
import os
import time

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ringbatch as rb
from ringbatch.producer.lane_link import LaneLink
from tests.support import roles
from tests.support.helpers import PATIENCE, freeze, numbered, numbers, wait_until
from tests.support.rig import Rig

CALLS = "push", "push", "push", "push", "meta", "info", "strided", "loan", "extend", "flush", "other"


@settings(max_examples=25)
@given(st.sampled_from([5, 40_001]), st.lists(st.sampled_from(CALLS), min_size=1, max_size=60))
def test_any_mix_of_calls_keeps_each_frames_bytes_and_labels(width, calls):
    with contextlib.ExitStack() as cleanup:
        rig = Rig(cleanup, "lane", "cpu", f"int32[{width}]", capacity=64, overflow="block")
        consumer, producer, sent = rig.consumer(64, max_wait=0), rig.producer("a"), []
        for n, call in enumerate(calls):
            frame = numbered(n, n + 1, (width,))[0]
            if call == "other":
                rig.push(frame, source="b")
                continue
            if call == "info":
                producer.info = {"n": n}
            if call == "loan":
                with producer.loan(stamp=n) as slot:
                    slot[...] = frame
            elif call == "extend":
                producer.extend([frame], stamps=[n])
            else:
                frame = np.repeat(frame, 2)[::2] if call == "strided" else frame
                producer.push(frame, stamp=n, meta={"n": n} if call == "meta" else None)
            if call == "flush":
                producer.flush(PATIENCE)
            sent.append((n, len(sent), n, {"n": n} if call == "meta" else {}, producer.info))
        producer.flush(PATIENCE)
        batch = consumer.get(PATIENCE)
        rows = zip(numbers(batch.tensor), batch.seqs, batch.stamps, batch.meta, batch.info, strict=True)
        assert [row for row, source in zip(rows, batch.sources, strict=True) if source == "a"] == sent


def test_the_last_frames_of_a_fast_run_arrive_with_no_further_call_and_few_wakes(cleanup, serve, monkeypatch):
    wakes, wake = [], LaneLink.wake_daemon
    monkeypatch.setattr(LaneLink, "wake_daemon", lambda link: wakes.append(wake(link)))
    serve("--stream", "s:int64[]", "--capacity", "30000", "--overflow", "block")
    producer = cleanup.enter_context(rb.Producer("robot", "s"))
    for n in range(20_003):
        producer.push(np.array(n))
    wait_until(lambda: rb.status("robot")["streams"]["s"]["frames"] == 20_003)
    assert rb.peek("robot", "s", 20_003).tensor.tolist() == list(range(20_003)) and len(wakes) < 2000


@pytest.mark.parametrize("width", [5, 40_001])
def test_a_burst_that_a_dead_daemon_never_saw_goes_to_the_next(cleanup, spawn, width):
    config = {"streams": {"s": f"int32[{width}]"}, "overflow": "block", "device": "cpu"}
    (daemon := spawn(roles.serve, config)).hear()
    producer = cleanup.enter_context(rb.Producer("robot", "s"))
    producer.connect(PATIENCE)
    freeze(daemon.process.pid)
    for n, frame in enumerate(numbered(0, 9, (width,))):
        producer.push(frame, stamp=-n)
    daemon.kill()
    cleanup.enter_context(rb.Server(config))
    batch = cleanup.enter_context(rb.Consumer("robot", "s", 9)).get(PATIENCE)
    assert numbers(batch.tensor) == (-batch.stamps).tolist() == list(range(9))


def stay_idle(pipe, role):
    if role == "producer":
        producer = rb.Producer("robot", "s")
        for frame in numbered(0, 100):
            producer.push(frame)
        producer.flush()
        pipe.send("idle")
        pipe.recv()
    else:
        consumer = rb.Consumer("robot", "s", 100)
        consumer.get()
        pipe.send("idle")
        consumer.get()


def test_an_idle_daemon_producer_and_consumer_are_never_woken(serve, spawn):
    daemon = serve("--stream", "s:int32[3,5,7]", "--overflow", "block")
    children = [spawn(stay_idle, role) for role in ("producer", "consumer")]
    assert [child.hear() for child in children] == ["idle"] * 2
    pids, seen = [daemon.pid, *(child.process.pid for child in children)], []

    def quiet_for_half_a_second():
        threads = [int(thread) for pid in pids for thread in os.listdir(f"/proc/{pid}/task")]
        seen.append((time.monotonic(), [psutil.Process(thread).num_ctx_switches() for thread in threads]))
        return any(then < seen[-1][0] - 0.5 and counts == seen[-1][1] for then, counts in seen)

    wait_until(quiet_for_half_a_second)
