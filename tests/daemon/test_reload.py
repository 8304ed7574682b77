"""Streams and endpoints that come and go while the daemon runs."""

import concurrent.futures
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import psutil
import pytest
import zmq

import ringbatch as rb
from ringbatch.ring.stream import Stream
from tests.support.helpers import PATIENCE, free_port, numbered, numbers, run, wait_until
from tests.support.recordings import command

SPEC = "int32[3,5,7]"
BASE = {"streams": {"kept": SPEC, "s": SPEC}, "device": "cpu", "overflow": "block", "capacity": 8, "listen": "*"}


def with_streams(**streams):
    return BASE | {"streams": {"kept": SPEC, **streams}}


@pytest.fixture
def server(cleanup):
    return cleanup.enter_context(rb.Server(BASE))


@pytest.fixture(params=["lane", "zmq"])
def address(request, server):
    return server.listen[0] if request.param == "zmq" else "robot"


def test_what_is_unchanged_loses_no_frame(server, address):
    def send():
        with rb.Producer(address, "kept") as producer:
            for n in range(600):
                producer.push(numbered(n, n + 1))
            producer.end()

    with concurrent.futures.ThreadPoolExecutor() as pool, rb.Consumer("robot", "kept", 5) as consumer:
        sending, got = pool.submit(send), []
        for number, batch in enumerate(consumer):
            got += numbers(batch.tensor)
            assert not batch.restarted and not batch.redelivered
            if number % 10 == 0:
                server.reload(
                    with_streams(**{f"s{number % 3}": f"uint8[{number + 1}]"}) | {"pull": ["*"] * (number % 3)}
                )
        sending.result(PATIENCE)
    assert got == list(range(600))


def test_a_removed_stream_ends_its_batches_stay_and_its_producers_are_told(server, address):
    with rb.Consumer("robot", "s", 4) as consumer, rb.Producer(address, "s") as producer:
        producer.extend(numbered(0, 6))
        first = consumer.get(PATIENCE)
        producer.flush(PATIENCE)
        assert server.reload(with_streams(new=SPEC)) == {
            "added": ["stream new"],
            "changed": [],
            "removed": ["stream s"],
        }
        assert [numbers(batch.tensor) for batch in consumer] == [[4, 5]] and list(consumer) == []
        with pytest.raises(rb.ConfigError, match='no stream "s" here, only "kept", "new"'):
            producer.push(numbered(6, 7))
            producer.flush(PATIENCE)
        server.reload(BASE)
        producer.push(numbered(7, 8))
        producer.end()
        assert [n for batch in consumer for n in numbers(batch.tensor)][-1] == 7
    assert numbers(first.tensor) == [0, 1, 2, 3]


def test_a_producer_that_was_refused_while_idle_goes_on_once_its_stream_is_back(server, address):
    with rb.Producer(address, "s") as producer:
        producer.connect(PATIENCE)
        server.reload(with_streams(new=SPEC))
        wait_until(lambda: producer._send_loop._failure)
        server.reload(BASE)
        producer.push(numbered(7, 8))
        with rb.Consumer("robot", "s", 1) as consumer:
            assert numbers(consumer.get(PATIENCE).tensor) == [7]


def test_peers_of_a_changed_stream_read_the_rest_and_move_to_its_new_ring(server, address):
    with rb.Consumer("robot", "s", 4) as consumer, rb.Producer(address, "s") as producer:
        producer.extend(numbered(0, 4))
        producer.flush(PATIENCE)
        assert server.reload(with_streams(s={"spec": SPEC, "capacity": 16}))["changed"] == ["stream s"]
        producer.extend(numbered(4, 8))
        batches = [consumer.get(PATIENCE) for _ in range(2)]
    assert [(numbers(b.tensor), b.restarted) for b in batches] == [([0, 1, 2, 3], False), ([4, 5, 6, 7], True)]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"streams": {"new": "uint9[1]"}}, "unknown dtype"),
        ({"streams": {"a": SPEC, "b": "float64[100000,100000]"}}, "Lower capacity"),
        ({"name": "other"}, "without a restart"),
        ({"streams": {"new": SPEC}, "listen": [], "pull": ["*", "ipc:///no/such/folder/x"]}, "can't bind"),
    ],
)
def test_a_bad_config_changes_nothing_and_says_why(server, change, cause):
    before = rb.status("robot")
    with rb.Producer(server.listen[0], "s") as producer:
        with pytest.raises(rb.Error, match=cause):
            server.reload(BASE | change)
        producer.push(numbered(0, 1))
        producer.flush(PATIENCE)
    after = rb.status("robot")
    assert (list(after["streams"]), after["listen"], after["pull"]) == (list(before["streams"]), before["listen"], [])
    assert "the reload changed nothing" in after["last_refusal"]


