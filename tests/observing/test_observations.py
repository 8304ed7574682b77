"""Observations from episodes and bags."""

import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import ringbatch as rb
from ringbatch.files.recording import observations
from ringbatch.video.decoder import Decoder
from tests.support import bags, video
from tests.support.helpers import PATIENCE

MS = 1_000_000
CAMERA = {"spec": "float32[3,32,32]", "convert": {"resize": "letterbox", "scale": 1 / 255}}
STREAMS = {"cam": CAMERA, "joints": "float32[2]", "lidar": "float32[<=5,3]", "action": "int64[]", "gps": "float64[2]"}
INPUTS = {
    "top": rb.At([-0.08, 0], stream="cam", source="h264"),
    "side": rb.At([0], stream="cam", source="jpeg"),
    "joints": rb.At([-0.013, -0.002], interpolate=True),
    "lidar": rb.At(steps=[-1, 0]),
    "previous": rb.At(last=True, stream="action", optional=True),
    "gps": rb.At([0], optional=True),
}
WITH_ACTIONS = INPUTS | {"action": rb.At(steps=range(3))}


@pytest.fixture(params=["ros2", "ringbatch"])
def episodes(request, cleanup, tmp_path):
    """Two files of ten steps, and what the policy saw in them."""
    cleanup.enter_context(rb.Server({"streams": STREAMS, "device": "cpu"}))
    senders = {"h264": "cam", "jpeg": "cam", "joints": "joints", "lidar": "lidar", "action": "action"}
    out = {
        source: cleanup.enter_context(rb.Producer("robot", stream, source=source)) for source, stream in senders.items()
    }
    observer, random = cleanup.enter_context(rb.Observer("robot", INPUTS, max_age=None)), np.random.default_rng(0)

    def sense(step):
        for encoding in "h264", "jpeg":
            out[encoding].push_encoded(video.clip(encoding, 30)[step][1], encoding, stamp=40 * step * MS)
        out["joints"].extend(random.random((4, 2), np.float32), stamps=(40 * step + np.arange(-29, 2, 10)) * MS)
        out["lidar"].push(random.random((step % 5, 3), np.float32), stamp=40 * step * MS)
        for producer in out.values():
            producer.flush(PATIENCE)

    files, live = [tmp_path / f"{name}.mcap" for name in "ab"], []
    list(map(sense, range(4)))
    for first, file in zip((4, 14), files, strict=True):
        with rb.record("robot", file, format=request.param):
            for step in range(first, first + 10):
                sense(step)
                live.append(observer.get(PATIENCE))
                out["action"].push(step, stamp=live[-1].stamp), out["action"].flush(PATIENCE)
    return files, live


def values(rows):
    return rows.values if isinstance(rows, rb.Ragged) else rows


def test_items_equal_the_live_observations_and_mark_what_lies_outside_their_file(episodes, monkeypatch):
    files, live = episodes
    with monkeypatch.context() as patch:
        patch.delattr(Decoder, "decode")
        patch.setattr(observations, "_MOST_OPEN", 3)
        data = pickle.loads(pickle.dumps(rb.Observations(files, WITH_ACTIONS, on="action")))
    assert len(data) == 20
    for index in np.random.default_rng(0).permutation(20):
        item, seen, step = data[index], live[index], index % 10
        assert item.stamp == seen.stamp and item.present["top"].tolist() == [step >= 2, True]
        assert item["action"].tolist() == [4 + index - step + min(step + ahead, 9) for ahead in range(3)]
        assert item.present["action"].tolist() == [step + ahead < 10 for ahead in range(3)]
        for key in INPUTS if step >= 2 else ():
            assert torch.equal(values(item[key]), values(seen[key])), key
            assert (item.stamps[key] == seen.stamps[key]).all() and (item.present[key] == seen.present[key]).all()
    assert torch.equal(data[10]["top"][0], data[10]["top"][1])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_shuffling_loader_with_workers_gives_every_item_once(episodes):
    files, live = episodes
    batches = list(DataLoader(rb.Observations(files, WITH_ACTIONS, on="action"), 5, shuffle=True, num_workers=2))
    assert sorted(torch.cat([batch.stamp for batch in batches]).tolist()) == [seen.stamp for seen in live]
    batch = batches[0]
    assert (batch["top"].shape, batch.present["action"].shape, len(batch["lidar"])) == ((5, 2, 3, 32, 32), (5, 3), 5)


def test_a_bag_gives_what_its_streams_would_have(tmp_path):
    path = bags.write_bag(tmp_path, "sqlite3")
    inputs = {"png": rb.At([0]), "imu": rb.At([0, 5], stream="/imu"), "points": rb.At([0], source="/lidar")}
    streams = {"png": {"spec": "uint8[3,4,4]", "convert": {"resize": "stretch"}}, "points": "float32[<=9,3]"}
    (item,) = rb.Observations([path], inputs, on="png", streams=streams)
    assert item["png"][0, :, 3, 3].tolist() == [255, 102, 0] and item["points"].lengths.tolist() == [3]
    assert item["imu"][:, -1].tolist() == [6, 6] and item.present["imu"].tolist() == [True, False]


def test_an_input_that_a_file_cannot_give_is_named(episodes):
    for at, cause in [
        (rb.At([0], stream="cam"), "source="),
        (rb.At([0], stream="gps"), "no frame"),
        (rb.At([0]), "stream"),
    ]:
        with pytest.raises(rb.ConfigError, match=f'input "x".*{cause}|{cause}.*input "x"'):
            rb.Observations(episodes[0], {"x": at}, on="x")
