"""A stream's only producer writes into the ring itself."""

import mmap
import os
import re
import socket
import tempfile
from pathlib import Path

import msgpack
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ringbatch as rb
from ringbatch.frames import copying
from ringbatch.producer.burst import Burst
from ringbatch.producer.lane_link import LaneLink
from ringbatch.protocol.lane import IN_RING, ON_GPU
from ringbatch.runtime import compiled
from tests.support import roles
from tests.support.helpers import PATIENCE, freeze, numbered, numbers, wait_until
from tests.support.raw_peers import PRODUCE, connected
from tests.support.rig import Rig

SHAPE = (40_001,)
SPEC = "int32[40001]"


def frames(start, stop):
    return numbered(start, stop, SHAPE)


@pytest.fixture
def areas(monkeypatch):
    """Where each note said that its frames were."""
    flags, announce = [], LaneLink._announce
    monkeypatch.setattr(LaneLink, "_announce", lambda *call: flags.append(call[2]) or announce(*call))
    push = Burst.push
    monkeypatch.setattr(Burst, "push", lambda *call: push(*call) and not flags.append(call[0]._flag))
    return flags


@pytest.mark.parametrize(("direct", "area"), [(True, IN_RING), (False, 0)])
@pytest.mark.parametrize("overflow", ["block", "overwrite"])
def test_every_frame_of_many_laps_is_in_place_and_every_batch_a_view(cleanup, areas, direct, area, overflow):
    rig = Rig(cleanup, "lane", "cpu", SPEC, capacity=8, overflow=overflow, direct=direct)
    consumer = rig.consumer(3)
    for start in range(0, 150, 3):
        rig.extend(frames(start, start + 2))
        with rig.producer().loan() as slot:
            slot[...] = frames(start + 2, start + 3)[0]
        batch = consumer.get(PATIENCE)
        assert batch.is_view and numbers(batch.tensor) == [start, start + 1, start + 2]
    assert set(areas) == {area}


def test_a_second_producer_splits_no_batch_and_the_first_is_direct_again_when_alone(cleanup, areas, monkeypatch):
    monkeypatch.setattr("ringbatch.ingest.queue._ALONE", 0.05)
    rig = Rig(cleanup, "lane", "cpu", SPEC, capacity=8)
    consumer = rig.consumer(4)
    for start in range(0, 80, 4):
        for n, source in enumerate("aaba", start):
            rig.push(frames(n, n + 1), source=source)
        batch = consumer.get(PATIENCE)
        assert batch.is_view and numbers(batch.tensor) == list(range(start, start + 4))
    assert areas[0] == IN_RING and 0 in areas
    wait_until(lambda: rig.push(frames(0, 1), source="a") or areas[-1] == IN_RING)


def test_others_go_round_a_producer_that_is_stuck_in_a_loan_and_its_frame_still_arrives(cleanup):
    rig = Rig(cleanup, "lane", "cpu", SPEC, capacity=4, hold=8)
    consumer = rig.consumer(1)
    with rig.producer("slow").loan() as slot:
        slot[:100] = frames(999, 1000)[0, :100]
        for n in range(60):
            rig.push(frames(n, n + 1), source="fast")
            assert numbers(consumer.get(PATIENCE).tensor) == [n]
        slot[100:] = frames(999, 1000)[0, 100:]
    assert numbers(consumer.get(PATIENCE).tensor) == [999]


def test_a_producer_that_the_daemon_drops_in_mid_frame_tears_no_other_frame(cleanup):
    rig = Rig(cleanup, "lane", "cpu", SPEC, capacity=4, hold=8)
    service, consumer = rig.server._service, rig.consumer(1)
    with rig.producer("dropped").loan() as slot:
        (feed,) = service.contents.streams["s"].queue.producers.values()
        service.loop.call(feed.hang_up).result()
        for n in range(30):
            rig.push(frames(n, n + 1), source="other")
            slot[...] = -1
            assert numbers(consumer.get(PATIENCE).tensor) == [n]
    wait_until(lambda: not any(ticket.frames == 0 for ticket in list(service.contents.streams["s"].ledger.tickets)))


@pytest.mark.parametrize("settings", [{}, {"direct": False}], ids=["ring", "lane"])
def test_a_slice_kept_from_a_loan_changes_no_frame(make_served, settings):
    rig = make_served(SPEC, capacity=8, **settings)
    kept = []
    for n in range(30):
        with rig.producer().loan() as slot:
            slot[...] = frames(n, n + 1)[0]
            for old in kept:
                old[...] = -1
            kept += [slot[1:], torch.from_numpy(slot)]
        assert slot[5] == frames(n, n + 1)[0, 5]
        kept[-1][...] = kept[-2][...] = -1
    rig.producer().flush(PATIENCE)
    assert numbers(rig.consumer(8).get(PATIENCE).tensor) == list(range(22, 30))


