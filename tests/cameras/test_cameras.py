"""`[cameras.NAME]`, against real servers on loopback."""

import ctypes
import os
import random
import re
import signal
import time
import urllib.request
from collections import defaultdict
from pathlib import Path

import numpy as np
import psutil
import pytest

import ringbatch as rb
from ringbatch.frames.packet import Packet
from tests.support.cameras import PASSWORD, RATE, LossyRelay
from tests.support.helpers import PATIENCE, freeze, wait_until
from tests.support.video import CONVERT, SIZE, SPEC, is_whole, number_of, write_clip


def config(cameras, **more):
    stream = {"spec": SPEC, "convert": CONVERT, "capacity": 1024}
    return {"name": "site", "device": "cpu", "streams": {"cam": stream}, "cameras": cameras} | more


def cameras():
    return rb.status("site")["cameras"]


def all_live(*names):
    wait_until(lambda: all(cameras()[name]["state"] == "live" for name in names))


class Watcher:
    """Keeps what each source has sent, having checked that it is whole."""

    def __init__(self, cleanup, stream="cam"):
        self._consumer = cleanup.enter_context(rb.Consumer("site", stream))
        self._consumer.connect(PATIENCE)
        self.rows = defaultdict(list)

    def read(self, count, *sources):
        """Until each of these has given `count` more."""
        wanted, limit = {name: len(self.rows[name]) + count for name in sources}, time.monotonic() + PATIENCE
        while any(len(self.rows[name]) < total for name, total in wanted.items()):
            assert time.monotonic() < limit, str(cameras())
            batch = self._consumer.get(PATIENCE)
            frame, scale = batch.tensor[0], batch.meta[0]["resize"]["scale"][0]
            assert scale != 0.5 or is_whole(frame)
            age = (batch.arrivals[0] + time.time_ns() - time.monotonic_ns() - batch.stamps[0]) / 1e9
            row = {"number": number_of(frame), "seq": batch.seqs[0], "stamp": batch.stamps[0], "scale": scale}
            self.rows[batch.sources[0]].append(row | {"info": batch.info[0], "read_at": time.time_ns(), "age": age})

    def column(self, source, key):
        return np.array([row[key] for row in self.rows[source]])

    def has_every_frame(self, source, lap=50):
        return set(np.diff(self.column(source, "number")) % lap) == {1} == set(np.diff(self.column(source, "seq")))


def test_files_loop_at_their_own_pace_and_a_reload_leaves_the_other_cameras_alone(cleanup, tmp_path):
    files = {
        "mp4": {"url": write_clip(tmp_path / "a.mp4", "h264", 20, b_frames=2), "info": {"K": [1, 2]}},
        "avi": str(write_clip(tmp_path / "b.avi", "mpeg4", 20)),
    }
    server = cleanup.enter_context(rb.Server(config(files | {"gone": str(tmp_path / "none.mp4")})))
    watcher = Watcher(cleanup)
    watcher.read(10, *files)
    thinned = {"thin": {"url": write_clip(tmp_path / "c.mkv", "h265", 50), "fps": 10}}
    assert server.reload(config(files | thinned)) == {
        "added": ["camera thin"],
        "changed": [],
        "removed": ["camera gone"],
    }
    watcher.read(6, "thin")
    watcher.read(20, *files)
    for name in files:
        assert watcher.has_every_frame(name, lap=20)
        assert np.allclose(np.diff(watcher.column(name, "stamp")), 20e6, atol=1e3)
    assert watcher.rows["mp4"][-1]["info"] == {"K": [1, 2]} and watcher.rows["avi"][0]["info"] == {}
    assert watcher.column("thin", "number")[:6].tolist() == [0, 5, 10, 15, 20, 25]
    assert watcher.column("thin", "seq")[:6].tolist() == list(range(6))
    assert np.all(watcher.column("avi", "stamp") < watcher.column("avi", "read_at"))
    report = wait_until(lambda: (found := cameras()["mp4"])["rate"] and found)
    assert (report["state"], report["reconnects"], report["last_error"]) == ("live", 0, None) and report["cpu"] > 0
    assert rb.status("site")["streams"]["cam"]["gaps"] == 0


