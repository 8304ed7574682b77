"""ringbatch.h against a real daemon, under the sanitizers. The first tests also run as C++, and on ARM64."""

import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import ringbatch as rb
from ringbatch.ingest.lane import LanePeer
from ringbatch.protocol.lane import IN_RING
from ringbatch.ring.memory.store import Store
from ringbatch.transform.conversion import Conversion
from tests.c.programs import BAD_FRAME, DROPPED, MISUSE, NOW, OK, REFUSED, SYSTEM, TIMEOUT, numbers_of, pattern
from tests.support import roles
from tests.support.helpers import PATIENCE, ROOT, blocks, freeze, slow, wait_until
from tests.support.isolation import need

everywhere = pytest.mark.parametrize("toolchain", ["sanitizers", *slow("c++", "arm64")])
CONVERT = {"color": "bgr", "resize": "stretch", "max_bytes": 10_000}


def config(spec, **settings):
    return {"device": "cpu", "streams": {"s": {"spec": spec, "overflow": "block", "capacity": 8, **settings}}}


def described(number, reals=0, text="x"):
    return {"n": number, "half": 0.5, "K": list(range(reals)), "t": text}


@pytest.fixture
def daemon(cleanup):
    return lambda spec, **settings: cleanup.enter_context(rb.Server(config(spec, **settings)))


@pytest.fixture
def reader(cleanup):
    return lambda batch_size: cleanup.enter_context(rb.Consumer("robot", "s", batch_size))


@pytest.fixture
def areas(monkeypatch):
    """Where each note said that its frames were."""
    flags, take = [], LanePeer._take
    monkeypatch.setattr(LanePeer, "_take", lambda *call: flags.append(call[4] & IN_RING) or take(*call))
    return flags


@everywhere
@pytest.mark.parametrize(("direct", "area"), [(True, IN_RING), (False, 0)])
def test_pushes_and_loans_of_many_laps_arrive_in_place(driver_of, daemon, reader, areas, direct, area):
    size = 100_003
    daemon(f"uint8[{size}]", capacity=90, direct=direct)  # Large enough for the streaming copy.
    driver, consumer = driver_of("robot", "s", "front"), reader(7)
    for start in range(0, 245, 7):
        driver.push(start, size, frames=6, stamp=-start)
        driver("loan", 0, PATIENCE, size), driver("cancel")
        driver("loan", start + 6, PATIENCE, size), driver("commit", 1 << 62)
        batch = consumer.get(PATIENCE)
        assert numbers_of(batch.tensor) == batch.seqs.tolist() == list(range(start, start + 7))
        assert batch.is_view and batch.stamps.tolist() == [-start] * 6 + [1 << 62] and set(batch.sources) == {"front"}
    assert set(areas) == {area}


@everywhere
def test_small_frames_at_full_speed_all_arrive_before_the_end(driver_of, daemon, reader):
    daemon("float32[16]", capacity=1024)
    driver, consumer, before = driver_of(), reader(251), time.time_ns()
    driver.begin("push", 0, 251 * 40 + 3, NOW, -1, 64), driver.begin("end", -1)
    for index, batch in enumerate(consumer):
        assert numbers_of(batch.tensor) == list(range(251 if index < 40 else 3))
        assert before <= batch.stamps[0] <= batch.stamps[-1] <= time.time_ns()
    assert index == 40 and driver.answer() == driver.answer() == (OK, "float32[16]")


