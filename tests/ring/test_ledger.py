"""The ledger, driving simulated memory in which each byte remembers the frame that wrote it, against a plain list."""

import dataclasses
import subprocess
import sys
from itertools import accumulate

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from ringbatch.frames.chunk import Label
from ringbatch.ring.coverage import Coverage
from ringbatch.ring.events import Grant
from ringbatch.ring.ledger import Ledger
from ringbatch.ring.placement import Placement
from ringbatch.ring.settings import ReadOptions, RingSettings

AHEAD = 2
SPECS = ["uint8[3]", "uint8[<=4]", "a=uint8[2];b=uint8[<=3,2]"]


class Reading:
    def __init__(self, ledger, options, start):
        self.answers = []
        self.reader = ledger.attach(options, 0.0)
        self.size = options.batch_size
        self.next = start
        self.missed = 0
        self.asking = False


class LedgerAgainstAList(RuleBasedStateMachine):
    """A frame's bytes hold its id, which it gets with its ticket. `self.frames` lists the ids in order of commit."""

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
        self.memory, self.most_hold, self.most_capacity = [], 0, 0
        self.ledger = Ledger(self.settings, self.new_segment(slack))
        self.lengths, self.frames, self.tickets, self.readings, self.kept = [], [], [], [], []
        self.ahead, self.now, self.segment_of = None, 1.0, {}

    def new_segment(self, slack):
        capacity, hold = self.settings.capacity, self.settings.hold
        self.most_hold, self.most_capacity = max(self.most_hold, hold), max(self.most_capacity, capacity)
        ring = [(capacity + hold + AHEAD) * field.max_bytes + slack for field in self.fields]
        spare = [4 * capacity * field.max_bytes for field in self.fields]
        self.memory.append([[np.full(size, -1) for size in sizes] for sizes in (ring, spare)])
        return Placement(self.settings.spec, ring, spare, len(self.memory) - 1)

    @precondition(lambda self: len(self.memory) < 4)
    @rule(capacity=st.integers(1, 6), hold=st.integers(0, 6))
    def reload(self, capacity, hold):
        capacity = max([capacity, *(reading.size for reading in self.readings)])
        self.settings = dataclasses.replace(self.settings, capacity=capacity, hold=hold)
        self.ledger.change(self.settings, self.new_segment(1))
        self.ahead = None  # Its ticket stays open, as that of a loan does.

    @rule()
    def close_segments(self):
        for segment in self.ledger.close_segments():
            self.memory[segment] = None

    def bytes_of(self, place, index, start, size):
        return self.memory[place.segment][place.spare][index].take(range(start, start + size), mode="wrap").tolist()

    def scribble(self, ticket, contents):
        for index, area in enumerate(self.memory[ticket.segment][ticket.spare]):
            area[np.arange(ticket.starts[index], ticket.ends[index]) % len(area)] = contents(index)

    def granted_bytes(self, grant, index):
        return [n for run in grant.runs for n in self.bytes_of(run, index, run.offsets[index], run.sizes[index])]

    def expected_bytes(self, ids, index):
        field = self.fields[index]
        return [n for n in ids for _ in range(field.row_bytes * (self.lengths[n] if field.ragged else 1))]

    def reserved(self):
        return sum(ticket.frames for ticket, _ in self.tickets)

    @rule(lengths=st.lists(st.integers(0, 3), min_size=1, max_size=4), within=st.booleans())
    def reserve(self, lengths, within):
        self.now += 1
        bounds = tuple([0, *accumulate(lengths)] if field.ragged else None for field in self.fields)
        room, tail = self.ledger.room(1), self.ledger.window.tail
        ticket = self.ledger.reserve(len(lengths), bounds, self.now, self.ahead if within else None)
        if room > 0:
            assert ticket or (within and self.ahead), "no lease may stop the writer"
        elif self.settings.overflow == "block" and self.readings:
            oldest = max(tail, min(reading.next for reading in self.readings))
            assert oldest + self.settings.capacity <= len(self.frames) + self.reserved()
        else:
            assert self.settings.overflow == "block" or self.reserved() >= self.settings.capacity
        if ticket:
            ids = range(len(self.lengths), len(self.lengths) + ticket.frames)
            self.lengths += lengths[: ticket.frames]
            self.scribble(ticket, lambda index: self.expected_bytes(ids, index))
            self.tickets.append((ticket, ids))

    @precondition(lambda self: self.tickets)
    @rule(which=st.integers(0, 5), fails=st.sampled_from([False, False, False, True]))
    def settle(self, which, fails):
        ticket, ids = self.tickets.pop(which % len(self.tickets))
        if fails:
            return self.ledger.abort(ticket)
        self.frames += ids
        self.segment_of |= dict.fromkeys(ids, ticket.segment)
        self.collect(self.ledger.commit(ticket, Label("", None, 0), self.now))

    @rule(lengths=st.lists(st.integers(0, 3), min_size=1, max_size=8))
    def write(self, lengths):
        for length in lengths:
            before = len(self.tickets)
            self.reserve([length], within=length % 2)
            if len(self.tickets) > before:
                self.settle(before, False)

    @rule(keep=st.booleans())
    def reserve_ahead(self, keep):
        if self.ahead and not keep:
            self.ledger.abort(self.ahead)
            self.ahead = None
        elif ticket := self.ledger.reserve_ahead(self.ahead, [AHEAD * field.max_bytes for field in self.fields]):
            self.ahead = ticket
            self.scribble(ticket, lambda index: -2)

    @precondition(lambda self: len(self.readings) < 3)
    @rule(size=st.integers(1, 6), start=st.sampled_from(["oldest", "now"]), copy=st.booleans())
    def attach(self, size, start, copy):
        options = ReadOptions.checked(min(size, self.settings.capacity), start=start, copy=copy)
        self.readings.append(
            Reading(self.ledger, options, len(self.frames) if start == "now" else self.ledger.window.tail)
        )

    @precondition(lambda self: self.readings)
    @rule(which=st.integers(0, 2), wait=st.booleans())
    def ask(self, which, wait):
        reading = self.readings[which % len(self.readings)]
        reading.asking = True
        self.collect(self.ledger.ask(reading.reader, float("inf") if wait else self.now, self.now))

    @rule()
    def repair(self):
        self.ledger.repair()
        for reading in self.readings:
            reading.asking = False

    def collect(self, events):
        answers = dict(events)
        for reading in self.readings:
            waiting, grant = len(self.frames) - max(reading.next, self.ledger.window.tail), answers.get(reading.reader)
            if not isinstance(grant, Grant):
                assert not reading.asking or waiting < reading.size or self.ledger.window.tail > reading.next
                reading.asking = reading.asking and not grant
                continue
            missed, reading.missed, reading.asking = grant.missed - reading.missed, grant.missed, False
            assert not missed or self.settings.overflow == "overwrite"
            numbers = range(reading.next + missed, reading.next + missed + grant.frames)
            assert [r.label.seq + i for r in grant.records for i in range(r.frames)] == list(numbers)
            ids = self.frames[numbers.start : numbers.stop]
            assert {self.segment_of[n] for n in ids} == grant.segments and len(grant.segments) == 1
            assert grant.frames == reading.size or self.segment_of[self.frames[numbers.stop]] not in grant.segments
            for index, field in enumerate(self.fields):
                assert self.granted_bytes(grant, index) == self.expected_bytes(ids, index)
                assert grant.lengths[index] == ([self.lengths[n] for n in ids] if field.ragged else None)
            reading.next = numbers.stop
            if grant.view:
                self.kept.append((reading.reader.holder, grant, ids))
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
        self.collect(self.ledger.detach(self.readings.pop(0).reader, True, self.now))

    @invariant()
    def kept_views_and_open_tickets_never_change(self):
        for index in range(len(self.fields)):
            for _, grant, ids in self.kept:
                assert self.granted_bytes(grant, index) == self.expected_bytes(ids, index)
            for ticket, ids in [*self.tickets, *([(self.ahead, None)] if self.ahead else [])]:
                size = ticket.ends[index] - ticket.starts[index]
                expected = [-2] * size if ids is None else self.expected_bytes(ids, index)
                assert self.bytes_of(ticket, index, ticket.starts[index], size) == expected
        assert self.ledger.leases.held == len({n for *_, ids in self.kept for n in ids})
        assert self.ledger.leases.held <= 2 * self.most_hold
        window = self.ledger.window
        assert window.head == len(self.frames) and 0 <= window.head - window.tail <= self.most_capacity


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
