"""A stream inside the daemon: its queue on one side of the ledger, and its consumers on the other."""

import logging
import math
import socket
import time
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, Protocol

from ringbatch.daemon.config import StreamSettings
from ringbatch.daemon.history import DEFAULT_BYTES, History, span_of
from ringbatch.daemon.input_log import InputLog
from ringbatch.daemon.input_peer import InputPeer
from ringbatch.daemon.move import Move
from ringbatch.errors import Timeout, quoted
from ringbatch.ingest.decoding.pushed import PushedPackets
from ringbatch.ingest.feed import Feed
from ringbatch.ingest.loop import Loop
from ringbatch.ingest.queue import SMALL_BYTES, IngestQueue
from ringbatch.protocol.credit import frames_in_flight
from ringbatch.protocol.input_messages import InputWelcome, ReadInput
from ringbatch.ring.events import Event
from ringbatch.ring.ledger import Events
from ringbatch.ring.memory.store import Store
from ringbatch.ring.reader import Reader
from ringbatch.ring.settings import ReadOptions
from ringbatch.ring.stream import Stream
from ringbatch.ring.window import Window
from ringbatch.transform.conversion import stored_spec, table_of, warm_up
from ringbatch.transform.image_check import check_for

log = logging.getLogger("ringbatch")

# Input is noted just before the ring takes its frame.
_NOTED_BEFORE = 0.005
_FILL_POLL = 0.01


class Recipient(Protocol):
    who: dict[str, Any]
    identity: str  # The same at each ring that it reads.

    def deliver(self, event: Event) -> None: ...


