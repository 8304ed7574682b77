"""The table of a stream's life, against what it promises about any order of events."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from ringbatch.ring.life import Action, Life, State

PRODUCERS = st.sampled_from("abc")


class LifeAgainstItsPromises(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.life, self.done = Life(), []
        self.has_ended = {}  # For each producer that is there.
        self.waiting = self.filling = self.consumers = 0
        self.end_is_owed = self.removed = False

    @precondition(lambda self: not self.removed)
    @rule(producer=PRODUCERS)
    def send(self, producer):
        self.life.sending.add(producer)
        self.has_ended[producer], self.waiting = False, self.waiting + 1

    @rule(producer=PRODUCERS)
    def end(self, producer):
        if producer in self.has_ended:
            self.life.end(producer)
            self.has_ended[producer], self.end_is_owed = True, True

    @rule(producer=PRODUCERS)
    def leave(self, producer):
        self.life.sending.discard(producer)
        self.has_ended.pop(producer, None)

    @precondition(lambda self: self.waiting)
    @rule()
    def begin_fill(self):
        self.waiting, self.filling = self.waiting - 1, self.filling + 1

    @precondition(lambda self: self.filling)
    @rule()
    def commit(self):
        self.filling -= 1

    @rule(change=st.sampled_from([1, -1]))
    def attach_or_detach(self, change):
        self.consumers = max(0, self.consumers + (min(change, 0) if self.removed else change))

    @rule()
    def remove(self):
        self.life.remove()
        self.removed = True

    @invariant()
    def each_action_comes_when_it_is_due_and_only_then(self):
        while action := self.life.next_action(bool(self.filling), bool(self.waiting), bool(self.consumers)):
            assert Action.FREE not in self.done and (action is Action.ANNOUNCE_END or action not in self.done)
            self.done.append(action)
            if action is Action.ANNOUNCE_END:
                assert self.may_end()
                self.end_is_owed = False
            elif action is Action.GIVE_UP_WAITING_FRAMES:
                assert self.removed and not self.consumers
                self.waiting = 0
            else:
                assert self.removed and not self.waiting and not self.filling
        is_drained = self.removed and not self.waiting and not self.filling
        assert not self.may_end() and self.life.is_removed == self.removed
        assert (Action.FREE in self.done) == (self.life.state is State.CLOSED) == (is_drained and not self.consumers)
        assert Action.ANNOUNCE_REMOVAL in self.done or not (is_drained and self.consumers)
        assert not (self.removed and not self.consumers and self.waiting)

    def may_end(self):
        return self.end_is_owed and all(self.has_ended.values()) and not self.filling and not self.removed


TestLifeAgainstItsPromises = LifeAgainstItsPromises.TestCase
TestLifeAgainstItsPromises.settings = settings(max_examples=200, stateful_step_count=30)