def test_a_port_can_change_hands_and_comes_back_if_that_fails(cleanup):
    port, taken = free_port(), cleanup.enter_context(cleanup.enter_context(zmq.Context()).socket(zmq.PUSH))
    taken.linger = 0
    server = cleanup.enter_context(rb.Server(BASE | {"listen": port}))
    with pytest.raises(rb.ResourceError, match="already in use"):
        server.reload(BASE | {"listen": [], "pull": port, "inputs": [{"bind": port}]})
    rb.Producer(f"tcp://127.0.0.1:{port}", "s").connect(PATIENCE)
    assert server.reload(BASE | {"listen": [], "inputs": [{"socket": "pull", "bind": port}]})["added"] == [
        f"input tcp://127.0.0.1:{port}"
    ]
    taken.connect(server.inputs[0])
    taken.send_multipart([b"s", msgpack.packb({"shape": [3, 5, 7], "dtype": "int32"}), numbered(3, 4).numpy()])
    assert numbers(rb.peek("robot", "s", timeout=PATIENCE).tensor) == [3]


def test_the_command_and_sighup_read_the_file_again_and_old_rings_are_freed(serve, tmp_path):
    def write(name):
        config.write_text(f'pull = "*"\n[streams.{name}]\nspec = "uint8[100000]"')

    config = tmp_path / "robot.toml"
    write("a")
    daemon = serve(config, "--capacity", "5")
    process = psutil.Process(daemon.pid)

    def rings():
        return sum("memfd" in area.path for area in process.memory_maps(grouped=False))

    before = rings()
    with rb.Producer("robot", "a") as producer, rb.Consumer("robot", "a") as consumer:
        producer.push([0] * 100000)
        consumer.get(PATIENCE)
        write("b")
        assert run("reload").stdout == "added stream b\nremoved stream a\nreloaded\n"
        producer.__exit__(Exception)
    write("c d")
    refused = run("reload", "robot")
    assert refused.returncode == 1 and "not valid TOML" in refused.stderr
    write("c")
    daemon.send_signal(signal.SIGHUP)
    assert daemon.stdout.readline() == "added stream c\n" and rb.status("robot")["streams"]["c"]["capacity"] == 5
    wait_until(lambda: rings() == before)


def test_a_notebook_can_run_its_cell_again():
    rb.Server(BASE)
    first = rb.Server(BASE)
    with pytest.raises(rb.ResourceError, match="replace=True"):
        rb.Server(BASE)
    with rb.Server(with_streams(), replace=True):
        assert first.wait(0) and list(rb.status("robot")["streams"]) == ["kept"]
        first.close()
        assert rb.status("robot")["name"] == "robot"


def blocking(**capacities):
    streams = {"s": {"spec": "int64[]"}, "derived": {"spec": "int64[]", "from": "s"}}
    streams = {name: streams[name] | {"capacity": capacity} for name, capacity in capacities.items()}
    return {"overflow": "block", "device": "cpu", "streams": streams}


def values(consumer):
    return [n for batch in consumer for n in batch.tensor.tolist()]


def send_and_end(count):
    with rb.Producer("robot", "s") as producer:
        for n in range(count):
            producer.push(n)
        producer.end()
        producer.flush()


