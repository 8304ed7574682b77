"""Real processes, and what happens when they are killed."""

import concurrent.futures
import gc
import os
import signal
import time
import warnings
from pathlib import Path

import psutil
import pytest

import ringbatch as rb
from tests.support import roles
from tests.support.helpers import PATIENCE, numbered, numbers, wait_until

SPEC = "int32[3,5,7]"


def test_block_gives_every_consumer_every_frame_in_each_producers_order(make_served, spawn):
    rig = make_served(SPEC, capacity=16, overflow="block", consumers=2)
    readers = [spawn(roles.read_all, rig.name, {"batch_size": size}) for size in (5, 8)]
    writers = [spawn(roles.produce, rig.address, f"p{n}", 300 * n, 300 * n + 300) for n in range(3)]
    for child in readers + writers:
        child.hear()
    for writer in writers:
        writer.pipe.send("go")
    first, second = (reader.hear() for reader in readers)
    assert first == second and sorted(first, key=lambda pair: pair[0]) == [(f"p{n // 300}", n) for n in range(900)]


def test_a_killed_consumer_frees_its_place_and_its_leases(make_served, spawn):
    rig = make_served(SPEC, capacity=8, overflow="block")
    survivor = rig.consumer(4, copy=True)
    for start in range(0, 60, 20):
        victim = spawn(roles.keep_batches, rig.name, 2, {"batch_size": 4, "start": "now"})
        victim.hear()
        rig.extend(numbered(start, start + 8))
        victim.hear()
        assert rig.status()["held"] == 8
        victim.kill()
        rig.producer().extend(numbered(start + 8, start + 12))
        got = numbers(survivor.get(PATIENCE).tensor) + numbers(survivor.get(PATIENCE).tensor)
        rig.producer().extend(numbered(start + 12, start + 20))
        got += [n for _ in range(3) for n in numbers(survivor.get(PATIENCE).tensor)]
        assert got == list(range(start, start + 20))
        wait_until(lambda: rig.status()["held"] == 0 and len(rig.status()["consumers"]) == 1)


def test_a_killed_producer_tears_nothing_and_is_forgotten(make_served, spawn):
    rig = make_served(SPEC, capacity=16, overflow="block")
    consumer, victim = rig.consumer(7), spawn(roles.produce, rig.address, "victim", 0, None)
    victim.hear()
    victim.pipe.send("go")
    got = [n for _ in range(20) for n in numbers(consumer.get(PATIENCE).tensor)]
    victim.kill()
    rig.end()
    got += [n for batch in consumer for n in numbers(batch.tensor)]
    assert got == list(range(len(got))) and [producer["source"] for producer in rig.status()["producers"]] == [""]


def test_a_producer_killed_in_a_loan_publishes_none_of_it(make_served, spawn):
    rig = make_served(SPEC)
    victim = spawn(roles.half_fill_a_loan, rig.address)
    victim.hear()
    victim.kill()
    wait_until(lambda: not rig.status()["producers"])
    rig.push(numbered(1, 2))
    assert rig.status()["frames"] == 2 and numbers(rig.consumer(2).get(PATIENCE).tensor) == [0, 1]


def test_a_frozen_consumer_holds_up_nobody_under_overwrite(make_served, spawn):
    rig = make_served(SPEC, capacity=8, hold=16)
    frozen, consumer = spawn(roles.read_all, rig.name, {"batch_size": 4}), rig.consumer(1)
    frozen.hear()
    os.kill(frozen.process.pid, signal.SIGSTOP)
    for n in range(100):
        rig.push(numbered(n, n + 1))
        assert numbers(consumer.get(PATIENCE).tensor) == [n]


def test_a_write_that_evades_the_guard_ends_the_writer_and_reaches_nobody(make_served, spawn):
    rig = make_served(SPEC)
    rig.extend(numbered(0, 4))
    batch, writer = rig.consumer(4).get(PATIENCE), spawn(roles.write_past_the_guard, rig.name)
    writer.hear()
    writer.process.join(PATIENCE)
    assert writer.process.exitcode not in (0, None) and numbers(batch.tensor) == [0, 1, 2, 3]


