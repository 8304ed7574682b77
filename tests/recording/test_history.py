"""`history`, and saving it."""

import os
import re
import signal
import threading
import time

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ringbatch as rb
from ringbatch.daemon.history import History, Kept, span_of
from ringbatch.daemon.input_log import MAX_RECORDERS
from ringbatch.files.recording.entry import RecordedStream
from ringbatch.files.recording.incident import Incident
from ringbatch.files.recording.input_link import InputLink, WallClock
from ringbatch.files.recording.output import Output
from ringbatch.frames.chunk import Label
from ringbatch.frames.packet import Packet
from ringbatch.protocol.input_messages import ReadInput
from tests.support import video
from tests.support.helpers import PATIENCE, freeze, numbered, numbers, run, wait_until
from tests.support.recordings import command, held, recorded, same

SECOND = 10**9


@given(
    st.lists(st.tuples(st.sampled_from("abj"), st.booleans(), st.integers(1, 9), st.integers(1, 3)), max_size=60),
    st.integers(10, 300),
    st.integers(0, 12),
)
def test_history_stays_under_its_cap_and_has_all_that_it_says_it_has(steps, cap, back):
    history, now, added, started = History(), 100 * SECOND, [], set()
    history.resize(10, cap, now)
    for source, key, size, pause in steps:
        now += pause * SECOND
        packet = Packet("jpeg" if source == "j" else "h264", b"", Label(source, 0, 0), key or source == "j")
        history.add(kept := Kept(now, size, packet))
        started |= {source} if packet.key else set()
        added += [kept] * (source in started)
    there = list(span_of(history.snapshot(), 0, False))
    assert sum(kept.size for kept in there) == history.size <= cap
    span = list(span_of(history.snapshot(), since := now - back * SECOND, False))
    for source in "ab":
        ours, all_ = ([kept for kept in each if kept.item.label.source == source] for each in (span, added))
        assert not ours or (ours[0].key and ours == all_[-len(ours) :])
        assert sum(kept.key for kept in ours if kept.arrival < since) <= 1
    promised = max(since, history.whole_since(now) + 1)
    assert all(kept in span for kept in added if kept.arrival >= promised and kept.key)
    assert all(kept.arrival >= there[-1].arrival - 10 * SECOND for kept in there if kept.video_source is None)


def test_history_outlasts_the_ring_and_says_where_it_has_less(cleanup, tmp_path, caplog, device):
    streams = {"long": {"history": 60}, "capped": {"history": 60, "history_bytes": 20_000}, "none": {}}
    streams = {name: more | {"spec": "int32[1000]", "capacity": 4} for name, more in streams.items()}
    cleanup.enter_context(rb.Server({"streams": streams, "device": device}))
    for name in streams:
        with rb.Producer("robot", name) as producer:
            for frame in numbered(0, 30, (1000,)).to(device):
                producer.push(frame, timeout=PATIENCE)
                producer.flush(PATIENCE)
    covered = rb.record_last("robot", path := tmp_path / "run.mcap", 60)
    found = {name: numbers(torch.stack([item.frame for item in rb.Recording(path, name)])) for name in streams}
    assert found == {"long": list(range(30)), "capped": [26, 27, 28, 29], "none": [26, 27, 28, 29]}
    assert covered["long"] > covered["capped"] > covered["none"] > 0
    causes = ["Nothing came before", "full at 20000 bytes", "has no history"]
    assert [cause in text for cause, text in zip(causes, caplog.messages, strict=True)] == [True] * 3
    status = rb.status("robot")["streams"]
    assert 16_000 < status["capped"]["history"]["bytes"] <= 20_000 and status["none"]["history"] is None


@pytest.mark.parametrize("format", ["ringbatch", "ros2"])
def test_the_span_begins_at_the_key_frame_before_it(cleanup, tmp_path, format):
    stream = {"spec": video.SPEC, "convert": video.CONVERT, "history": 600}
    cleanup.enter_context(rb.Server({"streams": {"cam": stream}, "device": "cpu"}))
    with rb.Producer("robot", "cam") as producer:
        for number, packet in video.clip("h264", 30):
            if number == 15:
                producer.flush(PATIENCE)
                since = time.monotonic_ns()
            producer.push_encoded(packet, "h264", stamp=number, timeout=PATIENCE)
        producer.flush(PATIENCE)
    output = Output(rb.status("robot"), path := tmp_path / "run.mcap", None, None, format, False, print, last=True)
    with Incident("robot", output, since + SECOND, 1.0, 0.0) as incident, output:
        incident.save(lambda: False)
    same(recorded(path, "cam"), held("robot", "cam")[10:])


