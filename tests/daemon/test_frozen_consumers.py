import os
import signal

import psutil

import ringbatch as rb
from tests.support import roles
from tests.support.helpers import PATIENCE, freeze, numbered, numbers, run, wait_until

SPEC = "int32[3,5,7]"


def test_status_names_the_consumer_that_a_full_ring_waits_for(make_served, spawn):
    rig = make_served(SPEC, capacity=4, overflow="block")
    frozen, healthy = spawn(roles.read_all, rig.name, {"batch_size": 1}), rig.consumer(4)
    frozen.hear()
    freeze(frozen.process.pid)
    rig.extend(numbered(0, 4))
    healthy.get(PATIENCE)
    rig.producer().extend(numbered(4, 8))
    wait_until(lambda: [row["pid"] for row in rig.status()["consumers"] if row["blocking"]] == [frozen.process.pid])
    assert f"pid {frozen.process.pid}, whose last batch was" in run("status", rig.name).stdout
    os.kill(frozen.process.pid, signal.SIGCONT)
    rig.end()
    assert [n for _, n in frozen.hear()] == list(range(8))


def test_a_timed_out_consumer_keeps_its_batch_counts_what_it_missed_and_is_waited_for_again(make):
    rig = make(SPEC, capacity=4, hold=8, overflow="block", consumer_timeout=0.5)
    consumer = rig.consumer(2)
    rig.extend(numbered(0, 2))
    kept = consumer.get(PATIENCE)
    rig.extend(numbered(2, 20))
    batch = consumer.get(PATIENCE)
    first = numbers(batch.tensor)[0]
    assert numbers(kept.tensor) == [0, 1] and first >= 16 and batch.missed == first - 2
    if not rig.embedded:
        assert rig.status()["consumers"][0]["timeouts"] == 1 and "went on without it" in rig.status()["last_refusal"]
    rig.extend(numbered(20, first + 6))
    assert [numbers(consumer.get(PATIENCE).tensor) for _ in range(2)] == [
        [first + 2, first + 3],
        [first + 4, first + 5],
    ]


def test_a_frozen_workers_batch_goes_to_another(make_served):
    rig = make_served(SPEC, overflow="block", consumer_timeout=0.1)
    frozen, other = rig.consumer(2, group="g"), rig.consumer(2, group="g")
    rig.extend(numbered(0, 2))
    frozen.get(PATIENCE)
    batch = other.get(PATIENCE)
    assert numbers(batch.tensor) == [0, 1] and batch.redelivered


def test_a_peek_is_no_consumer(make_served):
    rig = make_served(SPEC, capacity=4, overflow="block")
    rig.extend(numbered(0, 4))
    rig.producer().extend(numbered(4, 6))
    assert numbers(rb.peek(rig.name, "s", 3).tensor) == [1, 2, 3]
    assert numbers(rig.consumer(4).get(PATIENCE).tensor) == [0, 1, 2, 3]


def test_any_number_of_frozen_consumers_leave_an_overwrite_stream_going(make_served, spawn):
    rig, frozen = make_served("int32[4096]", capacity=16, hold=0), []
    for count in range(1, 10):
        frozen.append(child := spawn(read_one, rig.name))
        wait_until(lambda count=count: len(rig.status()["consumers"]) == count)
        child.hear()
        wait_until(lambda child=child: psutil.Process(child.process.pid).status() == "sleeping")
        freeze(child.process.pid)
        rig.extend(numbered(16 * count, 16 * count + 16, (4096,)))
    rig.extend(numbered(160, 192, (4096,)))
    assert rig.status()["gaps"] == 0
    for child in frozen:
        os.kill(child.process.pid, signal.SIGCONT)
        found = child.hear()
        assert found == list(range(found[0], found[0] + 16))


def read_one(pipe, name):
    consumer = rb.Consumer(name, "s", 16, start="now", copy=True)
    consumer.connect()
    pipe.send("attached")
    pipe.send(numbers(consumer.get().tensor))
