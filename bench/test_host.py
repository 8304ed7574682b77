"""ringbatch against its peers, on a host ring. Run with `pytest bench`."""

import functools
from dataclasses import replace

import pytest

from bench import peers, probes
from ringbatch.cli.benchmark import by_hand, ours
from ringbatch.cli.benchmark.case import Case

pytestmark = pytest.mark.timeout(3600)

LARGE = {"float32 3x256x224": Case(), "uint8 1080p": Case((3, 1080, 1920), "uint8")}
SMALL = Case((16,), "float32")
ICEORYX = {f"iceoryx2_buffer_{way.buffer}": way for way in (peers.Iceoryx2, peers.Iceoryx4, peers.Iceoryx16)}


def on(case, **ways):
    return {key: (way, case) for key, way in ways.items()}


@pytest.mark.parametrize("name", LARGE)
def test_large_frames_across_processes(compare, name):
    compare.run(
        **on(LARGE[name], memory_copy=by_hand.MemoryCopy, lane=ours.Lane, **ICEORYX),
        **on(LARGE[name], pull=ours.Pull, zmq_discard=by_hand.ZmqDiscard, zmq=ours.Zmq),
        **on(LARGE[name], zmq_cat_queue=by_hand.ZmqCatQueue, imagezmq=peers.ImageZmq),
    )
    compare.ratio(name, "lane", "memory_copy", at_least=1.2)
    compare.ratio(name, "lane", "zmq_cat_queue", at_least=10)
    compare.ratio(name, "lane", compare.fastest(*ICEORYX), at_least=1.5)
    for transport in ("pull", "zmq"):
        compare.ratio(name, transport, "zmq_discard", at_least=0.8)
        compare.ratio(name, transport, "zmq_cat_queue", at_least=4)
    compare.ratio(name, "zmq", "imagezmq")


@pytest.mark.parametrize("name", LARGE)
def test_reading_every_byte(compare, name):
    compare.run(**on(replace(LARGE[name], reads=True), lane=ours.Lane, **ICEORYX))
    compare.ratio(f"{name}, every byte read", "lane", compare.fastest(*ICEORYX), at_least=1.1)


@pytest.mark.parametrize("name", LARGE)
def test_four_consumers(compare, name):
    compare.run(**on(replace(LARGE[name], consumers=4), lane=ours.Lane, **ICEORYX))
    compare.ratio(f"{name}, 4 consumers", "lane", compare.fastest(*ICEORYX), at_least=4)


@pytest.mark.parametrize("name", LARGE)
def test_eight_producers(compare, name):
    compare.run(lane=(ours.Lane, replace(LARGE[name], producers=8)), memory_copy=(by_hand.MemoryCopy, LARGE[name]))
    compare.ratio(f"{name}, 8 producers", "lane", "memory_copy", at_least=0.6)


@pytest.mark.parametrize("name", LARGE)
def test_embedded(compare, name):
    compare.run(
        **on(LARGE[name], growing_cat=by_hand.GrowingCat, embedded=ours.Embedded, clones_cat=by_hand.ClonesAndCat)
    )
    compare.ratio(name, "embedded", "growing_cat", at_least=20)
    compare.ratio(name, "embedded", "clones_cat", at_least=2)


@pytest.mark.parametrize("batch_size", [32, 256, 1024])
def test_small_frames_in_chunks(compare, batch_size):
    compare.run(
        **on(replace(SMALL, chunk=256, batch_size=batch_size, capacity=4096), lane=ours.Lane, zmq_cat=by_hand.ZmqCat)
    )
    compare.ratio(f"64 B, extend of 256, batches of {batch_size}", "lane", "zmq_cat", at_least=10)


def test_small_frames_one_by_one(compare):
    compare.run(**on(replace(SMALL, batch_size=256, capacity=4096), lane=ours.Lane, zmq_cat=by_hand.ZmqCat))
    compare.ratio("64 B, one by one, batches of 256", "lane", "zmq_cat", at_least=1)


def test_latency(compare):
    case = replace(LARGE["uint8 1080p"], batch_size=1, rate=30, seconds=4)
    compare.run(
        **on(case, push=ours.Lane, loan=probes.Loaned, zmq_hop=by_hand.ZmqDiscard, iceoryx2=peers.IceoryxWithListener)
    )
    compare.ratio("latency p50, 1080p at 30 Hz", "push", "iceoryx2", metric="p50")
    for way, goal in (("push", 0.7), ("loan", 0.25)):
        compare.ratio("latency p50, 1080p at 30 Hz", way, "zmq_hop", at_most=goal, metric="p50")
        compare.ratio("latency p99, 1080p at 30 Hz", way, "zmq_hop", metric="p99")


def test_latency_without_a_copy_to_hide_it(compare):
    case = replace(SMALL, batch_size=1, rate=30, seconds=3)
    compare.run(**on(case, push=ours.Lane, iceoryx2=peers.IceoryxWithListener))
    compare.ratio("latency p50, 64 B at 30 Hz", "push", "iceoryx2", metric="p50")


def test_handover_does_not_depend_on_size(compare):
    large, small = (replace(case, rate=320, seconds=3) for case in (LARGE["uint8 1080p"], SMALL))
    compare.run(**{"1080p": (probes.Handover, large), "64_B": (probes.Handover, small)})
    compare.ratio("last frame in the ring to batch in hand", "1080p", "64_B", at_most=1.5, metric="p50")


def test_cost_at_ten_times_the_size(compare):
    usual = LARGE["float32 3x256x224"]
    larger = {
        f"10x_{key}": replace(usual, **{key: 10 * getattr(usual, key)})
        for key in ("capacity", "producers", "consumers")
    }
    compare.run(usual=(ours.Lane, usual), **{key: (ours.Lane, case) for key, case in larger.items()})
    for key in larger:
        compare.ratio("CPU of all processes per frame", key, "usual", at_most=1.3, metric="CPU/frame")


def test_ragged_frames(compare):
    compare.run(**on(Case((215146, 3), batch_size=8, capacity=32), ragged=probes.RaggedLane, fixed=ours.Lane))
    compare.ratio("clouds of 215146 points, lane", "ragged", "fixed", at_least=0.9)


@pytest.mark.parametrize("name", LARGE)
def test_clips(compare, name):
    compare.run(**on(replace(LARGE[name], batch_size=1), embedded=probes.Clips, deque_stack=probes.DequeAndStack))
    compare.ratio(f"{name}, clips of 16, step 1", "embedded", "deque_stack", at_least=5)


@pytest.mark.parametrize("name", LARGE)
def test_being_watched(compare, name):
    compare.run(**on(replace(LARGE[name], seconds=4), watched=probes.Watched, unwatched=ours.Lane))
    compare.ratio(f"{name}, lane, with metrics and top", "watched", "unwatched", at_least=0.95)


@pytest.mark.parametrize("rule", ["one_per_source", "tolerance"])
def test_many_sources(compare, rule):
    compare.take(functools.partial(probes.many_sources, rule, (1000, 30)))
    compare.ratio(f"CPU time for a frame, {rule}", "1000 sources", "30 sources", at_most=1.5, metric="CPU/frame")