def test_under_block_a_fast_and_a_slow_consumer_get_every_frame_once_across_a_new_ring(cleanup):
    server, pool = cleanup.enter_context(rb.Server(blocking(s=8))), ThreadPoolExecutor()
    fast, slow = (cleanup.enter_context(rb.Consumer("robot", "s")) for _ in range(2))
    sending, reading = pool.submit(send_and_end, 100), pool.submit(values, fast)
    wait_until(lambda: any(row["frames"] == 16 for row in rb.status("robot")["streams"]["s"]["sources"]))
    server.reload(blocking(s=9))
    wait_until(lambda: rb.status("robot")["streams"]["s"]["frames"] == 9)
    assert values(slow) == reading.result(PATIENCE) == list(range(100))
    sending.result(PATIENCE)


@pytest.mark.parametrize(("parent", "child"), [(17, 4), (16, 5), (17, 5)], ids=["parent", "child", "both"])
def test_a_derived_stream_that_is_behind_loses_no_frame(cleanup, parent, child):
    server = cleanup.enter_context(rb.Server(blocking(s=16, derived=4)))
    consumer = cleanup.enter_context(rb.Consumer("robot", "derived"))
    sending = ThreadPoolExecutor().submit(send_and_end, 60)
    wait_until(lambda: rb.status("robot")["streams"]["s"]["frames"] >= 20)
    assert "lost" not in server.reload(blocking(s=parent, derived=child))
    assert values(consumer) == list(range(60))
    sending.result(PATIENCE)
    assert [stream["gaps"] for stream in rb.status("robot")["streams"].values()] == [0, 0]


def test_a_reload_says_what_a_derived_stream_loses_when_its_parent_gets_another_spec(cleanup):
    server = cleanup.enter_context(rb.Server(blocking(s=16, derived=4)))
    consumer = cleanup.enter_context(rb.Consumer("robot", "derived"))
    consumer.connect(PATIENCE)
    send_and_end(16)
    wait_until(lambda: [row["frames"] for row in rb.status("robot")["streams"]["derived"]["sources"]] >= [8])
    config = blocking(s=16, derived=4)
    for stream in config["streams"].values():
        stream["spec"] = "int32[]"
    lost, got = server.reload(config)["lost"], []
    with pytest.raises(rb.ConfigError, match="came back with int32"):
        for batch in consumer:
            got += batch.tensor.tolist()
    assert got == list(range(len(got))) and rb.status("robot")["streams"]["derived"]["gaps"] == 16 - len(got)
    assert f"{16 - len(got)} unread frames of stream derived" in lost


def test_an_end_survives_a_new_ring(cleanup):
    server = cleanup.enter_context(rb.Server(blocking(s=8)))
    consumer = cleanup.enter_context(rb.Consumer("robot", "s"))
    send_and_end(3)
    server.reload(blocking(s=9))
    assert values(consumer) == [0, 1, 2]
    send_and_end(2)
    assert values(consumer) == [0, 1]


def test_frames_wait_through_a_reload_for_a_consumer_that_has_yet_to_come(cleanup):
    server = cleanup.enter_context(rb.Server(blocking(s=4)))
    producer = cleanup.enter_context(rb.Producer("robot", "s"))
    producer.extend(list(range(7)))
    producer.end()
    wait_until(lambda: any(row["frames"] == 7 for row in rb.status("robot")["streams"]["s"]["sources"]))
    assert "lost" not in server.reload(blocking(s=5))
    batches = [(b.tensor.tolist(), b.restarted, b.redelivered) for b in rb.Consumer("robot", "s", 3)]
    assert batches == [([0, 1, 2], False, False), ([3], False, False), ([4, 5, 6], True, False)]


def test_the_command_tells_of_frames_that_are_lost_with_a_spec(cleanup, tmp_path):
    (config := tmp_path / "robot.toml").write_text(text := 'device = "cpu"\noverflow = "block"\nstreams.s = "int64[]"')
    cleanup.enter_context(rb.Server(config))
    send_and_end(3)
    config.write_text(text.replace("int64", "int32"))
    assert command("reload").stdout == "changed stream s\nlost 3 unread frames of stream s\nreloaded\n"
    assert rb.status("robot")["streams"]["s"]["gaps"] == 3


