"""A recorder that meets reloads."""

import threading

import numpy as np
import pytest

import ringbatch as rb
from ringbatch.files.recording import recorder
from tests.support import video
from tests.support.helpers import PATIENCE, wait_until
from tests.support.recordings import recording


def config(capacity, **convert):
    stream = {"spec": "float32[3,2,2]", "convert": convert, "history": 600, "capacity": capacity}
    return {"streams": {"cam": stream}, "device": "cpu", "overflow": "block"}


@pytest.mark.parametrize("capacities", [[4, 16], [16, 17, 18]], ids=["the old ring is full", "three in a row"])
def test_each_frame_is_recorded_once_when_the_recorder_is_a_reload_behind(cleanup, tmp_path, monkeypatch, capacities):
    may_go_on, entries = threading.Event(), recorder._Input.entries
    monkeypatch.setattr(recorder._Input, "entries", lambda *given: may_go_on.wait(PATIENCE) and entries(*given))
    server, sent = cleanup.enter_context(rb.Server(config(32))), 0
    with recording("robot", path := tmp_path / "run.mcap"), rb.Producer("robot", "cam") as producer:
        for capacity in capacities:
            for stamp in range(sent, sent := sent + 4):
                producer.push(np.full((2, 2, 3), stamp, np.uint8), stamp=stamp, timeout=PATIENCE)
            server.reload(config(capacity))
        may_go_on.set()
        producer.end()
    assert [(item.stamp, int(item.frame[0, 0, 0])) for item in rb.Recording(path)] == [(n, n) for n in range(sent)]


@pytest.mark.parametrize("scales", [[2], [2, 1]], ids=["changed", "changed back"])
def test_a_recording_ends_where_its_recipe_changes_and_has_all_before(cleanup, tmp_path, scales):
    server = cleanup.enter_context(rb.Server(config(32)))
    with recording("robot", path := tmp_path / "run.mcap") as result, rb.Producer("robot", "cam") as producer:
        producer.extend(np.ones((3, 2, 2, 3), np.uint8))
        producer.flush(PATIENCE)
        for scale in scales:
            server.reload(config(32, scale=scale))
        producer.push(np.ones((2, 2, 3), np.uint8))
    assert "has changed its spec or its conversion" in str(result.error) and len(rb.Recording(path)) == 3


@pytest.mark.parametrize("format", ["ros2", "ringbatch"])
@pytest.mark.parametrize(
    ("change", "first"),
    [({"scale": 2}, [2, 4, 6]), ({"color": "bgr"}, [1, 2, 3]), ({"resize": "none", "scale": 2}, [1, 2, 3])],
)
def test_a_history_outlasts_a_new_recipe(cleanup, tmp_path, change, first, format):
    server = cleanup.enter_context(rb.Server(config(4, resize="stretch", originals=True)))
    with rb.Producer("robot", "cam") as producer:
        producer.push(np.full((4, 4, 3), (1, 2, 3), np.uint8))
        producer.flush(PATIENCE)
    server.reload(config(4, **{"resize": "stretch"} | change))
    rb.record_last("robot", path := tmp_path / "last.mcap", format=format)
    (item,) = rb.Recording(path)
    assert item.frame[:, 0, 0].tolist() == first and set(item.meta) == {"resize"}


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


def test_video_goes_on_from_its_key_frame_after_a_restart_under_overwrite(cleanup, tmp_path, monkeypatch):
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
    assert ([item.stamp for item in rb.Recording(path)], result.missed) == (list(range(30)), 0)
