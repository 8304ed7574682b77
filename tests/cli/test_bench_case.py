import itertools

import numpy as np
import pytest

import ringbatch as rb
from ringbatch.cli.benchmark.case import Case, Frames


@pytest.mark.parametrize(
    "damage", [lambda rows: rows[::-1], lambda rows: rows[:3], lambda rows: rows ^ (np.arange(8) == 4)]
)
def test_the_benchmark_notices_frames_that_are_out_of_turn_missing_or_changed(damage):
    frames = Frames(Case((8,), "uint8", batch_size=4))
    first, second = np.stack(list(itertools.islice(frames.source(0, 0, 1), 8))).reshape(2, 4, 8)
    frames.check(first, whole=True)
    with pytest.raises(rb.Error, match="after frame 4"):
        frames.check(damage(second), whole=True)
