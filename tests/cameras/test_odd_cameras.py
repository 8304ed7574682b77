"""Cameras and pictures as they really come."""

import io
import itertools
import shutil
import ssl
import subprocess
import time
import urllib.request
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from PIL import Image

import ringbatch as rb
from ringbatch.video.bitstream import AccessUnits
from ringbatch.video.camera import reader
from ringbatch.video.camera.backlog import Backlog
from ringbatch.video.camera.demuxer import Demuxed
from ringbatch.video.camera.http_pictures import jpegs_in
from ringbatch.video.camera.settings import CameraSettings
from ringbatch.video.camera.thinning import Thinning
from ringbatch.video.decoder import Decoder
from tests.cameras.test_cameras import Watcher, all_live, cameras, config
from tests.support import video
from tests.support.helpers import PATIENCE, free_port, freeze, wait_until
from tests.support.odd_cameras import Listener, requests_of, rtsp
from tests.support.video import CONVERT, SPEC, clip, is_whole, number_of, picture, still


def jpeg(**options):
    Image.fromarray(picture(3)).save(file := io.BytesIO(), "JPEG", quality=90, **options)
    return file.getvalue()


def frame_of(data):
    ring = rb.Ring("uint8[3,96,160]", 2, device="cpu", convert={})
    ring.push_encoded(data, "jpeg")
    return ring.consumer().get(0).tensor.numpy()


def before(marker, padding):
    return lambda data: data.replace(marker, padding + marker)


ODDITIES = {
    "zeros before a restart": before(b"\xff\xd1", bytes(12)),
    "other bytes before a restart": before(b"\xff\xd1", b"some padding"),
    "zeros in the header": before(b"\xff\xdb", bytes(608)),
    "zeros before the end": before(b"\xff\xd9", bytes(5000)),
    "no end": lambda data: data[:-2],
    "a zeroed buffer": lambda data: data[:-2] + bytes(9000),
    "no spectral range": lambda data: data.replace(b"\x03\x11\x00\x3f\x00", b"\x03\x11\x00\x00\x00"),
    "an unknown JFIF version": lambda data: data.replace(b"JFIF\0\1", b"JFIF\0\7"),
}


@pytest.mark.parametrize("options", [{}, {"restart_marker_rows": 1}], ids=["plain", "with restarts"])
@pytest.mark.parametrize("oddity", ODDITIES)
def test_a_whole_jpeg_gives_its_frame_and_a_cut_one_never_does(oddity, options):
    data, odd = jpeg(**options), ODDITIES[oddity]
    assert np.array_equal(frame_of(odd(data)), frame_of(data))
    for end in (*range(700, len(data) - 40, 997), data.find(b"\xff\xd3") if options else 700):
        for cut in data[:end] + b"\xff\xd9", data[:end] + data[end + 900 :] + b"\xff\xd9" * (end + 900 > len(data)):
            if options or cut.endswith(data[:end][-9:] + b"\xff\xd9"):  # Else nothing marks where its blocks begin.
                with pytest.raises(rb.FrameError, match="JPEG can't be read"):
                    frame_of(odd(cut))


PARTS = {
    "boundary after": b"Content-Type: image/jpeg\r\n\r\n%b\r\n--edge\r\n",
    "type with an option": b"--edge\r\nContent-Type: image/jpeg;size=160x96\r\n\r\n%b\r\n",
    "no type": b"--edge\r\n\r\n%b\r\n",
    "no boundary": b"%b",
    "wrong length": b"--other\nContent-Length: 7\n\n%b\n",
}


@pytest.mark.parametrize("step", [1, 7, 5000, 10**6])
@pytest.mark.parametrize("part", PARTS)
def test_pictures_are_found_wherever_the_stream_is_cut_into_pieces(part, step):
    small = still(picture(1, (8, 8)), "jpeg")
    with_thumbnail = small[:2] + b"\xff\xe1" + (len(small) + 2).to_bytes(2, "big") + small + small[2:]
    pictures = [small, with_thumbnail, small[:-9], small]
    stream = b"".join(PARTS[part] % each for each in pictures)
    found = list(jpegs_in((stream[at : at + step] for at in range(0, len(stream), step)), PATIENCE))
    assert found[:2] + found[3:] == [small, with_thumbnail, small] and found[2].startswith(pictures[2])


