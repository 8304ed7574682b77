"""Links that break, and daemons that freeze or die, under each overflow policy."""

import concurrent.futures
import os
import signal

import pytest

import ringbatch as rb
from tests.support import roles
from tests.support.helpers import PATIENCE, free_port, freeze, numbered, numbers, wait_until
from tests.support.relay import Relay

SPEC = "int32[3,5,7]"


def stream():
    return rb.status("robot")["streams"]["s"]


@pytest.fixture
def relayed(cleanup):
    def start(**settings):
        server = cleanup.enter_context(rb.Server({"streams": {"s": SPEC}, "device": "cpu", "listen": "*", **settings}))
        relay = cleanup.enter_context(Relay(server.listen[0]))
        producer = cleanup.enter_context(rb.Producer(relay.endpoint, "s", source="far"))
        producer.connect(PATIENCE)
        return relay, producer

    return start


@pytest.fixture(params=["lane", "zmq"])
def killable(request, spawn, cleanup):
    """Starts a daemon in a process of its own. Returns it, a producer, and the call that starts its successor."""

    def start(**settings):
        config = {"streams": {"s": SPEC}, "device": "cpu", "listen": f"tcp://127.0.0.1:{free_port()}", **settings}

        def daemon(**changes):
            child = spawn(roles.serve, config | changes)
            child.hear()
            return child

        first, producer = (
            daemon(),
            rb.Producer(config["listen"] if request.param == "zmq" else "robot", "s", source="a"),
        )
        cleanup.callback(producer.__exit__, Exception)
        producer.connect(PATIENCE)
        return first, producer, daemon

    return start


@pytest.mark.parametrize("arrived", [False, True], ids=["frames lost", "acknowledgements lost"])
def test_block_delivers_exactly_once_over_a_cut_link_with_no_further_call(relayed, arrived):
    relay, producer = relayed(overflow="block")
    producer.extend(numbered(0, 3))
    producer.flush(PATIENCE)
    relay.swallow(replies_only=arrived)
    for n in range(3, 9):
        producer.push(numbered(n, n + 1))
    producer.end()
    wait_until(lambda: stream()["frames"] == (9 if arrived else 3))
    relay.cut()
    with rb.Consumer("robot", "s", 4) as consumer:
        batches = list(consumer)
    producer.flush(PATIENCE)
    assert [n for batch in batches for n in numbers(batch.tensor)] == list(range(9))
    assert (stream()["frames"], stream()["gaps"]) == (9, 0) and not any(batch.redelivered for batch in batches)


def test_frames_that_wait_for_a_full_ring_are_not_taken_twice(relayed):
    relay, producer = relayed(overflow="block", capacity=4)
    producer.extend(numbered(0, 8))
    wait_until(lambda: [source["frames"] for source in stream()["sources"]] == [8])
    relay.cut()
    producer.end()
    with rb.Consumer("robot", "s", 3) as consumer:
        assert [n for batch in consumer for n in numbers(batch.tensor)] == list(range(8))
    assert stream()["duplicates"] == 0


@pytest.mark.slow
def test_both_ends_find_a_link_that_died_without_a_word(relayed):
    relay, producer = relayed(overflow="block")
    relay.swallow()
    producer.extend(numbered(0, 5))
    producer.flush(PATIENCE)
    assert stream()["frames"] == 5
    relay.swallow()
    producer.close()
    wait_until(lambda: not stream()["producers"])


def test_overwrite_counts_what_a_cut_link_lost_at_both_ends(relayed):
    relay, producer = relayed()
    relay.swallow()
    producer.extend(numbered(0, 5))
    relay.cut()
    with pytest.raises(rb.ResourceError, match="5 frames were dropped"):
        producer.flush(PATIENCE)
    producer.connect(PATIENCE)
    producer.push(numbered(5, 6))
    producer.flush(PATIENCE)
    assert producer.dropped == stream()["gaps"] == 5 and rb.peek("robot", "s", 9).seqs.tolist() == [5]


