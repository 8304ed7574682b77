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
    lives = set()

    def held_up(reader, batch):
        if reader.ring.life not in lives:
            lives.add(reader.ring.life)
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


@pytest.mark.parametrize("is_held_up", [False, True])
@pytest.mark.parametrize("overflow", ["block", "overwrite"])
@pytest.mark.parametrize("b_frames", [0, 3])
def test_video_is_recorded_without_a_hole_through_reloads(
    cleanup, tmp_path, monkeypatch, b_frames, overflow, is_held_up
):
    def config(capacity):
        stream = {"spec": video.SPEC, "convert": video.CONVERT, "capacity": capacity}
        return {"streams": {"cam": stream}, "device": "cpu", "overflow": overflow}

    may_go_on, entries = threading.Event(), recorder._Input.entries

    def held_up(reader, batch):
        assert not is_held_up or may_go_on.wait(PATIENCE)
        return entries(reader, batch)

    monkeypatch.setattr(recorder._Input, "entries", held_up)
    server = cleanup.enter_context(rb.Server(config(64)))
    with recording("robot", path := tmp_path / "run.mcap") as result, rb.Producer("robot", "cam") as producer:
        for index, (number, packet) in enumerate(video.clip("h264", 40, b_frames)):
            if index in (13, 15, 16, 27):
                producer.flush(PATIENCE)
                server.reload(config(64 + index))
                wait_until(lambda: rb.status("robot")["streams"]["cam"]["producers"])
            producer.push_encoded(packet, "h264", stamp=number, timeout=PATIENCE)
        producer.end(), producer.flush(PATIENCE)
        may_go_on.set()
    kept, gaps = list(rb.Recording(path)), rb.status("robot")["streams"]["cam"]["gaps"]
    assert all(video.number_of(item.frame) == item.stamp and video.is_whole(item.frame) for item in kept)
    assert (sorted(item.stamp for item in kept), gaps, result.missed) == (list(range(40)), 0, 0)


def test_video_that_is_left_out_after_a_restart_under_overwrite_is_reported(cleanup, tmp_path, monkeypatch):
    config = {"streams": {"cam": {"spec": video.SPEC, "convert": video.CONVERT}}, "device": "cpu"}
    has_a_batch, may_go_on, resume = threading.Event(), threading.Event(), recorder._Input._resume

    def held_up(reader):
        has_a_batch.set()
        assert may_go_on.wait(PATIENCE)
        return resume(reader)

    monkeypatch.setattr(recorder._Input, "_resume", held_up)
    server = cleanup.enter_context(rb.Server(config))
    with recording("robot", path := tmp_path / "run.mcap") as result:
        server.close()
        server = cleanup.enter_context(rb.Server(config))
        with rb.Producer("robot", "cam") as producer:
            for number, packet in video.clip("h264", 30):
                if number == 3:
                    producer.flush(PATIENCE)
                    assert has_a_batch.wait(PATIENCE)
                    may_go_on.set()
                    wait_until(lambda: server._service.contents.streams["cam"].input._peers)
                producer.push_encoded(packet, "h264", stamp=number, timeout=PATIENCE)
            producer.end()
    assert ([item.stamp for item in rb.Recording(path)], result.missed) == (list(range(10, 30)), 10)
