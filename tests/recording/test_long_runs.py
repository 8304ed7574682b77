"""Numbered files, the limit on their total, and syncing."""

import os
import shutil
import signal

import numpy as np
import pytest
import torch

import ringbatch as rb
from ringbatch.files.recording.entry import Entry, RecordedStream
from ringbatch.files.recording.series import Limits, Series
from ringbatch.files.recording.writer import FORMATS, WriteOptions, Writer
from ringbatch.frames.check import Offer
from ringbatch.frames.chunk import Label
from ringbatch.frames.packet import Packet
from ringbatch.video.bitstream import AccessUnits
from tests.support import video
from tests.support.helpers import COMMAND, PATIENCE, numbered, numbers, wait_until
from tests.support.recordings import numbered_entry, numbered_options


def noisy(number):
    pixels = np.random.default_rng(number).integers(0, 1 << 31, 5000, np.int32)
    return Entry("s", 1 + number, Label("s", number, number), {"": Offer("int32", pixels)})


@pytest.mark.parametrize("format", FORMATS)
def test_only_the_recorders_own_oldest_files_make_room(tmp_path, format):
    options, limits = numbered_options(format, (5000,)), Limits.checked(100_000, None, 350_000)
    with Series(tmp_path / "run.mcap", options, limits) as earlier:
        earlier.write(noisy(0))
    shutil.copy(earlier.first, tmp_path / "run_0002.mcap")  # Its user wants to keep it.
    (tmp_path / "run_0003.mcap").write_text("somebody else's")
    (tmp_path / "run_0004.mcap").symlink_to(shutil.copy(earlier.first, tmp_path / "other_0004.mcap"))
    others = set(tmp_path.glob("*.mcap")) - {earlier.first}
    with Series(tmp_path / "run.mcap", options, limits) as series:
        for number in range(60):
            series.write(noisy(number))
            assert sum(path.stat().st_size for path in set(tmp_path.glob("*.mcap")) - others) <= 350_000
    assert series.first.name == "run_0005.mcap" and series.frames == 60
    assert others < set(tmp_path.glob("*.mcap")) and not earlier.first.exists()
    ours = sorted(set(tmp_path.glob("*.mcap")) - others)
    seqs = [item.seq for path in ours for item in rb.Recording(path)]
    assert seqs == list(range(60 - len(seqs), 60)) and len(seqs) >= 12
    assert all(path.stat().st_size <= 100_000 for path in ours)


@pytest.mark.parametrize("clip", [("h264", 0), ("h265", 2)], ids=["h264", "h265 with open groups"])
@pytest.mark.parametrize("seconds", [0.35, 0.8])
def test_each_file_of_a_video_decodes_alone_and_no_frame_is_in_two(tmp_path, clip, seconds):
    streams, units = {"cam": RecordedStream.of({"spec": video.SPEC, "convert": video.CONVERT})}, AccessUnits(clip[0])
    with Series(tmp_path / "run.mcap", WriteOptions(streams, "ros2"), Limits.checked(None, seconds, None)) as series:
        for step, (number, data) in enumerate(video.clip(clip[0], 30, clip[1])):
            label, unit = Label("door", number, number), units.read(data)
            series.write(Entry("cam", 1 + step * 10**8, label, {}, False, Packet(clip[0], unit.data, label, unit.key)))
    paths = sorted(tmp_path.glob("run_*.mcap"))
    items = [item for path in paths for item in rb.Recording(path)]
    assert len(paths) > 3 and sorted(item.seq for item in items) == list(range(30))
    assert all(video.number_of(item.frame) == item.seq and video.is_whole(item.frame) for item in items)
    assert sum(len(list(rb.read(path))) for path in paths) == 30


@pytest.mark.slow
def test_what_is_written_is_synced_while_the_file_is_open(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fdatasync", lambda descriptor: synced.append(os.fstat(descriptor).st_size))
    with Writer(path := tmp_path / "run.mcap", numbered_options("ringbatch")) as writer:
        writer.write(numbered_entry(0))
        writer.end_chunk()
        wait_until(lambda: len(rb.Recording(path)) == 1 and path.stat().st_size in synced)


@pytest.mark.slow
def test_a_killed_recorder_of_a_series_loses_no_file_and_its_successor_goes_on(launch, cleanup, tmp_path):
    cleanup.enter_context(rb.Server({"streams": {"s": "int32[2]"}, "device": "cpu", "overflow": "block"}))
    producer, sent = cleanup.enter_context(rb.Producer("robot", "s")), 0
    words = "record", "robot", tmp_path / "run.mcap", "--split-seconds", "0.2", "--keep", "1 GB", "--format", "ros2"

    def found():
        items = [item for path in sorted(tmp_path.glob("run_*")) if path.stat().st_size for item in rb.Recording(path)]
        return numbers(torch.stack([item.frame for item in items])) if items else []

    recorder = launch(*COMMAND, *words)
    assert "run_0001.mcap" in recorder.stderr.readline()
    while not (tmp_path / "run_0003.mcap").exists():
        producer.push(numbered(sent, sent := sent + 1, (2,))[0])
        wait_until(lambda sent=sent: sent - 1 in found())
    recorder.send_signal(signal.SIGKILL)
    recorder.wait(PATIENCE)
    assert found() == list(range(sent))
    assert "run_0004.mcap" in launch(*COMMAND, *words).stderr.readline()
