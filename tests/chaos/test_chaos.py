import types

import numpy as np
import pytest
import torch

import ringbatch as rb
from tests.chaos import workers
from tests.chaos.run import FAULTS, Chaos


@pytest.mark.slow
def test_no_frame_is_torn_reordered_or_uncounted_and_nothing_hangs(cleanup):
    chaos = Chaos(cleanup, seed=1, spare_daemon=False)
    for _ in range(2):
        for fault in [*(fault for fault in FAULTS if fault != "long stop"), *[None] * 14]:
            chaos.strike(fault)
        chaos.settle()
    assert min(chaos.heard) > 0


@pytest.mark.slow
def test_reloads_among_freezes_cost_no_frame_picture_or_connection(cleanup):
    chaos = Chaos(cleanup, seed=2, spare_daemon=True)
    for _ in range(3):
        for fault in ["reload", "reload", "stop", "reload", "interrupt"] * 3:
            chaos.strike(fault)
        chaos.settle()
    status = rb.status("chaos")
    assert status["cameras"]["0.camera"]["reconnects"] == 0
    assert [status["streams"][name]["gaps"] for name in ("block", "block.alone", "video")] == [0, 0, 0]


def batch(seqs, torn=False, **marks):
    rows = np.stack([workers.frame("0.0", seq, 0) for seq in seqs])
    rows[-1, -1] += torn
    marks = {"missed": 0, "restarted": False, "redelivered": False, **marks}
    return types.SimpleNamespace(
        tensor=torch.from_numpy(rows), sources=["0.0"] * len(seqs), seqs=np.array(seqs), **marks
    )


@pytest.mark.parametrize(
    ("lossless", "second", "complaint"),
    [
        (True, batch([2], torn=True), "torn"),
        (True, batch([3]), "jumped"),
        (True, batch([3], missed=1), "a block stream missed 1"),
        (True, batch([1], redelivered=True), "went from"),
        (True, batch([1], restarted=True), "unmarked"),
        (False, batch(range(5, 15), missed=2), "3 frames are gone"),
    ],
)
def test_the_auditor_notices(lossless, second, complaint):
    auditor = workers.Auditor(lossless)
    auditor.check(batch([0, 1]))
    with pytest.raises(AssertionError, match=complaint):
        auditor.check(second)


def test_the_auditor_excuses_only_the_batch_that_ctrl_c_cost():
    auditor = workers.Auditor(True)
    auditor.check(batch([0, 1]))
    auditor.in_doubt = 2
    auditor.check(batch([4], missed=2))
    with pytest.raises(AssertionError, match="jumped"):
        auditor.check(batch([6]))