def test_a_forked_child_neither_frees_nor_keeps_its_parents_lease(spawn):
    def held():
        return rb.status("robot")["streams"]["s"]["held"]

    with rb.Server({"streams": {"s": SPEC}, "device": "cpu"}), rb.Producer("robot", "s") as producer:
        producer.extend(numbered(0, 4))
        parent = spawn(roles.fork_with_a_batch, "robot")
        assert parent.hear() == "refused" and held() == 4
        parent.process.kill()
        wait_until(lambda: held() == 0)
        parent.pipe.send("done")


@pytest.mark.parametrize("transport", ["lane", "zmq"])
def test_batches_outlive_a_killed_daemon_and_peers_find_the_next(device, spawn, transport, tmp_path, cleanup):
    config = {"streams": {"s": SPEC}, "device": device, "listen": "tcp://127.0.0.1:*"}
    daemon = spawn(roles.serve, config)
    config["listen"] = daemon.hear()
    producer = cleanup.enter_context(rb.Producer(config["listen"][0] if transport == "zmq" else "robot", "s"))
    consumer = cleanup.enter_context(rb.Consumer("robot", "s", start="now"))
    producer.push(numbered(0, 1))
    producer.flush(PATIENCE)
    kept = consumer.get(PATIENCE)
    daemon.kill()
    with pytest.raises(rb.Timeout):
        consumer.get(0.05)
    spawn(roles.serve, config).hear()
    producer.connect(PATIENCE)
    producer.push(numbered(1, 2))
    producer.flush(PATIENCE)
    batch = consumer.get(PATIENCE)
    assert (numbers(kept.tensor), kept.restarted) == ([0], False)
    assert (numbers(batch.tensor), batch.restarted) == ([1], True)


def test_an_idle_daemon_and_a_waiting_consumer_sleep(spawn):
    daemon = spawn(roles.serve, {"streams": {"s": SPEC}, "device": "cpu", "pull": "tcp://127.0.0.1:*"})
    daemon.hear()
    reader = spawn(roles.read_all, "robot", {"batch_size": 4, "max_wait": 0.001})
    reader.hear()

    def wakeups():
        threads = [
            psutil.Process(t.id) for child in (daemon, reader) for t in psutil.Process(child.process.pid).threads()
        ]
        return [(sum(thread.num_ctx_switches()), thread.status()) for thread in threads]

    def asleep_throughout():
        before = wakeups()
        time.sleep(0.3)
        return wakeups() == before and all(status == "sleeping" for _, status in before)

    wait_until(asleep_throughout)


def test_a_flood_on_one_stream_or_from_one_producer_starves_nobody(make_served, spawn):
    rig = make_served(SPEC, capacity=8, overflow="block")
    consumer, flood = rig.consumer(4), spawn(roles.produce, rig.address, "flood", 0, None)
    flood.hear()
    flood.pipe.send("go")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        slow = pool.submit(lambda: [rig.push(numbered(n, n + 1), source="slow") for n in range(20)])
        seen = 0
        while seen < 20:
            seen += consumer.get(PATIENCE).sources.count("slow")
        slow.result(PATIENCE)
    assert {p["source"]: p["frames"] for p in rig.status()["producers"]}["slow"] == 20


def test_peers_that_come_and_go_leave_nothing_in_the_daemon(spawn):
    daemon = spawn(roles.serve, {"streams": {"s": SPEC}, "device": "cpu"})
    daemon.hear()
    process = psutil.Process(daemon.process.pid)

    def footprint():
        return process.num_fds(), sum("memfd" in mapping.path for mapping in process.memory_maps(grouped=False))

    before = footprint()
    for n in range(50):
        with rb.Consumer("robot", "s", start="now") as consumer, rb.Producer("robot", "s") as producer:
            producer.push(numbered(n, n + 1))
            assert numbers(consumer.get(PATIENCE).tensor) == [n]
    wait_until(lambda: footprint() == before)


def pipes_left_by_a_server(pipe):
    def pipes():
        return {os.stat(entry).st_ino for entry in Path("/proc/self/fd").iterdir() if entry.is_fifo()}

    before = pipes()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with rb.Server({"streams": {"s": SPEC}, "device": "cpu"}) as server:
            consumer = rb.Consumer("robot", "s")
        consumer.close()
        del consumer, server
        gc.collect()
    pipe.send((pipes() - before, [str(warning.message) for warning in caught]))


def test_a_server_that_closes_before_its_consumers_leaves_nothing_to_the_collector(spawn):
    assert spawn(pipes_left_by_a_server).hear() == (set(), [])
