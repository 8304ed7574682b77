"""docs/policies.md, as it is written."""

import itertools
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import ringbatch as rb
from tests.support.helpers import ROOT, blocks


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_the_guide_trains_on_what_its_policy_saw(tmp_path, cleanup, monkeypatch):
    guide, stop, live, trained = ROOT / "docs/policies.md", threading.Event(), [], []
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rig.toml").write_text('device = "cpu"\n' + blocks(guide, "toml")[0])
    cleanup.enter_context(rb.Server(tmp_path / "rig.toml"))
    joints, (sensor, control, training) = cleanup.enter_context(rb.Producer("rig", "joints")), blocks(guide, "py")[:3]

    def camera():
        for number in itertools.takewhile(lambda _: not stop.wait(0.03), itertools.count()):
            joints.push(np.full(7, number, np.float32))
            yield np.full((48, 64, 3), number % 256, np.uint8), time.time_ns()

    def policy(top, joints):
        live.append(joints.clone())
        return joints[-1]

    (thread := threading.Thread(target=exec, args=(sensor, {"rb": rb, "camera": camera()}))).start()
    cleanup.callback(thread.join), cleanup.callback(stop.set)
    exec(control, names := {"rb": rb, "policy": policy, "is_done": lambda: len(live) == 5})
    stop.set()
    exec(training, names | {"DataLoader": DataLoader, "train": lambda *batch: trained.append(batch)})
    ((top, seen, action, present),) = trained
    assert (top.shape, action.shape, int(present.sum())) == ((5, 2, 3, 224, 224), (5, 16, 7), 15)
    assert any(torch.equal(one, live[-1]) for one in seen)
