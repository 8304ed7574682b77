"""A consumer, as the ledger knows it, and what it is handed."""

import math
from collections import deque
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

from ringbatch.ring.groups import Group
from ringbatch.ring.leases import Holder
from ringbatch.ring.placement import Run
from ringbatch.ring.window import Record


class Grant(NamedTuple):
    """A batch, as the ledger describes it. Its bytes stay as they are until `lease` is released."""

    lease: int
    frames: int
    runs: list[Run]
    lengths: list[list[int] | None]
    records: list[Record]
    missed: int
    view: bool
    past_hold: bool
    redelivered: bool


# "ready" answers a `watch`, and the others an `ask`.
Answer: TypeAlias = Grant | Literal["timeout", "end", "ready"]


class Reader:
    def __init__(self, group: Group, copy: bool, deliver: Callable[[Answer], None], process: int) -> None:
        self.group = group
        self.rule = group.rule
        self.copy = copy
        self.deliver = deliver
        self.process = process
        self.holder = Holder()
        # While it waits: until when, whether only to be told, when to try again at the latest, and a call for when
        # that moves closer.
        self.deadline = self.wake_time = math.inf
        self.watching = False
        self.nudge: Callable[[float], None] = lambda wake_time: None
        self.ends: deque[int] = deque()  # Ends of the stream that it has yet to reach.
        self.ended_at = -1
        self.answered_at = math.inf  # Since when the next step has been up to the consumer.
        self.timed_out = False  # Until it next asks.
        self.received = self.missed = self.timeouts = 0
