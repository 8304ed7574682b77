"""For every mix of options, and with members coming and going, each frame is received or counted."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ringbatch as rb
from ringbatch.consumer import consumer, local
from ringbatch.embedded import ring as embedded
from ringbatch.runtime import deadline

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

RULES = [
    {},
    {"max_wait": 0},
    {"latest": True},
    {"max_age": 0.5},
    {"latest": True, "max_age": 0.5},
    {"step": 1, "max_age": 0.5},
    {"one_per_source": True, "max_age": 0.5},
    {"sources": ["a", "b"], "tolerance": 0, "max_age": 0.5},
    {"step": 1},
    {"step": 3},
    {"one_per_source": True},
    {"one_per_source": True, "max_wait": 0},
    *(
        {"sources": ["a", "b"], **matching, **waiting}
        for matching in ({}, {"tolerance": 0}, {"tolerance": 0, "latest": True})
        for waiting in ({}, {"max_wait": 0})
    ),
]
ACTIONS = ["a", "b", "ab", "ab", "chunk", "other", "get 0", "get 0", "get 1", "die 0", "leave 0", "leave 1", "pause"]


class Clock:
    def __init__(self):
        self.now = 1000.0

    def monotonic(self):
        self.now += 1e-3
        return self.now


@settings(max_examples=400)
@given(
    rule=st.sampled_from(RULES),
    capacity=st.integers(1, 5),
    size=st.integers(1, 3),
    ring=st.fixed_dictionaries(
        {
            "hold": st.integers(0, 4),
            "overflow": st.sampled_from(["overwrite", "block"]),
            "consumer_timeout": st.sampled_from([None, 1.0]),
        }
    ),
    group=st.sampled_from([{}, {"group": "g"}, {"group": "g", "redeliver": False}]),
    script=st.lists(st.sampled_from(ACTIONS), min_size=5, max_size=50),
)
def test_received_and_missed_add_up_to_sent(rule, capacity, size, ring, group, script):
    with pytest.MonkeyPatch.context() as patch:
        clock = Clock()
        for module in (local, embedded, deadline, consumer):
            patch.setattr(module, "time", clock)
        play(rule, max(capacity, 2 * ("sources" in rule)), size, ring, group, script, clock)


def play(rule, capacity, size, settings, group, script, clock):
    ring = rb.Ring("int32[700]", capacity, device="cpu", **settings)
    options = {"batch_size": 1 if "sources" in rule else min(size, capacity), **rule, **group}
    members, kept, seen, wanted, missed, sent = {0: ring.consumer(**options)}, [], set(), set(), 0, 0

    def push(source, tick, count=1):
        nonlocal sent
        frames = np.repeat(np.arange(sent, sent + count, dtype=np.int32)[:, None], 700, 1)
        with contextlib.suppress(rb.Timeout):
            ring.extend(frames, source=source, stamps=[tick] * count, timeout=0)
        head = ring._stream.ledger.window.head
        wanted.update(range(sent, head) if source in rule.get("sources", [source]) else ())
        sent = head

    def get(member):
        batch = member.get(0)
        numbers = batch.tensor[:, 0][batch.present].tolist()
        seen.update(numbers)
        kept[:] = [*kept[-1:], (batch, numbers)]
        assert all(old.tensor[old.present].tolist() == [[n] * 700 for n in numbers] for old, numbers in kept)

    for tick, action in enumerate(script):
        verb, _, who = action.partition(" ")
        who = int(who or 0) if group else 0
        if verb == "pause":
            clock.now += 2
        elif verb == "get":
            members[who] = members.get(who) or ring.consumer(**options)
            with contextlib.suppress(rb.Timeout):
                get(members[who])
        elif verb in ("die", "leave"):
            if group and (member := members.pop(who, None)):
                member.__exit__(RuntimeError if verb == "die" else None, None, None)
                missed += member.missed
        else:
            for source in {"ab": "ab", "chunk": "a", "other": "c"}.get(verb, verb):
                push(source, tick, 3 if verb == "chunk" else 1)
    ring.close()
    for member in members.values() or [members.setdefault(0, ring.consumer(**options))]:
        with pytest.raises(rb.EndOfStream):
            for _ in range(200):
                get(member)
    missed += sum(member.missed for member in members.values())
    assert seen <= wanted
    # A batch that a worker had but didn't finish, and that then can't be given again, is counted too.
    may_count_twice = group == {"group": "g"} and settings["overflow"] == "block" and "die 0" in script
    assert len(seen) + missed >= len(wanted) if may_count_twice else len(seen) + missed == len(wanted)