def test_a_camera_with_another_url_carries_its_seq_on(cleanup, tmp_path):
    server = cleanup.enter_context(rb.Server(config({"a": write_clip(tmp_path / "a.mp4", b_frames=2)})))
    watcher = Watcher(cleanup)
    watcher.read(5, "a")
    server.reload(config({"a": {"url": write_clip(tmp_path / "b.mp4"), "info": {"v": 2}}}))
    while not watcher.rows["a"][-1]["info"]:
        watcher.read(1, "a")
    steps = np.diff(watcher.column("a", "seq"))
    assert np.all(steps > 0) and rb.status("site")["streams"]["cam"]["gaps"] == np.sum(steps - 1) > 0


def test_a_camera_stays_open_and_loses_nothing_while_its_settings_and_streams_change(cleanup, tmp_path, device):
    entry, small = {"url": write_clip(tmp_path / "a.mp4", count=50, b_frames=2)}, {"spec": SPEC, "convert": CONVERT}

    def changed(step, **more):
        stream = small | {"capacity": 200 + step, "convert": CONVERT | {"originals": step % 3 == 1, "max_bytes": 99999}}
        camera = entry | {"info": {"step": step}, "streams": ["cam", "other"][: 1 + step % 2], "timeout": 5 + step}
        return config({"a": camera | more}, streams={"cam": stream, "other": small}, device=device)

    server = cleanup.enter_context(rb.Server(changed(0)))
    watcher = Watcher(cleanup)
    watcher.read(3, "a")
    for step in range(1, 8):
        assert server.reload(changed(step))["changed"] == ["stream cam", "camera a"]
        while watcher.rows["a"][-1]["info"] != {"step": step}:
            watcher.read(3, "a")
    assert watcher.has_every_frame("a")
    server.reload(changed(7, fps=10))
    while np.diff(watcher.column("a", "stamp")[-6:]).mean() < 80e6:
        watcher.read(1, "a")
    streams = rb.status("site")["streams"]
    assert (cameras()["a"]["reconnects"], streams["cam"]["gaps"], streams["cam"]["refused"]) == (0, 0, 0)
    assert streams["other"]["frames"] and not streams["other"]["refused"]


def test_a_new_ring_does_not_end_a_cameras_stream_that_a_producer_has_ended(cleanup, tmp_path):
    listed = {"a": write_clip(tmp_path / "a.mp4")}
    server = cleanup.enter_context(rb.Server(config(listed)))
    consumer = cleanup.enter_context(rb.Consumer("site", "cam"))
    with rb.Producer("site", "cam") as producer:
        producer.end(), producer.flush(PATIENCE)
    server.reload(config(listed, streams={"cam": {"spec": SPEC, "convert": CONVERT, "capacity": 512}}))
    while not consumer.get(PATIENCE).restarted:
        pass
    assert consumer.get(PATIENCE).sources == ["a"]


def test_cameras_that_hang_or_send_rubbish_harm_no_other(cleanup, mjpeg):
    listed = {name: {"url": mjpeg.url(name), "timeout": 0.4} for name in ("torn", "rubbish", "silent")}
    server = cleanup.enter_context(rb.Server(config(listed | {"good": mjpeg.url("good")}, metrics="127.0.0.1:*")))
    watcher = Watcher(cleanup)
    watcher.read(12, "good", "torn", "silent")
    report = cameras()
    assert watcher.has_every_frame("good") and report["good"]["last_error"] is None
    assert np.array_equal(watcher.column("torn", "number"), watcher.column("torn", "seq") % 50)
    assert report["torn"]["lost"] >= 5 and report["torn"]["last_error"]
    assert report["silent"]["reconnects"] and report["rubbish"]["state"] != "live" and report["rubbish"]["last_error"]
    text = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(server.metrics).read().decode()
    assert 'ringbatch_camera_up{camera="good"} 1.0' in text and 'ringbatch_camera_up{camera="rubbish"} 0.0' in text