def http(body_of):
    def answer(peer):
        next(requests_of(peer), None)
        peer.sendall(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n")
        for piece in body_of():
            peer.sendall(piece)
            time.sleep(0.02)

    return answer


@pytest.fixture
def listen(cleanup):
    def start(*arguments):
        cleanup.callback((listener := Listener(*arguments)).close)
        return f"127.0.0.1:{listener.port}"

    return start


def test_odd_streams_and_urls_of_one_picture_give_every_frame(cleanup, listen):
    def endless(part):
        return lambda: (part % still(picture(number), "jpeg") for number in itertools.count())

    def single(encoding):
        numbers = itertools.count()
        return lambda: [still(picture(next(numbers)), encoding)]

    bodies = {str(n): endless(part) for n, part in enumerate(PARTS.values())} | {k: single(k) for k in ("jpeg", "png")}
    cleanup.enter_context(rb.Server(config({k: f"http://{listen(http(v))}/a.cgi" for k, v in bodies.items()})))
    (watcher := Watcher(cleanup)).read(5, *bodies)
    assert all(map(watcher.has_every_frame, bodies)) and not any(row["reconnects"] for row in cameras().values())


@pytest.mark.parametrize("encoding", ["h264", "h265"])
def test_video_with_intra_refresh_gives_whole_frames_without_its_key_frame(encoding):
    packets = [data for _, data in clip(encoding, 80, more=":intra-refresh=1:repeat-headers=1")]

    def frames(sent):
        ring = rb.Ring(SPEC, 128, convert=CONVERT, device="cpu")
        for stamp, data in sent:
            ring.push_encoded(data, encoding, stamp=stamp)
        batch = ring.consumer(128, max_wait=0).get(0)
        return dict(zip(batch.stamps.tolist(), batch.tensor.int(), strict=True))

    whole, joined = frames(enumerate(packets)), frames(list(enumerate(packets))[5:])
    assert len(joined) > 30 and all((frame - whole[stamp]).abs().max() < 8 for stamp, frame in joined.items())


def test_the_two_fields_of_an_interlaced_frame_give_one_frame():
    def golomb(value):
        return f"{value + 1:b}".zfill(2 * (value + 1).bit_length() - 1)

    def unit(kind, bits):
        return b"\0\0\0\1" + kind + int(bits.ljust(-(-len(bits) // 8) * 8, "0"), 2).to_bytes(-(-len(bits) // 8), "big")

    # A grey frame of 16x32, whose first field is one block of raw samples. The other fields skip their block.
    sets = unit(b"\x67\x4d\0\x1e", f"11{golomb(2)}{golomb(2)}011001001") + unit(b"\x68", "11001110001110001")
    fields = [sets + unit(b"\x65", f"1{golomb(7)}10000101001{golomb(25)}") + b"\x80" * 385]
    fields += [unit(b"\x41", f"1{golomb(5)}1{at // 2:04b}1{at % 2}0001{golomb(1)}1") for at in range(1, 12)]
    with rb.Ring("uint8[3,32,16]", device="cpu") as ring:
        consumer = ring.consumer(12)
        for field in fields:
            ring.push_encoded(field, "h264")
    assert consumer.get(0).seqs.tolist() == list(range(6))


def test_packets_are_decoded_only_when_the_key_frame_that_would_do_is_late():
    packets = [data for _, data in clip("h264", 100)[:90] + clip("h264", 40, more=":keyint=99")]
    units, thinning, backlog, decoder = AccessUnits("h264"), Thinning(), Backlog(), Decoder()
    decoded, shown, decode, camera = [], [], decoder.decode, SimpleNamespace(settings=CameraSettings(""))
    decoder.decode = lambda packet, _: decoded.append(packet.token) or decode(packet)
    for number, data in enumerate(packets):
        packet = Demuxed("h264", units.read(data), 0, 40_000_000, 0)
        packet.shown = thinning.shows(2.5, number * 40_000_000, 40_000_000, packet.unit)
        stamped = reader.Stamped(packet, 0, thinning.expects_keys, time.monotonic())
        shown += [found.token for run in backlog.decode(stamped, number, decoder, camera) for found in run]
    assert [number // 10 for number in shown] == list(range(13))
    assert [number for number in decoded if 60 <= number < 90] == [60, 70, 80]


def test_a_full_stream_starves_no_other_stream_of_its_camera(cleanup, tmp_path):
    settings = config({"a": {"url": video.write_clip(tmp_path / "a.mp4", count=50), "streams": ["cam", "full"]}})
    settings["streams"]["full"] = {"spec": SPEC, "convert": CONVERT, "capacity": 2, "overflow": "block"}
    cleanup.enter_context(rb.Server(settings))
    (watcher := Watcher(cleanup)).read(40, "a")
    assert watcher.has_every_frame("a") and rb.status("site")["streams"]["full"]["gaps"] > 10
    batch = rb.Consumer("site", "full", 2).get(PATIENCE)
    assert [number_of(frame) for frame in batch.tensor] == [0, 1] and all(map(is_whole, batch.tensor))


@pytest.mark.slow
def test_a_decoder_that_freezes_as_it_starts_is_replaced(cleanup, tmp_path):
    cleanup.enter_context(rb.Server(config({"a": video.write_clip(tmp_path / "a.mp4")})))
    freeze(frozen := wait_until(lambda: cameras()["a"]["pid"]))
    wait_until(lambda: cameras()["a"]["pid"] not in (frozen, None), 15)
    all_live("a")
    assert not psutil.pid_exists(frozen)


def test_status_and_metrics_point_to_the_bad_camera(cleanup, listen, tmp_path):
    packets = [data for _, data in clip("h264", 20)]
    good, small = f"rtsp://{listen(rtsp(packets, rate=50))}/a", video.write_clip(tmp_path / "a.mp4")
    listed = {
        "good": {"url": good, "streams": "cam"},
        "no_key": {"url": f"rtsp://{listen(rtsp(packets[1:9]))}/a", "timeout": 0.5, "streams": "cam"},
        "refused": {"url": small, "streams": "exact"},
        "never": {"url": f"rtsp://127.0.0.1:{free_port()}/a", "streams": "cam"},
    }
    settings = config(listed | {"removed": listed["good"]}, metrics="127.0.0.1:*")
    settings["streams"]["exact"] = "uint8[3,8,8]"
    server = cleanup.enter_context(rb.Server(settings))
    all_live("good", "removed")
    server.reload(settings | {"cameras": listed})
    wait_until(lambda: cameras()["no_key"]["state"] == cameras()["refused"]["state"] == "stalled")
    assert "waits for a key frame" in cameras()["no_key"]["last_error"]
    row = wait_until(lambda: (row := cameras()["good"])["key_interval"] and row["bit_rate"] and row)
    assert (row["codec"], row["size"]) == ("h264", "160x96") and row["key_interval"] == pytest.approx(0.2, abs=0.1)
    text = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(server.metrics).read().decode()
    ages = "".join(line for line in text.splitlines() if line.startswith("ringbatch_source_age_seconds"))
    assert '"never"' in ages and '"good"' in ages and '"removed"' not in ages


@pytest.mark.parametrize("scheme", ["rtsps", "https"])
def test_no_password_is_sent_before_the_certificate_is_trusted(cleanup, listen, tmp_path, scheme):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=localhost"
    subprocess.run(command.split(), cwd=tmp_path, capture_output=True, check=True)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(tmp_path / "cert", tmp_path / "key")
    heard = []
    camera = rtsp([data for _, data in clip("h264")], challenge=lambda request: heard.append(request) or "")
    answer = camera if scheme == "rtsps" else http(lambda: heard.append("") or itertools.repeat(jpeg()))
    url = f"{scheme}://u:made-up@{listen(answer, tls)}/a"
    named, ca = url.replace("127.0.0.1", "localhost"), str(tmp_path / "cert")
    server = cleanup.enter_context(rb.Server(config({"a": named, "b": {"url": url, "ca": ca}})))
    wait_until(lambda: all("certificate" in str(row["last_error"]) for row in cameras().values()))
    assert not heard
    server.reload(config({"a": {"url": named, "ca": ca}, "b": {"url": url, "verify": False}}))
    all_live("a", "b")
    with pytest.raises(rb.ConfigError, match="no certificate in PEM form"):
        server.reload(config({"a": {"url": named, "ca": str(tmp_path / "key")}}))


@pytest.mark.slow
def test_three_refused_logins_are_the_last_until_a_reload_and_a_lacking_digest_is_named(cleanup, listen):
    tries = []

    def challenge(request):
        tries.append(request)
        return 'WWW-Authenticate: Digest realm="cam", nonce="abc", algorithm=SHA-1024'

    settings = config({"a": f"rtsp://u:made-up@{listen(rtsp([], challenge=challenge))}/a"})
    server = cleanup.enter_context(rb.Server(settings))
    wait_until(lambda: "in an hour" in str(cameras()["a"]["last_error"]))
    assert (cameras()["a"]["reconnects"], cameras()["a"]["pid"]) == (3, None)
    assert "SHA-1024" in cameras()["a"]["last_error"]
    before = len(tries)
    server.reload(settings)
    wait_until(lambda: len(tries) > before)
