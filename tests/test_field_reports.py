"""Ways in which other systems of this kind have failed their users. Each test names the report that it answers."""

import gc
import os
import signal
import time

import msgpack
import psutil
import pytest
import zmq

import ringbatch as rb
from tests.support import roles
from tests.support.helpers import PATIENCE, freeze, numbered, numbers, wait_until
from tests.support.relay import Relay

SPEC = "int32[3,5,7]"
CONFIG = {"streams": {"s": SPEC}, "device": "cpu", "listen": "*", "capacity": 8}


def stream():
    return rb.status("robot")["streams"]["s"]


@pytest.fixture
def start(cleanup):
    def start(**settings):
        server = cleanup.enter_context(rb.Server(CONFIG | settings))
        return server, cleanup.enter_context(rb.Producer("robot", "s", source="front"))

    return start


def send(producer, first, stop):
    producer.extend(numbered(first, stop), timeout=PATIENCE)
    producer.flush(PATIENCE)


def test_a_slow_consumer_of_the_latest_sees_no_older_frames_imagezmq_27(start):
    _, producer = start(overflow="block")
    with rb.Consumer("robot", "s", latest=True) as consumer:
        for stop in range(100, 600, 100):
            send(producer, stop - 100, stop)
            batch = consumer.get(PATIENCE)
            assert (numbers(batch.tensor), batch.missed) == ([stop - 1], 99)


def test_a_sender_neither_hangs_in_a_glitch_nor_stays_cut_off_imagezmq_74(start):
    server, _ = start(overflow="block", consumers=0)
    with Relay(server.listen[0]) as relay, rb.Producer(relay.endpoint, "s") as producer:
        producer.connect(PATIENCE)
        relay.swallow()
        with pytest.raises(rb.Timeout, match="8 of this call's 20 frames"):
            producer.extend(numbered(0, 20), timeout=0.1)
        relay.cut()
        send(producer, 8, 20)
    assert (stream()["frames"], stream()["gaps"]) == (20, 0)


@pytest.mark.parametrize("overflow", ["block", "overwrite"])
def test_large_frames_for_a_frozen_daemon_take_bounded_memory_pyzmq_1261(spawn, overflow):
    daemon = spawn(roles.serve, CONFIG | {"streams": {"s": "int32[1000000]"}, "overflow": overflow, "capacity": 64})
    producer, frame = rb.Producer(daemon.hear()[0], "s"), numbered(0, 1, (1_000_000,))
    producer.connect(PATIENCE)
    freeze(daemon.process.pid)
    gc.collect()
    before, taken = psutil.Process().memory_info().rss, 0
    for _ in range(200):
        try:
            producer.push(frame, timeout=0)
            taken += 1
        except rb.Timeout:
            pass
    assert taken - producer.dropped <= 6 and psutil.Process().memory_info().rss - before < 60e6
    producer.__exit__(Exception)


def test_the_time_that_a_frame_spent_in_kernel_buffers_is_reported_libzmq_216(spawn, tmp_path_factory):
    endpoint = f"ipc://{tmp_path_factory.mktemp('z')}/pull"
    daemon = spawn(roles.serve, CONFIG | {"pull": endpoint})
    daemon.hear()
    with zmq.Context() as context, context.socket(zmq.PUSH) as push:
        push.sndhwm = 1
        push.connect(endpoint)
        freeze(daemon.process.pid)
        header = {"shape": [3, 5, 7], "dtype": "int32", "stamp": time.time_ns()}
        push.send_multipart([b"s", msgpack.packb(header), bytes(420)])
        wait_until(lambda: time.time_ns() > header["stamp"] + 0.3e9)
        os.kill(daemon.process.pid, signal.SIGCONT)
        wait_until(lambda: stream()["frames"])
    assert 0.29 < stream()["sources"][0]["delay"] < (time.time_ns() - header["stamp"]) / 1e9


@pytest.mark.parametrize("settings", [{}, {"overflow": "block", "consumer_timeout": 0.2}], ids=["overwrite", "block"])
def test_others_get_every_frame_beside_a_frozen_consumer_libzmq_3280(start, spawn, settings):
    _, producer = start(hold=16, **settings)
    frozen = spawn(roles.read_all, "robot", {"batch_size": 4})
    frozen.hear()
    freeze(frozen.process.pid)
    with rb.Consumer("robot", "s", 4) as consumer:
        for first in range(0, 400, 4):
            send(producer, first, first + 4)
            batch = consumer.get(PATIENCE)
            assert numbers(batch.tensor) == list(range(first, first + 4)) and not batch.missed


def test_the_whole_ring_is_free_after_many_consumers_die_with_batches_iceoryx2_130(start, spawn):
    _, producer = start()
    for first in range(0, 240, 8):
        send(producer, first, first + 8)
        victim = spawn(roles.keep_batches, "robot", 2, {"batch_size": 4})
        assert victim.hear() and victim.hear()
        victim.kill()
    wait_until(lambda: not stream()["held"] and not stream()["consumers"])
    with rb.Consumer("robot", "s", 8, start="now") as consumer:
        for first in range(0, 80, 8):
            send(producer, first, first + 8)
            assert consumer.get(PATIENCE).is_view


