"""A recorder that is still reading one ring when the next takes its place."""

import threading

import numpy as np
import pytest

import ringbatch as rb
from ringbatch.files.recording import recorder
from tests.support import video
from tests.support.helpers import PATIENCE, wait_until
from tests.support.recordings import recording


def config(capacity):
    stream = {"spec": "float32[3,2,2]", "convert": {"scale": 1}, "history": 600, "capacity": capacity}
    return {"streams": {"cam": stream}, "device": "cpu", "overflow": "block"}


@pytest.mark.parametrize("capacities", [[4, 16], [16, 17, 18]], ids=["the old ring is full", "three in a row"])
def test_each_frame_is_recorded_once_when_the_recorder_is_a_reload_behind(cleanup, tmp_path, monkeypatch, capacities):
    at_new_ring, may_go_on, entries = threading.Semaphore(0), threading.Semaphore(0), recorder._Input.entries

    def held_up(reader, batch):
        if reader._life != reader.ring.life:
            at_new_ring.release()
            may_go_on.acquire(timeout=PATIENCE)
        return entries(reader, batch)

    monkeypatch.setattr(recorder._Input, "entries", held_up)
    server, sent = cleanup.enter_context(rb.Server(config(32))), 0
    with recording("robot", path := tmp_path / "run.mcap"), rb.Producer("robot", "cam") as producer:
        for step, capacity in enumerate(capacities):
            server.reload(config(capacity))
            for stamp in range(sent, sent := sent + 7):
                producer.push(np.full((2, 2, 3), stamp, np.uint8), stamp=stamp, timeout=PATIENCE)
            wait_until(
                lambda sent=sent: [row["frames"] for row in rb.status("robot")["streams"]["cam"]["sources"]] == [sent]
            )
            if step:
                producer.flush(PATIENCE)
                may_go_on.release()
            assert at_new_ring.acquire(timeout=PATIENCE)
        may_go_on.release()
        producer.end()
    assert [(item.stamp, int(item.frame[0, 0, 0])) for item in rb.Recording(path)] == [(n, n) for n in range(sent)]


@pytest.mark.parametrize("history", [0, 600])
def test_video_that_is_left_out_after_a_reload_under_overwrite_is_reported(cleanup, tmp_path, history):
    def config(capacity):
        stream = {"spec": video.SPEC, "convert": video.CONVERT, "history": history, "capacity": capacity}
        return {"streams": {"cam": stream}, "device": "cpu"}

    server = cleanup.enter_context(rb.Server(config(64)))
    with recording("robot", path := tmp_path / "run.mcap") as result, rb.Producer("robot", "cam") as producer:
        for number, packet in video.clip("h264", 30):
            if number == 13:
                producer.flush(PATIENCE)
                server.reload(config(65))
                wait_until(lambda: all(rb.status("robot")["streams"]["cam"][key] for key in ("consumers", "producers")))
            producer.push_encoded(packet, "h264", stamp=number, timeout=PATIENCE)
        producer.end()
    kept = [item.stamp for item in rb.Recording(path)]
    assert kept[:13] == list(range(13)) and len(kept) + result.missed == 30
    assert (result.missed == 0) == bool(history)
