"""One stream's bookkeeping: what writers may overwrite, and what each consumer is handed.

Calls return events for their owner to pass on, and nothing calls back. Times are seconds on the monotonic clock.

In a user's process, Ctrl-C can cut any call short. So values that must agree are set in one statement, and all else
follows from them: `repair` works it out again.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from operator import add, sub
from typing import TypeAlias

from msgspec.structs import replace

from ringbatch.errors import ConfigError, ResourceError
from ringbatch.frames.chunk import Bounds, Label
from ringbatch.ring.events import Complaint, Due, End, Event, Grant, Ready, Revoked, TimedOut
from ringbatch.ring.groups import Groups
from ringbatch.ring.leases import Leases
from ringbatch.ring.placement import Placement, Run, Ticket
from ringbatch.ring.places import Places
from ringbatch.ring.reader import Reader, Who
from ringbatch.ring.receipts import Receipts
from ringbatch.ring.settings import MAX_CAPACITY, MAX_CONSUMERS, Limit, ReadOptions, RingSettings
from ringbatch.ring.window import Window

Events: TypeAlias = Sequence[tuple[Reader, Event]]


class Ledger:
    def __init__(self, settings: RingSettings, placement: Placement) -> None:
        self._placement = placement  # The newest segment's placement gives all new tickets.
        self._segments = {placement.segment: placement}
        self.window = Window(placement, settings.capacity)
        self.leases = Leases(placement, settings.hold)
        self.tickets: dict[Ticket, None] = {}  # The open ones.
        self._reserved = 0  # The frames of all open tickets.
        self._groups, self.places = Groups(self.window), Places(self.window, 0)
        self.readers: list[Reader] = []  # Without those that only visit, which have no place in the stream.
        self._demand = 0
        self._awaited = 0  # Falls to 0 once that many have been attached at once.
        self._missed_by_others = 0  # By readers that have gone.
        self._floor = 0  # Under "block", no frame from here on may be dropped. Brought up to date only when it binds.
        self._ended_at, self._removed = -1, False
        self._waiting: dict[Reader, None] = {}
        self._receipts: dict[str, Receipts] = {}
        self._wake_head = self.wake_time = math.inf
        self.change(settings)

    @property
    def missed(self) -> int:
        return self._missed_by_others + self.places.missed + sum(reader.missed for reader in self.readers)

    @property
    def has_ended(self) -> bool:
        return self._ended_at == self.window.head

    def change(self, settings: RingSettings, placement: Placement | None = None) -> None:
        """With `placement`, a new segment begins. The frames of earlier ones stay where they are."""
        self._capacity = self.window.capacity = settings.capacity
        self._blocking, self._patience = settings.overflow == "block", settings.consumer_timeout
        self._lossless, self.leases.hold = settings.consumers > 0, settings.hold
        if (wanted := settings.consumers * self._blocking) != self.places.wanted:
            self._awaited = wanted if len(self.readers) < wanted else 0
            self._floor = self.window.tail
            self.expect(wanted)
        if placement:
            self.leases.pin_views()
            self._placement = self.window.placement = self.leases.placement = placement
            self._segments[placement.segment] = placement

    def expect(self, consumers: int) -> None:
        self._awaited, self.places.wanted = min(self._awaited, consumers), consumers
        self.places.review(self.readers)

    def first_unread(self) -> int:
        """The first frame that a "block" stream is keeping for its readers, or for those that are to come."""
        self._raise_floor()
        return max(self._floor, self.window.tail) if self._blocking else self.window.head

    def close_segments(self) -> list[int]:
        """Forgets the old segments that nothing refers to any more, and returns their numbers."""
        self.window.tail = max(self.window.tail, self._first_frame_to_keep())
        runs = chain(self._in_use(), *(lease.runs for lease in self.leases.open.values()))
        used = {self._placement.segment, *(ticket.segment for ticket in self.tickets), *(run.segment for run in runs)}
        return [self._segments.pop(segment).segment for segment in self._segments.keys() - used]

    def room(self, wanted: int) -> int:
        """How many of `wanted` frames the overflow policy lets writers add now."""
        free = self._capacity - self._reserved
        if self._blocking:
            if self._floor + free - self.window.head < wanted:
                self._raise_floor()
            free = min(free, self._floor + free - self.window.head)
        return min(wanted, free)

    def awaited(self, most: int) -> int:
        """How many more frames, up to `most`, it takes for a waiting reader to be answered."""
        return int(min(most, self._wake_head - self.window.head))

    def reserve(self, count: int, bounds: Bounds, now: float, within: Ticket | None = None) -> Ticket | None:
        """Drops old frames to place as many as it can of `count` new ones, side by side.

        None means that there is no room: try again when a consumer moves on or a lease ends, or at `leases.relief`.
        With `within`, which `reserve_ahead` gave, the frames take the first of its bytes.
        """
        window, placement = self.window, self._placement
        if (count := self.room(count)) <= 0:
            return None
        window.tail = max(window.tail, window.head + self._reserved + count - self._capacity)
        ticket = placement.cut(within or placement.clear[False], count, bounds)
        if not ticket and not within:
            needed = [size * (rows[1] if rows else 1) for size, rows in zip(placement.row_bytes, bounds, strict=True)]
            spare = self._seek(needed, not self._blocking or now >= self.leases.relief)
            ticket = None if spare is None else placement.cut(placement.clear[spare], count, bounds)
        if ticket:
            self.tickets[ticket] = None
            self._reserved += ticket.frames
        return ticket

    def reserve_ahead(self, ticket: Ticket | None, sizes: Sequence[int]) -> Ticket | None:
        """Bytes for frames that are yet to be made, which drops none. A given ticket grows toward `sizes`."""
        placement = self._placement
        if ticket and ticket.ends != placement.clear[False].starts:
            return ticket
        wanted = tuple(map(add, (ticket or placement.clear[False]).starts, sizes))
        if min(map(sub, placement.clear[False].ends, wanted)) < 0:
            self._seek([0] * len(sizes), False)  # It stays where it is, and learns how much is free from there.
        clear = placement.clear[False]
        if not ticket:
            if min(map(sub, clear.ends, wanted)) < 0:
                return None
            self.tickets[ticket := Ticket(0, False, clear.starts, clear.starts, (), placement.segment)] = None
        ticket.ends = clear.starts = tuple(map(max, ticket.ends, map(min, wanted, clear.ends)))
        return ticket

    def commit(self, ticket: Ticket, label: Label, now: float) -> Events:
        """Numbers a ticket's frames, and makes them readable. Tickets may be committed in any order."""
        del self.tickets[ticket]
        self._reserved -= ticket.frames
        self.window.append(ticket, self._segments[ticket.segment], label, int(now * 1e9))
        # The first frame of a segment completes the last batch of the one before.
        is_due = self.window.head >= self._wake_head or now >= self.wake_time or len(self._segments) > 1
        return self.answer(now) if is_due else ()

    def abort(self, ticket: Ticket) -> None:
        del self.tickets[ticket]
        self._reserved -= ticket.frames
        self._segments[ticket.segment].give_back(ticket)

    def end(self, now: float) -> Events:
        """Readers get what is left as a short batch, and then `End`. Later frames start the stream again."""
        self._ended_at = self.window.head
        for reader in self.readers:
            # Of the ends whose frames are all gone, one is enough to finish the reader's loop.
            while len(reader.ends) > 1 and reader.ends[1] < self.window.tail:
                del reader.ends[1]
            if not reader.ends or reader.ends[-1] != self._ended_at:
                reader.ends.append(self._ended_at)
        return self.answer(now)

    def remove(self, now: float) -> Events:
        """No frame will ever follow. Readers get what is left, and then an `End` that says so."""
        self._removed = True
        return self.answer(now)

    def blockers(self) -> list[Reader]:
        """The readers and empty places that a full "block" ring is waiting for."""
        full_at = self.window.head - self._capacity
        return [reader for reader in self._waited_for() if self._blocking and reader.rule.floor() <= full_at]

    def idle(self, reader: Reader, now: float) -> float:
        return 0.0 if reader in self._waiting else max(0.0, now - reader.answered_at)

    def time_out(self, now: float) -> list[Reader]:
        """Stops waiting for readers that have held others up for too long. Each carries on when it next asks."""
        if self._patience is None:
            return []
        holding_up = {*self.blockers(), *(reader for reader in self.readers if reader.working)}
        holding_up |= {place for place in self.places.kept if not place.timed_out}
        late = [reader for reader in holding_up if self.idle(reader, now) >= self._patience]
        for reader in late:
            reader.timed_out, reader.timeouts = True, reader.timeouts + 1
            self._take_back(reader)
        return late

    def attach(self, options: ReadOptions, now: float, who: Who = Who()) -> Reader:  # noqa: B008 (it is a tuple)
        if options.batch_size > self._capacity and options.visits in (None, "sample"):
            raise ConfigError(
                f"batch_size {options.batch_size} is more than the ring's capacity, {self._capacity}. "
                "Lower the one or raise the other."
            )
        if len(self.readers) >= MAX_CONSUMERS:
            raise ResourceError(f"the stream has {MAX_CONSUMERS} consumers already, which is the limit.")
        has_position = options.group in self._groups
        kept = self.places.fill(options, who, has_position)
        reader = Reader(self._groups.join(options, kept), options.copy, who, now)
        if not options.visits:
            if self._ended_at == self.window.head and (options.start != "now" or has_position):
                reader.ends.append(self._ended_at)
            self.readers.append(reader)
            if who.is_model and reader.rule.is_waited_for:
                self.places.review(self.readers)
            self._count_demand()
            self._wait_for(reader)
            if len(self.readers) >= self._awaited:
                self._awaited = 0
        return reader

    def detach(self, reader: Reader, finished: bool, now: float) -> Events:
        """Its leases stay. Unless it `finished` its last batch, its group gets that back."""
        self._waiting.pop(reader, None)
        if reader not in self.readers:
            return ()
        self._raise_floor()
        if not finished:
            self._take_back(reader)
        self.readers.remove(reader)
        self._count_demand()
        self._missed_by_others += reader.missed
        reader.group.members, reader.answered_at = reader.group.members - 1, now
        if not reader.group.members:
            self.places.leave(reader, finished, self.readers, self._blocking)
        self.places.keep_again(self.readers)
        return self.answer(now)

    def retract(self, reader: Reader, delivered: int) -> None:
        """If the reader's last batch is not the last that its user got, it comes again, or else counts as missed."""
        excerpt, group = reader.last, reader.group
        if excerpt and reader.last_lease != delivered:
            tail = self.window.tail
            pinned = reader.working or reader.last_lease in self.leases.open
            intact = pinned or all(run.first >= tail for run in excerpt.runs if run.offsets)
            again = intact and reader.rule.is_waited_for
            if intact and not again and group.last is excerpt:
                reader.rule.give_back(excerpt)
            if reader.receipts:
                reader.receipts.settle(reader.last_lease)
            returned = [excerpt, *group.returned] if again else group.returned
            accounted = group.accounted - (0 if again else excerpt.fresh)
            received = reader.received - excerpt.frames
            reader.last, reader.received, group.returned, group.accounted = None, received, returned, accounted
        if not reader.last:
            reader.working = False
        self.leases.release_after(reader.holder, delivered)
        self.stop_waiting(reader)

    def open_receipts(self, program: str) -> Receipts:
        """For a program that loads batches by workers, or for one of those."""
        receipts = self._receipts.setdefault(program, Receipts())
        receipts.users += 1
        return receipts

    def close_receipts(self, program: str, now: float) -> Events:
        """Once the program and its workers have all gone, the batches that it never had come again."""
        self._receipts[program].users -= 1
        if self._receipts[program].users or not (group := (receipts := self._receipts.pop(program)).give_back()):
            return ()
        if receipts.has_no_name and not group.members:
            self._groups.drop_name(group)
            self.places.count_unless_kept(group)
        return self.answer(now)

    def unpin_for_the_writer(self, now: float) -> Events:
        """Under "overwrite", once no byte is free: all that has left the window and is not a view must go."""
        self.window.kept.clear()
        for group in {reader.group for reader in self.readers}:
            group.rule.forget_lapped()
            if any(run.first < self.window.tail for excerpt in group.returned for run in excerpt.runs):
                group.shed()
        readers = {reader.holder: reader for reader in self.readers}
        return [
            (readers[lease.holder], Revoked(number))
            for number, lease in self.leases.overdue_copies(now)
            if lease.holder in readers and any(run.first < self.window.tail for run in lease.runs)
        ]

    def stop_waiting(self, reader: Reader) -> None:
        self._waiting.pop(reader, None)

    def ask(
        self, reader: Reader, deadline: float, now: float, past_end: bool = False, limit: Limit | None = None
    ) -> Events:
        """Leads to one answer, by the deadline. It also acknowledges the reader's last batch."""
        reader.last, reader.working, reader.past_end, reader.limit = None, False, past_end, limit
        events = self._wait(reader, deadline, False, now)
        if reader.group.redelivers and (self._removed or self._ended_at >= reader.rule.position):
            events += self.answer(now)  # Others may have been kept from the end by that batch.
        return events

    def watch(self, reader: Reader, now: float) -> Events:
        """Leads to `Ready` once an `ask` would be answered at once, and takes nothing. An `ask` replaces it."""
        return () if reader in self._waiting else self._wait(reader, math.inf, True, now)

    def answer(self, now: float) -> Events:
        """Answers every reader that can be. The owner calls this once `wake_time` has come, and after `time_out`."""
        events: list[tuple[Reader, Event]] = []
        self._wake_head = self.wake_time = math.inf
        for reader in list(self._waiting):
            self._try(reader, now, events)
        return events

    def repair(self) -> None:
        """After a call was cut short. Readers that were waiting must ask again."""
        self.window.repair()
        self.leases.repair()
        self._reserved = sum(ticket.frames for ticket in self.tickets)
        self._waiting.clear()
        self._count_demand()
        for reader in self.readers:
            reader.group.members = sum(other.group is reader.group for other in self.readers)
            reader.rule.repair()

    def _count_demand(self) -> None:
        self._demand = sum(reader.rule.options.batch_size for reader in self.readers if not reader.copy)

    def _seek(self, needed: Sequence[int], may_spill: bool) -> bool | None:
        """Finds free bytes, and says whether they are in the spare. None if there are none."""
        placement = self._placement
        self.leases.pin_views()
        pinned = [*self._in_use(), *self.leases.being_copied()]
        own = (ticket for ticket in self.tickets if ticket.segment == placement.segment)
        pinned += [placement.run(0, 0, ticket.spare, ticket.starts, ticket.ends) for ticket in own]
        placement.pin(pinned, +1)
        spare = False if placement.seek(False, needed) else True if may_spill and placement.seek(True, needed) else None
        placement.pin(pinned, -1)
        return spare

    def _in_use(self) -> Iterator[Run]:
        """The frames that a reader may yet be given."""
        yield from self.window.runs(self.window.tail, self.window.head)
        yield from self._groups.pinned_while_empty()
        yield from (run for excerpt in self.window.kept.values() for run in excerpt.runs)
        for receipts in self._receipts.values():
            yield from receipts.pinned()
        for reader in self.readers:
            yield from reader.last.runs if reader.working and reader.last else ()
        for group in {reader.group for reader in (*self.readers, *self.places.kept)}:
            yield from group.rule.pinned()
            yield from (run for excerpt in group.returned for run in excerpt.runs)

    def _first_frame_to_keep(self) -> int:
        """The frames of the last old segment leave the window as any do. Earlier ones go once they have been read."""
        window, edges = self.window, [0, *self.window.segment_edges]
        has_new_frames = window.head and window.find(window.head - 1).placement is self._placement
        needed = min(self.first_unread(), edges[-1] - 1 if has_new_frames else window.head - 1)
        needed = min([needed, *(reader.rule.position for reader in self._waited_for())])
        return max((edge for edge in edges if edge <= needed), default=0)

    def _waited_for(self) -> list[Reader]:
        return [reader for reader in (*self.readers, *self.places.kept) if not reader.timed_out]

    def _take_back(self, reader: Reader) -> None:
        if reader.working and reader.last:
            returned = [*reader.group.returned, replace(reader.last, redelivered=True)]
            reader.group.returned, reader.last, reader.working = returned, None, False

    def _wait_for(self, reader: Reader) -> None:
        self._floor = min(self._floor, max(reader.rule.floor(), self.window.tail))

    def _wait(self, reader: Reader, deadline: float, watching: bool, now: float) -> list[tuple[Reader, Event]]:
        reader.deadline, reader.watching, reader.wake_time = deadline, watching, math.inf
        self._waiting[reader] = None
        if reader.timed_out:
            self._wait_for(reader)
            reader.timed_out = False
        events: list[tuple[Reader, Event]] = []
        self._try(reader, now, events)
        return events

    def _try(self, reader: Reader, now: float, events: list[tuple[Reader, Event]]) -> None:
        rule = reader.rule
        answer = self._next(reader, now) or (TimedOut() if now >= reader.deadline and not rule.busy else None)
        if rule.complaint:
            events.append((reader, Complaint(rule.complaint)))
            rule.complaint = None
        if answer:
            del self._waiting[reader]
            reader.answered_at = now
            events.append((reader, answer))
        else:
            head, time = (math.inf, now) if rule.busy else rule.due()
            if reader.limit and reader.limit.only_excess and not rule.busy:
                left = self._left_unread(reader)
                head, time = max(head + left, self.window.head + 1), time if time > now else math.inf
            self._wake_head = min(self._wake_head, head)
            before, reader.wake_time = reader.wake_time, min(time, reader.deadline)
            self.wake_time = min(self.wake_time, reader.wake_time)
            if reader.watching and reader.wake_time < before:
                events.append((reader, Due(reader.wake_time)))

    def _next(self, reader: Reader, now: float) -> Event | None:
        ends, group = reader.ends, reader.group
        if reader.past_end and ends and ends[0] <= group.ended_at and not group.returned:
            reader.ended_at = ends.popleft()
        stop, final = ends[0] if ends else self.window.head, bool(ends) or self._removed
        if group.returned:
            group.shed_older(reader.rule.oldest_arrival(now))
        if (limit := reader.limit) and limit.kept:
            group.returned = [self.window.kept.pop(limit.kept)] if limit.kept in self.window.kept else []
            return self._grant(reader, stop, now) if group.returned else End(stop, 0, False, self._removed)
        if limit:
            near = stop if limit.stamp is None else reader.rule.stop_near(limit.stamp, stop)
            if (near := min(near, self.window.head - (self._left_unread(reader) if limit.only_excess else 0))) < stop:
                return self._next_before(reader, near, now)
        if (batch_stop := stop if group.returned else reader.rule.next_stop(stop, final, now)) is not None:
            return Ready() if reader.watching else self._grant(reader, batch_stop, now)
        if reader.rule.busy or (not final and (reader.past_end or reader.ended_at != stop)):
            return None
        if reader.watching and reader.working:
            return Ready()  # Only by asking can it acknowledge, which the others wait for.
        # A worker stays while another process may yet die with a batch.
        if final and any(o.working and o.group is group and o.who.process != reader.who.process for o in self.readers):
            return None
        if reader.watching:
            return Ready()
        self.places.hand_on_missed(reader)
        missed, repeated = group.give_up(stop), group.ended_at >= stop
        reader.missed, group.accounted, reader.ended_at = reader.missed + missed, group.accounted + missed, stop
        group.ended_at = max(group.ended_at, stop)
        if ends:
            ends.popleft()
        elif self._removed:
            return End(stop, reader.missed, repeated=False, removed=True)
        return End(stop, reader.missed, repeated)

    def _next_before(self, reader: Reader, stop: int, now: float) -> Event | None:
        if stop <= self.window.tail or (batch_stop := reader.rule.next_stop(stop, False, now)) is None:
            return None
        return Ready() if reader.watching else self._grant(reader, batch_stop, now)

    def _left_unread(self, reader: Reader) -> int:
        """For `Limit.only_excess`."""
        if not self._blocking or not reader.rule.is_waited_for:
            return MAX_CAPACITY
        return min(self._capacity // 2, self._capacity - reader.rule.options.batch_size)

    def _grant(self, reader: Reader, stop: int, now: float) -> Grant:
        rule, group = reader.rule, reader.group
        excerpt = group.returned[0] if group.returned else rule.take(stop)
        runs = excerpt.runs
        view = not reader.copy and len(runs) == 1 and not runs[0].spare
        past_hold = not reader.copy and not view and any(run.spare for run in runs)
        if view and not self.leases.allows_view(reader.holder, runs[0]):
            view, past_hold = False, True
        lease = self.leases.grant(reader.holder, runs, view, now)
        if group.untold:
            self.places.hand_on_missed(reader)
        if reader.receipts and self._blocking and rule.is_waited_for and not group.redelivers:
            reader.receipts.add(lease, excerpt, self._capacity)
        passed, rest, group.last = rule.passed(), group.returned[1:], excerpt
        missed = reader.missed + passed - group.accounted - (0 if group.returned else excerpt.fresh)
        working = group.redelivers and self._blocking
        reader.last_lease, reader.working, reader.received = lease, working, reader.received + excerpt.frames
        reader.last, reader.missed, group.accounted, group.returned = excerpt, missed, passed, rest
        records, lengths = excerpt.records, excerpt.lengths
        redelivered, demand = excerpt.redelivered, self._demand
        return Grant(lease, excerpt.frames, runs, lengths, records, missed, view, past_hold, redelivered, demand, now)

    def _raise_floor(self) -> None:
        if not self._awaited and (self.readers or not self._lossless):
            floor = self.window.head
            for reader in self._waited_for():
                floor = min(floor, reader.rule.floor())
            self._floor = max(floor, self.window.tail)
