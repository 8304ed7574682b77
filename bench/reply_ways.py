"""Robots that ask a model over TCP: through a daemon, or a ZeroMQ REP server."""

import contextlib
import time

import numpy as np
import torch
import zmq

import ringbatch as rb
from ringbatch.cli.benchmark.harness import Trial
from tests.support.helpers import Child

SECONDS, WARM_UP = 3, 1


def model(frames, seconds):
    """As on a GPU, the call takes as long for any batch."""
    if seconds:
        time.sleep(seconds)
    return frames[:, 0, :7, 0].float()


def our_daemon(pipe, shape):
    config = {"streams": {"cam": f"uint8{list(shape)}"}, "capacity": 32, "device": "cpu", "listen": "*"}
    with rb.Server(config) as server:
        pipe.send(server.listen[0])
        pipe.recv()


def our_model(pipe, robots, seconds):
    with rb.Consumer("robot", "cam", robots, max_wait=1.5 * seconds) as consumer:
        pipe.send("ready")
        for batch in consumer:
            batch.reply(model(batch.tensor, seconds))


def rep_server(pipe, shape, seconds):
    socket = zmq.Context().socket(zmq.REP)
    pipe.send(f"tcp://127.0.0.1:{socket.bind_to_random_port('tcp://127.0.0.1')}")
    while True:
        frame = torch.frombuffer(socket.recv(copy=False).buffer, dtype=torch.uint8).view(1, *shape)
        socket.send(model(frame, seconds)[0].numpy())


def robot(pipe, is_ours, endpoint, shape, pause):
    frame, waits = np.zeros(shape, np.uint8), []
    if is_ours:
        (producer := rb.Producer(endpoint, "cam")).connect()
    else:
        (socket := zmq.Context().socket(zmq.REQ)).connect(endpoint)
    pipe.send("ready")
    start = pipe.recv()
    while (began := time.monotonic()) < start + SECONDS:
        frame[0, 0, 0] = mark = len(waits) % 251
        if is_ours:
            producer.push(frame, timeout=10)
            action = producer.receive(10).value
        else:
            socket.send(frame, copy=False)
            action = np.frombuffer(socket.recv(), np.float32)
        assert action[0] == mark
        if began >= start:
            waits.append(time.monotonic() - began)
        if pause:
            time.sleep(pause)
    pipe.send(waits)


def trial(is_ours, robots, shape, seconds, pause=0):
    with contextlib.ExitStack() as stack:

        def start(*job):
            stack.callback((child := Child(*job)).kill)
            return child

        endpoint = (start(our_daemon, shape) if is_ours else start(rep_server, shape, seconds)).hear()
        if is_ours:
            start(our_model, robots, seconds).hear()
        fleet = [start(robot, is_ours, endpoint, shape, pause) for _ in range(robots)]
        for child in fleet:
            child.hear()
        begin = time.monotonic() + WARM_UP
        for child in fleet:
            child.pipe.send(begin)
        waits = [wait for child in fleet for wait in child.hear()]
    return Trial(len(waits) / SECONDS, 0, 0, waits)