def test_a_capacity_below_a_consumers_batch_size_is_refused(cleanup):
    server = cleanup.enter_context(rb.Server(blocking(s=16, derived=16)))
    with rb.Consumer("robot", "s", 3), pytest.raises(rb.ConfigError, match="reads batches of 3"):
        server.reload(blocking(s=2, derived=16))
    wait_until(lambda: len(rb.status("robot")["streams"]["s"]["consumers"]) == 1)
    assert server.reload(blocking(s=2, derived=16))["changed"] == ["stream s"]


def converting(capacity, **others):
    stream = {"spec": "uint8[3,2,2]", "convert": {"max_bytes": 1000}, "capacity": capacity}
    return BASE | {"streams": {"s": stream, **others}}


def hold_up_fill(cleanup, monkeypatch, seq, fails=False):
    """Returns the events that the frame is being filled, and that it may be finished."""

    def slow_fill(stream, ticket, piece):
        if piece.label.seq == seq and not filling.is_set():
            filling.set()
            may_finish.wait(PATIENCE)
            if fails:
                raise MemoryError
        return fill(stream, ticket, piece)

    fill, filling, may_finish = Stream.fill, threading.Event(), threading.Event()
    monkeypatch.setattr(Stream, "fill", slow_fill)
    cleanup.callback(may_finish.set)
    return filling, may_finish


@pytest.mark.parametrize("fails", [False, True], ids=["filled", "failed"])
def test_a_derived_stream_that_has_ended_waits_for_a_frame_that_its_old_parent_is_filling(cleanup, monkeypatch, fails):
    derived = {"spec": "uint8[3,2,2]", "from": "s"}
    server = cleanup.enter_context(rb.Server(converting(4, derived=derived)))
    filling, may_finish = hold_up_fill(cleanup, monkeypatch, 1, fails)
    producer = cleanup.enter_context(rb.Producer("robot", "s"))
    consumer = cleanup.enter_context(rb.Consumer("robot", "derived"))
    producer.push(np.full((2, 2, 3), 0, np.uint8), timeout=PATIENCE)
    producer.end()
    assert len(list(consumer)) == 1
    producer.push(np.full((2, 2, 3), 1, np.uint8), timeout=PATIENCE)
    assert filling.wait(PATIENCE)
    producer.close(timeout=0)
    assert "lost" not in server.reload(converting(5, derived=derived))
    may_finish.set()
    with rb.Producer("robot", "s", source="other") as other:
        other.push(np.full((2, 2, 3), 2, np.uint8), timeout=PATIENCE)
    wait_until(lambda: rb.status("robot")["streams"]["derived"]["frames"] == 3 - fails)
    assert rb.peek("robot", "derived", 8).tensor[:, 0, 0, 0].tolist() == ([0, 2] if fails else [0, 1, 2])


@pytest.mark.parametrize("count", [4, 7], ids=["none waits", "some wait"])
@pytest.mark.parametrize("transport", ["lane", "zmq"])
@pytest.mark.parametrize("is_removed", [False, True])
def test_a_frame_that_a_worker_is_filling_during_a_reload_is_delivered_or_counted(
    cleanup, monkeypatch, transport, count, is_removed
):
    server = cleanup.enter_context(rb.Server(converting(4)))
    filling, may_finish = hold_up_fill(cleanup, monkeypatch, 3)
    producer = rb.Producer(server.listen[0] if transport == "zmq" else "robot", "s")
    cleanup.callback(producer.__exit__, Exception)
    for n in range(count):
        producer.push(np.full((2, 2, 3), n, np.uint8), timeout=PATIENCE)
    assert filling.wait(PATIENCE)
    wait_until(lambda: rb.status("robot")["streams"]["s"]["sources"][0]["frames"] == count)
    changes = server.reload(with_streams(s=SPEC) if is_removed else converting(16))
    may_finish.set()
    if is_removed:
        assert changes["lost"] == [f"{count} unread frames of stream s"]
        wait_until(lambda: rb.status("robot")["streams"]["s"]["gaps"] == count)
    else:
        producer.push(np.full((2, 2, 3), count, np.uint8), timeout=PATIENCE)
        producer.end()
        assert [int(batch.tensor[0, 0, 0, 0]) for batch in rb.Consumer("robot", "s")] == list(range(count + 1))