class ServedStream:
    """It can be made on any thread. From then on it is the loop's."""

    def __init__(self, name: str, settings: StreamSettings, loop: Loop, pool: Executor) -> None:
        self.name, self.settings, self.loop, self.pool = name, settings, loop, pool
        check = check_for(name, settings.spec, converts=True)
        # A small frame is not worth the bookkeeping of slots.
        direct = settings.direct and not settings.parent and check.spec.max_bytes > SMALL_BYTES
        # Only decoders write into a ring that converts, and they get no slots ahead of time.
        ahead = (1 if check.transform else frames_in_flight(check.spec.max_bytes, settings.capacity)) * direct
        self.stream = Stream(settings, True, ahead, stored_spec(settings.spec))
        warm_up(settings.spec, self.stream.store.device)
        self.ledger = self.stream.ledger
        self.queue = IngestQueue(name, self.stream, check, loop, pool, self.deliver)
        self.queue.derived_from = settings.parent
        history = History(settings.history, settings.history_bytes or DEFAULT_BYTES) if settings.history else None
        self.input = InputLog(self.queue, history)
        self.consumers: dict[Reader, Recipient] = {}
        # Readers that wait past an end, which the ledger doesn't repeat. Once it is retired, each change calls these.
        self.followers: dict[Reader, Callable[[], None]] = {}
        self.has_successor = False  # Once it is retired: whether another ring has its name.
        self.ended_itself = False  # And whether its producers had ended it by then.
        self.lost = 0  # And how many frames that has cost so far.
        self._closed = False
        self._read_up_to = 0  # By the consumers that have left since it was retired.
        self._on_closed: Callable[[Store], None]
        self._is_followed = False  # By a ring that its consumers can read too.
        self._departures: dict[Reader, Move] = {}  # Of its own consumers, once it is followed.
        self._arrivals: list[Move] = []  # Of those that earlier rings still have, or have just let go.

    def arrival_of(self, identity: str | None) -> Move | None:
        """The move of a consumer whose next ring this is."""
        return next((move for move in self._arrivals if move.leads(identity, self)), None)

    def attach(self, recipient: Recipient, options: ReadOptions, process: int) -> Reader:
        reader = self.ledger.attach(options, time.monotonic(), process)
        self.consumers[reader] = recipient
        if move := self.arrival_of(recipient.identity):
            reader.missed = move.missed
            if reader.group.members == 1:  # Only one of a group's workers is told.
                reader.missed += sum(move.skipped[source] for source in options.sources or move.skipped)
            move.arrive()
            if move.rings:
                self._departures[reader] = move
        if self.settings.consumer_timeout and self.settings.overflow == "block":
            self.loop.soon(self._time_out)
        self.wake_waiters()
        return reader

    def detach(self, reader: Reader, finished: bool) -> Move | None:
        """Later rings wait for a consumer that has a move, until a little after that is told to `hurry`."""
        if not self.consumers.pop(reader, None):
            return None
        self.followers.pop(reader, None)
        if self.queue.retired and finished and reader.received and not reader.rule.options.visits:
            self._read_up_to = max(self._read_up_to, reader.rule.position)
        self.deliver(self.ledger.detach(reader, finished, time.monotonic()))
        if move := self._departures.pop(reader, None):
            move.is_between_rings = True
        self._wind_down()
        return move

    def send_input(self, connection: socket.socket, request: ReadInput) -> None:
        """Hands a recorder's socket to a thread, which closes it."""
        history, window, now = self.input.history, self.ledger.window, time.monotonic_ns()
        self.input.check_room()
        if (since := request.since) is None:
            since = int((window.arrival(window.tail) - _NOTED_BEFORE) * 1e9) if window.head > window.tail else now
        snapshot = history.snapshot() if history else {}
        past, packets_only = span_of(snapshot, since, request.follow), request.packets_only and not history
        peer = InputPeer(connection, past, set(snapshot), request.follow, packets_only)
        whole_since, capped = (history.whole_since(now), history.is_capped(now)) if history else (now, False)

        about = str(self.settings.spec), table_of(self.settings.spec)
        welcome = InputWelcome(*about, whole_since, capped, self.input.compressed, self.queue.life)
        self.input.join(peer)
        peer.start(welcome, self.loop.post)

    def deliver(self, events: Events) -> None:
        if self.queue.retired:
            if not self._has_frames_on_the_way():
                self.input.finish()
                self.loop.soon(self.review_arrivals)
            for look_again in self.followers.values():
                self.loop.soon(look_again)
        for reader, event in events:
            if recipient := self.consumers.get(reader):
                recipient.deliver(event)
        self.wake_waiters()

    def wake_waiters(self) -> None:
        """Follows any change to the ledger."""
        if self.queue.turns:
            self.queue.wake()
        if self.ledger.wake_time < math.inf and not self._closed:
            self.loop.no_later_than(self.ledger.wake_time, self._answer)

    def follow(self, old: "ServedStream") -> None:
        """Takes another ring's place. Its counts go on, and under "block" its consumers are waited for."""
        self.queue.tracker, old.queue.is_being_replaced = old.queue.tracker, True
        if isinstance(self.queue.decoders, PushedPackets) and isinstance(old.queue.decoders, PushedPackets):
            self.queue.decoders.follow(old.queue.decoders)
        if self.settings.spec == old.settings.spec:
            self.input.follow(old.input)
        if self.settings.spec.fields != old.settings.spec.fields:
            return
        old._is_followed = True
        old._departures = {
            reader: Move(self.loop, recipient.identity, reader.rule.options.group)
            for reader, recipient in old.consumers.items()
            if not reader.rule.options.visits
        }
        self._arrivals = [*old._arrivals, *old._departures.values()]
        self._count_expected()
        for move in self._arrivals:
            move.rings.append(self)
            if self.settings.consumer_timeout:
                self.loop.no_later_than(time.monotonic() + self.settings.consumer_timeout, move.time_out)

    def stop_expecting(self, move: Move) -> None:
        self._arrivals.remove(move)
        move.rings.remove(self)
        self._wind_down()  # First, so that what it kept for this consumer counts as lost.
        self._count_expected()

    def review_arrivals(self) -> None:
        """A retired ring stays for a consumer only if it has an end, or frames that it must keep or can't count yet."""
        if self.queue.retired:
            keeps_frames = self.settings.overflow == "block" and self.ledger.window.head
            is_needed_by_all = self.ended_itself or self._has_frames_on_the_way()
            for move in list(self._arrivals):
                if not (self._is_followed and (is_needed_by_all or (keeps_frames and not move.is_timed_out))):
                    self._be_skipped(move)
        self._count_expected()

    def retire(self, successor: "ServedStream | None", on_closed: Callable[[Store], None]) -> None:
        """It takes no more frames. Consumers read the rest, and then it ends."""
        self._on_closed, queue = on_closed, self.queue
        feeds = {key: feed for key, feed in queue.producers.items() if isinstance(feed, Feed)}
        connected = {key: feed for key, feed in feeds.items() if feed.connections}
        queue.retire()
        producers = queue.returning | {key: feed.has_ended for key, feed in connected.items()}
        end_asked = queue.end_asked or any(feed.is_ending for feed in feeds.values())
        end_asked = end_asked or any(not sender.chunks[-1].count for sender in queue.turns if sender.chunks)
        has_cameras = bool(successor and successor.queue.producers)
        self.ended_itself = self.ledger.has_ended or (end_asked and all(producers.values()) and not has_cameras)
        if successor:
            successor.queue.expect(producers, end_asked and not self.ended_itself)
        will_be_read = self._is_followed and self.ledger.expected
        if self.settings.overflow == "block" and not self.consumers and not will_be_read:
            for feed in connected.values():
                feed.leave_to_be_resent()
        queue.end_once_drained()
        self.review_arrivals()
        self._wind_down()

    def is_drained_by(self, reader: Reader) -> bool:
        """Whether it is retired, and has no frame for this reader, nor any on the way."""
        has_read_all = reader.rule.position >= self.ledger.window.head
        return self.queue.retired and has_read_all and not self._has_frames_on_the_way()

    def count_as_gaps(self, window: Window, first: int) -> int:
        """A ring's frames from `first` on, which a reload keeps from this stream's consumers. Returns how many."""
        first = max(first, window.tail)
        for record in window.excerpt(first, window.head).records if first < window.head else ():
            self.queue.tracker.lose(record.label.source, record.frames)
        return max(0, window.head - first)

    def _has_frames_on_the_way(self) -> bool:
        return self.queue.has_frames_waiting() or self._being_filled() > 0

    def _be_skipped(self, move: Move) -> None:
        if not self.ledger.has_served(move.group):  # Else another worker has read its frames, or was told of them.
            move.skipped.update({name: source.count for name, source in self.ledger.window.sources.items()})
        self.stop_expecting(move)

    def _count_expected(self) -> None:
        self.ledger.expected = sum(not move.is_timed_out for move in self._arrivals)
        self.wake_waiters()

    def _wind_down(self) -> None:
        """A retired ring that expects nobody gets no more consumers, and closes once its last has left."""
        if not self.queue.retired or self._arrivals or self._closed:
            return
        if self.consumers:
            self.ledger.await_no_more_readers()
            self.wake_waiters()
        else:
            self._close()

    def _close(self) -> None:
        self._closed = True
        tracker, gaps = self.queue.tracker, self.queue.tracker.gaps
        self.queue.close()
        self.input.close()
        self.loop.cancel(self._answer)
        self._on_closed(self.stream.store)
        self.lost += tracker.gaps - gaps
        if self.settings.overflow == "block":
            kept = sum(record.frames for record in self.ledger.unread())
            unread = min(kept, self.ledger.window.head - self._read_up_to)
            self.lost += unread + self._being_filled()
            self._count_once_filled(self.ledger.window.head - unread)
        if self.lost:
            name = quoted(self.name)
            log.warning("the old ring of stream %s is gone, with %d frames that nobody read.", name, self.lost)

    def _being_filled(self) -> int:
        return sum(ticket.frames for ticket in self.ledger.tickets)

    def _count_once_filled(self, first: int) -> None:
        """Workers finish the frames that they have begun, and nobody will read those either."""
        if self._being_filled():
            self.loop.no_later_than(time.monotonic() + _FILL_POLL, lambda: self._count_once_filled(first))
        else:
            self.count_as_gaps(self.ledger.window, first)

    def _time_out(self) -> None:
        now, patience = time.monotonic(), self.settings.consumer_timeout or 0.0
        for reader in (late := self.ledger.time_out(now)):
            who = self.consumers[reader].who
            name = f"consumer {quoted(who['program'])}, pid {who['pid']},"
            self.queue.refusals.add(
                Timeout(f"{name} asked for no batch in {patience:g} s, so the stream went on without it.")
            )
        if late:
            self._answer()
        if self.consumers:
            self.loop.no_later_than(now + min(max(patience / 4, 0.01), 1.0), self._time_out)

    def _answer(self) -> None:
        self.deliver(self.ledger.answer(time.monotonic()))
