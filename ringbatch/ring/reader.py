"""A consumer, as the ledger knows it."""

import math
from collections import deque
from typing import NamedTuple

from ringbatch.ring.groups import Group
from ringbatch.ring.leases import Holder
from ringbatch.ring.receipts import Receipts
from ringbatch.ring.settings import Limit
from ringbatch.ring.window import Excerpt


class Who(NamedTuple):
    id: int = 0
    pid: int = 0  # It is 0 for a peer in another PID namespace.
    program: str = ""
    arguments: int = 0  # A checksum of its command line.
    is_model: bool = True  # Recorders and derived streams are not. They take batches of any size.

    @property
    def process(self) -> int:
        return self.pid or -self.id


class Reader:
    def __init__(self, group: Group, copy: bool, who: Who, now: float) -> None:
        self.group = group
        self.rule = group.rule
        self.copy = copy
        self.who = who
        self.holder = Holder()
        # While it waits: until when, when to try again at the latest, and whether it wants only to be told.
        self.deadline = self.wake_time = math.inf
        self.watching = False
        self.limit: Limit | None = None
        self.receipts: Receipts | None = None
        self.past_end = False  # Whether it waits for frames after an end that its group knows of.
        self.ends: deque[int] = deque()  # Ends of the stream that it has yet to reach.
        self.ended_at = -1
        self.answered_at = now  # Since this time, it has been the consumer's turn to ask.
        self.timed_out = False  # It stays timed out until it asks again.
        self.received = self.missed = self.timeouts = 0
        # Its last batch, until it asks again. If it is `working` on that, its group gets it back should it die.
        self.last: Excerpt | None = None
        self.last_lease = 0
        self.working = False
        self.may_return = False  # Once it has left: whether a "block" stream would keep its place.
