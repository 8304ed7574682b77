"""Three cameras and a robot's joints to a policy that steps ten times a second: with ringbatch, and by hand."""

import contextlib
import itertools
import threading
import time
from collections import deque

import cv2
import numpy as np
import psutil
import torch
import zmq

import ringbatch as rb
from ringbatch.cli.benchmark.harness import Trial
from tests.support.helpers import Child

CAMERAS, OFFSETS, PERIOD, STEPS, WARM_UP = ("top", "left", "right"), (-0.1, 0), 0.1, 40, 10
STREAMS = {
    "cam": {"spec": "float32[3,224,224]", "convert": {"resize": "stretch", "scale": 1 / 255}, "capacity": 64},
    "joints": "float32[7]",
}


def sensors(pipe, folder, by_hand):
    random, began = np.random.default_rng(0), time.monotonic()
    image, joints = random.integers(0, 256, (480, 640, 3), np.uint8), random.random(7, np.float32)
    if by_hand:
        outs = {name: zmq.Context.instance().socket(zmq.PUB) for name in (*CAMERAS, "joints")}
        for name, socket in outs.items():
            socket.bind(f"ipc://{folder}/{name}")
    else:
        outs = {
            name: rb.Producer("robot", "cam" if name in CAMERAS else name, source=name) for name in (*CAMERAS, "joints")
        }
    for tick in itertools.count():
        due = [*CAMERAS * (tick % 20 == 0), *["joints"] * (tick % 3 == 0)]
        time.sleep(max(0, began + tick / 600 - time.monotonic())) if due else None
        for name in due:
            frame, stamp = joints if name == "joints" else image, time.time_ns()
            if by_hand:
                outs[name].send_multipart([str(stamp).encode(), frame], copy=False)
            else:
                outs[name].push(frame, stamp=stamp)


def daemon(pipe):
    with rb.Server({"streams": STREAMS, "device": "cpu"}):
        pipe.send("ready")
        pipe.recv()


def observing(folder):
    inputs = {name: rb.At(OFFSETS, stream="cam", source=name) for name in CAMERAS}
    return rb.Observer("robot", inputs | {"joints": rb.At(OFFSETS, interpolate=True)}).every(PERIOD)


def threads_and_deques(folder):
    """It resizes only the pictures that a step uses, which costs less than resizing each as it comes."""
    kept = {name: deque(maxlen=64) for name in (*CAMERAS, "joints")}

    def listen(name):
        socket = zmq.Context.instance().socket(zmq.SUB)
        socket.subscribe(b""), socket.connect(f"ipc://{folder}/{name}")
        while True:
            stamp, data = socket.recv_multipart(copy=False)
            frame = (
                np.frombuffer(data, np.float32)
                if name == "joints"
                else np.frombuffer(data, np.uint8).reshape(480, 640, 3)
            )
            kept[name].append((int(stamp.bytes), frame))

    for name in kept:
        threading.Thread(target=listen, args=(name,), daemon=True).start()
    while min(map(len, kept.values())) < 8:
        time.sleep(PERIOD)
    for tick in itertools.count(time.monotonic(), PERIOD):
        time.sleep(max(0, tick - time.monotonic()))
        frames = {name: list(its) for name, its in kept.items()}
        times, seen = [min(its[-1][0] for its in frames.values()) + offset * 1e9 for offset in OFFSETS], {}
        for name in CAMERAS:
            nearest = (min(frames[name], key=lambda frame, at=at: abs(frame[0] - at))[1] for at in times)
            small = torch.stack([torch.from_numpy(cv2.resize(image, (224, 224))) for image in nearest])
            seen[name] = small.permute(0, 3, 1, 2).contiguous().float().div_(255)
        stamps, joints = zip(*frames["joints"], strict=True)
        seen["joints"] = torch.tensor(
            np.array([np.interp(times, stamps, one) for one in np.array(joints).T]).T, dtype=torch.float32
        )
        yield seen


def policy(pipe, folder, way):
    torch.set_num_threads(1), cv2.setNumThreads(1)
    for step, seen in enumerate(way(folder)):
        assert (
            seen["top"].shape == (2, 3, 224, 224)
            and seen["joints"].shape == (2, 7)
            and 0 <= seen["top"][1, 2, 9, 9] <= 1
        )
        if step in (WARM_UP, WARM_UP + STEPS):
            pipe.send(time.process_time())


def step_costs(folder, way):
    """The CPU time of a step in the policy's process, and in all processes."""
    with contextlib.ExitStack() as stack:

        def start(*job):
            stack.callback((child := Child(*job)).kill)
            return child

        others = [start(daemon)] if way is observing else []
        for child in others:
            child.hear()
        others.append(start(sensors, folder, way is not observing))
        model = start(policy, folder, way)
        marks = [
            (model.hear(), sum(sum(psutil.Process(child.process.pid).cpu_times()[:2]) for child in others))
            for _ in range(2)
        ]
    own, rest = np.diff(marks, axis=0)[0] / STEPS
    return Trial(1 / PERIOD, own, 0, []), Trial(1 / PERIOD, own + rest, 0, [])
