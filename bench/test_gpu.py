"""ringbatch against its peers, on a CUDA ring. `bench/gpu_check.sh` runs this."""

from dataclasses import replace

import pytest
import torch

from bench import probes
from ringbatch.bench import by_hand, ours
from ringbatch.bench.case import Case

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

FULL_HD = Case((3, 1080, 1920), "uint8", device="cuda", seconds=0.7)


def test_extend_of_pinned_frames(compare):
    case = replace(FULL_HD, chunk=32)
    compare.run(extend=(probes.PinnedExtend, case), pinned_copy=(probes.PinnedCopy, case))
    compare.ratio("uint8 1080p, CUDA ring", "extend", "pinned_copy", at_least=0.85)


def test_across_processes(compare):
    compare.run(lane=(ours.Lane, FULL_HD), pull=(ours.Pull, FULL_HD), zmq_cat=(by_hand.ZmqCat, FULL_HD))
    for transport in ("lane", "pull"):
        compare.ratio("uint8 1080p, CUDA ring", transport, "zmq_cat")