@pytest.mark.parametrize("history", [0, 60])
def test_seconds_after_the_trigger_follow_without_a_gap_or_a_repeat(cleanup, tmp_path, history):
    cleanup.enter_context(rb.Server({"streams": {"s": "int32[2]"}, "device": "cpu", "history": history}))
    producer, done = cleanup.enter_context(rb.Producer("robot", "s")), threading.Event()

    def send():
        for frame in numbered(0, 100_000, (2,)):
            producer.push(frame, stamp=time.monotonic_ns(), timeout=PATIENCE)
            if done.wait(0.003):
                return

    (thread := threading.Thread(target=send)).start()
    try:
        wait_until(lambda: rb.status("robot")["streams"]["s"]["frames"] > 5)
        trigger = time.monotonic_ns()
        rb.record_last("robot", path := tmp_path / "run.mcap", after=0.4)
    finally:
        done.set()
        thread.join()
    items = list(rb.Recording(path))
    assert numbers(torch.stack([item.frame for item in items])) == list(range(items[0].seq, items[-1].seq + 1))
    assert items[0].stamp < trigger < items[-1].stamp


def test_a_recorder_that_stops_reading_stalls_nothing_and_learns_what_it_missed(cleanup, monkeypatch):
    monkeypatch.setattr("ringbatch.daemon.input_peer.DEFAULT_BYTES", 3_000_000)
    server = cleanup.enter_context(rb.Server({"streams": {"s": "uint8[1000000]"}, "device": "cpu", "capacity": 4}))
    about = RecordedStream.of(rb.status("robot")["streams"]["s"])
    links = [InputLink("robot", ReadInput("s", None, True), about, WallClock()) for _ in range(MAX_RECORDERS)]
    with pytest.raises(rb.ResourceError, match=f"has {MAX_RECORDERS} recorders"):
        InputLink("robot", ReadInput("s", None, True), about, WallClock())
    with rb.Producer("robot", "s") as producer:
        for _ in range(10):
            producer.push(np.zeros(1_000_000, np.uint8), timeout=PATIENCE)
            producer.flush(PATIENCE)  # Frames that come together are kept or missed together.
    assert not list(links[0].past())
    assert [entry.seq for entry in links[0].fresh()] == [0, 1, 2] and links[0].missed == 7
    server.close()
    wait_until(lambda: not any(thread.name == "ringbatch recorder" for thread in threading.enumerate()))
    for link in links:
        assert not list(link.fresh()) and link.lost
        link.close()


