"""Stamps and `fps`, for cameras whose time is wrong in the ways that real ones' is."""

import random

import numpy as np
import pytest

from ringbatch.video.bitstream import Unit
from ringbatch.video.camera.demuxer import Demuxed
from ringbatch.video.camera.stamps import Stamps, Timeline
from ringbatch.video.camera.thinning import Thinning

MS, HOUR = 1_000_000, 3_600_000
NUMBERS = np.arange(750)
WITH_B_FRAMES = np.array([0, *(first + step for first in range(0, 747, 3) for step in (3, 1, 2))])


def stamped(times, arrivals, clock="auto", camera_times=None, reorders=False):
    """All in milliseconds. Arrivals and stamps are an hour later than they are given."""
    stamps, timeline, found = Stamps(clock, "c"), Timeline(), []
    for at, (time, arrival) in enumerate(zip(times, arrivals, strict=True)):
        unit = Unit(b"", reorders=reorders and at % 3 != 1)
        packet = Demuxed("h264", unit, 0, 40 * MS, int((arrival + HOUR) * MS), int(time * MS))
        stamps.observe(mended := timeline.time_of(packet), packet)
        if camera_times is not None and not np.isnan(camera_times[at]):
            stamps.note_report(int((camera_times[at] + HOUR) * MS) - packet.pts, timeline.shift)
        found.append(stamps.stamp(mended, packet.arrival))
    return np.array(found) / MS - HOUR


def test_stamps_stay_a_period_apart_through_jitter_and_a_stall():
    jitter, times = random.Random(0), 40 * NUMBERS
    arrivals = [max(time + 20 + jitter.randrange(30), 13_000 * (time > 10_000)) for time in times]
    errors = stamped(times, arrivals) - times
    assert np.abs(np.diff(errors)).max() < 0.41 and 20 <= errors[100:].min() <= errors[100:].max() < 22


WRONG_TIMES = {
    "too fast": 44.4 * NUMBERS,
    "far too fast": 3600 * NUMBERS,
    "too slow": 33.6 * NUMBERS,
    "half the rate": 20 * NUMBERS,
    "a fifth of the rate": 8 * NUMBERS,
    "slow at night": np.where(NUMBERS < 300, 40 * NUMBERS, 6000 + 20 * NUMBERS),
    "starts again": NUMBERS % 200 * 40,
    "steps back a little": 40 * NUMBERS - 100 * (NUMBERS // 90),
    "steps back by a period": 40 * NUMBERS - 40 * (NUMBERS // 90),
    "jumps ahead": 40 * NUMBERS + 60_000 * (NUMBERS // 200),
    "stands still": 0 * NUMBERS,
}


@pytest.mark.parametrize("kind", WRONG_TIMES)
def test_stamps_rise_and_stay_near_their_arrival_whatever_the_camera_counts(kind):
    arrivals = 40 * NUMBERS + np.random.default_rng(0).uniform(0, 0.5, len(NUMBERS))
    stamps = stamped(WRONG_TIMES[kind], arrivals)
    assert np.all(np.diff(stamps) > 0) and np.percentile(np.abs(stamps - arrivals), 98) <= 81


def test_a_key_frame_with_the_time_of_the_picture_before_is_a_period_later():
    times = 40 * (NUMBERS - (NUMBERS % 25 == 24))
    assert set(np.diff(stamped(times, 40 * NUMBERS)).round(3)) == {40}


@pytest.mark.parametrize("tick", [30, 40, 44])
def test_b_frames_are_stamped_in_the_order_in_which_they_are_shown(tick):
    stamps = stamped(tick * WITH_B_FRAMES, 80 + 40 * NUMBERS[:748], reorders=True)[np.argsort(WITH_B_FRAMES)]
    assert np.all(np.diff(stamps) > 0) and np.abs(stamps - 40 * NUMBERS[:748]).max() < 250


def test_stamps_follow_a_camera_s_clock_unless_it_is_not_set(caplog):
    times = 40 * NUMBERS

    def last_error(clock, off):
        return round(stamped(times, times + 200, clock, times + off)[-1] - times[-1])

    assert [last_error("auto", 0), last_error("arrival", 0), last_error("camera", HOUR)] == [0, 200, HOUR]
    assert not caplog.text
    assert last_error("auto", HOUR) == 200 and caplog.text.count("is off by") == 1


def test_a_camera_s_clock_holds_from_its_first_report_and_stamps_still_rise():
    times = 40 * NUMBERS
    stamps = stamped(times, times + 300, "camera", np.where(NUMBERS < 75, np.nan, times))
    assert np.all(np.diff(stamps) > 0) and np.allclose(stamps[83:], times[83:])


def shown(fps, numbers, keys=()):
    thinning = Thinning()
    return sorted(n for n in numbers if thinning.shows(fps, int(n) * 40 * MS, 40 * MS, Unit(b"", n in keys)))


@pytest.mark.parametrize("every", [1, 2, 3, 5, 25])
def test_fps_thins_evenly_with_and_without_b_frames(every):
    assert shown(25 / every, NUMBERS[:748]) == shown(25 / every, WITH_B_FRAMES) == list(range(0, 748, every))


@pytest.mark.parametrize("keys", [{0, 75, 78, 178}, {0, 1, 2, 3, 4, 200}, {*range(0, 101, 5), *range(150, 300, 5)}])
def test_key_frames_that_come_unevenly_cost_no_period_its_frame(keys):
    assert [number // 5 for number in shown(5, range(300), keys)] == list(range(60))
