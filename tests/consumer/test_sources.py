"""`one_per_source`, and what a source says about itself."""

import numpy as np
import psutil
import pytest

import ringbatch as rb
from tests.support.helpers import PATIENCE, numbered, numbers, wait_until


def test_a_batch_has_the_newest_frame_of_each_source_and_is_a_view_if_they_are_adjacent(make):
    rig = make("int32[3,5,7]")
    consumer = rig.consumer(8, one_per_source=True, max_wait=0)
    for n, source in enumerate("abcabc"):
        rig.push(numbered(n, n + 1), source=source)
    batch = consumer.get(PATIENCE)
    assert (numbers(batch.tensor), batch.sources, batch.is_view, batch.missed) == ([3, 4, 5], list("abc"), True, 3)
    for n, source in enumerate("baa", 6):
        rig.push(numbered(n, n + 1), source=source)
    batch = consumer.get(PATIENCE)
    assert (numbers(batch.tensor), batch.sources, batch.is_view, batch.missed) == ([6, 8], list("ba"), False, 1)


def test_a_dead_source_delays_nobody_for_long_even_without_max_wait(make):
    rig = make("int64[]")
    consumer = rig.consumer(8, one_per_source=True)
    rig.push(0, source="dies")
    assert consumer.get(PATIENCE).sources == ["dies"]
    rig.push(1, source="lives")
    assert consumer.get(PATIENCE).sources == ["lives"]


def test_with_more_sources_than_rows_none_starves(make):
    rig, served = make("int64[]"), []
    consumer = rig.consumer(2, one_per_source=True)
    for n in range(6):
        for source in "abcde":
            rig.push(n, source=source)
        batch = consumer.get(PATIENCE)
        assert batch.tensor.tolist() == [n, n]
        served += batch.sources
    assert all(set(served[at : at + 6]) == set("abcde") for at in (0, 2, 4, 6))


@pytest.mark.parametrize("transport", ["lane", "zmq"])
def test_info_reaches_a_late_consumer_and_survives_the_daemons_restart(cleanup, tmp_path, transport):
    listen = f"ipc://{tmp_path}/listen"
    config = {"listen": listen, "streams": {"s": "int64[]"}, "capacity": 2, "device": "cpu"}
    server = cleanup.enter_context(rb.Server(config))
    address = "robot" if transport == "lane" else listen
    producer = cleanup.enter_context(rb.Producer(address, "s", info={"K": np.eye(2)}))
    for n in range(5):
        producer.push(n, timeout=PATIENCE)
    producer.flush(PATIENCE)
    assert rb.peek("robot", "s", 2).info == [{"K": [[1, 0], [0, 1]]}] * 2
    server.close()
    cleanup.enter_context(rb.Server(config))
    consumer = cleanup.enter_context(rb.Consumer("robot", "s"))
    wait_until(lambda: rb.status("robot")["streams"]["s"]["producers"])
    producer.push(5, timeout=PATIENCE)
    assert consumer.get(PATIENCE).info == [{"K": [[1, 0], [0, 1]]}]
    producer.info = {"K": None}
    producer.push(6, timeout=PATIENCE)
    assert consumer.get(PATIENCE).info == [{"K": None}]


@pytest.mark.parametrize("flag", ["latest", "copy", "redeliver", "one_per_source"])
def test_text_is_no_flag_but_0_and_1_are(flag):
    with rb.Ring("int64[]", device="cpu") as ring:
        with pytest.raises(rb.ConfigError, match=f"{flag} must be True or False"):
            ring.consumer(**{flag: "false"})
        consumers = [ring.consumer(**{flag: value}) for value in (0, 1)]
        ring.push(7)
        assert [consumer.get(PATIENCE).tensor.tolist() for consumer in consumers] == [[7], [7]]


def test_a_group_of_rows_whose_only_worker_restarts_loses_no_frame(make):
    rig, got = make("int64[]", overflow="block"), []
    options = {"sources": ["a", "b"], "tolerance": 0, "group": "g"}
    for n in range(12):
        for source in "ab":
            rig.push(n, source=source, stamp=n)
    for _ in range(6):
        with rig.consumer(**options) as worker:
            got += [worker.get(PATIENCE).tensor.tolist() for _ in range(2)]
    assert got == [[n, n] for n in range(12)]


def test_one_grey_image_with_a_channel_axis_is_one_frame(make):
    rig = make("uint8[1,4,4]", convert={"color": "grey", "resize": "stretch"})
    rig.push(np.full((48, 64, 1), 9, np.uint8))
    rig.extend(np.full((2, 48, 64, 1), 7, np.uint8))
    assert rig.consumer(8, max_wait=0).get(PATIENCE).tensor.flatten(1).tolist() == [[9] * 16, [7] * 16, [7] * 16]


def test_a_converting_producer_touches_only_as_much_lane_as_it_sends(cleanup, serve, tmp_path):
    (tmp_path / "c.toml").write_text('[streams.s]\nspec = "uint8[3,4,4]"\nconvert = { resize = "stretch" }')
    serve(tmp_path / "c.toml")
    producer, image = cleanup.enter_context(rb.Producer("robot", "s")), np.ones((480, 640, 3), np.uint8)
    before = psutil.Process().memory_info().shared
    for _ in range(150):
        producer.push(image, timeout=PATIENCE)
    assert psutil.Process().memory_info().shared - before < 16 << 20
