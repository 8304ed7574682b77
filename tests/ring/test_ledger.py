"""The ledger, driving simulated memory in which each byte remembers the frame that wrote it, against a plain list."""

import subprocess
import sys
from itertools import accumulate

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from ringbatch.frames.chunk import Chunk, Label
from ringbatch.ring.coverage import Coverage
from ringbatch.ring.ledger import Ledger
from ringbatch.ring.reader import Grant
from ringbatch.ring.settings import ReadOptions, RingSettings

SPECS = ["uint8[3]", "uint8[<=4]", "a=uint8[2];b=uint8[<=3,2]"]


class Reading:
    def __init__(self, ledger, options, start):
        self.answers = []
        self.reader = ledger.attach(options, self.answers.append, 0.0)
        self.size = options.batch_size
        self.next = start
        self.asking = False


class LedgerAgainstAList(RuleBasedStateMachine):
    @initialize(
        spec=st.sampled_from(SPECS),
        capacity=st.integers(1, 6),
        hold=st.integers(0, 6),
        overflow=st.sampled_from(["overwrite", "block"]),
        slack=st.integers(0, 4),
    )
    def build(self, spec, capacity, hold, overflow, slack):
        self.settings = RingSettings.checked(spec, capacity, hold, "cpu", overflow)
        self.fields = self.settings.spec.fields
        ring = [(capacity + hold) * field.max_bytes + slack for field in self.fields]
        spare = [4 * capacity * field.max_bytes for field in self.fields]
        self.memory = [[np.full(size, -1) for size in sizes] for sizes in (ring, spare)]
        self.ledger = Ledger(self.settings, ring, spare)
        self.lengths, self.readings, self.kept = [], [], []
        self.now = 1.0

    def bytes_of(self, grant, index):
        return [
            frame
            for run in grant.runs
            for frame in self.memory[run.spare][index].take(
                range(run.offsets[index], run.offsets[index] + run.sizes[index]), mode="wrap"
            )
        ]

    def expected_bytes(self, frames, index):
        field = self.fields[index]
        return [n for n in frames for _ in range(field.row_bytes * (self.lengths[n] if field.ragged else 1))]

    @rule(lengths=st.lists(st.integers(0, 3), min_size=1, max_size=8))
    def write(self, lengths):
        self.now += 1
        while lengths and (count := self.ledger.room(len(lengths))):
            bounds = tuple([0, *accumulate(lengths[:count])] if field.ragged else None for field in self.fields)
            chunk = Chunk(count, [np.empty(99)] * len(self.fields), bounds, Label("", None, 0, None))
            self.now += 1
            run = self.ledger.reserve(chunk, self.now)
            assert run, "no lease may stop the writer"
            self.lengths += lengths[: run.frames]
            for index, area in enumerate(self.memory[run.spare]):
                content = self.expected_bytes(range(run.first, run.first + run.frames), index)
                assert len(content) == run.sizes[index]
                area[(run.offsets[index] + np.arange(len(content))) % len(area)] = content
            self.ledger.publish(run, chunk.part(0, run.frames), self.now)
            lengths = lengths[run.frames :]
            self.collect(settled=not lengths)
        if lengths:
            assert self.settings.overflow == "block"
            assert not self.readings or min(r.next for r in self.readings) + self.settings.capacity == len(self.lengths)

    @precondition(lambda self: len(self.readings) < 3)
    @rule(size=st.integers(1, 6), start=st.sampled_from(["oldest", "now"]), copy=st.booleans())
    def attach(self, size, start, copy):
        options = ReadOptions.checked(min(size, self.settings.capacity), start=start, copy=copy)
        first = len(self.lengths) if start == "now" else max(0, len(self.lengths) - self.settings.capacity)
        self.readings.append(Reading(self.ledger, options, first))

    @precondition(lambda self: self.readings)
    @rule(which=st.integers(0, 2), wait=st.booleans())
    def ask(self, which, wait):
        reading = self.readings[which % len(self.readings)]
        reading.asking = True
        self.ledger.ask(reading.reader, float("inf") if wait else self.now, self.now)
        self.collect()

    def collect(self, settled=True):
        for reading in self.readings:
            waiting = len(self.lengths) - reading.next
            if not reading.answers:
                assert not (settled and reading.asking) or waiting < reading.size
                continue
            reading.asking, grant = False, reading.answers.pop()
            if not isinstance(grant, Grant):
                assert waiting < reading.size
                continue
            assert not (settled and grant.missed) or waiting > self.settings.capacity
            assert not grant.missed or self.settings.overflow == "overwrite"
            frames = range(reading.next + grant.missed, reading.next + grant.missed + reading.size)
            assert [r.seq + i for r in grant.records for i in range(r.frames)] == list(frames)
            for index, field in enumerate(self.fields):
                assert self.bytes_of(grant, index) == self.expected_bytes(frames, index)
                assert grant.lengths[index] == ([self.lengths[n] for n in frames] if field.ragged else None)
            reading.next = frames.stop
            if grant.view:
                self.kept.append((reading.reader.holder, grant, frames))
            else:
                self.ledger.leases.release(reading.reader.holder, grant.lease)

    @precondition(lambda self: self.kept)
    @rule(which=st.integers(0, 20))
    def release(self, which):
        holder, grant, _ = self.kept.pop(which % len(self.kept))
        self.ledger.leases.release(holder, grant.lease)

    @precondition(lambda self: len(self.readings) > 1)
    @rule()
    def detach(self):
        self.ledger.detach(self.readings.pop(0).reader, True, self.now)

    @invariant()
    def kept_views_never_change(self):
        for _, grant, frames in self.kept:
            for index in range(len(self.fields)):
                assert self.bytes_of(grant, index) == self.expected_bytes(frames, index)
        assert self.ledger.leases.held == len({n for *_, frames in self.kept for n in frames})
        assert self.ledger.leases.held <= 2 * self.settings.hold


TestLedgerAgainstAList = LedgerAgainstAList.TestCase
TestLedgerAgainstAList.settings = settings(max_examples=100, stateful_step_count=60)


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 8), st.booleans()), max_size=30))
def test_coverage_counts_like_an_array(steps):
    coverage, counts, claims = Coverage(), np.zeros(30, int), []
    for start, length, undo in steps:
        (start, stop), change = (
            (claims.pop(start % len(claims)), -1) if undo and claims else ((start, start + length), 1)
        )
        claims += [(start, stop)] * (change > 0)
        coverage.add(start, stop, change)
        counts[start:stop] += change
        assert coverage.covered == np.count_nonzero(counts)
        assert [at for gap in coverage.gaps(0, 30) for at in range(*gap)] == np.flatnonzero(counts == 0).tolist()


def test_the_ledger_and_the_producer_load_no_torch():
    code = "import sys, ringbatch, ringbatch.ring.ledger; ringbatch.Producer('a', 'b'); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
