"""`publish`, `init`, `status`, `top`, `demo` and `rb.read`, with cameras."""

import itertools
import signal
import socket

import pytest

import ringbatch as rb
from ringbatch.frames.packet import Packet
from tests.support.helpers import COMMAND, PATIENCE, run, wait_until
from tests.support.video import CONVERT, SPEC, clip, is_whole, number_of, write_clip


@pytest.fixture
def site(cleanup):
    streams = {"cam": {"spec": SPEC, "convert": CONVERT}, "raw": SPEC}
    config = {"name": "site", "device": "cpu", "listen": "tcp://127.0.0.1:*", "streams": streams}
    server = cleanup.enter_context(rb.Server(config))
    server.config = config
    return server


def test_a_cut_picture_in_an_mjpeg_file_is_reported_and_never_patched(tmp_path):
    parts, errors = [data[: len(data) // 2] if n == 8 else data for n, data in clip("jpeg")], []
    (path := tmp_path / "a.mjpeg").write_bytes(b"".join(parts))
    numbers = [round(frame[:, -8:, :20].mean() / 5) for frame, _ in rb.read(path, on_error=errors.append)]
    assert numbers == [*range(8), *range(9, 20)] and len(errors) == 1


def test_a_camera_that_hangs_up_at_once_still_gives_the_frames_that_it_sent(mjpeg):
    readings = itertools.islice(rb.read(mjpeg.url("short")), 5)
    assert [round(frame[:, :, :20].mean() / 5) for frame, _ in readings] == [0, 1, 2, 0, 1]


@pytest.mark.slow
def test_publish_sends_the_packets_of_videos_as_they_are(site, cleanup, tmp_path):
    files = [write_clip(tmp_path / name, codec, 20, 50, 2) for name, codec in [("a.mp4", "h264"), ("b.ts", "h265")]]
    files += [write_clip(tmp_path / "c.avi", "mpeg4", 20), write_clip(tmp_path / "d.avi", "mjpeg", 20)]
    site._service.contents.streams["cam"].queue.taps.append((tapped := []).append)
    consumer = cleanup.enter_context(rb.Consumer("site", "cam", 80))
    consumer.connect(PATIENCE)
    result = run("publish", site.listen[0], "cam", *files, "--rate", "max", "--end")
    assert result.returncode == 0 and "published 80 frames" in result.stdout, result.stderr
    batch = consumer.get(PATIENCE)
    assert [number_of(frame) for frame in batch.tensor] == [*range(20)] * 4 and all(map(is_whole, batch.tensor))
    assert batch.stamps.tolist() == [stamp for file in files for _, stamp in rb.read(file)]
    assert batch.seqs.tolist() == list(range(80))
    kinds = [item.encoding if isinstance(item, Packet) else "raw" for item in tapped]
    assert [kind for kind, _ in itertools.groupby(kinds)] == ["h264", "h265", "raw", "jpeg"]


@pytest.mark.slow
def test_publish_decodes_for_a_daemon_that_cannot(site, tmp_path, monkeypatch):
    monkeypatch.setattr("ringbatch.ingest.queue.missing_module", lambda: "av")
    site._service.contents.streams["cam"].queue.taps.append(lambda item: kinds.append(type(item)))
    kinds = []
    assert run("publish", "site", "cam", write_clip(tmp_path / "a.mp4"), "--rate", "max").returncode == 0
    assert len(kinds) == 25 and Packet not in kinds


@pytest.mark.slow
@pytest.mark.parametrize("stream", ["cam", "raw"])
def test_publish_reads_several_cameras_at_once_and_shows_no_password(site, launch, rtsp, mjpeg, stream):
    rtsp.camera("door", "h264", 2)
    urls = rtsp.url("door"), *(mjpeg.url(f"good?channel=1&pwd=made-up-{n}") for n in range(2))
    process = launch(*COMMAND, "publish", "site", stream, *urls)

    def sources():
        return [row["source"] for row in rb.status("site")["streams"][stream]["sources"] if row["frames"] > 10]

    wait_until(lambda: len(sources()) == 3)
    with rb.Consumer("site", stream, 3, one_per_source=True) as consumer:
        assert all(map(is_whole, consumer.get(PATIENCE).tensor))
    process.send_signal(signal.SIGTERM)
    assert "made" not in str(process.communicate(timeout=PATIENCE)) + str(rb.status("site"))
    assert f"127.0.0.1:{rtsp.port}/door" in sources() and "/good?channel=1&pwd=made-up-1" in mjpeg.requests


@pytest.mark.slow
def test_ctrl_c_ends_publish_while_a_camera_is_being_opened(site, launch):
    with socket.create_server(("127.0.0.1", 0)) as camera:
        process = launch(*COMMAND, "publish", "site", "cam", f"rtsp://127.0.0.1:{camera.getsockname()[1]}/x")
        camera.settimeout(PATIENCE)
        with camera.accept()[0] as connection:
            assert connection.recv(100).startswith(b"OPTIONS")
            process.send_signal(signal.SIGINT)
            assert process.wait(4) == 130


@pytest.mark.slow
def test_init_status_and_top_show_a_camera_without_its_password(site, mjpeg, tmp_path):
    url = mjpeg.url("good").replace("//", "//admin:made-up@")
    printed = run("init", url).stdout
    assert "uint8[3,96,160]" in printed and "admin:${CAMERA_PASSWORD}@" in printed and "made-up" not in printed
    cameras = {"door": {"url": url, "streams": "cam"}, "gone": {"url": tmp_path / "none.mp4", "streams": "cam"}}
    site.reload(site.config | {"cameras": cameras})
    wait_until(lambda: [row["state"] for row in rb.status("site")["cameras"].values()] == ["live", "reconnecting"])
    for command in ("status", "site"), ("top", "site", "--once", "--interval", 0.1):
        printed = " ".join(run(*command).stdout.split())
        assert "door live" in printed and "camera gone, last error: No such file" in printed
    assert "made-up" not in run("status", "site", "--json").stdout


@pytest.mark.slow
def test_the_demo_takes_several_cameras(mjpeg, tmp_path):
    result = run("demo", mjpeg.url("good"), write_clip(tmp_path / "a.mp4"), "--seconds", 0.5, "--device", "cpu")
    assert result.returncode == 0 and "from 2 cameras" in result.stdout, result.stderr
