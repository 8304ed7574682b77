"""Several fields and ragged frames, on every transport and device."""

import msgpack
import numpy as np
import pytest
import torch
import zmq

import ringbatch as rb
from tests.support.helpers import PATIENCE

LIDAR = {"points": "float32[n<=250000,3]", "labels": "int64[n<=250000,1]"}


def cloud(length):
    return {"points": torch.rand(length, 3), "labels": torch.randint(20, (length, 1))}


def test_uneven_chunks_come_out_as_even_batches_with_their_labels(make):
    rig = make({"image": "float32[3,28,28]", "label": "int64[]"})
    images, labels = torch.rand(88, 3, 28, 28), torch.arange(88)
    for part in (slice(54), slice(54, 88)):
        rig.extend({"label": labels[part], "image": images[part]})
    rig.end()
    batches = list(rig.consumer(22))
    assert [(len(batch), batch.is_view) for batch in batches] == [(22, True)] * 4
    assert torch.equal(torch.cat([batch["image"] for batch in batches]).cpu(), images)
    assert torch.equal(torch.cat([batch["label"] for batch in batches]).cpu(), labels)
    with pytest.raises(rb.ConfigError, match="several fields"):
        batches[0].tensor.sum()
    with pytest.raises(KeyError, match="It has"):
        batches[0]["lable"]


def test_clouds_are_views_equal_to_cat_across_the_wrap(make):
    rig = make(LIDAR, capacity=3, hold=6)
    consumer = rig.consumer(3)
    for _ in range(6):
        clouds = [cloud(215146), cloud(0), cloud(213377)]
        rig.extend(clouds)
        batch = consumer.get(PATIENCE)
        assert batch.is_view and batch["points"].offsets.tolist() == [0, 215146, 215146, 428523]
        for name in LIDAR:
            assert torch.equal(batch[name].values.cpu(), torch.cat([frame[name] for frame in clouds]))


def test_a_ragged_field_in_each_of_its_forms(make):
    rig = make("int64[<=4,1]")
    rig.extend([torch.tensor([[1], [2]]), torch.zeros(0, 1).long()])
    rig.extend(torch.tensor([[[3]], [[4]]]))
    ragged = rig.consumer(4).get(PATIENCE).tensor
    padded, mask = ragged.padded(3)
    assert padded[..., 0].tolist() == [[1, 2, 0], [0, 0, 0], [3, 0, 0], [4, 0, 0]] and torch.equal(
        mask, padded[..., 0] > 0
    )
    assert ragged.padded()[0].shape == (4, 2, 1) and ragged.batch_index().tolist() == [0, 0, 2, 3]
    assert [frame.tolist() for frame in ragged.nested().unbind()] == [[[1], [2]], [], [[3]], [[4]]]
    assert ragged[-1].tolist() == [[4]] and ragged.lengths.tolist() == [2, 0, 1, 1]
    with pytest.raises(ValueError, match="would cut"):
        ragged.padded(1)
    with pytest.raises(rb.ReadOnlyError):
        ragged[0].zero_()


def test_a_batch_of_empty_clouds_is_valid(make):
    rig = make(LIDAR, capacity=2)
    rig.extend([])
    rig.push(cloud(0))
    batch = rig.consumer(1).get(PATIENCE)
    assert len(batch) == 1 and batch["points"].values.shape == (0, 3) and batch["labels"].padded()[0].shape == (1, 0, 1)


def test_frames_whose_fields_disagree_are_refused_whole(make):
    rig = make(LIDAR, capacity=2)
    for wrong, cause in [
        (cloud(250001), "250001 is over the bound"),
        ({**cloud(5), "labels": cloud(6)["labels"]}, "5 points and 6 labels"),
        ({"points": cloud(5)["points"]}, r"the fields \['points'\]"),
        (cloud(5)["points"], "Send a dict"),
    ]:
        with pytest.raises(rb.FrameError, match=cause):
            rig.extend([cloud(1), wrong])
    rig.push(cloud(2))
    assert rig.consumer(1).get(PATIENCE)["points"].lengths.tolist() == [2]


def test_a_plain_sender_can_send_ragged_chunks_packed_or_padded():
    config = {"streams": {"s": "x=int8[<=3];y=int8[]"}, "device": "cpu", "pull": "*"}
    with rb.Server(config) as server, zmq.Context() as context, context.socket(zmq.PUSH) as push:
        push.connect(server.pull[0])
        for x in ([1, 2, 3], [[1, 9], [2, 3]]):
            fields = [
                {"name": "y", "shape": [2], "dtype": "int8"},
                {"name": "x", "shape": np.shape(x), "dtype": "int8"},
            ]
            push.send_multipart([b"s", msgpack.packb({"fields": fields, "lengths": [1, 2]}), b"\7\10", np.int8(x)])
        batch = rb.Consumer("robot", "s", 4).get(PATIENCE)
    assert [frame.tolist() for frame in batch["x"]] == [[1], [2, 3]] * 2 and batch["y"].tolist() == [7, 8] * 2
