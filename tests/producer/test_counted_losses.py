"""Frames that don't arrive are counted or named, and no call waits longer than promised."""

import contextlib
import ctypes
import os
import signal
import sys
import threading

import numpy as np
import pytest
import simplejpeg

import ringbatch as rb
from ringbatch.producer import send_loop
from tests.support import roles
from tests.support.helpers import PATIENCE, freeze, wait_until


def stream(name="s"):
    return rb.status("robot")["streams"][name]


def daemon_of(spawn, **settings):
    daemon = spawn(roles.serve, {"streams": {"s": settings}, "device": "cpu", "listen": "*"})
    return daemon.process.pid, {"lane": "robot", "zmq": daemon.hear()[0]}


@pytest.mark.parametrize("transport", ["lane", "zmq"])
def test_the_last_frames_that_a_producer_drops_are_gaps(spawn, transport):
    pid, addresses = daemon_of(spawn, spec="uint8[1000000]")
    with rb.Producer(addresses[transport], "s") as producer:
        producer.push(frame := np.zeros(1000000, np.uint8))
        producer.flush(PATIENCE)
        freeze(pid)
        for _ in range(99):
            producer.push(frame)
        os.kill(pid, signal.SIGCONT)
    wait_until(lambda: stream()["frames"] + stream()["gaps"] == 100)
    assert stream()["gaps"] == producer.dropped > 50


@pytest.mark.timeout(8)
def test_a_frozen_daemon_does_not_hold_up_the_first_packet(spawn):
    pid, _ = daemon_of(spawn, spec="uint8[3,16,16]", convert={"resize": "stretch"})
    with rb.Producer("robot", "s") as producer:
        producer.connect(PATIENCE)
        freeze(pid)
        for _ in range(60):
            producer.push_encoded(simplejpeg.encode_jpeg(np.zeros((16, 16, 3), np.uint8)), "jpeg")
        assert producer.dropped > 20
        os.kill(pid, signal.SIGCONT)


UNCLOSED = """
import ringbatch as rb
producer = rb.Producer("robot", "s")
producer.extend(list(range(8)))
print(flush=True)
"""


def test_a_program_that_ends_unclosed_still_delivers_its_frames(launch):
    program = launch(sys.executable, "-c", UNCLOSED)
    program.stdout.readline()
    with rb.Server({"streams": {"s": "int64[]"}, "device": "cpu", "overflow": "block"}):
        assert program.communicate(timeout=PATIENCE)[1] == ""
        assert rb.Consumer("robot", "s", 8).get(PATIENCE).tensor.tolist() == list(range(8))


def test_a_producer_that_is_dropped_with_no_daemon_says_what_it_lost(monkeypatch, caplog):
    monkeypatch.setattr(send_loop, "CLOSE_PATIENCE", 0.05)
    producer = rb.Producer("robot", "s")
    producer.extend(list(range(8)))
    del producer
    wait_until(lambda: "was not closed, and its last frames may be lost" in caplog.text)


def test_a_slow_derived_stream_counts_all_that_it_lost():
    derived = {"spec": "float32[3,8,8]", "from": "s", "convert": {"layout": "chw"}, "overflow": "block"}
    with rb.Server({"streams": {"s": "uint8[3,8,8]", "d": derived}, "capacity": 16, "device": "cpu"}):
        (consumer := rb.Consumer("robot", "d")).connect(PATIENCE)
        for run in range(5):
            with rb.Producer("robot", "s", source="cam") as producer:
                for _ in range(100):
                    producer.push(np.zeros((3, 8, 8), np.uint8), timeout=PATIENCE)
                if run == 4:
                    producer.end()
        received = sum(map(len, consumer))
        assert received + stream("d")["gaps"] == 500 and received < 100


def test_loans_back_to_back_let_another_thread_push(make_served):
    rig = make_served("int64[]", capacity=4096)
    producer, pushed, loans = rig.producer(), threading.Event(), 0
    pusher = threading.Thread(target=lambda: (producer.push(-1), pushed.set()))
    while not pushed.is_set():
        with producer.loan() as slot:
            slot[...] = loans
            loans or pusher.start()
            pushed.wait(0.02)
        loans += 1
    pusher.join()
    assert loans <= 4


def serve_and_hold_the_gil(pipe):
    with rb.Server({"listen": "*", "streams": {"s": "float32[10]"}, "capacity": 2048, "device": "cpu"}) as server:
        pipe.send(server.listen[0])
        pipe.recv()
        pipe.send("busy")
        ctypes.PyDLL(None).sleep(3)
        pipe.send("back")
        server.wait()


def flood(pipe, address):
    (producer := rb.Producer(address, "s")).connect(PATIENCE)
    pipe.send("connected")
    pipe.recv()
    with contextlib.suppress(rb.Timeout):
        for _ in range(2000):
            producer.push(np.zeros(10, "float32"), timeout=1)
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
def test_a_producer_that_dies_with_its_pipe_full_does_not_end_a_busy_daemon(spawn):
    daemon = spawn(serve_and_hold_the_gil)
    (sensor := spawn(flood, daemon.hear())).hear()
    daemon.pipe.send("go")
    daemon.hear()
    sensor.pipe.send("go")
    assert daemon.hear() == "back"
    wait_until(lambda: stream()["frames"] > 0)
