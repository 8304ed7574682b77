import concurrent.futures

import pytest

import ringbatch as rb
from tests.support.helpers import PATIENCE, numbered, numbers, wait_until

SPEC = "int32[3,5,7]"


@pytest.fixture(params=["lane", "zmq"])
def late(request, tmp_path_factory, cleanup):
    """The address of a daemon that is not running yet, and the call that starts it."""
    endpoint = f"ipc://{tmp_path_factory.mktemp('z')}/listen"
    config = {"streams": {"s": SPEC}, "device": "cpu", "listen": endpoint, "capacity": 8, "overflow": "block"}
    return "robot" if request.param == "lane" else endpoint, lambda: cleanup.enter_context(rb.Server(config))


def test_producer_and_consumer_may_start_before_the_daemon(late):
    address, start_daemon = late
    with rb.Producer(address, "s") as producer, rb.Consumer("robot", "s", 4, start="now") as consumer:
        buffer = numbered(0, 1)
        for _ in range(3):
            producer.push(buffer)
            buffer += buffer.numel()
        producer.extend(numbered(3, 30))
        producer.end()
        for wait in (producer.flush, consumer.get):
            with pytest.raises(rb.Timeout, match="Is `ringbatch serve` running"):
                wait(0.02)
        start_daemon()
        assert [n for batch in consumer for n in numbers(batch.tensor)] == list(range(30))


def test_a_frame_pushed_too_early_to_check_is_refused_later(late):
    address, start_daemon = late
    with rb.Producer(address, "s") as producer:
        for frame in (numbered(0, 1), numbered(1, 2).float(), numbered(2, 3)):
            producer.push(frame)
        start_daemon()
        with pytest.raises(rb.FrameError, match="float32"):
            producer.flush(PATIENCE)
        with rb.Consumer("robot", "s", 2) as consumer:
            assert numbers(consumer.get(PATIENCE).tensor) == [0, 2]


def test_frames_that_never_reach_a_daemon_are_not_lost_silently(late):
    producer = rb.Producer(late[0], "s")
    producer.push(numbered(0, 1))
    with pytest.raises(rb.Timeout):
        producer.close(timeout=0.05)
    with pytest.raises(rb.ClosedError):
        producer.push(numbered(0, 1))


def test_an_unknown_stream_is_raised_with_those_that_exist(make_served):
    rig = make_served(SPEC)
    with (
        pytest.raises(rb.ConfigError, match='no stream "lidar" here, only "s"'),
        rb.Producer(rig.address, "lidar") as p,
    ):
        p.push(numbered(0, 1))
        p.flush(PATIENCE)
    with pytest.raises(rb.ConfigError, match='no stream "lidar" here, only "s"'):
        rb.Consumer(rig.name, "lidar")


def test_a_full_ring_is_felt_after_a_bounded_number_of_frames_and_none_is_lost(make_served):
    rig = make_served(SPEC, capacity=4, overflow="block")
    producer = rig.producer()
    rig.extend(numbered(0, 4))
    with pytest.raises(rb.Timeout, match="4 of this call's 10 frames were sent"):
        producer.extend(numbered(4, 14), timeout=0.05)
    producer.end()
    producer.close()
    assert [n for batch in rig.consumer(3) for n in numbers(batch.tensor)] == list(range(8))


def test_closing_frees_a_push_that_waits_in_another_thread(make_served):
    rig = make_served(SPEC, capacity=4, overflow="block")
    producer = rig.producer()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pushing = pool.submit(producer.extend, numbered(0, 99))
        wait_until(lambda: rig.status()["frames"] == 4)
        producer.close()
        assert isinstance(pushing.exception(PATIENCE), rb.ClosedError)


def test_a_stream_ends_when_all_of_its_producers_have_and_can_start_again(make_served):
    rig = make_served(SPEC)
    consumer, first, second = rig.consumer(4), rig.producer("a"), rig.producer("b")
    rig.push(numbered(0, 1), source="a")
    first.end()
    with pytest.raises(rb.Timeout):
        consumer.get(0.05)
    rig.push(numbered(1, 2), source="b")
    second.close()
    assert [numbers(batch.tensor) for batch in consumer] == [[0, 1]]
    rig.extend(numbered(2, 6), source="a")
    assert numbers(consumer.get(PATIENCE).tensor) == [2, 3, 4, 5]


def test_a_loan_is_sent_on_leaving_its_block_and_dropped_on_an_exception(make_served):
    rig = make_served(SPEC, capacity=8)
    producer, consumer = rig.producer(), rig.consumer(1)
    for n in range(20):
        with pytest.raises(KeyError), producer.loan() as frame:
            frame[...] = -1
            raise KeyError
        with producer.loan(stamp=n) as frame:
            frame[...] = numbered(n, n + 1)[0]
            with pytest.raises(rb.ConfigError, match="loan open"):
                producer.push(frame)
        batch = consumer.get(PATIENCE)
        assert numbers(batch.tensor) == batch.stamps.tolist() == batch.seqs.tolist() == [n]
    with pytest.raises(ValueError, match="read-only"):
        frame[0] = 1


def test_a_loan_can_have_several_fields_and_a_length(make_served):
    rig = make_served({"points": "float32[<=9,3]", "label": "int64[]"})
    with rig.producer().loan(2) as frame:
        frame["points"][...], frame["label"][...] = 1.5, 7
    batch = rig.consumer(1).get(PATIENCE)
    assert batch["points"].values.tolist() == [[1.5] * 3] * 2 and batch["label"].tolist() == [7]


def test_a_burst_of_small_frames_keeps_each_frames_stamp(make_served):
    rig = make_served("int64[]", capacity=4096)
    producer = rig.producer()
    for n in range(3000):
        producer.push(n, stamp=2 * n, meta={"n": n} if n % 500 == 0 else None)
    batch = rig.consumer(3000).get(PATIENCE)
    assert batch.tensor.tolist() == batch.seqs.tolist() == (batch.stamps // 2).tolist() == list(range(3000))
    assert [meta["n"] for meta in batch.meta if meta] == list(range(0, 3000, 500))


def test_a_consumer_that_was_there_first_counts_what_it_came_too_late_for():
    with rb.Consumer("robot", "s", 4) as consumer, rb.Server({"streams": {"s": SPEC}, "device": "cpu", "capacity": 4}):
        with rb.Producer("robot", "s") as producer:
            producer.extend(numbered(0, 10))
        batch = consumer.get(PATIENCE)
    assert (numbers(batch.tensor), batch.missed) == ([6, 7, 8, 9], 6)