@pytest.mark.slow
def test_rtsp_cameras_have_true_stamps_from_their_first_frame(cleanup, rtsp):
    kinds = {"h264": ("h264", 0), "bframes": ("h264", 2), "h265": ("h265", 0), "mjpeg": ("jpeg", 0)}
    listed = {name: rtsp.url(name) for name in kinds} | {"udp": {"url": rtsp.url("h264"), "transport": "UDP"}}
    for name, kind in kinds.items():
        rtsp.camera(name, *kind)
    cleanup.enter_context(rb.Server(config(listed)))
    watcher = Watcher(cleanup)
    watcher.read(10, *listed)
    while {report["clock"] for report in cameras().values()} != {"camera"}:  # This server reports every 10 s.
        assert len(watcher.rows["udp"]) < 30 * RATE
        watcher.read(10, *listed)
    watcher.read(10, *listed)
    for name in listed:
        stamps, frames = watcher.column(name, "stamp"), np.diff(watcher.column(name, "number")) % 50
        assert np.array_equal(frames, np.diff(watcher.column(name, "seq"))) and np.mean(frames == 1) > 0.95, name
        assert np.isclose(np.diff(stamps) / frames, 1e9 / RATE, rtol=0.035).mean() > 0.9, name
        assert -0.05 < np.median(watcher.column(name, "age")) < 0.75, name


@pytest.mark.slow
def test_a_picture_that_lost_a_piece_on_the_network_is_dropped_and_counted(cleanup, rtsp):
    listed = {}
    for encoding in "h264", "h265":
        rtsp.camera(encoding, encoding)
        cleanup.callback((relay := LossyRelay(rtsp)).close)
        listed[encoding] = rtsp.url(encoding).replace(str(rtsp.port), str(relay.port))
    cleanup.enter_context(rb.Server(config(listed)))
    watcher = Watcher(cleanup)
    watcher.read(50, *listed)
    for report in cameras().values():
        assert report["lost"] and "lost on the way" in report["last_error"]


@pytest.mark.slow
def test_a_camera_comes_back_after_its_server_is_killed_or_frozen_or_its_size_changes(cleanup, rtsp, caplog):
    publisher = rtsp.camera("door")
    listed = {"door": {"url": rtsp.url("door"), "timeout": 1}, "wrong": rtsp.url("door", "not-the-password")}
    cleanup.enter_context(rb.Server(config(listed)))
    watcher = Watcher(cleanup)
    all_live("door")
    wait_until(lambda: "401" in str(cameras()["wrong"]["last_error"]))
    for fail, mend in (rtsp.kill, rtsp.start), (lambda: freeze(rtsp.pid), lambda: os.kill(rtsp.pid, signal.SIGCONT)):
        fail()
        wait_until(lambda: cameras()["door"]["state"] == "reconnecting")
        mend()
        all_live("door")
    publisher.size = 2 * SIZE[0], 2 * SIZE[1]
    while not watcher.rows["door"] or watcher.rows["door"][-1]["scale"] != 0.25:
        watcher.read(1, "door")
    assert cameras()["door"]["reconnects"] >= 3 and cameras()["wrong"]["reconnects"] <= 3
    assert np.all(np.diff(watcher.column("door", "stamp")) > 0)
    said = str(rb.status("site")) + caplog.text + str([child.cmdline() for child in psutil.Process().children()])
    assert "is back" in said and PASSWORD[:4] not in said and "not-the-password" not in said


@pytest.mark.slow
def test_a_camera_whose_decoder_crashes_gets_a_process_to_itself(cleanup, mjpeg):
    names = [f"cam{index}" for index in range(10)]
    server = cleanup.enter_context(rb.Server(config({name: {"url": mjpeg.url("good"), "fps": 5} for name in names})))
    all_live(*names)
    before = cameras()
    pid = before["cam0"]["pid"]
    sharing = {name for name in names if before[name]["pid"] == pid}
    assert 1 < len(sharing) < len(names)

    def readers():
        """Only a camera's thread and the main one wait for a socket."""
        threads = [thread.id for thread in psutil.Process(pid).threads() if thread.id != pid]
        return [
            each for each in threads if re.search("poll|sk_wait", Path(f"/proc/{pid}/task/{each}/wchan").read_text())
        ]

    ctypes.CDLL(None).tgkill(pid, wait_until(readers)[0], signal.SIGSEGV)
    wait_until(lambda: all(cameras()[name]["reconnects"] for name in sharing))
    all_live(*names)
    after = cameras()
    (blamed,) = (name for name in names if "crashed" in str(after[name]["last_error"]))
    assert blamed in sharing and [report["pid"] for report in after.values()].count(after[blamed]["pid"]) == 1
    assert not any(after[name]["reconnects"] for name in set(names) - sharing)
    server.close()
    assert not any(psutil.pid_exists(report["pid"]) for report in after.values())


