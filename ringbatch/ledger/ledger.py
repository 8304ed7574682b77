"""One stream's bookkeeping: what the writer may overwrite, and what each consumer is handed.

Times are seconds on the monotonic clock, passed in by the caller.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from ringbatch.errors import ConfigError, ResourceError
from ringbatch.frames.chunk import Chunk
from ringbatch.ledger.leases import Holder, Leases
from ringbatch.ledger.placement import Placement, Run
from ringbatch.ledger.rules.in_order import InOrder
from ringbatch.ledger.rules.rule import Rule
from ringbatch.ledger.window import Excerpt, Record, Window
from ringbatch.settings import MAX_CONSUMERS, ReadOptions, RingSettings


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


Answer: TypeAlias = Grant | Literal["timeout", "end"]


class Reader:
    """A consumer's place in the stream. Each `ask` leads to one call of `deliver`."""

    def __init__(self, rule: Rule, deliver: Callable[[Answer], None]) -> None:
        self.rule = rule
        self.deliver = deliver
        # While it is asking: when to ask again at the latest, and a call for when that moves closer.
        self.wake_time = math.inf
        self.nudge: Callable[[], None] = lambda: None
        self.holder = Holder()
        self.ends: deque[int] = deque()  # Ends of the stream that it has yet to reach.
        self.ended_at = -1
        self.received = self.missed = 0


class Ledger:
    def __init__(self, settings: RingSettings, ring_sizes: Sequence[int], spare_sizes: Sequence[int]) -> None:
        self._capacity = settings.capacity
        self._blocking = settings.overflow == "block"
        self._placement = Placement(settings.spec, ring_sizes, spare_sizes, 2 * (settings.capacity + settings.hold))
        self.window = Window(self._placement, settings.capacity)
        self.leases = Leases(self._placement, settings.hold)
        self.readers: list[Reader] = []
        self._awaited = settings.consumers  # Falls to 0 once that many have been attached at once.
        self._lossless = settings.consumers > 0
        self._floor = 0  # Under "block", no frame from here on may be dropped. Brought up to date only when it binds.
        self._ended_at = -1
        self._asking: dict[Reader, float] = {}
        self._wake_head = self.wake_time = math.inf

    def room(self, wanted: int) -> int:
        """How many of `wanted` frames the overflow policy lets the writer add now."""
        if not self._blocking:
            return min(wanted, self._capacity)
        if self._floor + self._capacity - self.window.head < wanted:
            self._raise_floor()
        return min(wanted, self._floor + self._capacity - self.window.head)

    def reserve(self, chunk: Chunk, now: float) -> Run | None:
        """Drops old frames to place the leading frames of a chunk that `room` allows.

        One reservation is open at a time, and one that is never published needs no undoing. None means that leases
        leave no room: try again when one ends, or at `leases.relief`.
        """
        window = self.window
        window.tail = max(window.tail, window.head + chunk.count - self._capacity)
        run = self._placement.reserve(window.tail, chunk.count, chunk.bounds, not self._blocking)
        if run is None and self._blocking and now >= self.leases.relief:
            run = self._placement.reserve(window.tail, chunk.count, chunk.bounds, True)
        return run

    def publish(self, run: Run, chunk: Chunk, now: float) -> None:
        self.window.append(run, chunk, int(now * 1e9))
        if self.window.head >= self._wake_head or now >= self.wake_time:
            self.answer(now)

    def end(self, now: float) -> None:
        """Readers get what is left as a short batch, and then "end". Later frames start the stream again."""
        if self._ended_at != self.window.head:
            self._ended_at = self.window.head
            for reader in self.readers:
                # Of the ends whose frames are all gone, one is enough to finish the reader's loop.
                while len(reader.ends) > 1 and reader.ends[1] < self.window.tail:
                    del reader.ends[1]
        for reader in self.readers:
            if not reader.ends or reader.ends[-1] != self._ended_at:
                reader.ends.append(self._ended_at)
        self.answer(now)

    def attach(self, options: ReadOptions, deliver: Callable[[Answer], None]) -> Reader:
        if options.batch_size > self._capacity:
            raise ConfigError(
                f"batch_size {options.batch_size} is more than the ring's capacity, {self._capacity}. "
                "Lower the one or raise the other."
            )
        if len(self.readers) >= MAX_CONSUMERS:
            raise ResourceError(f"the stream has {MAX_CONSUMERS} consumers already, which is the limit.")
        reader = Reader(InOrder(self.window, options), deliver)
        if self._ended_at == self.window.head and options.start == "oldest":
            reader.ends.append(self._ended_at)
        self.readers.append(reader)
        self._floor = min(self._floor, reader.rule.position)
        if len(self.readers) >= self._awaited:
            self._awaited = 0
        return reader

    def detach(self, reader: Reader) -> None:
        """Gives up a reader's place. Its leases stay."""
        if reader in self.readers:
            self._raise_floor()
            self.readers.remove(reader)
            self._asking.pop(reader, None)

    def ask(self, reader: Reader, deadline: float, now: float) -> None:
        self._asking[reader] = deadline
        self._try(reader, now)

    def answer(self, now: float) -> None:
        """Answers every reader that can be. The owner calls this once `wake_time` has come."""
        self._wake_head = self.wake_time = math.inf
        for reader in list(self._asking):
            if reader in self._asking:
                self._try(reader, now)

    def _try(self, reader: Reader, now: float) -> None:
        deadline = self._asking[reader]
        answer = self._next(reader, now) or ("timeout" if now >= deadline else None)
        if answer:
            del self._asking[reader]
            reader.deliver(answer)
        else:
            head, time = reader.rule.due()
            self._wake_head = min(self._wake_head, head)
            before, reader.wake_time = reader.wake_time, min(time, deadline)
            self.wake_time = min(self.wake_time, reader.wake_time)
            if reader.wake_time < before:
                reader.nudge()

    def _next(self, reader: Reader, now: float) -> Answer | None:
        ends = reader.ends
        if excerpt := reader.rule.pick(ends[0] if ends else self.window.head, bool(ends), now):
            return self._grant(reader, excerpt, now)
        if ends:
            reader.ended_at = ends.popleft()
            return "end"
        return "end" if reader.ended_at == self.window.head else None

    def _grant(self, reader: Reader, excerpt: Excerpt, now: float) -> Grant:
        rule, runs = reader.rule, excerpt.runs
        view = not rule.options.copy and len(runs) == 1 and not runs[0].spare
        past_hold = not rule.options.copy and any(run.spare for run in runs)
        if view and not self.leases.allows_view(reader.holder, runs[0]):
            view, past_hold = False, True
        missed, rule.missed = rule.missed, 0
        reader.received += excerpt.frames
        reader.missed += missed
        return Grant(self.leases.grant(reader.holder, runs, view, now), *excerpt, missed, view, past_hold)

    def _raise_floor(self) -> None:
        if not self._awaited and (self.readers or not self._lossless):
            positions = [reader.rule.position for reader in self.readers if reader.rule.holds_back]
            self._floor = min(positions, default=self.window.head)
