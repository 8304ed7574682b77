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
from ringbatch.files.recording import file
from ringbatch.files.source import fail
from tests.support.helpers import COMMAND, PATIENCE, numbered, numbers, run, slow, wait_until

STREAMS = {
    "cam": {"spec": "float32[3,4,4]", "convert": {"resize": "letterbox", "scale": 0.01, "mean": 0.3}},
    "lidar": "points=float32[n<=9,3];kind=bfloat16[];ok=bool[n<=9]",
}
CONFIG = {"streams": STREAMS, "device": "cpu", "overflow": "block", "listen": "*"}


def send_a_little(name):
    """What tests/recording/version_1.mcap was recorded from."""
    with rb.Producer(name, "cam", source="front") as front, rb.Producer(name, "cam", source="r\u00e9ar") as rear:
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
    assert run("record", "robot", path, *how).stdout.startswith("recorded 7 frames")
    target = daemons[1].listen[0] if how else "desk"
    assert run("replay", target, path, "--end").stdout == "replayed 7 frames\n"
    assert contents("desk") == contents("robot")
    assert sum(map(len, rb.Consumer("desk", "cam", 3))) == 4
    with path.open("rb") as opened:
        messages = list(make_reader(opened, validate_crcs=True).iter_messages(topics=["lidar"]))
    assert [len(msgpack.unpackb(message.data)["payloads"][0]) for *_, message in messages] == [108, 0, 24]


def test_files_of_every_version_still_open_whole(daemons):
    for version in range(1, file.VERSION + 1):
        assert (
            run("replay", "desk", Path(__file__).with_name(f"version_{version}.mcap"), "--rate", "max").returncode == 0
        )
    replayed, sent = contents("desk"), contents("robot")
    assert replayed[1] == sent[1] and replayed[0][1:] == sent[0][1:]
    assert torch.allclose(rb.peek("desk", "cam", 4).tensor, rb.peek("robot", "cam", 4).tensor, atol=1e-6)


@pytest.mark.slow
def test_a_file_is_never_replaced_unasked(daemons, tmp_path):
    (path := tmp_path / "run.mcap").write_text("precious")
    refused = run("record", "robot", "cam", path, "--last")
    assert refused.returncode == 1 and "--force" in refused.stderr and path.read_text() == "precious"
    assert run("record", "robot", "cam", path, "--last", "--force").stdout.startswith("recorded 4 frames")


def whole_frames(path):
    cuts = []
    entries = list(file.read(path, fail, cuts.append))
    payloads = [torch.frombuffer(bytearray(entry.message["payloads"][0]), dtype=torch.int32) for entry in entries]
    return numbers(torch.stack(payloads)) if payloads else [], len(cuts)


@pytest.mark.parametrize("fate", ["killed", *slow("interrupted", "out of room")])
def test_a_recorder_that_is_stopped_leaves_all_but_its_last_chunk(launch, tmp_path, cleanup, fate):
    cleanup.enter_context(rb.Server({"streams": {"s": "int32[250000]"}, "device": "cpu", "overflow": "block"}))
    producer, path = cleanup.enter_context(rb.Producer("robot", "s")), tmp_path / "run.mcap"
    recorder = launch(*COMMAND, "record", "robot", path)
    assert recorder.stderr.readline().startswith("recording s")
    if fate == "out of room":
        psutil.Process(recorder.pid).rlimit(resource.RLIMIT_FSIZE, (12_500_000,) * 2)
    producer.extend(numbered(0, 14, (250_000,)))
    if fate == "out of room":
        assert recorder.wait(PATIENCE) == 1 and "File too large. All but its last chunk" in recorder.stderr.read()
    else:
        wait_until(lambda: len(whole_frames(path)[0]) == 14)
        recorder.send_signal(signal.SIGKILL if fate == "killed" else signal.SIGINT)
        recorder.wait(PATIENCE)
    frames, cuts = whole_frames(path)
    assert frames == list(range(len(frames))) and len(frames) >= 8 and cuts == (fate != "interrupted")
    replay = run("replay", "robot", path, "--rate", "max")
    assert (replay.returncode, replay.stdout) == (0, f"replayed {len(frames)} frames\n")


def test_damage_loses_only_its_chunk_and_a_cut_anywhere_gives_no_wrong_frame(tmp_path):
    path = tmp_path / "run.mcap"
    with file.Writer(path, {"s": "int32[2]"}, False) as writer:
        for n in range(3):
            payload = numbered(n, n + 1, (2,)).numpy().tobytes()
            writer.write(
                file.Entry(n, {"stream": "s", "source": f"<{n}>", "seq": n, "stamp": n, "payloads": [payload]})
            )
            writer.end_chunk()
    whole, counts = path.read_bytes(), set()
    for length in range(whole.index(b"<0>"), len(whole)):
        path.write_bytes(whole[:length])
        frames, cuts = whole_frames(path)
        assert frames == list(range(len(frames))) and cuts == 1
        counts.add(len(frames))
    assert counts == {0, 1, 2, 3}
    path.write_bytes(whole.replace(b"<0>", b"<9>"))
    errors = []
    assert [entry.message["seq"] for entry in file.read(path, errors.append, fail)] == [1, 2]
    assert len(errors) == 1 and "damaged chunk" in str(errors[0])


def test_other_files_and_streams_are_refused_by_name(daemons, tmp_path):
    (tmp_path / "text").write_text("no recording at all")
    for name, metadata in (("newer", {"version": "2"}), ("foreign", None)):
        writer = Writer(str(tmp_path / name))
        writer.start()
        metadata and writer.add_metadata("ringbatch", metadata)
        writer.finish()
    for name, cause in [
        ("text", "not an MCAP"),
        ("newer", 'version "2"'),
        ("foreign", "not made by"),
        ("no", "No such"),
    ]:
        with pytest.raises(rb.Error, match=cause):
            list(file.read(tmp_path / name, fail, fail))
    path = shutil.copy(Path(__file__).with_name("version_1.mcap"), tmp_path)
    assert "no frame of ['imu'], only of ['cam', 'lidar']" in run("replay", "desk", "imu", path).stderr
    with rb.Server(CONFIG | {"name": "odd", "streams": STREAMS | {"cam": "uint8[3]"}}):
        partly = run("replay", "odd", path)
    assert partly.stdout == "replayed 3 frames, and 4 were refused\n" and partly.stderr.count("takes uint8[3]") == 1
