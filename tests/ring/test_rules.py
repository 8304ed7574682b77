"""Each batching rule on a small ring, against a plain list."""

import contextlib
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ringbatch as rb

pytestmark = pytest.mark.filterwarnings("ignore:consumers keep more than hold")

# A frame is a page and a bit, so the ring wraps at odd places within a few frames.
SPEC = {"id": "int32[1100]", "cloud": "int32[<=3,300]"}
CAPACITY = 6


class Log:
    """A ring, and the list of what was pushed to it."""

    def __init__(self, **settings):
        self.ring = rb.Ring(SPEC, CAPACITY, device="cpu", **settings)
        self.frames, self.kept = [], []

    def push(self, source="", stamp=0):
        n = len(self.frames)
        frame = {"id": np.full(1100, n, np.int32), "cloud": np.full((n % 4, 300), n, np.int32)}
        self.ring.push(frame, source=source, stamp=stamp, timeout=0.2)
        self.frames.append((source, stamp))

    def get(self, consumer):
        """The frame numbers of the next batch, or None. Now and then a batch is kept, and all kept are rechecked."""
        with contextlib.suppress(rb.Timeout, rb.EndOfStream):
            self.batch = batch = consumer.get(0)
            ids = [n if present else None for n, present in zip(batch["id"][:, 0].tolist(), batch.present, strict=True)]
            self.kept = [*self.kept[-2:], (batch, ids)]
            for kept, numbers in self.kept:
                assert torch.equal(kept["id"], torch.tensor([n or 0 for n in numbers]).int()[:, None].expand(-1, 1100))
                assert [cloud.tolist() for cloud in kept["cloud"]] == [[[n] * 300] * ((n or 0) % 4) for n in numbers]
            return ids


def scripts(*actions):
    """Each action is repeated a few times, so that rings are lapped."""
    steps = st.lists(st.tuples(st.sampled_from(actions), st.sampled_from([1, 1, 1, 2, 8])), max_size=25)
    return steps.map(lambda steps: [action for action, times in steps for _ in range(times)])


@given(scripts("push", "get"), st.integers(1, CAPACITY), st.sampled_from(["overwrite", "block"]))
def test_latest_is_the_end_of_the_list_and_holds_nothing_back(script, size, overflow):
    log, seen = Log(overflow=overflow), 0
    consumer = log.ring.consumer(size, latest=True)
    for action in script:
        count = len(log.frames)
        if action == "push":
            log.push()
        elif count >= size and count > seen:
            assert log.get(consumer) == list(range(count - size, count))
            assert log.batch.missed == max(0, count - size - seen)
            seen = count
        else:
            assert log.get(consumer) is None


@given(scripts("a", "b", "get"), st.integers(1, 3), st.integers(1, 4))
def test_clips_under_block_are_every_window_of_each_source(script, size, step):
    log, got = Log(overflow="block"), []
    consumer = log.ring.consumer(size, step=step)
    for action in script:
        if action == "get" or not log.ring._stream.ledger.room(1):
            got.append(log.get(consumer))
        if action != "get":
            log.push(action)
    log.ring.close()
    got = [clip for clip in got if clip] + list(iter(lambda: log.get(consumer), None))
    own = [[n for n, (source, _) in enumerate(log.frames) if source == name] for name in "ab"]
    windows = [frames[at : at + size] for frames in own for at in range(0, len(frames) - size + 1, step)]
    assert got == sorted(windows, key=lambda window: window[-1])


@given(scripts("a", "b", "get"), st.integers(1, 3), st.integers(1, 4))
def test_clips_under_overwrite_never_span_a_gap_and_count_what_they_pass_over(script, size, step):
    log, seen, missed = Log(), set(), 0
    consumer = log.ring.consumer(size, step=step)
    for action in script:
        if action != "get":
            log.push(action)
        elif clip := log.get(consumer):
            own = [n for n, frame in enumerate(log.frames) if frame == log.frames[clip[0]]]
            assert clip == own[own.index(clip[0]) :][:size]
            seen.update(clip)
            missed += log.batch.missed
            assert 0 <= clip[-1] + 1 - len(seen) - missed < size  # The rest are in the other source's next window.


