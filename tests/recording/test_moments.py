"""When a recording begins, and where its sources and files join."""

import re
import subprocess
import sys
import threading
import time

import numpy as np

import ringbatch as rb
from ringbatch.files.recording.entry import Entry, RecordedStream
from ringbatch.files.recording.incident import Incident
from ringbatch.files.recording.output import Output
from ringbatch.files.recording.playback import Playback
from ringbatch.files.recording.series import Limits, Series
from ringbatch.files.recording.writer import WriteOptions
from ringbatch.files.source import fail
from ringbatch.frames.chunk import Label
from ringbatch.frames.packet import Packet
from ringbatch.video.bitstream import AccessUnits
from tests.support import video
from tests.support.helpers import PATIENCE, wait_until
from tests.support.recordings import command, held

# The command, with a start-up that takes half a second more.
SLOW_START = """
import atexit, sys, time
while time.process_time() < 0.5: pass
atexit.register(lambda: print("torch" in sys.modules))
from ringbatch.cli.app import main
main()
"""


def packets(source, count):
    units = AccessUnits("h264")
    for at, (number, data) in enumerate(video.clip("h264", count, b_frames=2)):
        label, unit = Label(source, number, number), units.read(data)
        yield Entry("cam", (at + 1) * 40_000_000, label, {}, False, Packet("h264", unit.data, label, unit.key))


def test_the_span_counts_from_the_start_of_the_process_and_notes_say_what_it_lacks(cleanup, tmp_path):
    streams = {"ring": {"capacity": 8000}, "kept": {"history": 60}, "small": {"capacity": 4}, "brief": {"history": 0.3}}
    streams = {name: more | {"spec": "int32[2]"} for name, more in streams.items()}
    cleanup.enter_context(rb.Server({"streams": streams, "device": "cpu"}))
    producers, done = [cleanup.enter_context(rb.Producer("robot", name)) for name in streams], threading.Event()

    def send():
        while not done.wait(0.01):
            for producer in producers:
                producer.push(np.zeros(2, np.int32), stamp=time.monotonic_ns(), timeout=PATIENCE)

    (thread := threading.Thread(target=send)).start()
    try:
        wait_until(lambda: all(one["frames"] > 40 for one in rb.status("robot")["streams"].values()))
        words = ["record", "robot", path := tmp_path / "run.mcap", "--last", "--seconds", "0.4"]
        began = time.monotonic_ns()
        saved = subprocess.run([sys.executable, "-c", SLOW_START, *words], capture_output=True, text=True, timeout=60)
    finally:
        done.set()
        thread.join()
    assert saved.returncode == 0 and saved.stdout.split()[-1] == "False", saved.stderr
    assert [rb.Recording(path, name)[0].stamp < began for name in streams] == [True, True, False, False]
    notes = re.findall(
        r'"(\w+)" has only 0.0 of the 0.4 s .*? while the recorder started', " ".join(saved.stderr.split())
    )
    assert notes == ["small", "brief"]


def test_a_live_recorder_needs_no_torch():
    code = "import sys, ringbatch.files.recording.recorder; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0


def test_b_frames_outlast_any_number_of_packets_from_other_sources():
    entries = [*packets("a", 9), *packets("b", 50), *packets("a", 9)]
    assert len(list(Playback({"cam": None}, fail).all(entries))) == 68


def test_the_files_of_a_series_replay_as_one(cleanup, tmp_path):
    stream = {"spec": video.SPEC, "convert": video.CONVERT}
    options = WriteOptions({"cam": RecordedStream.of(stream)}, "ros2")
    with Series(tmp_path / "run.mcap", options, Limits.checked(None, 0.3, None)) as series:
        for entry in packets("a", 30):
            series.write(entry)
    paths = sorted(tmp_path.glob("run_*.mcap"))
    paths[-1].write_bytes(paths[-1].read_bytes()[:-4])
    cleanup.enter_context(rb.Server({"streams": {"cam": stream}, "device": "cpu", "capacity": 64}))
    sent = command("replay", "robot", "cam", *reversed(paths), "--rate", "max", "--end")
    assert len(paths) > 2 and (sent.returncode, sent.stdout) == (0, "replayed 30 frames\n"), sent.stderr
    assert [label[1] for _, label in held("robot", "cam")] == list(range(30))
    assert sent.stderr.count("unfinished") == 1


def test_a_video_with_no_history_tells_of_the_gap_before_its_next_key_frame(cleanup, tmp_path):
    cleanup.enter_context(
        rb.Server({"streams": {"cam": {"spec": video.SPEC, "convert": video.CONVERT}}, "device": "cpu"})
    )
    producer, clip, notes = cleanup.enter_context(rb.Producer("robot", "cam")), video.clip("h264", 12), []

    def send(part):
        for _, packet in part:
            producer.push_encoded(packet, "h264", timeout=PATIENCE)
        producer.flush(PATIENCE)

    send(clip[:5])
    output = Output(
        rb.status("robot"), path := tmp_path / "run.mcap", None, None, "ros2", False, notes.append, last=True
    )
    with Incident("robot", output, time.monotonic_ns(), None, 60) as incident:
        send(clip[5:])
        with output:
            incident.save(lambda: True)
    assert [item.seq for item in rb.Recording(path)] == [0, 1, 2, 3, 4, 10, 11]
    assert len(notes) == 1 and "next key frame" in notes[0]
