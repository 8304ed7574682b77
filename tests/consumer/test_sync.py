import concurrent.futures
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ringbatch as rb
from ringbatch.frames import matching as track
from tests.support.helpers import PATIENCE

MS = 1_000_000


def recording(**stamps):
    """A consumer for each list of stamps. A frame's value is its place in the list."""
    consumers = {}
    for name, values in stamps.items():
        with rb.Ring("int64[]", 256, device="cpu") as ring:
            ring.extend(list(range(len(values))), stamps=values)
        consumers[name] = ring.consumer(3 if name == "imu" else 1)
    return consumers


def values(match):
    return {name: batch and batch.tensor.tolist() for name, batch in match.items()}


def test_camera_and_imu_follow_the_lidar(make):
    rigs = {name: make("int64[]", capacity=64) for name in ("lidar", "cam", "imu")}
    consumers = {"lidar": rigs["lidar"].consumer(), "imu": rigs["imu"].consumer(8, max_wait=0)}
    consumers["cam"] = rigs["cam"].consumer(sources=["front", "rear"], tolerance=0.005)
    sync = rb.Sync(consumers, on="lidar", tolerance=0.02, between=["imu"])
    with concurrent.futures.ThreadPoolExecutor() as pool:
        reading = pool.submit(lambda: [values(match) for match in sync])
        for ms in range(500):
            for name, source, period in (
                ("imu", "", 10),
                ("cam", "front", 33),
                ("cam", "rear", 33),
                ("lidar", "", 100),
            ):
                if ms % period == 0:
                    rigs[name].push(ms, source=source, stamp=ms * MS)
        for name in ("imu", "cam", "lidar"):
            rigs[name].end()
        got = reading.result(PATIENCE)
    assert got == [
        {"lidar": [ms], "cam": [ms // 100 * 99] * 2, "imu": list(range(max(0, ms - 90), ms + 1, 10))}
        for ms in range(0, 500, 100)
    ]
    assert sync.unmatched["lidar"] == 0 and sync.unmatched["cam"] >= 16


def test_after_max_wait_the_lidar_comes_without_the_camera(make):
    lidar, cam = make("int64[]"), make("int64[]")
    sync = rb.Sync({"lidar": lidar.consumer(), "cam": cam.consumer()}, "lidar", 0.02, max_wait=0.05)
    with pytest.raises(rb.Timeout, match="lidar"):
        sync.get(0.01)
    lidar.push(1, stamp=0)
    match = sync.get(PATIENCE)
    assert values(match) == {"lidar": [1], "cam": None}
    assert time.monotonic_ns() - match["lidar"].arrivals[0] >= 49_999_000
    cam.extend([5, 6], stamps=[95 * MS, 128 * MS])
    lidar.push(2, stamp=100 * MS)
    assert values(sync.get(PATIENCE)) == {"lidar": [2], "cam": [5]}


STAMPS = st.lists(st.integers(0, 200), unique=True, max_size=20).map(sorted)


@given(STAMPS, STAMPS, STAMPS, st.integers(0, 30), st.sampled_from([None, 0]))
def test_matches_are_the_nearest_in_a_list_and_the_rest_are_counted(lidar, cam, imu, tolerance, max_wait):
    sync = rb.Sync(
        recording(lidar=lidar, cam=cam, imu=imu), "lidar", tolerance / 1e9, between=["imu"], max_wait=max_wait
    )
    expected, last = [], -1
    for index, stamp in enumerate(lidar):
        near = sorted((abs(other - stamp), at) for at, other in enumerate(cam) if abs(other - stamp) <= tolerance)
        if near or max_wait is not None:
            since = [at for at, other in enumerate(imu) if last < other <= stamp]
            expected.append({"lidar": [index], "cam": [near[0][1]] if near else None, "imu": since or None})
            last = stamp
    assert [values(match) for match in sync] == expected
    for name, stamps in {"lidar": lidar, "cam": cam, "imu": imu}.items():
        assert sync.unmatched[name] == len(stamps) - len({n for match in expected for n in match[name] or ()})


def test_a_recording_that_loops_is_matched_on_every_lap():
    consumers = recording(lidar=[0, 100, 200] * 3, cam=list(range(1, 250, 33)) * 3, imu=list(range(0, 250, 50)) * 3)
    got = [values(match) for match in rb.Sync(consumers, "lidar", 10e-9, between=["imu"])]
    assert [match["cam"] for match in got] == [[8 * lap + at] for lap in range(3) for at in (0, 3, 6)]
    assert [match["imu"] for match in got] == [
        [5 * lap + n for n in part] for lap in range(3) for part in ([0], [1, 2], [3, 4])
    ]


def test_a_late_frame_is_counted_and_a_late_sample_is_kept():
    consumers = recording(lidar=[0, 200, 100, 300], cam=[0, 100, 200, 150, 300], imu=[0, 150, 140, 250])
    sync = rb.Sync(consumers, "lidar", 0, between=["imu"])
    assert [list(values(match).values()) for match in sync] == [[[0], [0], [0]], [[1], [2], [1, 2]], [[3], [4], [3]]]
    assert sync.unmatched == {"lidar": 1, "cam": 2, "imu": 0}


def test_a_jump_that_only_one_stream_makes_is_got_over():
    cam, second = track.Track(tolerance=1, keeps_late=False), track.JUMP_TOGETHER
    for stamp in (500, 0, 1, 600):
        cam.add(track.Item(stamp, 0, 1, stamp))
    assert cam.nearest(track.Item(600, second, 1, None)) is None
    assert cam.nearest(track.Item(600, second + 1, 1, None)).load == 600
