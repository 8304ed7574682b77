import pytest

import ringbatch as rb

bags = pytest.importorskip("tests.support.bags")


@pytest.fixture(params=bags.KINDS)
def bag(request, tmp_path):
    return bags.write_bag(tmp_path, request.param)


def only(bag, topic, spec=None):
    ((frame, stamp),) = rb.read(bag, spec, topic=topic)
    assert stamp == 1_000_000_005
    return frame


def test_images_lose_their_padding_and_a_broken_one_spoils_no_other(bag):
    errors = []
    readings = list(rb.read(bag, "uint8[2,2,3]", topic="cam", on_error=errors.append))
    assert [stamp // 10**9 for _, stamp in readings] == [1, 3]
    assert readings[1].frame.tolist() == [[[3, 2, 1], [6, 5, 4]], [[9, 8, 7], [12, 11, 10]]]
    assert len(errors) == 1 and "/cam, message 1" in str(errors[0]) and "9 bytes" in str(errors[0])
    assert only(bag, "/depth").tolist() == [[[0x0102, 0xFF00]]]
    assert only(bag, "/png")[:, 0, 0].tolist() == [255, 102, 0]


def test_clouds_with_padding_and_mixed_types(bag):
    frame = only(bag, "/lidar", "points=float32[n<=4,3];labels=int64[n<=4]")
    assert frame["points"].tolist() == [[1, 2, 3], [4, 5, 6], [7, 8, 9]] and frame["labels"].tolist() == [7, 300, 9]


def test_imu(bag):
    assert only(bag, "/imu").tolist() == [0, 0, 0, 1, 1, 2, 3, 4, 5, 6]
    assert only(bag, "/imu", "float64[6]").tolist() == [1, 2, 3, 4, 5, 6]
    assert only(bag, "/imu", {"linear_acceleration": "float32[3]"})["linear_acceleration"].tolist() == [4, 5, 6]


def test_a_bag_of_several_topics_lists_them(bag):
    with pytest.raises(rb.ConfigError, match=r'--topic.*"/lidar" \(PointCloud2\)'):
        rb.read(bag)