def test_a_producer_killed_in_mid_frame_publishes_none_of_it_and_frees_its_slots(cleanup, spawn, areas):
    rig = Rig(cleanup, "lane", "cpu", SPEC, capacity=4)
    victim = spawn(roles.half_fill_a_loan, rig.name, SHAPE)
    victim.hear()
    victim.kill()
    wait_until(lambda: not rig.status()["producers"])
    rig.extend(frames(1, 4))
    batch = rig.consumer(4).get(PATIENCE)
    assert batch.is_view and numbers(batch.tensor) == [0, 1, 2, 3] and set(areas) == {IN_RING}


def test_frames_in_a_dead_daemons_ring_are_sent_to_the_next(spawn):
    config = {"streams": {"s": SPEC}, "device": "cpu", "overflow": "block", "capacity": 8}
    (daemon := spawn(roles.serve, config)).hear()
    with rb.Producer("robot", "s") as producer:
        producer.connect(PATIENCE)
        freeze(daemon.process.pid)
        producer.extend(frames(0, 6))
        daemon.kill()
        spawn(roles.serve, config).hear()
        batch = rb.Consumer("robot", "s", 6).get(PATIENCE)
    assert numbers(batch.tensor) == list(range(6)) and batch.redelivered


@pytest.mark.filterwarnings("ignore:consumers keep more than hold")
@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from([0, 1, 3000, 9000, 9000, "keep", "drop", "other"]), min_size=20, max_size=60))
def test_ragged_frames_stay_right_around_kept_batches_and_other_producers(monkeypatch, script):
    monkeypatch.setattr("ringbatch.ingest.queue._ALONE", 0.0)
    config = {"streams": {"s": "a=int32[<=9000];b=int8[3]"}, "device": "cpu", "capacity": 3, "hold": 3}
    with rb.Server(config), rb.Consumer("robot", "s") as consumer:
        one, other, kept, last = rb.Producer("robot", "s"), rb.Producer("robot", "s"), [], None
        for n, step in enumerate(script):
            if step in ("keep", "drop"):
                kept = [*kept, last] if step == "keep" and last else kept[1:]
                continue
            length = 5 if step == "other" else step
            (other if step == "other" else one).push({"a": np.full(length, n, np.int32), "b": [n] * 3})
            last = consumer.get(PATIENCE), n, length
            for batch, number, size in (*kept, last):
                assert batch["a"].values.tolist() == [number] * size and batch["b"].tolist() == [[number] * 3]
        one.close(), other.close()


def try_to_write(pipe, folder):
    os.environ["RINGBATCH_DIR"] = folder
    os.setgroups([54321])
    os.setgid(60001)
    os.setuid(60001)
    writable = []
    for hello in (PRODUCE, {"protocol": 3, "op": "consume", "stream": "s", "options": {}}):
        with connected("robot") as peer:
            peer.sendall(msgpack.packb(hello))
            for fd in socket.recv_fds(peer, 1 << 16, 200)[1]:
                for opening in (lambda fd: fd, lambda fd: os.open(f"/proc/self/fd/{fd}", os.O_RDWR)):
                    try:
                        writable.append(len(mmap.mmap(opening(fd), 0)))
                    except (OSError, ValueError):
                        continue
    pipe.send(writable)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")
def test_another_user_gets_a_lane_but_no_way_to_write_to_the_ring(spawn, monkeypatch, cleanup):
    parent = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
    parent.chmod(0o755)
    monkeypatch.setenv("RINGBATCH_DIR", str(parent / "sockets"))
    with rb.Server({"streams": {"s": SPEC}, "device": "cpu", "unix_group": 54321}):
        sizes = spawn(try_to_write, str(parent / "sockets")).hear()
        assert sizes and max(sizes) < rb.status("robot")["streams"]["s"]["memory_bytes"] / 2


@pytest.mark.cuda
def test_a_tensor_on_the_rings_gpu_never_visits_the_host(cleanup, areas):
    rig = Rig(cleanup, "lane", "cuda", {"x": SPEC, "n": "int64[]"}, capacity=8, overflow="block")
    consumer = rig.consumer(3)
    for start in range(0, 30, 3):
        rig.extend({"x": frames(start, start + 2).cuda(), "n": np.arange(2)})
        rig.push({"x": frames(start + 2, start + 3)[0], "n": 2})
        batch = consumer.get(PATIENCE)
        assert numbers(batch["x"]) == [start, start + 1, start + 2] and batch["n"].tolist() == [0, 1, 2]
    assert areas == [ON_GPU, 0] * 10


@pytest.mark.parametrize("source", [np.arange(70_001), np.arange(140_002)[::2], np.arange(70_001).astype(">i8")])
def test_the_streaming_copy_takes_any_source_and_any_alignment(source):
    memory = np.zeros(70_003, np.int64)
    copying.copy_for(1 << 30, False)(memory[1:-1], source)
    assert memory.tolist() == [0, *source.tolist(), 0]


@pytest.mark.skipif(compiled.MISSING, reason="no compiler was found")
def test_an_embedded_ring_copies_on_threads_where_the_processor_streams_slowly():
    is_skylake = re.search(r"cpu family\s*: 6\nmodel\s*: 85\n", Path("/proc/cpuinfo").read_text())
    assert copying.copy_for(1 << 30, True) is (copying.copy_in_parallel if is_skylake else copying.copy_past_cache)
