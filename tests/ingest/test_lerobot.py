"""Senders written as LeRobot's and GR00T's are, which give RGB to OpenCV's encoder."""

import base64
import json
import time

import msgpack
import numpy as np
import pytest
import zmq

import ringbatch as rb
from tests.support import video
from tests.support.helpers import PATIENCE, wait_until

cv2, msgpack_numpy = map(pytest.importorskip, ("cv2", "msgpack_numpy"))

CAMERAS = {
    "converts": {"spec": "uint8[3,8,8]", "convert": {"resize": "stretch"}},
    "planar": "uint8[3,16,16]",
    "plain": "uint8[16,16,3]",
}
STATE = {"arm_gripper.pos": 1.5, "x.vel": -2, "theta.vel": 0.25}


def rgb(number):
    return np.full((16, 16, 3), (200, 40 * number, 20), np.uint8)


def swapped(number):
    return cv2.imencode(".jpg", rgb(number))[1].tobytes()


def text(number):
    return base64.b64encode(swapped(number)).decode()


def stamped(picture, pack):
    return lambda numbers: [
        pack(
            {
                "timestamps": {c: 1000.5 + n for c, n in numbers.items()},
                "images": {c: picture(n) for c, n in numbers.items()},
            }
        )
    ]


SENDERS = {
    "image server": stamped(text, lambda message: json.dumps(message).encode()),
    "msgpack text": stamped(text, msgpack.packb),
    "msgpack bytes": stamped(lambda number: video.still(rgb(number), "jpeg"), msgpack.packb),
    "msgpack arrays": stamped(rgb, msgpack_numpy.packb),
    "LeKiwi": lambda numbers: [json.dumps(STATE | {c: text(n) for c, n in numbers.items()}).encode()],
    "LeKiwi in parts": lambda numbers: [
        json.dumps(STATE | {"_cams": [*numbers]}).encode(),
        *map(swapped, numbers.values()),
    ],
}


@pytest.fixture
def connected(cleanup):
    def connect(**more):
        socket = cleanup.enter_context(cleanup.enter_context(zmq.Context()).socket(zmq.PUSH))
        socket.linger = 0
        given = {"connect": socket.bind_to_random_port("tcp://127.0.0.1"), "socket": "pull", "format": "lerobot"}
        given |= {"streams": [*CAMERAS], "state": "joints", "source": "kiwi"}
        streams = CAMERAS | {"joints": "float32[3]"}
        cleanup.enter_context(rb.Server({"streams": streams, "inputs": [given | more], "device": "cpu", "history": 60}))
        return socket

    return connect


def frames(stream, count):
    wait_until(lambda: rb.status("robot")["streams"][stream]["frames"] >= count)
    batch = rb.peek("robot", stream, 100)
    assert len(batch) == count
    return batch


def colours(tensor):
    return tensor.float().mean((-3, -2) if tensor.shape[-1] == 3 else (-2, -1)).numpy()


@pytest.mark.parametrize("sender", SENDERS)
def test_each_camera_is_a_source_with_true_colours_and_no_repeats(connected, tmp_path, sender):
    socket, began = connected(latency=0.25), time.time_ns()
    for front, wrist in (0, 3), (0, 4), (1, 4), (1, 4), (2, 5):
        socket.send_multipart(SENDERS[sender]({"front": front, "wrist": wrist}))
    for stream in CAMERAS:
        batch = frames(stream, 6)
        order = np.argsort(batch.sources, kind="stable")
        assert [batch.sources[row] for row in order] == ["front"] * 3 + ["wrist"] * 3
        assert np.abs(colours(batch.tensor)[order] - [rgb(number)[0, 0] for number in range(6)]).max() < 4
        if "LeKiwi" in sender:
            assert (began < batch.stamps + 250_000_000).all() and (batch.stamps + 250_000_000 < time.time_ns()).all()
        else:
            assert batch.stamps[order].tolist() == [(1000_250 + 1000 * number) * 10**6 for number in range(6)]
    if "LeKiwi" in sender:
        joints = frames("joints", 5)
        assert joints.tensor.tolist() == [[*STATE.values()]] * 5 and joints.info[4] == {"names": [*STATE]}
        rb.record_last("robot", path := tmp_path / "run.mcap")
        for data in (
            rb.Recording(path, "planar", source="front"),
            rb.Recording(path, "/planar/front/image_raw/compressed"),
        ):
            assert np.abs(colours(data[2].frame) - rgb(2)[0, 0]).max() < 4


@pytest.mark.parametrize("bad", ["", "/9j/AAAA", "/9j/A", "/9j/é"])
def test_a_failed_camera_harms_no_other(connected, bad):
    socket = connected()
    socket.send_json(STATE | {"front": bad, "wrist": text(1), "task": "pick it up"})
    socket.send_json(dict(reversed(STATE.items())) | {"front": text(2), "wrist": text(1)})
    for stream in CAMERAS:
        assert sorted(frames(stream, 2).sources) == ["front", "wrist"]
        assert "front" in rb.status("robot")["streams"][stream]["last_refusal"]
    assert frames("joints", 2).tensor.tolist() == [[*STATE.values()]] * 2


def test_state_of_another_length_says_what_the_stream_must_be(connected):
    connected().send_json({"a": 1, "b": 2, "front": text(0)})
    frames("planar", 1)
    assert "float32[2]" in wait_until(lambda: rb.status("robot")["streams"]["joints"]["last_refusal"])


def test_a_cameras_latency_is_taken_off_its_stamps(cleanup, tmp_path):
    cameras = {"door": {"url": video.write_clip(tmp_path / "a.mp4"), "latency": 7}}
    cleanup.enter_context(rb.Server({"streams": {"cam": "uint8[3,96,160]"}, "cameras": cameras, "device": "cpu"}))
    began = time.time_ns()
    stamp = rb.peek("robot", "cam", timeout=PATIENCE).stamps[0] + 7 * 10**9
    assert began - 10**9 < stamp < time.time_ns() + 10**9


@pytest.mark.parametrize("names", [["kiwi0", "kiwi1"], []])
def test_two_robots_cameras_are_never_one_source(cleanup, names):
    context = cleanup.enter_context(zmq.Context())
    sockets = [cleanup.enter_context(context.socket(zmq.PUSH)) for _ in range(2)]
    inputs = [
        {"connect": it.bind_to_random_port("tcp://127.0.0.1"), "socket": "pull", "format": "lerobot"} for it in sockets
    ]
    for given, name in zip(inputs, names, strict=False):
        given["source"] = name
    cleanup.enter_context(rb.Server({"streams": {"cam": CAMERAS["plain"]}, "inputs": inputs, "device": "cpu"}))

    def both_have_sent():
        for socket in sockets:
            socket.send_json({"images": {"front": text(1)}, "timestamp": time.time()})
        stream = rb.status("robot")["streams"]["cam"]
        # A refusal is there at once, and a source only when its first picture has been decoded.
        return stream if len(stream["sources"]) + bool(stream["last_refusal"]) >= 2 else None

    stream = wait_until(both_have_sent)
    assert sorted(row["source"] for row in stream["sources"]) == ([f"{name}/front" for name in names] or ["front"])
    assert bool(names) or "its own source" in stream["last_refusal"]


def test_a_joint_that_is_null_is_named(connected):
    (socket := connected()).send_json(STATE)
    socket.send_json(STATE | {"x.vel": None})
    assert '"x.vel", which is no number' in wait_until(lambda: rb.status("robot")["streams"]["joints"]["last_refusal"])
