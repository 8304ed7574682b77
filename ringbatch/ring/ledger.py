"""One stream's bookkeeping: what the writer may overwrite, and what each consumer is handed.

Times are seconds on the monotonic clock, passed in by the caller.
"""

import math
from collections.abc import Callable, Sequence

from ringbatch.errors import ConfigError, ResourceError
from ringbatch.frames.chunk import Chunk
from ringbatch.ring.groups import Groups
from ringbatch.ring.leases import Leases
from ringbatch.ring.placement import Placement, Run
from ringbatch.ring.reader import Answer, Grant, Reader
from ringbatch.ring.settings import MAX_CONSUMERS, ReadOptions, RingSettings
from ringbatch.ring.window import Window


class Ledger:
    def __init__(self, settings: RingSettings, ring_sizes: Sequence[int], spare_sizes: Sequence[int]) -> None:
        self._capacity = settings.capacity
        self._blocking = settings.overflow == "block"
        self._placement = Placement(settings.spec, ring_sizes, spare_sizes, 2 * (settings.capacity + settings.hold))
        self.window = Window(self._placement, settings.capacity)
        self.leases = Leases(self._placement, settings.hold)
        self._groups = Groups(self.window, self._blocking)
        self._readers: list[Reader] = []  # Without those that only visit, which have no place in the stream.
        self._awaited = settings.consumers  # Falls to 0 once that many have been attached at once.
        self._lossless = settings.consumers > 0
        self._patience = settings.consumer_timeout
        self.missed = 0  # By all readers, past and present.
        self._floor = 0  # Under "block", no frame from here on may be dropped. Brought up to date only when it binds.
        self._ended_at = -1
        self._waiting: dict[Reader, None] = {}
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
        self._ended_at = self.window.head
        for reader in self._readers:
            # Of the ends whose frames are all gone, one is enough to finish the reader's loop.
            while len(reader.ends) > 1 and reader.ends[1] < self.window.tail:
                del reader.ends[1]
            if not reader.ends or reader.ends[-1] != self._ended_at:
                reader.ends.append(self._ended_at)
        self.answer(now)

    def blockers(self) -> list[Reader]:
        """The readers that a full "block" ring is waiting for."""
        full_at = self.window.head - self._capacity
        return [r for r in self._readers if self._blocking and not r.timed_out and r.rule.floor() <= full_at]

    def idle(self, reader: Reader, now: float) -> float:
        return 0.0 if reader in self._waiting else max(0.0, now - reader.answered_at)

    def time_out(self, now: float) -> list[Reader]:
        """Stops waiting for readers that have held others up for too long. Each carries on when it next asks."""
        if self._patience is None:
            return []
        holding_up = {*self.blockers(), *(reader for reader in self._readers if reader in reader.group.working)}
        late = [reader for reader in holding_up if self.idle(reader, now) >= self._patience]
        for reader in late:
            reader.timed_out = True
            reader.timeouts += 1
            reader.group.take_back(reader)
        if late:
            self.answer(now)
        return late

    def attach(self, options: ReadOptions, deliver: Callable[[Answer], None], now: float, process: int = 0) -> Reader:
        if options.batch_size > self._capacity and options.visits != "peek":
            raise ConfigError(
                f"batch_size {options.batch_size} is more than the ring's capacity, {self._capacity}. "
                "Lower the one or raise the other."
            )
        if len(self._readers) >= MAX_CONSUMERS:
            raise ResourceError(f"the stream has {MAX_CONSUMERS} consumers already, which is the limit.")
        sees_the_past = options.start != "now" or options.group in self._groups
        reader = Reader(self._groups.join(options), options.copy, deliver, process)
        reader.answered_at = now
        if not options.visits:
            if self._ended_at == self.window.head and sees_the_past:
                reader.ends.append(self._ended_at)
            self._readers.append(reader)
            self._floor = min(self._floor, max(reader.rule.floor(), self.window.tail))
            if len(self._readers) >= self._awaited:
                self._awaited = 0
        return reader

    def detach(self, reader: Reader, finished: bool, now: float) -> None:
        """Gives up a reader's place. Its leases stay. Unless it `finished` its last batch, its group gets that back."""
        self._waiting.pop(reader, None)
        if reader in self._readers:
            self._raise_floor()
            self._readers.remove(reader)
            (reader.group.acknowledge if finished else reader.group.take_back)(reader)
            self._groups.leave(reader.group)
            self.answer(now)

    def ask(self, reader: Reader, deadline: float, now: float) -> None:
        """Leads to one answer, by the deadline. It also acknowledges the reader's last batch."""
        reader.group.acknowledge(reader)
        self._wait(reader, deadline, False, now)
        if reader.group.redelivers and self._ended_at >= reader.rule.position:
            self.answer(now)  # Others may have been kept from the end by that batch.

    def watch(self, reader: Reader, now: float) -> None:
        """Leads to "ready" once an `ask` would be answered at once, and takes nothing. An `ask` replaces it."""
        if reader not in self._waiting:
            self._wait(reader, math.inf, True, now)

    def answer(self, now: float) -> None:
        """Answers every reader that can be. The owner calls this once `wake_time` has come."""
        self._wake_head = self.wake_time = math.inf
        for reader in list(self._waiting):
            self._try(reader, now)

    def _wait(self, reader: Reader, deadline: float, watching: bool, now: float) -> None:
        reader.deadline, reader.watching, reader.wake_time = deadline, watching, math.inf
        self._waiting[reader] = None
        if reader.timed_out:
            reader.timed_out = False
            self._floor = min(self._floor, max(reader.rule.floor(), self.window.tail))
        self._try(reader, now)

    def _try(self, reader: Reader, now: float) -> None:
        answer = self._next(reader, now) or ("timeout" if now >= reader.deadline else None)
        if answer:
            del self._waiting[reader]
            reader.answered_at = now
            reader.deliver(answer)
        else:
            head, time = reader.rule.due()
            self._wake_head = min(self._wake_head, head)
            before, reader.wake_time = reader.wake_time, min(time, reader.deadline)
            self.wake_time = min(self.wake_time, reader.wake_time)
            if reader.wake_time < before:
                reader.nudge(reader.wake_time)

    def _next(self, reader: Reader, now: float) -> Answer | None:
        ends, group = reader.ends, reader.group
        stop = ends[0] if ends else self.window.head
        if group.returned or reader.rule.ready(stop, bool(ends), now):
            return "ready" if reader.watching else self._grant(reader, stop, now)
        if not ends and reader.ended_at != self.window.head:
            return None
        if reader.watching and reader in group.working:
            return "ready"  # Only by asking can it acknowledge, which the others wait for.
        # A worker stays while another process may yet die with a batch.
        if ends and any(other.process != reader.process and other in group.working for other in self._readers):
            return None
        if reader.watching:
            return "ready"
        reader.ended_at = ends.popleft() if ends else reader.ended_at
        return "end"

    def _grant(self, reader: Reader, stop: int, now: float) -> Grant:
        rule, group = reader.rule, reader.group
        redelivered = bool(group.returned)
        excerpt = group.take_returned() if redelivered else rule.take(stop)
        group.lend(reader, excerpt)
        runs = excerpt.runs
        view = not reader.copy and len(runs) == 1 and not runs[0].spare
        past_hold = not reader.copy and any(run.spare for run in runs)
        if view and not self.leases.allows_view(reader.holder, runs[0]):
            view, past_hold = False, True
        missed, rule.missed = rule.missed, 0
        reader.received += excerpt.frames
        reader.missed += missed
        self.missed += missed
        redelivered = redelivered or any(record.redelivered for record in excerpt.records)
        lease = self.leases.grant(reader.holder, runs, view, now)
        return Grant(lease, *excerpt, missed, view, past_hold, redelivered)

    def _raise_floor(self) -> None:
        if not self._awaited and (self._readers or not self._lossless):
            floor = min((r.rule.floor() for r in self._readers if not r.timed_out), default=self.window.head)
            self._floor = max(floor, self.window.tail)
            self._groups.shed_lapped()
