"""`rb.record` and `--from-now` hold what arrived within them, and nothing else."""

import itertools
import signal
import threading

import numpy as np
import pytest
import torch

import ringbatch as rb
from ringbatch.files.recording.reader import RecordingFile
from ringbatch.files.source import fail
from tests.support import video
from tests.support.helpers import COMMAND, PATIENCE, wait_until
from tests.support.recordings import command, held, recorded, same

FORMATS = pytest.mark.parametrize("format", ["ros2", "ringbatch"])
CAMERA = {"spec": video.SPEC, "convert": video.CONVERT}


def served(cleanup, **streams):
    cleanup.enter_context(rb.Server({"streams": streams, "device": "cpu", "capacity": 4096}))
    return [cleanup.enter_context(rb.Producer("robot", stream, source=stream)) for stream in streams]


@FORMATS
@pytest.mark.parametrize("overflow", ["overwrite", "block"])
def test_a_block_has_its_own_frames_and_none_from_before_or_between(cleanup, tmp_path, format, overflow):
    settings = {"overflow": overflow}
    numbers, camera, _ = served(cleanup, n={"spec": "int64[]", **settings}, cam=CAMERA | settings, silent="uint8[1]")

    def send(first, stop):
        for number in range(first, stop):
            numbers.push(number, stamp=number)
            camera.push(video.picture(number), stamp=number)
        numbers.flush(PATIENCE), camera.flush(PATIENCE)

    for episode in range(3):
        send(10 * episode, 10 * episode + 2)
        with rb.record("robot", tmp_path / f"{episode}.mcap", format=format):
            send(10 * episode + 2, 10 * episode + 6)
            numbers.end()
            send(10 * episode + 6, 10 * episode + 10)
    for episode, stream in itertools.product(range(3), ("n", "cam")):
        same(recorded(tmp_path / f"{episode}.mcap", stream), held("robot", stream)[10 * episode + 2 :][:8])


@FORMATS
def test_back_to_back_episodes_of_running_sensors_neither_overlap_nor_lose_a_frame(cleanup, tmp_path, format):
    numbers, raw, packets = served(cleanup, n="int64[]", raw=CAMERA, h264=CAMERA)
    stop, sent, clip, picture = threading.Event(), [0], video.clip("h264", 50), video.picture(0)

    def sensors():
        while not stop.wait(0.01):
            numbers.push(sent[0]), raw.push(picture), packets.push_encoded(clip[sent[0] % 50][1], "h264")
            sent[0] += 1

    (thread := threading.Thread(target=sensors)).start()
    cleanup.callback(thread.join)
    cleanup.callback(stop.set)
    wait_until(lambda: sent[0] > 13 and rb.status("robot")["streams"]["h264"]["frames"] > 13)
    paths = [tmp_path / f"{episode}.mcap" for episode in range(4)]
    for path in paths:
        with rb.record("robot", path, format=format):
            wait_until(lambda before=sent[0]: sent[0] > before + 7)
    stop.set()
    for stream in "n", "raw", "h264":
        frames = [frame for path in paths for frame in recorded(path, stream)]
        first = frames[0][1][1]
        assert first > 10
        same(frames, held("robot", stream)[first:][: len(frames)])


@pytest.mark.parametrize("encoding", ["h264", "h265"])
@pytest.mark.parametrize("more", ["", ":intra-refresh=1"])
def test_video_begins_between_key_frames_as_packets_even_with_no_history(cleanup, tmp_path, encoding, more):
    (camera,), clip = served(cleanup, cam=CAMERA), video.clip(encoding, 70, more=more)

    def send(part):
        for number, packet in part:
            camera.push_encoded(packet, encoding, stamp=number, timeout=PATIENCE)
        camera.flush(PATIENCE)

    send(clip[:55])
    with rb.record("robot", path := tmp_path / "run.mcap"):
        send(clip[55:])
    same(recorded(path, "cam"), held("robot", "cam")[55:])
    assert all(entry.packet for entry in RecordingFile(path).entries(fail, fail))


def test_the_command_from_now_leaves_out_the_ring_and_keeps_all_up_to_ctrl_c(cleanup, launch, tmp_path):
    (numbers,) = served(cleanup, n="int64[]")
    numbers.extend(np.arange(5))
    numbers.flush(PATIENCE)
    recorder = launch(*COMMAND, "record", "robot", path := tmp_path / "run.mcap", "--from-now")
    assert recorder.stderr.readline().startswith("recording")
    numbers.extend(np.arange(5, 9))
    numbers.flush(PATIENCE)
    recorder.send_signal(signal.SIGINT)
    assert recorder.wait(PATIENCE) == 0
    assert [int(item.frame) for item in rb.Recording(path)] == [5, 6, 7, 8]