@pytest.mark.slow
def test_a_camera_skips_forward_after_its_ring_has_held_it_up(cleanup, tmp_path):
    settings = config({"file": str(write_clip(tmp_path / "a.mp4", count=50))}, overflow="block")
    settings["streams"]["cam"]["capacity"] = 2
    server = cleanup.enter_context(rb.Server(settings))
    server._service.contents.streams["cam"].queue.taps.append((packets := list[Packet]()).append)
    watcher = Watcher(cleanup)
    watcher.read(1, "file")
    time.sleep(1.5)
    watcher.read(20, "file")

    def has_seen_every_loss():
        """The daemon counts a skip before the consumer comes to it."""
        watcher.read(1, "file")
        status, seqs = rb.status("site"), watcher.column("file", "seq")
        return status["cameras"]["file"]["lost"] == status["streams"]["cam"]["gaps"] == seqs[-1] + 1 - len(seqs) > 25

    wait_until(has_seen_every_loss)
    stamps, seqs = watcher.column("file", "stamp"), watcher.column("file", "seq")
    assert np.all(watcher.column("file", "age")[6:] < 1)
    assert np.array_equal(seqs % 50, watcher.column("file", "number"))
    wait_until(lambda: len(packets) > seqs[-1])
    tapped = packets[: seqs[-1] + 1]
    assert [packet.label.seq for packet in tapped] == list(range(seqs[-1] + 1))
    assert [packet.label.stamps for packet in tapped if packet.shown] == stamps.tolist()


@pytest.mark.slow
def test_one_camera_feeds_several_streams_and_one_that_refuses_it_stops_no_other(cleanup, tmp_path):
    settings = config({"file": {"url": write_clip(tmp_path / "a.mp4"), "streams": ["small", "cam", "plain"]}})
    settings["streams"] |= {"small": "uint8[3,8,8]", "plain": "uint8[3,96,160]"}
    server = cleanup.enter_context(rb.Server(settings))
    watcher = Watcher(cleanup)
    watcher.read(10, "file")
    streams = rb.status("site")["streams"]
    assert watcher.has_every_frame("file", 25) and streams["plain"]["frames"] >= 9
    assert not streams["small"]["frames"] and "set convert.resize" in streams["small"]["last_refusal"]
    settings["streams"]["small"] = {"spec": "uint8[3,8,8]", "convert": CONVERT}
    assert server.reload(settings)["changed"] == ["stream small"]
    wait_until(lambda: rb.status("site")["streams"]["small"]["frames"])


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "pinned"])
def test_no_frame_is_torn_and_no_slot_is_leaked_while_decoders_are_killed_and_cameras_change(cleanup, tmp_path, device):
    path, chance = str(write_clip(tmp_path / "a.mp4", count=50, rate=200, b_frames=2)), random.Random(0)

    def some_cameras(count):
        settings = config(dict.fromkeys(chance.sample("abcdef", count), path), device=device)
        settings["streams"]["cam"]["capacity"] = 8
        return settings

    server = cleanup.enter_context(rb.Server(some_cameras(4)))
    consumer = cleanup.enter_context(rb.Consumer("site", "cam", 4, device="cpu"))
    for turn in range(12):
        server.reload(some_cameras(4))
        for _ in range(10):
            assert all(map(is_whole, consumer.get(PATIENCE).tensor))
        if turn % 3 == 1 and (pids := [report["pid"] for report in cameras().values() if report["pid"]]):
            os.kill(pids[0], signal.SIGKILL)
    server.reload(some_cameras(0))
    wait_until(lambda: not server._service.contents.streams["cam"].ledger.tickets)
    assert "unforeseen" not in str(rb.status("site")) and not server.wait(0)
