"""The default format, `record` and `replay`."""

import resource
import shutil
import signal
from pathlib import Path

import msgpack
import numpy as np
import psutil
import pytest
import torch
from mcap.reader import make_reader
from mcap.writer import Writer

import ringbatch as rb
from ringbatch.files.recording.reader import RecordingFile
from ringbatch.files.recording.writer import FORMATS
from ringbatch.files.source import fail
from tests.support import video
from tests.support.helpers import COMMAND, PATIENCE, ROOT, blocks, numbered, numbers, slow, wait_until
from tests.support.recordings import command, held, recorded, same, write_numbered

STREAMS = {
    "cam": {"spec": "float32[3,4,4]", "convert": {"resize": "letterbox", "scale": 0.01, "mean": 0.3}},
    "lidar": "points=float32[n<=9,3];kind=bfloat16[];ok=bool[n<=9]",
}
CONFIG = {"streams": STREAMS, "device": "cpu", "overflow": "block", "listen": "*"}


def send_a_little(name, info=None):
    """What tests/recording/version_*.mcap were recorded from."""
    front, rear = rb.Producer(name, "cam", source="front", info=info), rb.Producer(name, "cam", source="r\u00e9ar")
    with front, rear:
        for n, producer in enumerate([front, rear, rear, front]):
            producer.push(np.full((2, 4, 3), 50 * n, np.uint8), stamp=n - 1, meta={"n": n, 7: [b"\xff", 0.1]})
            producer.flush(PATIENCE)
        front.end()
    for lengths in ([9, 0], [2]):  # The second is a restart, so its seq goes back.
        with rb.Producer(name, "lidar", source="top") as lidar:
            for n in lengths:
                points = torch.full((n, 3), float("nan") if n == 2 else -0.0)
                lidar.push(
                    {"points": points, "kind": torch.tensor(n, dtype=torch.bfloat16), "ok": torch.ones(n, dtype=bool)},
                    stamp=n,
                )
            lidar.flush(PATIENCE)
            lidar.end() if lengths == [2] else None


def contents(name):
    found = []
    for stream in STREAMS:
        batch = rb.peek(name, stream, 99)
        bits = [
            batch[key][row].reshape(-1).view(torch.uint8).tolist()
            for key in list(batch.keys())
            for row in range(len(batch))
        ]
        found.append((bits, batch.sources, batch.seqs.tolist(), batch.stamps.tolist(), batch.meta))
    return found


@pytest.fixture
def daemons(cleanup):
    """The first has had frames, and the second none."""
    pair = [cleanup.enter_context(rb.Server(CONFIG | {"name": name})) for name in ("robot", "desk")]
    send_a_little("robot")
    return pair


@pytest.mark.parametrize("how", [[], ["--last"]], ids=["live", "last"])
def test_a_replay_is_bit_exact_with_sources_seqs_stamps_and_meta(daemons, tmp_path, how):
    path = tmp_path / "run.mcap"
    assert command("record", "robot", path, *how).stdout.startswith("recorded 7 frames")
    target = daemons[1].listen[0] if how else "desk"
    assert command("replay", target, path, "--end").stdout == "replayed 7 frames\n"
    assert contents("desk") == contents("robot")
    assert sum(map(len, rb.Consumer("desk", "cam", 3))) == 4
    with path.open("rb") as opened:
        messages = list(make_reader(opened, validate_crcs=True).iter_messages(topics=["lidar"]))
    assert [len(msgpack.unpackb(message.data)["payloads"][0]) for *_, message in messages] == [108, 0, 24]


INFO = {"K": [2.0, 0, 2, 0, 2, 1, 0, 0, 1]}


@pytest.mark.parametrize("name", ["version_1", "version_1_zstd", "version_2"])
def test_files_of_every_version_still_open_whole(cleanup, name):
    path, info = Path(__file__).with_name(f"{name}.mcap"), None if name == "version_1" else INFO
    streams = STREAMS | {"door": {"spec": video.SPEC, "convert": video.CONVERT}}
    for daemon in ("robot", "desk"):
        cleanup.enter_context(rb.Server(CONFIG | {"name": daemon, "streams": streams}))
    send_a_little("robot", info)
    assert command("replay", "desk", "cam", "lidar", path, "--rate", "max").returncode == 0
    for stream in STREAMS:
        for found in (held("desk", stream), recorded(path, stream)):
            same(found, held("robot", stream), tolerance=1e-6)
    if name == "version_2":
        frames = [(video.number_of(item.frame), item.stamp, item.source) for item in rb.Recording(path, "door")]
        assert frames == [(n, n, source) for source in ("h264", "jpeg") for n in range(3 if source == "h264" else 1)]


def test_each_version_has_its_file():
    assert all(Path(__file__).with_name(f"version_{kind.version}.mcap").exists() for kind in FORMATS.values())


def test_the_manuals_own_reader_reads_a_compressed_file_of_a_camera(cleanup, tmp_path, monkeypatch):
    stream = {"spec": "float32[3,48,80]", "convert": video.CONVERT, "history": 60}
    cleanup.enter_context(rb.Server({"streams": {"cam": stream}, "device": "cpu", "overflow": "block"}))
    with rb.Producer("robot", "cam", info=INFO) as producer:
        for number, packet in video.clip("h264", b_frames=2):
            producer.push_encoded(packet, "h264", stamp=number)
        producer.end()
    wait_until(lambda: len(held("robot", "cam")) == 20)
    monkeypatch.chdir(tmp_path)
    assert "--format ros2 is smaller" in command("record", "robot", "run.mcap", "--last").stderr
    exec(blocks(ROOT / "docs/recording.md", "py")[-1], names := {})
    assert np.array_equal(names["array"], rb.peek("robot", "cam").tensor[0]) and names["frame"]["info"] == INFO
    same(recorded("run.mcap", "cam"), held("robot", "cam"))
    assert Path("run.mcap").stat().st_size < 20 * 4 * 3 * 48 * 80