def test_block_sends_a_restarted_daemon_what_the_last_never_confirmed(killable):
    daemon, producer, restart = killable(overflow="block", capacity=4)
    with rb.Consumer("robot", "s", 4) as consumer:
        producer.extend(numbered(0, 4))
        producer.flush(PATIENCE)
        first = consumer.get(PATIENCE)
        freeze(daemon.process.pid)
        producer.extend(numbered(4, 8))
        daemon.kill()
        restart()
        second = consumer.get(PATIENCE)
        producer.extend(numbered(8, 12))
        third = consumer.get(PATIENCE)
    assert [(numbers(b.tensor), b.seqs.tolist(), b.restarted, b.redelivered) for b in (first, second, third)] == [
        (list(range(n, n + 4)), list(range(n, n + 4)), n == 4, n == 4) for n in (0, 4, 8)
    ]


@pytest.mark.parametrize("call", ["push", "extend", "loan"])
def test_overwrite_never_waits_for_a_frozen_daemon(killable, call):
    daemon, producer, _ = killable(capacity=8)
    freeze(daemon.process.pid)
    for n in range(100):
        if call == "loan":
            with producer.loan() as frame:
                frame[...] = numbered(n, n + 1)[0]
        else:
            getattr(producer, call)(numbered(n, n + 1))
    assert producer.dropped == 92
    os.kill(daemon.process.pid, signal.SIGCONT)
    with pytest.raises(rb.ResourceError, match="92 frames were dropped"):
        producer.flush(PATIENCE)
    producer.push(numbered(100, 101))
    producer.flush(PATIENCE)
    batch = rb.peek("robot", "s", 3)
    assert numbers(batch.tensor) == batch.seqs.tolist() == [6, 7, 100]
    assert [(source["source"], source["frames"], source["gaps"]) for source in stream()["sources"]] == [("a", 9, 92)]


def test_overwrite_never_waits_for_a_dead_daemon_and_sends_the_next_nothing_stale(killable):
    daemon, producer, restart = killable()
    daemon.kill()
    for n in range(300):
        producer.push(numbered(n, n + 1))
    restart()
    wait_until(lambda: stream()["producers"])  # With no call from its user.
    producer.connect(PATIENCE)
    producer.push(numbered(300, 301))
    assert numbers(rb.peek("robot", "s", 9).tensor) == [300] and producer.dropped == 300


def test_a_changed_spec_is_a_clear_error_on_both_sides(killable):
    daemon, producer, restart = killable(overflow="block")
    with rb.Consumer("robot", "s") as consumer:
        daemon.kill()
        restart(streams={"s": "uint8[4]"})
        for call in (consumer.get, producer.connect):
            with pytest.raises(rb.ConfigError, match=r"came back with uint8\[4\], where it had int32\[3,5,7\]"):
                call(PATIENCE)
    producer.close()


def test_under_overwrite_a_timeout_waits_for_a_daemon_to_come_back(killable):
    daemon, producer, restart = killable()
    daemon.kill()
    wait_until(lambda: not producer._link.lane)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pushing = pool.submit(producer.push, numbered(0, 1), timeout=PATIENCE)
        restart()
        pushing.result(PATIENCE)
    assert numbers(rb.peek("robot", "s", 999).tensor) == [0] and not producer.dropped


@pytest.mark.parametrize("transport", ["lane", "zmq"])
def test_a_burst_that_fits_the_lane_is_kept_while_the_daemon_pauses(serve, transport):
    daemon = serve("--stream", "s:int64[]", "--capacity", "4096", "--listen", "*")
    with rb.Producer("robot" if transport == "lane" else daemon.banner[-1].split()[1], "s") as producer:
        producer.connect(PATIENCE)
        freeze(daemon.pid)
        for n in range(3000):
            producer.push(n, meta={"n": n} if n % 2 else None)
        daemon.send_signal(signal.SIGCONT)
        assert producer.dropped == 0
        assert rb.Consumer("robot", "s", 3000).get(PATIENCE).tensor.tolist() == list(range(3000))


def test_frames_that_another_daemon_took_meanwhile_are_no_gap(cleanup):
    config = {"streams": {"s": "int64[]"}, "device": "cpu", "overflow": "block"}
    endpoint = f"tcp://127.0.0.1:{free_port()}"
    servers = [cleanup.enter_context(rb.Server(config | {"name": name})) for name in "ab"]
    producer = cleanup.enter_context(rb.Producer(endpoint, "s"))
    for server in (*servers, servers[0]):
        server.reload(config | {"name": server.name, "listen": endpoint})
        producer.extend([1, 2, 3])
        producer.flush(PATIENCE)
        server.reload(config | {"name": server.name})
    stream = rb.status("a")["streams"]["s"]
    assert (stream["frames"], stream["gaps"]) == (6, 0)