def test_all_start_cleanly_after_all_are_killed_iceoryx2_80_149_601(spawn, socket_folder, tmp_path_factory):
    config = CONFIG | {"overflow": "block", "listen": f"ipc://{tmp_path_factory.mktemp('z')}/listen"}
    for _ in range(3):
        daemon = spawn(roles.serve, config)
        daemon.hear()
        producer = spawn(roles.produce, config["listen"], "a", 0, None)
        consumer = spawn(roles.keep_batches, "robot", 1, {"batch_size": 4})
        assert producer.hear() and consumer.hear()
        producer.pipe.send("go")
        assert consumer.hear() == [[0, 1, 2, 3]]
        assert not [area for area in psutil.Process(daemon.process.pid).memory_maps() if "/dev/shm" in area.path]
        for child in (daemon, producer, consumer):
            child.kill()
        assert (socket_folder / "robot.sock").exists()


@pytest.mark.parametrize("death", [signal.SIGKILL, signal.SIGTERM, signal.SIGSEGV])
def test_a_consumers_death_reaches_neither_daemon_nor_producer_iceoryx_1740_rmw_zenoh_220(start, spawn, death):
    server, _ = start(overflow="block", consumers=0)
    producer = spawn(roles.produce, "robot", "a", 0, None)
    producer.hear()
    producer.pipe.send("go")
    for _ in range(3):
        victim = spawn(roles.read_all, "robot", {"batch_size": 2})
        wait_until(lambda: any(consumer["received"] for consumer in stream()["consumers"]))
        os.kill(victim.process.pid, death)
        wait_until(lambda: not stream()["consumers"])
        frames = stream()["frames"]
        wait_until(lambda frames=frames: stream()["frames"] > frames + 100)
    assert producer.process.is_alive() and not server.wait(0)


def test_a_loan_that_its_producer_died_with_is_freed_and_never_published_iceoryx_1936(spawn):
    daemon = spawn(roles.serve, CONFIG)
    daemon.hear()

    def shared_blocks():
        return sum("memfd" in area.path for area in psutil.Process(daemon.process.pid).memory_maps(grouped=False))

    before = shared_blocks()
    for _ in range(5):
        victim = spawn(roles.half_fill_a_loan, "robot")
        victim.hear()
        victim.kill()
    wait_until(lambda: shared_blocks() == before)
    assert numbers(rb.peek("robot", "s", 8).tensor) == [0] * 5


def test_a_batch_can_be_the_newest_frame_of_each_camera_dlstreamer_274(start):
    _, front = start()
    with rb.Producer("robot", "s", source="rear") as rear, rb.Consumer("robot", "s", sources=["rear", "front"]) as rows:
        send(rear, 100, 102)
        send(front, 0, 30)
        assert numbers(rows.get(PATIENCE).tensor) == [101, 29]


def test_a_faulty_camera_holds_up_no_batch_dlstreamer_1108(start):
    _, front = start()
    masked, short = (rb.Consumer("robot", "s", 2, max_wait=0.01, sources=names) for names in (["front", "rear"], None))
    with masked, short:
        send(front, 0, 1)
        assert masked.get(PATIENCE).present.tolist() == [True, False] and len(short.get(PATIENCE)) == 1


def test_sources_come_and_go_deepstream_services_library_1052_353(start):
    server, front = start()
    with rb.Consumer("robot", "s", sources=["front", "rear"], max_wait=0.01) as rows:
        for n in range(6):
            send(front, n, n + 1)
            if n % 2:
                with rb.Producer(server.listen[0], "s", source="rear") as rear:
                    send(rear, n, n + 1)
            assert rows.get(PATIENCE).present.tolist() == [True, bool(n % 2)]


def test_a_gpu_ring_is_shared_with_no_cuda_ipc_call_pytorch_60401_137680(driver, spawn):
    calls = driver.ipc_calls
    with rb.Server(CONFIG | {"device": "cuda"}), rb.Producer("robot", "s") as producer:
        reader = spawn(roles.keep_batches, "robot", 1, {"batch_size": 4})
        send(producer, 0, 4)
        assert reader.hear() and reader.hear() == [[0, 1, 2, 3]]
        with rb.Consumer("robot", "s", 4) as consumer:
            assert consumer.get(PATIENCE).tensor.is_cuda and driver.ipc_calls == calls


def test_processes_that_number_gpus_differently_agree_on_one_pytorch_1707(driver, spawn, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    spawn(roles.serve, CONFIG | {"device": "cuda:1"}).hear()
    with rb.Producer("robot", "s") as producer:
        send(producer, 0, 4)
    seen = {}
    for visible in ("0,1", "1,0", "1", "0"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        seen[visible] = spawn(roles.name_the_gpu, "robot").hear()
    indices = {"0,1": 1, "1,0": 0, "1": 0, "0": 0}  # The last can't see the ring, and gets copies.
    assert seen == {visible: (index, [0, 1, 2, 3]) for visible, index in indices.items()}