@everywhere
def test_ragged_fields_meta_and_info(driver_of, daemon, reader, areas):
    daemon("points=float32[n<=3000,3];id=int64[];labels=uint8[n<=3000]", capacity=2, hold=2)
    driver, consumer = driver_of(), reader(1)
    for number, rows in enumerate([3000, 0, 17, 2999, 1300] * 6):
        if number % 4 == 0:
            driver("info", number, 20, "größe")
        if number % 3 == 0:
            driver("meta", -number, 0, "x")
        if number % 2:
            driver.push(number, 12 * rows, 8, rows)
        else:
            driver("loan", number, PATIENCE, 36000, 8, 3000)
            driver("shorten", 0, 12 * rows), driver("shorten", 2, rows), driver("commit", NOW)
        batch = consumer.get(PATIENCE)
        assert batch["points"].values.numpy().tobytes() == pattern(number, 12 * rows).tobytes()
        assert batch["labels"].values.tolist() == pattern(number, rows).tolist() and numbers_of(batch["id"]) == [number]
        assert batch.meta[0] == ({} if number % 3 else described(-number))
        assert batch.info[0] == described(number // 4 * 4, 20, "größe")
    assert IN_RING in areas


@everywhere
def test_images_of_any_size_are_converted_as_they_are_for_python(driver_of, daemon, reader):
    daemon("image=float32[3,8,8];spots=uint8[<=9]", convert={"image": CONVERT})
    driver, consumer = driver_of(), reader(2)
    with rb.Producer("robot", "s") as python:
        for number, shape in enumerate([(8, 8, 3), (40, 50, 4), (40, 50, 4), (5, 200, 3)] * 3):
            driver.push(number, "uint8:{},{},{}".format(*shape), number % 9), driver("flush", PATIENCE)
            python.push({"image": pattern(number, np.prod(shape)).reshape(shape), "spots": pattern(number, number % 9)})
            batch = consumer.get(PATIENCE)
            assert batch["image"][0].equal(batch["image"][1]) and batch["image"].std() > 1
            assert batch["spots"].values.tolist() == 2 * pattern(number, number % 9).tolist()


@everywhere
def test_what_was_in_flight_is_sent_again_to_the_next_daemon_with_its_labels(driver_of, spawn, reader):
    settings = config("a=uint8[<=50000];b=uint8[7]")
    (first := spawn(roles.serve, settings)).hear()
    driver = driver_of()
    driver("info", 1, 0, "x"), driver.push(0, 10, 7), driver("flush", PATIENCE)
    freeze(first.process.pid)
    driver.push(1, 4000, 7, frames=2, stamp=5), driver("info", 2, 0, "x"), driver("meta", 3, 0, "x")
    driver.push(3, 4000, 7, stamp=6), driver("loan", 4, PATIENCE, 4000, 7)
    first.kill()
    driver("commit", 7), driver("end", 0, gives=TIMEOUT)
    spawn(roles.serve, settings).hear()
    driver("flush", PATIENCE)
    (batch,) = reader(8)
    assert numbers_of(batch["b"]) == numbers_of(batch["a"].values.reshape(4, -1)) == batch.seqs.tolist() == [1, 2, 3, 4]
    assert batch.redelivered and batch.stamps.tolist() == [5, 5, 6, 7]
    assert [info["n"] for info in batch.info] == [1, 1, 2, 2] and list(batch.meta) == [{}, {}, described(3), {}]


@pytest.mark.parametrize("toolchain", ["c", *slow("arm64")])
def test_the_streaming_copy_agrees_with_memcpy(build, toolchain):
    result = subprocess.run(build("tests/c/copy_edges.c", toolchain), capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "0 wrong of 39424\n")


@pytest.mark.parametrize("toolchain", slow("c", "c++"))
def test_the_manuals_driver_runs(toolchain, tmp_path, build):
    (source := tmp_path / "manual.c").write_text(blocks(ROOT / "docs/c.md", "c")[0])
    with rb.Server({"streams": {"cam": "uint8[3,256,224]"}, "device": "cpu"}):
        subprocess.run(build(source, toolchain), check=True, timeout=PATIENCE)
        assert rb.Consumer("robot", "cam", 100).get(PATIENCE).tensor[:, 2, -1, -1].tolist() == list(range(100))


def test_under_overwrite_frames_are_dropped_and_counted_until_the_daemon_is_back(driver_of, spawn, reader):
    settings = config("uint8[9]", overflow="overwrite")
    (first := spawn(roles.serve, settings)).hear()
    driver = driver_of()
    driver("connect", PATIENCE), freeze(first.process.pid)
    driver.push(0, 9, frames=19, timeout=-1), driver("loan", 19, -1, 9), driver("commit", NOW)
    assert driver("dropped") == "12"
    first.kill()
    assert "20 frames were dropped" in driver("flush", PATIENCE, gives=DROPPED)
    driver.push(20, 9, timeout=-1)
    spawn(roles.serve, settings).hear()
    driver.push(21, 9)
    batch = reader(1).get(PATIENCE)
    assert numbers_of(batch.tensor) == batch.seqs.tolist() == [21] and not batch.redelivered
    assert driver("dropped") == "21" and rb.status("robot")["streams"]["s"]["gaps"] == 21


def test_the_first_frame_after_an_unnoticed_restart_is_not_lost(driver_of, reader):
    driver = driver_of()
    for number in range(2):
        with rb.Server(config("uint8[9]", overflow="overwrite")):
            time.sleep(0.02)  # Calls that come sooner after another don't look at the socket.
            driver.push(number, 9), driver("flush", PATIENCE)
            assert numbers_of(reader(1).get(PATIENCE).tensor) == [number]


def test_reloads_during_loans_lose_no_frame_and_leak_no_memory_or_descriptor(driver_of, daemon, reader):
    server, driver = daemon("uint8[20000]"), driver_of()
    consumer, process, held = reader(1), psutil.Process(driver.process.pid), set()
    for number in range(5):
        driver("loan", number, PATIENCE, 20000)
        server.reload(config("uint8[20000]", capacity=9 + number))
        driver("commit", NOW), driver("flush", PATIENCE)
        assert numbers_of(consumer.get(PATIENCE).tensor) == [number]
        driver("connect", PATIENCE)
        held.add((process.num_fds(), Path(f"/proc/{process.pid}/maps").read_text().count("memfd:ringbatch")))
    assert held == {(4, 8)}  # The standard three and a socket. State, notes, lane and ring, each mapped twice.


def test_a_full_ring_times_out_and_a_waiting_producer_never_wakes(driver_of, daemon, reader):
    daemon("uint8[9]", capacity=4)
    driver = driver_of()
    driver.push(0, 9, frames=8)
    assert "4 frames were still in flight after 0.05 s: a consumer" in driver.push(8, 9, timeout=0.05, gives=TIMEOUT)
    driver.begin("push", 8, 1, NOW, -1, 9)
    process = psutil.Process(driver.process.pid)

    def is_still():
        before = process.num_ctx_switches(), process.cpu_times()
        time.sleep(0.3)
        return (process.num_ctx_switches(), process.cpu_times()) == before

    wait_until(is_still, 5)
    consumer = reader(3)
    assert [n for _ in range(3) for n in numbers_of(consumer.get(PATIENCE).tensor)] == list(range(9))
    assert driver.answer()[0] == OK


def test_close_leaves_frames_with_the_daemon_and_says_if_there_is_none(driver_of, reader):
    with rb.Server(config("uint8[9]", capacity=4)):
        one, other = driver_of(), driver_of()
        one.push(0, 9, frames=8)
        assert one.close() == OK
        consumer = reader(4)
        assert [numbers_of(consumer.get(PATIENCE).tensor) for _ in range(2)] == [[0, 1, 2, 3], [4, 5, 6, 7]]
        consumer.close()
        other.push(0, 9, frames=4), other("flush", PATIENCE), other.push(4, 9)
    assert other.close(0.05) == TIMEOUT


def test_long_meta_waits_for_room_among_the_notes(driver_of, spawn, reader):
    (first := spawn(roles.serve, config("uint8[9]"))).hear()
    driver = driver_of()
    driver("connect", PATIENCE), freeze(first.process.pid)
    for number in range(2):
        driver("meta", number, 6800, "x"), driver.push(number, 9)
    driver("loan", 2, PATIENCE, 9), driver("meta", 2, 6800, "x"), driver("commit", NOW)
    driver("meta", 3, 6800, "x"), driver.push(3, 9, timeout=0, gives=TIMEOUT)
    os.kill(first.process.pid, signal.SIGCONT)
    driver.push(3, 9)
    batch = reader(4).get(PATIENCE)
    assert numbers_of(batch.tensor) == [0, 1, 2, 3] and list(batch.meta) == [described(n, 6800) for n in range(4)]


def test_bad_frames_and_calls_are_named_and_cost_no_other_frame(driver_of, daemon, reader):
    daemon("a=float32[n<=5,3];b=uint8[n<=5];c=uint8[2,3]")
    driver = driver_of("robot", "s", "front")
    for arrays, cause in {
        "12 1": "sent 2 arrays",
        "13 1 6": "sent 13 bytes for field 0. Send up to 5 rows of 12 bytes.",
        "72 6 6": "Send up to 5 rows",
        "12 1 7": "Send 6 bytes",
        "12 2 6": "the lengths 1 and 2. They must agree on n.",
        "int32:1,3,0 1 6": "12 bytes of int32[1,3]",
        "12 1 uint8:3,2,0": "6 bytes of uint8[3,2]",
        "12 1 u8:2,3,0": "Name the dtype as NumPy does",
    }.items():
        driver("meta", 1, 0, "x")
        text = driver.push(0, arrays, gives=BAD_FRAME)
        assert cause in text and text.startswith('stream "s" takes a=float32[n<=5,3];') and '"front"' in text
    for text in "\udcff", "\udcc0\udc80", "\udced\udca0\udc80", "a\udce2\udc82":
        assert "not UTF-8" in driver("meta", 0, 0, text, gives=BAD_FRAME)
    assert "at most 61440 bytes" in driver("info", 0, 7000, "x", gives=BAD_FRAME)
    assert "no loan open" in driver("commit", NOW, gives=MISUSE)
    assert "not nan" in driver("flush", "nan", gives=MISUSE)
    driver("loan", 7, PATIENCE, "float32:2,3,0", 2, "uint8:2,3,0")
    assert "has a loan open" in driver.push(0, 12, 1, 6, gives=MISUSE)
    for field, size in (2, 3), (3, 0), (0, 36), (0, 5):
        assert "can't be shortened" in driver("shorten", field, size, gives=MISUSE)
    driver("commit", NOW), driver("flush", PATIENCE)
    batch = reader(1).get(PATIENCE)
    assert numbers_of(batch["c"]) == [7] and batch.seqs.tolist() == [0] and not batch.meta[0] and not batch.info[0]


@pytest.mark.parametrize("overflow", ["block", "overwrite"])
def test_an_image_that_the_daemon_refuses_fails_its_own_call(driver_of, daemon, reader, overflow, monkeypatch):
    fill = Conversion.fill  # Slowed, so that a good image is still being converted when a bad one comes.
    monkeypatch.setattr(Conversion, "fill", lambda *call: time.sleep(0.02) or fill(*call))
    daemon("uint8[3,8,8]", convert=CONVERT, overflow=overflow)
    driver = driver_of()
    assert "rb_image" in driver.push(0, 300, gives=BAD_FRAME)
    assert "convert.max_bytes" in driver.push(0, "uint8:100,100,3", gives=BAD_FRAME)
    for number in range(2):
        driver.push(number, "uint8:8,8,3")
        for image in "uint8:8,8,2", "uint8:8,8,2", "int64:8,8,3":
            assert "convert" in driver.push(0, image, gives=BAD_FRAME)
    driver.push(2, "uint8:8,8,3"), driver("end", PATIENCE), driver("flush", PATIENCE)
    (batch,) = reader(8)
    assert batch.tensor[:, 2, 0, 0].tolist() == [0, 1, 2] and batch.seqs.tolist() == [0, 4, 8]
    assert not batch.redelivered and driver("dropped") == "6"


def test_a_daemons_reason_for_hanging_up_becomes_the_error(driver_of, daemon):
    daemon("uint8[3,8,8]", convert=CONVERT)
    assert "takes bgr images [H,W,3 or 4]" in driver_of().push(0, "uint8:8,8,2", gives=BAD_FRAME)


def test_flush_tells_of_frames_that_the_daemon_could_not_write(driver_of, daemon, monkeypatch):
    monkeypatch.setattr(Store, "write", lambda *_: bytearray(1 << 60))
    daemon("uint8[9]", direct=False)
    (driver := driver_of()).push(0, 9, frames=3)
    assert '3 frames were dropped, as daemon "robot" couldn\'t write' in driver("flush", PATIENCE, gives=DROPPED)


def test_names_that_lead_nowhere(driver_of):
    driver = driver_of()
    assert "Is `ringbatch serve` running?" in driver.push(0, 9, timeout=0.01, gives=TIMEOUT)
    assert "only this host" in driver_of("tcp://127.0.0.1:5555")("connect", 0, gives=MISUSE)
    assert 'not "a?[2J"' in driver_of("robot", "a\x1b[2J").push(0, 9, gives=MISUSE)
    assert "256 characters" in driver_of("robot", "s", "x" * 257)("end", 0, gives=MISUSE)
    with rb.Server(config("uint8[9]")):
        assert 'no stream "t" here, only "s"' in driver_of("robot", "t")("connect", PATIENCE, gives=REFUSED)
        assert driver("connect", PATIENCE) == "uint8[9]"
    with rb.Server(config("int8[9]")):
        assert "came back with int8[9], where it had uint8[9]" in driver("connect", PATIENCE, gives=REFUSED)


@pytest.mark.parametrize(
    "variables",
    [{"RINGBATCH_DIR": "~/" + "deep/" * 30, "HOME": "{}"}, {"XDG_RUNTIME_DIR": "{}"}, {"TMPDIR": "{}"}],
    ids=lambda variables: next(iter(variables)),
)
def test_it_looks_for_the_socket_where_the_daemon_puts_it(driver_of, daemon, monkeypatch, tmp_path, variables):
    monkeypatch.setattr("tempfile.tempdir", None)
    for name in "RINGBATCH_DIR", "XDG_RUNTIME_DIR", *variables:
        monkeypatch.setenv(name, variables.get(name, "").format(tmp_path))
    daemon("uint8[9]")
    assert driver_of()("connect", PATIENCE) == "uint8[9]" and list(tmp_path.rglob("robot.sock"))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_it_trusts_no_temporary_folder_of_another_user(driver_of, tmp_path):
    (folder := tmp_path / "ringbatch-0").mkdir()
    os.chown(folder, 60001, 60001)
    assert "belongs to another user" in driver_of(env={"TMPDIR": str(tmp_path)})("connect", 0, gives=SYSTEM)


@pytest.mark.parametrize("header", sorted(Path(rb.get_include()).glob("*.h")), ids=lambda path: path.name)
def test_each_header_includes_what_it_needs(header):
    need(shutil.which("cc"), "a C compiler")
    subprocess.run(["cc", "-std=c11", "-Wall", "-Werror", "-fsyntax-only", "-x", "c", header], check=True)
