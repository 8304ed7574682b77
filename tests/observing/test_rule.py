"""Live and recorded rows against the slow way: a list and `numpy.interp`."""

import statistics

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ringbatch as rb
from ringbatch.files.recording.entry import Entry, RecordedStream
from ringbatch.files.recording.writer import WriteOptions, Writer
from ringbatch.frames.check import Offer
from ringbatch.frames.chunk import Label
from ringbatch.frames.spec import Spec

MS = 1_000_000
# Mostly a period with jitter, and else a repeated stamp, a gap or a jump back.
STEPS = st.lists(st.sampled_from([9, 10, 10, 10, 11, 12] * 4 + [0, 0, 45, -500]), min_size=1, max_size=60)
INPUTS = st.one_of(
    st.builds(
        rb.At,
        st.lists(st.sampled_from([-0.1, -0.035, -0.02, -0.005, 0]), min_size=1, max_size=3),
        interpolate=st.booleans(),
        tolerance=st.sampled_from([None, None, 0.002, 0.05]),
    ),
    st.builds(rb.At, steps=st.lists(st.integers(-5, 0), min_size=1, max_size=3)),
)


def last_lap(stamps):
    first = max((index for index in range(1, len(stamps)) if stamps[index] < stamps[index - 1]), default=0)
    return list(enumerate(stamps))[first:]


def slow_rows(at, lap, moment):
    """Each frame's value is its number. A row that is lacking is None."""
    numbers, stamps = zip(*lap, strict=True)
    if at.steps:
        anchor = sum(stamp <= moment for stamp in stamps) - 1
        return [numbers[anchor + step] if anchor + step >= 0 else None for step in at.steps]
    rows = []
    for time in (moment + round(offset * 1e9) for offset in at.offsets):
        number, stamp = min(lap, key=lambda frame: abs(frame[1] - time))
        earlier = [one for one in stamps if one <= time]
        period = statistics.median(np.diff(earlier if len(earlier) > 1 else stamps[:2])[-16:].tolist() or [0])
        tolerance = at.tolerance * 1e9 if at.tolerance else period if earlier else period / 2
        blends = at.interpolate and stamps[0] < time < stamps[-1] and stamp != time
        rows.append(None if abs(stamp - time) > tolerance else np.interp(time, stamps, numbers) if blends else number)
    return rows


@settings(max_examples=250)
@given(STEPS, INPUTS, st.integers(0, 40), st.integers(1, 7))
def test_live_rows_are_those_of_a_list(steps, at, late, chunk):
    stamps = (np.cumsum(steps) * MS).tolist()
    moment, lap = stamps[-1] - late * MS, last_lap(stamps)
    rings = {"x": rb.Ring("float64[]", 64, device="cpu"), "clock": rb.Ring("int8[]", 1, device="cpu")}
    for start in range(0, len(stamps), chunk):
        part = stamps[start : start + chunk]
        rings["x"].extend(start + np.arange(len(part), dtype=float), stamps=part)
    rings["clock"].push(0, stamp=moment)
    expected = slow_rows(at, lap, moment)
    with rb.Observer(rings, {"x": at, "clock": rb.At([0])}, max_age=None) as observer:
        if None in expected:
            with pytest.raises(rb.Timeout, match='input "x"'):
                observer.get(0)
            return
        seen = observer.get(0)
    assert seen.stamp == moment and seen.present["x"].all()
    assert seen["x"].tolist() == pytest.approx(expected, abs=1e-9)


@settings(max_examples=40)
@given(STEPS, INPUTS)
def test_an_item_is_what_the_observer_saw_at_its_moment(tmp_path_factory, steps, at):
    """A sensor that is 15 ms late sets the moments."""
    path, spec = tmp_path_factory.mktemp("episode") / "run.mcap", Spec.parse("float32[]")
    rings, live = {name: rb.Ring(spec, 64, device="cpu") for name in ("x", "late")}, []
    inputs, options = (
        {"x": at, "late": rb.At([0])},
        WriteOptions(dict.fromkeys(["x", "late", "action"], RecordedStream(spec))),
    )
    steps = [step or 1 for step in steps] if at.steps else steps  # A later frame with the same stamp would count.

    with Writer(path, options) as writer, rb.Observer(rings, inputs, max_age=None) as observer:

        def send(stream, number, stamp):
            value = np.array(number / 3, np.float32)
            writer.write(Entry(stream, number, Label("", number, stamp), {"": Offer("float32", value)}))
            if stream in rings:
                rings[stream].push(value, stamp=stamp)

        for number, stamp in enumerate((np.cumsum(steps) * MS).tolist()):
            send("x", number, stamp), send("late", number, stamp - 15 * MS)
            try:
                live.append(observer.get(0))
            except rb.Timeout:
                continue
            send("action", number, live[-1].stamp)
    data = rb.Observations(path, inputs | {"action": rb.At(steps=[0])}, on="action") if live else []
    for item, seen in zip(data, live, strict=True):
        assert item.stamp == seen.stamp and item["x"].tolist() == seen["x"].tolist()
        assert item.stamps["x"].tolist() == seen.stamps["x"].tolist()