def test_a_block_that_fails_or_loses_its_daemon_keeps_what_it_had(cleanup, tmp_path):
    server = cleanup.enter_context(rb.Server({"streams": {"n": "int64[]"}, "device": "cpu"}))
    producer = cleanup.enter_context(rb.Producer("robot", "n"))
    with pytest.raises(ZeroDivisionError), rb.record("robot", tmp_path / "a.mcap"):
        producer.push(1), producer.flush(PATIENCE), 1 / 0
    with rb.record("robot", tmp_path / "b.mcap"):
        producer.push(2), producer.close()
        wait_until(lambda: not rb.status("robot")["streams"]["n"]["unread"])
        server.close()
    assert [[int(item.frame) for item in rb.Recording(tmp_path / f"{name}.mcap")] for name in "ab"] == [[1], [2]]


@pytest.fixture
def two_sources(cleanup, tmp_path):
    served(cleanup, n={"spec": "int64[]", "history": 60}, other="uint8[1]")
    producers = [cleanup.enter_context(rb.Producer("robot", "n", source=source)) for source in "ab"]
    for number in range(12):
        producers[number % 2].push(number, stamp=100 - number)
        producers[number % 2].flush(PATIENCE)
    return tmp_path / "run.mcap"


def test_a_source_can_be_chosen_as_it_is_recorded(two_sources):
    rb.record_last("robot", two_sources, source="b")
    assert [int(item.frame) for item in rb.Recording(two_sources)] == [1, 3, 5, 7, 9, 11]
    assert 'only of ["a", "b"]' in command("record", "robot", two_sources, "--last", "--source", "c").stderr.replace(
        "'", '"'
    )


@FORMATS
def test_slices_stamps_and_sources_of_a_recording_are_those_of_a_list(two_sources, format):
    rb.record_last("robot", two_sources, format=format)
    for options in {}, {"source": "b"}, {"clip": 2}, {"clip": 3, "step": 2, "source": "a"}:
        data = rb.Recording(two_sources, "n", **options)
        items = list(data)
        assert items and {item.source for item in items} == set(options.get("source", "ab"))
        for part in slice(None), slice(1, 4), slice(None, None, -2), slice(50, None):
            stamps = [torch.as_tensor(item.stamp).tolist() for item in items[part]]
            assert data[part].stamps.tolist() == stamps == [torch.as_tensor(it.stamp).tolist() for it in data[part]]
    with pytest.raises(rb.ConfigError, match=r"only of.*a.*b"):
        rb.Recording(two_sources, "n", source="c")


@pytest.mark.parametrize("name", ["version_1.mcap", "version_2.mcap"])
def test_recordings_of_earlier_releases_have_stamps_too(name, request):
    path = request.path.with_name(name)
    for stream in RecordingFile(path).streams:
        data = rb.Recording(path, stream)
        assert data.stamps.tolist() == [item.stamp for item in data]


@pytest.mark.parametrize(("side", "is_noted"), [(48, False), (480, True)])
def test_the_default_format_tells_when_it_is_ten_times_as_large(cleanup, tmp_path, side, is_noted):
    (camera,) = served(cleanup, cam={"spec": f"uint8[3,{side},{side}]", "convert": video.CONVERT, "capacity": 4})
    camera.push(video.picture(0))
    camera.end()
    assert ("--format ros2" in command("record", "robot", tmp_path / "a.mcap").stderr) == is_noted
    assert "note" not in command("record", "robot", tmp_path / "b.mcap", "--format", "ros2").stderr


def test_frames_from_before_an_episode_that_a_full_ring_drops_are_not_its_loss(cleanup, tmp_path):
    (numbers,) = served(cleanup, n={"spec": "int64[]", "capacity": 16})
    numbers.extend(np.arange(16)), numbers.flush(PATIENCE)
    for episode in range(10):
        with rb.record("robot", tmp_path / f"{episode}.mcap"):
            numbers.extend(np.arange(16)), numbers.flush(PATIENCE)
    assert {len(rb.Recording(path)) for path in tmp_path.glob("*.mcap")} == {16}


def test_a_recorder_that_starts_between_key_frames_has_the_video_at_once(cleanup, tmp_path):
    (camera,) = served(cleanup, cam=CAMERA)
    for _, packet in video.clip("h264")[:5]:
        camera.push_encoded(packet, "h264", timeout=PATIENCE)
    camera.end(), camera.flush(PATIENCE)
    command("record", "robot", path := tmp_path / "run.mcap", "--format", "ros2")
    same(recorded(path, "cam"), held("robot", "cam"))
