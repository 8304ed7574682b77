"""A stream inside the daemon: its queue on one side of the ledger, and its consumers on the other."""

import logging
import math
import socket
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, Protocol

from ringbatch.daemon.config import StreamSettings
from ringbatch.daemon.history import DEFAULT_BYTES, History, span_of
from ringbatch.daemon.input_log import InputLog
from ringbatch.daemon.input_peer import InputPeer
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
# A consumer that has left a replaced ring is given this long to attach to the new one.
_MOVE = 1.0
_FILL_POLL = 0.01


class Recipient(Protocol):
    who: dict[str, Any]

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
        self._on_closed: Callable[[Store], None]
        self._on_leaving: dict[Reader, Callable[[], None]] = {}
        # For each consumer that is between two rings of this name: what ends the wait for it, and its process.
        self._moving: dict[Callable[[], None], int] = {}

    def attach(self, recipient: Recipient, options: ReadOptions, process: int) -> Reader:
        reader = self.ledger.attach(options, time.monotonic(), process)
        self.consumers[reader] = recipient
        if not options.visits and (moved := next((key for key, its in self._moving.items() if its == process), None)):
            moved()
        if self.settings.consumer_timeout and self.settings.overflow == "block":
            self.loop.soon(self._time_out)
        self.wake_waiters()
        return reader

    def detach(self, reader: Reader, finished: bool) -> None:
        if self.consumers.pop(reader, None):
            self.followers.pop(reader, None)
            self.deliver(self.ledger.detach(reader, finished, time.monotonic()))
            if moved := self._on_leaving.pop(reader, None):
                self._moving[moved] = reader.process
                self.loop.no_later_than(time.monotonic() + _MOVE, moved)
            self._close_if_unused()

    def send_input(self, connection: socket.socket, request: ReadInput) -> None:
        """Hands a recorder's socket to a thread, which closes it."""
        settings, history, window, now = self.settings, self.input.history, self.ledger.window, time.monotonic_ns()
        self.input.check_room()
        if (since := request.since) is None:
            since = int((window.arrival(window.tail) - _NOTED_BEFORE) * 1e9) if window.head > window.tail else now
        snapshot = history.snapshot() if history else {}
        # A "block" stream waits for the recorder's consumer, which is then at most a ring behind.
        room = DEFAULT_BYTES + settings.capacity * sum(self.queue.check.sent_bytes) * (settings.overflow == "block")
        past, packets_only = span_of(snapshot, since, request.follow), request.packets_only and not history
        peer = InputPeer(connection, past, set(snapshot), room * request.follow, packets_only)
        whole_since, capped = (history.whole_since(now), history.is_capped(now)) if history else (now, False)

        def leave() -> None:
            self.input.leave(peer)
            connection.close()

        about = str(settings.spec), table_of(settings.spec)
        welcome = InputWelcome(*about, whole_since, capped, self.input.compressed, self.queue.life)
        peer.start(welcome, lambda: self.loop.post(leave))
        self.input.join(peer)

    def deliver(self, events: Events) -> None:
        for reader, event in events:
            if recipient := self.consumers.get(reader):
                recipient.deliver(event)
        if self.queue.retired:
            for look_again in self.followers.values():
                self.loop.soon(look_again)
        self.wake_waiters()

    def wake_waiters(self) -> None:
        """Follows any change to the ledger."""
        if self.queue.turns:
            self.queue.wake()
        if self.ledger.wake_time < math.inf and not self._closed:
            self.loop.no_later_than(self.ledger.wake_time, self._answer)

    def follow(self, old: "ServedStream") -> None:
        """Takes another ring's place. Its counts go on, and under "block" its consumers are waited for."""
        self.queue.tracker, self._moving = old.queue.tracker, old._moving
        if isinstance(self.queue.decoders, PushedPackets) and isinstance(old.queue.decoders, PushedPackets):
            self.queue.decoders.follow(old.queue.decoders)
        for reader in old.consumers:
            if self.settings.spec.fields == old.settings.spec.fields and not reader.rule.options.visits:
                old._on_leaving[reader] = moved = self._expect_reader()
                if self.settings.consumer_timeout:
                    self.loop.no_later_than(time.monotonic() + self.settings.consumer_timeout, moved)

    def retire(self, on_closed: Callable[[Store], None]) -> None:
        """It takes no more frames. Consumers read the rest, and then it ends."""
        self._on_closed = on_closed
        feeds = [feed for feed in self.queue.producers.values() if isinstance(feed, Feed)]
        connected = [feed for feed in feeds if feed.connections]
        ending = bool(feeds) and all(feed.end_received >= feed.session.next_seq for feed in feeds)
        self.ended_itself = self.ledger.has_ended or ending
        self.queue.retire()
        if self.settings.overflow == "block" and not self.consumers:
            for feed in connected:
                feed.leave_to_be_resent()
        self._close_if_unused()

    def is_drained_by(self, reader: Reader) -> bool:
        """Whether it is retired, and has no frame for this reader, nor any on the way."""
        queue = self.queue
        if not queue.retired or reader.rule.position < self.ledger.window.head or self._being_filled():
            return False
        return not any(sender.chunks for sender in queue.turns) and not (queue.decoders and queue.decoders.is_busy)

    def count_as_gaps(self, window: Window, first: int) -> int:
        """A ring's frames from `first` on, which a reload keeps from this stream's consumers. Returns how many."""
        first = max(first, window.tail)
        for record in window.excerpt(first, window.head).records if first < window.head else ():
            self.queue.tracker.lose(record.label.source, record.frames)
        return max(0, window.head - first)

    def _expect_reader(self) -> Callable[[], None]:
        self.ledger.expected += 1
        pending, moving = [weakref.ref(self)], self._moving

        def moved() -> None:
            moving.pop(moved, None)
            if pending and (served := pending.pop()()):
                served.ledger.expected -= 1
                served.wake_waiters()

        return moved

    def _close_if_unused(self) -> None:
        if not self.queue.retired or self.consumers or self._closed:
            return
        self._closed = True
        self.input.close()
        tracker, gaps = self.queue.tracker, self.queue.tracker.gaps
        self.queue.close()
        self.loop.cancel(self._answer)
        self._on_closed(self.stream.store)
        self.lost += tracker.gaps - gaps
        if self.settings.overflow == "block":
            unread = sum(record.frames for record in self.ledger.unread())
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
