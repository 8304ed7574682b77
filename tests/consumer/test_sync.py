import concurrent.futures
import contextlib
import math
import re
import time
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ringbatch as rb
from ringbatch.frames.matching import FIRST_LAP, SECOND, Item, Lap, Matcher, Track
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


HOUR, PERIOD = 3600 * 10**9, 10 * MS


def matches_while_stamps_go_wrong(make, error_of, frames=120, **settings):
    """The lidar's frames that find their partners, and the warnings. Both send in step, and are polled as they do."""
    rigs = {name: make("int64[]", capacity=32, **settings) for name in ("lidar", "cam")}
    sync, seen = rb.Sync({name: rig.consumer() for name, rig in rigs.items()}, "lidar", 0.002), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        for n in range(frames):
            for name, rig in rigs.items():
                rig.push(n, stamp=10**18 + n * PERIOD + error_of(name, n))
            with contextlib.suppress(rb.Timeout):
                while True:
                    seen.append(values(sync.get(0)))
    assert all(match["lidar"] == match["cam"] for match in seen)
    return [match["lidar"][0] for match in seen], [str(it.message) for it in caught if it.category is RuntimeWarning]


@pytest.mark.parametrize("error", [HOUR, 5 * 10**9, -HOUR])
@pytest.mark.parametrize("who", ["lidar", "cam"])
def test_one_wrong_stamp_costs_a_few_matches(make, monkeypatch, who, error):
    monkeypatch.setattr("ringbatch.consumer.sync_track._CLOCK_LIFE", math.inf)  # As on a very fast machine.
    seen, _ = matches_while_stamps_go_wrong(make, lambda name, n: error * (name == who and n == 20), frames=40)
    assert set(seen) >= set(range(39)) - {20, 21, 22}


@pytest.mark.parametrize(("error", "overflow"), [(HOUR, "block"), (5 * 10**9, "overwrite")])
@pytest.mark.parametrize("who", ["lidar", "cam"])
def test_a_clock_that_starts_ahead_is_reported_and_matched_once_it_is_corrected(make, who, error, overflow):
    seen, (warning,) = matches_while_stamps_go_wrong(
        make, lambda name, n: error * (name == who and n < 50), frames=70, overflow=overflow
    )
    assert set(seen) >= set(range(54, 69)) and min(seen) >= 50
    offset = re.search(r"is ([\d.]+) s (ahead|behind)", warning)
    assert float(offset[1]) == pytest.approx(error / 1e9, abs=0.05) and (offset[2] == "ahead") == (who == "lidar")


@pytest.mark.parametrize("who", ["lidar", "cam"])
def test_wrong_stamps_in_a_backlog_lose_only_their_own_matches(who):
    stamps = {name: [n * 100 * MS + 10**10 * (name == who and n < 5) for n in range(200)] for name in ("lidar", "cam")}
    assert [values(match)["cam"] for match in rb.Sync(recording(**stamps), "lidar", 0)] == [[n] for n in range(5, 200)]


@pytest.mark.parametrize("strays", [[0], [20, 21], [20, 22]])
@pytest.mark.parametrize("who", ["lidar", "cam", "imu"])
def test_strays_that_look_like_a_loop_do_not_stop_a_run_that_is_faster_than_life(who, strays):
    stamps = {
        name: [(n + 7 * (name == who and n in strays)) * 100 * MS + offset * MS for n in range(100)]
        for name, offset in (("lidar", 0), ("cam", 3), ("imu", -10))
    }
    seen = [values(match) for match in rb.Sync(recording(**stamps), "lidar", 0.02, between=["imu"])]
    assert seen[-60:] == [{name: [n] for name in stamps} for n in range(40, 100)]


@pytest.mark.parametrize("error", [700 * MS, HOUR, -HOUR])
@pytest.mark.parametrize("at", [0, 20])
@pytest.mark.parametrize("matcher", ["Sync", "sources"])
def test_a_stray_in_a_backlog_that_loops_pairs_no_two_laps(matcher, at, error):
    shared = rb.Ring("int64[]", 512, device="cpu")
    rings = {name: shared if matcher == "sources" else rb.Ring("int64[]", 256, device="cpu") for name in "ab"}
    for n in range(200):
        for name, ring in rings.items():
            ring.push(n, source=name, stamp=10**18 + n % 50 * 100 * MS + error * (name == "a" and n == 50 + at))
    for ring in rings.values():
        ring.close()
    if matcher == "sources":
        pairs = [batch.tensor.tolist() for batch in shared.consumer(2, sources=["a", "b"], tolerance=0.02)]
    else:
        sync = rb.Sync({name: ring.consumer() for name, ring in rings.items()}, "a", 0.02)
        pairs = [[match[name].tensor.item() for name in "ab"] for match in sync]
    assert all(a // 50 == b // 50 for a, b in pairs) and pairs[-100:] == [[n, n] for n in range(100, 200)]


def test_stamps_in_seconds_are_warned_of_and_a_dead_camera_is_not():
    seconds = recording(
        lidar=[1_700_000_000 + n for n in range(50)], cam=[(1_700_000_000 + n) * 10**9 for n in range(50)]
    )
    with pytest.warns(RuntimeWarning, match=r"1.7e\+09 s behind.*must be nanoseconds"):
        assert list(rb.Sync(seconds, "lidar", 0.02)) == []
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        assert len(list(rb.Sync(recording(lidar=list(range(0, 50 * MS, MS)), cam=[0]), "lidar", 0, max_wait=0))) == 50


def test_a_jump_that_only_one_stream_makes_is_got_over():
    matcher, cam, lidar = Matcher(1e-9, together=SECOND), Track("cam", lambda: None), Track("lidar", lambda: None)
    jumped = Item(600, 0, 0, Lap(1, 0, 0, 0, 500), None)
    distances = [matcher.distance(cam, jumped, lidar, Item(100, at, 0, FIRST_LAP, None)) for at in (SECOND, SECOND + 1)]
    assert distances == [math.inf, 500]


@pytest.mark.parametrize("wrong", [2, 3])
@pytest.mark.parametrize("who", ["a", "b"])
def test_a_few_stamps_of_zero_in_a_row_cost_only_their_own_matches(who, wrong):
    rings = {name: rb.Ring("int64[]", device="cpu") for name in "ab"}
    sync, bad = rb.Sync({name: ring.consumer() for name, ring in rings.items()}, "a", 0.01), range(20, 20 + wrong)
    for n in range(40):
        for name, ring in rings.items():
            ring.push(n, stamp=0 if name == who and n in bad else 10**18 + n * 10**8)
    for ring in rings.values():
        ring.close()
    assert [match["b"].tensor.item() for match in sync] == [n for n in range(40) if n not in bad]