@pytest.mark.slow
def test_after_an_incident_as_a_user_would(serve, tmp_path):
    video.write_clip(tmp_path / "door.mp4")
    (config := tmp_path / "robot.toml").write_text(
        f'[streams.cam]\nspec = "{video.SPEC}"\nconvert = {{ resize = "stretch" }}\nhistory = 30\ncapacity = 8\n'
        '[cameras.door]\nurl = "door.mp4"\nstreams = ["cam"]\ninfo = { K = [90, 0, 80, 0, 90, 48, 0, 0, 1] }\n'
    )
    banner = serve(config).banner
    assert "history: 30 s of its input, in up to 256.0 MB of host memory (history_bytes)." in banner
    assert any(line.startswith("camera door") for line in banner)
    wait_until(lambda: rb.status("robot")["streams"]["cam"]["frames"] > 30)
    path = tmp_path / "incident.mcap"
    saved = run("record", "robot", path, "--last", "--seconds", 30, "--after", 0.3, "--format", "ROS2")
    assert saved.returncode == 0 and 'note: stream "cam" has only' in saved.stderr
    data = rb.Recording(path, "cam")
    assert len(data) > 30 and all(video.is_whole(item.frame) and item.info["K"][0] == 90 for item in data)
    assert f'spec = "{video.SPEC}"' in command("init", path).stdout
    assert command("snapshot", path, "cam", tmp_path / "sheet.png").stdout.startswith("drew 16 frames")
    assert (
        f"ok: all {len(data)} frames" in run("demo", path, "--rate", "max", "--seconds", 60, "--device", "cpu").stdout
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("codec", "b_frames", "more"), [("h264", 2, {"fps": 12}), ("h265", 2, {}), ("mjpeg", 0, {}), ("mpeg4", 0, {})]
)
def test_a_camera_that_loops_is_recorded_as_each_of_its_streams_saw_it(cleanup, tmp_path, codec, b_frames, more):
    url = video.write_clip(tmp_path / "door.mkv", codec, b_frames=b_frames)
    streams = {
        "large": {"spec": video.SPEC, "convert": video.CONVERT | {"originals": True, "max_bytes": 50_000}},
        "small": {"spec": "float32[3,12,20]", "convert": video.CONVERT},
    }
    config = {"streams": streams, "device": "cpu", "history": 600, "capacity": 2000, "hold": 0}
    camera = {"url": str(url), "streams": list(streams), "info": {"serial": 7}} | more
    server = cleanup.enter_context(rb.Server(config | {"cameras": {"door": camera}}))
    cleanup.enter_context(rb.Server(config | {"name": "desk"}))
    wait_until(lambda: rb.status("robot")["streams"]["small"]["frames"] > (15 if more else 60))
    rb.record_last("robot", path := tmp_path / "run.mcap")
    server.reload(config)
    assert command("replay", "desk", path, "--rate", "max", "--end").returncode == 0
    for stream in streams:
        found, live = recorded(path, stream), {label[1]: (frame, label) for frame, label in held("robot", stream)}
        same(found, [live[label[1]] for _, label in found])
        assert (
            len(found) > (10 if more else 55) and [label[1] for _, label in found][:-3] == list(live)[: len(found) - 3]
        )
        if (codec, stream) != ("mjpeg", "small"):  # Alone, that one would be decoded at a smaller scale.
            wait_until(lambda stream=stream, found=found: len(held("desk", stream)) >= len(found))
            same(held("desk", stream), found)


def test_frames_that_a_producer_wrote_into_the_ring_outlast_its_laps(cleanup, tmp_path):
    cleanup.enter_context(rb.Server({"streams": {"s": "int32[10000]"}, "device": "cpu", "capacity": 4, "history": 60}))
    with rb.Producer("robot", "s") as producer:
        producer.extend(numbered(0, 100, (10_000,)), timeout=PATIENCE)
    rb.record_last("robot", path := tmp_path / "run.mcap", format="ringbatch")
    assert numbers(torch.stack([item.frame for item in rb.Recording(path)])) == list(range(100))


def record_through_a_pause(pipe, path):
    try:
        rb.record_last("robot", path, after=4)
    except rb.ResourceError as error:
        pipe.send(str(error))


@pytest.mark.slow
def test_record_last_raises_if_it_was_too_slow_and_the_file_says_where(spawn, tmp_path, monkeypatch):
    # The pause must end well before the recording does, as only a later frame can show the hole.
    monkeypatch.setattr("ringbatch.daemon.input_peer.DEFAULT_BYTES", 4_000_000)
    config = {"streams": {"s": "uint8[100000]"}, "device": "cpu", "history": 1, "capacity": 4}
    with rb.Server(config), rb.Producer("robot", "s", source="cam") as producer:
        producer.push(frame := np.zeros(100_000, np.uint8), timeout=PATIENCE)
        recorder = spawn(record_through_a_pause, path := tmp_path / "run.mcap")
        wait_until(lambda: path.exists() and path.stat().st_size)
        freeze(recorder.process.pid)
        for _ in range(100):
            producer.push(frame, timeout=PATIENCE)
        producer.flush(PATIENCE)
        os.kill(recorder.process.pid, signal.SIGCONT)
        while not recorder.pipe.poll(0.05):
            producer.push(frame, timeout=PATIENCE)
    lacking = int(re.search(r"too slow for (\d+) frames", recorder.hear())[1])
    seqs = [item.seq for item in rb.Recording(path)]
    assert seqs[-1] + 1 - len(seqs) == lacking
