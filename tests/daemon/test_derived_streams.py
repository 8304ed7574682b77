"""`from`: a stream that is made from another's frames."""

import numpy as np
import pytest

import ringbatch as rb
from tests.support.helpers import PATIENCE, wait_until

SMALL = {"from": "raw", "spec": "float32[3,2,2]", "convert": {"color": "bgr", "resize": "stretch", "scale": 2}}
STREAMS = {"raw": "uint8[4,4,3]", "small": SMALL, "again": {"from": "small", "spec": "float32[3,2,2]"}}


def images(start, stop):
    return np.stack([np.full((4, 4, 3), (n, 1, 2), np.uint8) for n in range(start, stop)])


def test_each_frame_is_converted_once_with_its_labels_and_the_end_follows(device):
    config = {"streams": STREAMS, "device": device, "overflow": "block", "capacity": 8}
    with rb.Server(config), rb.Consumer("robot", "again", 5, copy=True) as consumer:
        with rb.Producer("robot", "raw", source="cam", info={"K": 1}) as producer:
            producer.extend(images(0, 20), stamps=range(20), meta={"gain": 2})
            producer.end()
        batches = list(consumer)
    assert [pixel for b in batches for pixel in b.tensor[:, :, 0, 0].tolist()] == [[4, 2, 2 * n] for n in range(20)]
    last = batches[-1]
    assert (last.sources[0], last.seqs[-1], last.stamps[-1], last.info[0]) == ("cam", 19, 19, {"K": 1})
    assert last.meta[0]["gain"] == 2


def test_ragged_frames_and_several_fields_pass_through():
    spec = "points=int32[n<=4];label=int64[]"
    with rb.Server({"streams": {"a": spec, "b": {"from": "a", "spec": spec}}, "device": "cpu"}):
        with rb.Producer("robot", "a") as producer:
            producer.extend([{"points": [n] * n, "label": n} for n in range(1, 5)])
        batch = rb.Consumer("robot", "b", 4).get(PATIENCE)
    assert [row.tolist() for row in batch["points"]] == [[n] * n for n in range(1, 5)]


def test_a_full_child_costs_an_overwrite_parent_nothing_and_its_losses_are_gaps():
    streams = {"raw": "uint8[4,4,3]", "small": SMALL | {"overflow": "block"}}
    with (
        rb.Server({"streams": streams, "device": "cpu", "capacity": 4}) as server,
        rb.Producer("robot", "raw") as producer,
    ):
        for n in range(50):
            producer.push(images(n, n + 1))
            producer.flush(PATIENCE)
        producer.end()
        got = [n for batch in rb.Consumer("robot", "small") for n in batch.seqs.tolist()]
        assert got[-1] == 49 and got[0] + len(got) + rb.status("robot")["streams"]["small"]["gaps"] == 50
        with pytest.raises(rb.ConfigError, match='made from "raw"'):
            rb.Producer("robot", "small").connect(PATIENCE)
        server.reload({"streams": {"raw": "uint8[4,4,3]"}, "device": "cpu", "capacity": 4})
        wait_until(lambda: not rb.status("robot")["streams"]["raw"]["consumers"])


@pytest.mark.parametrize(
    ("streams", "cause"),
    [
        ({"small": SMALL}, "no such stream"),
        ({"a": {"from": "b", "spec": "uint8[1]"}, "b": {"from": "a", "spec": "uint8[1]"}}, "made from itself"),
        ({"raw": "uint8[3,4,5]", "small": SMALL}, 'can\'t be made from "raw".*convert.layout'),
        ({"raw": "uint8[2]", "b": {"from": "raw", "spec": "uint8[]"}}, "can't be made from"),
    ],
)
def test_a_stream_that_cannot_be_made_from_its_parent_is_refused_at_the_start(streams, cause):
    with pytest.raises(rb.ConfigError, match=cause):
        rb.Server({"streams": streams, "device": "cpu"})


def test_small_frames_that_queued_up_under_several_leases_all_let_go_of_the_parent(cleanup):
    streams = {"s": "int64[]", "derived": {"spec": "int64[]", "from": "s"}}
    cleanup.enter_context(rb.Server({"streams": streams, "device": "cpu", "overflow": "block", "capacity": 8}))
    producer = cleanup.enter_context(rb.Producer("robot", "s"))
    for number in range(12):  # One at a time, so that each has a lease of its own. The last four must wait for room.
        producer.push(number, timeout=PATIENCE)
        wait_until(lambda sent=number + 1: rb.status("robot")["streams"]["s"]["consumers"][0]["received"] == sent)
    consumer = cleanup.enter_context(rb.Consumer("robot", "derived", 4))
    assert [n for _ in range(3) for n in consumer.get(PATIENCE).tensor.tolist()] == list(range(12))
    for first in range(12, 4000, 4):  # Many times round the parent's memory.
        producer.extend(list(range(first, first + 4)), timeout=5)
        assert consumer.get(5).tensor.tolist() == list(range(first, first + 4))