def test_a_file_is_never_replaced_unasked(daemons, tmp_path):
    (path := tmp_path / "run.mcap").write_text("precious")
    refused = command("record", "robot", "cam", path, "--last")
    assert refused.returncode == 1 and "--force" in refused.stderr and path.read_text() == "precious"
    assert command("record", "robot", "cam", path, "--last", "--force").stdout.startswith("recorded 4 frames")


def whole_frames(path):
    cuts = []
    frames = [entry.fields[""].array for entry in RecordingFile(path).entries(fail, cuts.append)]
    return numbers(torch.from_numpy(np.stack(frames))) if frames else [], len(cuts)


@pytest.mark.parametrize("fate", slow("killed", "interrupted", "out of room"))
def test_a_recorder_that_is_stopped_leaves_all_but_its_last_chunk(launch, tmp_path, cleanup, fate):
    cleanup.enter_context(rb.Server({"streams": {"s": "int32[250000]"}, "device": "cpu", "overflow": "block"}))
    producer, path = cleanup.enter_context(rb.Producer("robot", "s")), tmp_path / "run.mcap"
    recorder = launch(*COMMAND, "record", "robot", path)
    assert recorder.stderr.readline().startswith("recording s")
    if fate == "out of room":
        psutil.Process(recorder.pid).rlimit(resource.RLIMIT_FSIZE, (9_500_000,) * 2)
    producer.extend(numbered(0, 14, (250_000,)))
    if fate == "out of room":
        assert recorder.wait(PATIENCE) == 1 and "File too large. All but its last chunk" in recorder.stderr.read()
    else:
        wait_until(lambda: len(whole_frames(path)[0]) == 14)
        recorder.send_signal(signal.SIGKILL if fate == "killed" else signal.SIGINT)
        recorder.wait(PATIENCE)
    frames, cuts = whole_frames(path)
    assert frames == list(range(len(frames))) and len(frames) >= 7 and cuts == (fate != "interrupted")
    assert len(rb.Recording(path)) == len(list(rb.read(path))) == len(frames)
    replay = command("replay", "robot", path, "--rate", "max")
    assert (replay.returncode, replay.stdout) == (0, f"replayed {len(frames)} frames\n")


@pytest.mark.parametrize("format", FORMATS)
def test_damage_loses_only_its_chunk_and_a_cut_anywhere_gives_no_wrong_frame(tmp_path, format):
    path = write_numbered(tmp_path / "run.mcap", 3, format, per_chunk=1)
    with path.open("rb") as file:
        chunks = make_reader(file).get_summary().chunk_indexes
    whole, counts = path.read_bytes(), set()
    for length in range(chunks[0].chunk_start_offset, len(whole), 13):
        for tail in (b"", bytes(len(whole) - length)):  # A power cut can leave zeros.
            path.unlink()
            path.write_bytes(whole[:length] + tail)
            frames, cuts = whole_frames(path)
            assert frames == list(range(len(frames))) and cuts == 1
            counts.add(len(frames))
        assert len(rb.Recording(path)) == len(frames)
    assert counts == {0, 1, 2, 3}
    path.unlink()
    at = chunks[0].chunk_start_offset + chunks[0].chunk_length - 9
    path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
    errors = []
    assert [stamp for _, stamp in rb.read(path, on_error=errors.append)] == [1, 2]
    assert len(errors) == 1 and "damaged chunk" in str(errors[0])
    with pytest.raises(rb.FrameError, match="damaged chunk"):
        rb.Recording(path)[0]
    assert rb.Recording(path)[1].seq == 1


def test_other_files_and_streams_are_refused_by_name(daemons, tmp_path):
    (tmp_path / "text").write_text("no recording at all")
    for name, metadata in (("newer", {"version": "3"}), ("foreign", None)):
        writer = Writer(str(tmp_path / name))
        writer.start()
        metadata and writer.add_metadata("ringbatch", metadata)
        writer.finish()
    for name, cause in [
        ("text", "not an MCAP"),
        ("newer", 'version "3"'),
        ("foreign", "not made by"),
        ("no", "No such"),
    ]:
        with pytest.raises(rb.Error, match=cause):
            RecordingFile(tmp_path / name)
    path = shutil.copy(Path(__file__).with_name("version_1.mcap"), tmp_path)
    assert "no frame of ['imu'], only of ['cam', 'lidar']" in command("replay", "desk", "imu", path).stderr
    with rb.Server(CONFIG | {"name": "odd", "streams": STREAMS | {"cam": "uint8[3]"}}):
        partly = command("replay", "odd", path)
    assert partly.stdout == "replayed 3 frames, and 4 were refused\n" and partly.stderr.count("takes uint8[3]") == 1


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--format", "bag"], '"ringbatch" or "ros2"'),
        (["--after", "3"], "goes with --last"),
        (["--keep", "plenty"], "a size such as 500MB"),
        (["--keep", "1 MB", "--split-size", "0.6mb"], "room for two files of 600000"),
        (["--split-size", "10"], "at least 100 kB"),
        (["--split-seconds", "nan"], "at least 0.1"),
    ],
)
def test_options_that_make_no_sense_are_refused_before_a_file_is_made(tmp_path, words, cause):
    assert cause in command("record", "robot", tmp_path / "run.mcap", *words).stderr
    assert not list(tmp_path.glob("*.mcap"))
