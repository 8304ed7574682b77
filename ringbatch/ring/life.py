"""A served stream's life, its ends included: one table of states. No I/O and no clock."""

from collections.abc import Hashable
from enum import Enum, auto


class State(Enum):
    OPEN = auto()
    ENDING = auto()  # A sender has ended. Others have yet to, or their frames are still being written.
    DRAINING = auto()  # A reload has removed it. What it was given before that still goes in.
    REMOVED = auto()  # All is in, and its consumers read the rest.
    ABANDONED = auto()  # Nobody is left to read it, but workers are still writing to its memory.
    CLOSED = auto()


class Event(Enum):
    END_ASKED = auto()
    ALL_ENDED = auto()
    REMOVE = auto()
    DRAINED = auto()
    DESERTED = auto()


class Action(Enum):
    ANNOUNCE_END = auto()  # The ledger marks the position. Later frames start the stream again.
    ANNOUNCE_REMOVAL = auto()
    GIVE_UP_WAITING_FRAMES = auto()
    FREE = auto()


# An event that has no line for a state changes nothing.
TABLE: dict[tuple[State, Event], tuple[State, Action | None]] = {
    (State.OPEN, Event.END_ASKED): (State.ENDING, None),
    (State.OPEN, Event.REMOVE): (State.DRAINING, None),
    (State.ENDING, Event.ALL_ENDED): (State.OPEN, Action.ANNOUNCE_END),
    (State.ENDING, Event.REMOVE): (State.DRAINING, None),
    (State.DRAINING, Event.DESERTED): (State.ABANDONED, Action.GIVE_UP_WAITING_FRAMES),
    (State.DRAINING, Event.DRAINED): (State.REMOVED, Action.ANNOUNCE_REMOVAL),
    (State.REMOVED, Event.DESERTED): (State.CLOSED, Action.FREE),
    (State.ABANDONED, Event.DRAINED): (State.CLOSED, Action.FREE),
}


class Life:
    def __init__(self) -> None:
        self.state = State.OPEN
        self.sending: set[Hashable] = set()  # The producers and cameras that have neither ended nor left.

    @property
    def is_removed(self) -> bool:
        return self.state not in (State.OPEN, State.ENDING)

    def end(self, sender: Hashable) -> None:
        self.sending.discard(sender)
        self._take(Event.END_ASKED)

    def remove(self) -> None:
        self._take(Event.REMOVE)

    def next_action(self, is_filling: bool, has_frames_waiting: bool, has_consumers: bool) -> Action | None:
        """Takes one step, if these facts allow it. The owner acts, and calls again until there is none."""
        facts = (
            (Event.ALL_ENDED, not self.sending and not is_filling),
            (Event.DESERTED, not has_consumers),
            (Event.DRAINED, not is_filling and not has_frames_waiting),
        )
        return next((self._take(event) for event, holds in facts if holds and (self.state, event) in TABLE), None)

    def _take(self, event: Event) -> Action | None:
        self.state, action = TABLE.get((self.state, event), (self.state, None))
        return action