@given(scripts("push", 0, 1, "die"), st.integers(1, 3))
def test_a_group_finishes_each_frame_once_whoever_dies(script, size):
    log, finished, working = Log(overflow="block"), [], [[], []]
    workers = [log.ring.consumer(size, group="g") for _ in working]

    def work(index):
        finished.extend(working[index])
        working[index] = log.get(workers[index]) or []
        if working[index]:
            assert log.batch.redelivered == (working[index][0] in started)
            started.update(working[index])

    started = set()
    for action in script:
        if action == "die":
            workers[0].__exit__(RuntimeError, None, None)
            workers[0], working[0] = log.ring.consumer(size, group="g"), []
        elif action != "push":
            work(action)
        elif log.ring._stream.ledger.room(1):
            log.push()
    log.ring.close()
    for index in (0, 1) * (CAPACITY + 3):
        work(index)
    assert sorted(finished) == list(range(len(log.frames)))


@given(scripts("a", "b", "other", "get"), st.sampled_from([None, 0]), st.sampled_from(["overwrite", "block"]))
def test_rows_are_the_newest_unread_frame_of_each_source(script, max_wait, overflow):
    log, unread = Log(overflow=overflow), {"b": [], "a": []}
    consumer = log.ring.consumer(sources=["b", "a"], max_wait=max_wait)
    for action in script:
        if action != "get":
            unread.get(action, []).append(len(log.frames))
            log.push(action)
        elif (all if max_wait is None else any)(unread.values()):
            assert log.get(consumer) == [frames[-1] if frames else None for frames in unread.values()]
            assert log.batch.sources == ["b", "a"] and log.batch.missed == sum(len(f[1:]) for f in unread.values())
            unread = {"b": [], "a": []}
        else:
            assert log.get(consumer) is None


@given(
    st.lists(st.tuples(st.sampled_from(["abc", "cba", "ab", "bc", "c", ""]), st.integers(0, 5)), max_size=15),
    st.booleans(),
)
def test_rows_with_a_tolerance_are_the_instants_that_all_sources_caught(instants, loops):
    log, got, expected = Log(overflow="block"), [], []
    consumer = log.ring.consumer(sources=["a", "b", "c"], tolerance=10e-9)
    instants = [("abc", 0), ("abc", 0), *instants]
    for tick, (sources, jitter) in list(enumerate(instants)) * (1 + loops):
        row = {}
        for index, source in enumerate(sources):
            if not log.ring._stream.ledger.room(1):
                got += iter(lambda: log.get(consumer), None)
            row[source] = len(log.frames)
            log.push(source, 100 * tick + jitter * index)
        expected += [[row[name] for name in "abc"]] if len(row) == 3 else []
    assert got + list(iter(lambda: log.get(consumer), None)) == expected


@given(st.integers(1, 20), st.integers(1, CAPACITY))
def test_a_sample_is_drawn_from_what_the_ring_has(count, size):
    log = Log()
    for _ in range(count):
        log.push()
    drawn = log.ring.sample(size)["id"][:, 0].tolist()
    assert len(drawn) == size and set(drawn) <= set(range(count)[-CAPACITY:])
    assert len(set(drawn)) == size or count < size


@given(st.lists(st.lists(st.integers(0, 5), max_size=5), max_size=8), st.integers(1, 4))
def test_ragged_chunks_of_any_lengths_come_out_as_even_batches(chunks, size):
    ring, counter = rb.Ring("int64[<=5,100]", 40, device="cpu"), itertools.count()
    clouds = [[torch.full((length, 100), next(counter)) for length in chunk] for chunk in chunks]
    for chunk in clouds:
        ring.extend(chunk)
    ring.close()
    flat = list(itertools.chain(*clouds))
    for start, batch in zip(range(0, len(flat), size), ring.consumer(size), strict=True):
        assert batch.is_view and torch.equal(batch.tensor.values, torch.cat(flat[start : start + size]))
        assert batch.tensor.lengths.tolist() == [len(cloud) for cloud in flat[start : start + size]]