@pytest.mark.parametrize("spec", ["int64[]", "named=int64[]"], ids=["same spec", "another spec"])
def test_an_input_that_is_waiting_for_room_loses_no_frame_uncounted(cleanup, spec):
    inputs = {"inputs": [{"bind": "*", "socket": "pull", "format": "raw", "spec": "int64[]"}]}
    server = cleanup.enter_context(rb.Server(blocking(s=4) | inputs))
    sender = cleanup.enter_context(cleanup.enter_context(zmq.Context()).socket(zmq.PUSH))
    sender.connect(server.inputs[0])
    for number in range(40):
        sender.send(np.int64(number).tobytes())
    arrived = 4 + server._service.contents.streams["s"].queue.depth
    wait_until(lambda: [row["frames"] for row in rb.status("robot")["streams"]["s"]["sources"]] == [arrived])
    config = blocking(s=64) | inputs
    config["streams"]["s"]["spec"] = spec
    assert server.reload(config).get("lost", []) == [f"{arrived} unread frames of stream s"] * (spec != "int64[]")
    got = []
    with rb.Consumer("robot", "s") as consumer:
        while got[-1:] != [39]:
            got += consumer.get(PATIENCE).tensor.tolist()
    gaps = rb.status("robot")["streams"]["s"]["gaps"]
    assert got == list(range(gaps, 40)) and (spec != "int64[]" or not gaps)


@pytest.mark.parametrize("new_parent", ["other", None])
def test_a_derived_stream_gets_what_its_parent_had_before_it_changes_parents(cleanup, new_parent):
    config = blocking(s=16, derived=2)
    config["streams"]["other"] = "int64[]"
    server = cleanup.enter_context(rb.Server(config))
    with rb.Producer("robot", "s") as producer:
        producer.extend(list(range(12)))
        producer.flush(PATIENCE)
    config["streams"]["derived"]["from"] = new_parent
    assert "lost" not in server.reload(config)
    with rb.Producer("robot", new_parent or "derived", source="new") as producer:
        producer.push(12)
    with rb.Consumer("robot", "derived") as consumer:
        got = [int(consumer.get(PATIENCE).tensor) for _ in range(13)]
    assert (got if new_parent else sorted(got)) == list(range(13))


def test_a_new_derived_stream_gets_the_frames_that_wait_in_its_parent(cleanup):
    server = cleanup.enter_context(rb.Server(blocking(s=16)))
    send_and_end(8)
    server.reload(blocking(s=16, derived=4))
    assert values(rb.Consumer("robot", "derived")) == list(range(8))


def test_an_input_keeps_its_socket_and_its_frames_when_its_other_settings_change(cleanup):
    entry = {"bind": "*", "socket": "pull", "format": "raw", "source": "a"}
    server = cleanup.enter_context(rb.Server(blocking(s=4) | {"inputs": [entry]}))
    sender = cleanup.enter_context(cleanup.enter_context(zmq.Context()).socket(zmq.PUSH))
    sender.connect(endpoint := server.inputs[0])
    for number in range(30):
        sender.send(np.int64(number).tobytes())
    wait_until(lambda: rb.status("robot")["streams"]["s"]["frames"] == 4)
    assert server.reload(blocking(s=4) | {"inputs": [entry | {"source": "b"}]})["changed"] == [f"input {endpoint}"]
    with rb.Consumer("robot", "s", 3, copy=True) as consumer:
        batches = [consumer.get(PATIENCE) for _ in range(10)]
    assert [n for batch in batches for n in batch.tensor.tolist()] == list(range(30)) and batches[-1].sources[0] == "b"


def test_metrics_that_come_and_go_are_told_of(cleanup):
    server = cleanup.enter_context(rb.Server(BASE))
    added = server.reload(BASE | {"metrics": free_port()})["added"]
    assert added == [f"metrics {rb.status('robot')['metrics']}"] == server.reload(BASE)["removed"]
