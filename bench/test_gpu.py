"""ringbatch against its peers, on a CUDA ring, the most telling cases first. `bench/gpu_check.sh` runs this."""

from dataclasses import replace

import pytest
import torch

from bench import gpu_ways
from ringbatch.cli.benchmark import by_hand, ours
from ringbatch.cli.benchmark.case import Case
from tests.rehearsal.knobs import REHEARSING

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

# The rehearsal shows only that each way runs and delivers the right frames.
NAME = "REHEARSAL, not a timing" if REHEARSING else "uint8 1080p, CUDA ring"
CASE = Case((3, 32, 32) if REHEARSING else (3, 1080, 1920), "uint8", 16, 64, device="cuda", seconds=0.6)
WHOLE_BATCHES = replace(CASE, chunk=CASE.batch_size)
QUEUES = {"cat_cuda_queue": (gpu_ways.CatCudaQueue, CASE), "cat_queue_cuda": (by_hand.ZmqCatQueue, CASE)}


def test_across_processes(compare):
    compare.run(
        lane=(ours.Lane, CASE),
        pinned_upload=(gpu_ways.PinnedUpload, WHOLE_BATCHES),
        staged_upload=(gpu_ways.StagedUpload, CASE),
        zmq=(ours.Zmq, CASE),
        **QUEUES,
    )
    for transport in ("lane", "zmq"):
        compare.ratio(NAME, transport, "pinned_upload", at_least=0.85 if transport == "lane" else None)
        compare.ratio(NAME, transport, "staged_upload")
        compare.ratio(NAME, transport, compare.fastest(*QUEUES), at_least=5)


def test_a_running_model(compare):
    compare.run(
        fed_by_lane=(gpu_ways.ModelOnLane, CASE),
        model_alone=(gpu_ways.ModelAlone, CASE),
        fed_by_queue=(gpu_ways.ModelOnQueue, CASE),
    )
    for peer in ("model_alone", "fed_by_queue"):
        compare.ratio(f"{NAME}, a model's rate", "fed_by_lane", peer)


def test_latency(compare):
    case = replace(CASE, batch_size=1, rate=30)
    compare.run(lane=(ours.Lane, case), zmq=(ours.Zmq, case), zmq_cuda=(by_hand.ZmqCat, case))
    for transport in ("lane", "zmq"):
        compare.ratio(f"{NAME}, latency p50 at 30 Hz", transport, "zmq_cuda", metric="p50")


def test_one_model_feeding_the_next(compare):
    compare.run(from_the_GPU=(gpu_ways.FromTheGpu, CASE), by_way_of_the_host=(gpu_ways.ByWayOfTheHost, CASE))
    compare.ratio(NAME, "from_the_GPU", "by_way_of_the_host")


def test_the_bus_when_no_single_core_limits_it(compare):
    compare.run(
        four_lanes=(ours.Lane, replace(CASE, producers=4)),
        pinned_extend=(gpu_ways.PinnedExtend, WHOLE_BATCHES),
        pinned_upload=(gpu_ways.PinnedUpload, WHOLE_BATCHES),
    )
    for way in ("four_lanes", "pinned_extend"):
        compare.ratio(NAME, way, "pinned_upload", at_least=0.85)
