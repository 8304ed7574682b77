"""A served stream's consumers: passes the ledger's events on to them, and keeps the ledger's time."""

import itertools
import logging
import math
import time
from collections.abc import Callable

from ringbatch.errors import Timeout, quoted
from ringbatch.ingest.loop import Loop, Task
from ringbatch.ingest.refusals import Refusals
from ringbatch.ring.events import End, Event, Grant, Ready, TimedOut
from ringbatch.ring.ledger import Events
from ringbatch.ring.reader import Reader, Who
from ringbatch.ring.settings import Limit, ReadOptions
from ringbatch.ring.stream import Stream

log = logging.getLogger("ringbatch")

_ANSWERS = Grant, End, TimedOut
_ids = itertools.count(1)


class Audience:
    def __init__(self, name: str, stream: Stream, loop: Loop, refusals: Refusals, on_change: Task) -> None:
        """`on_change` follows any change to the ledger."""
        self._name, self._stream, self._ledger, self._loop = name, stream, stream.ledger, loop
        self._refusals, self._on_change = refusals, on_change
        self.recipients: dict[Reader, Callable[[Event], None]] = {}
        self._asking = set[Reader]()  # The readers that still wait for an answer.

    def attach(self, deliver: Callable[[Event], None], options: ReadOptions, who: Who) -> Reader:
        reader = self._ledger.attach(options, time.monotonic(), who._replace(id=next(_ids)))
        self.recipients[reader] = deliver
        self._loop.soon(self.time_out)
        self.deliver(())
        return reader

    def detach(self, reader: Reader, finished: bool) -> None:
        self._asking.discard(reader)
        if self.recipients.pop(reader, None):
            self.deliver(self._ledger.detach(reader, finished, time.monotonic()))
            if reader in self._ledger.places.kept:  # A group that leaves after each epoch is no cause for alarm.
                level = logging.INFO if finished and not self._ledger.readers else logging.WARNING
                log.log(level, "%s has left stream %s, which keeps its place.", _named(reader), quoted(self._name))

    def ask(self, reader: Reader, timeout: float, past_end: bool, limit: Limit | None = None) -> None:
        self._asking.add(reader)
        now = time.monotonic()
        self.deliver(self._ledger.ask(reader, now + timeout, now, past_end, limit))

    def retract(self, reader: Reader, delivered: int) -> None:
        self._asking.discard(reader)
        self._ledger.retract(reader, delivered)

    def make_room(self) -> None:
        if events := self._ledger.unpin_for_the_writer(time.monotonic()):
            self.deliver(events)

    def repair(self) -> None:
        """After an exception, which may have lost events. Each reader asks again."""
        self._ledger.repair()
        for reader in (asking := self._asking.copy()):
            self._ledger.retract(reader, reader.last_lease - bool(reader.last))
        self.deliver([(reader, TimedOut() if reader in asking else Ready()) for reader in self.recipients])

    def deliver(self, events: Events) -> None:
        for reader, event in events:
            if deliver := self.recipients.get(reader):
                deliver(event)
                if type(event) in _ANSWERS:
                    self._asking.discard(reader)
        if self._ledger.wake_time < math.inf:
            self._loop.no_later_than(self._ledger.wake_time, self.answer)
        self._on_change()

    def answer(self) -> None:
        try:
            self.deliver(self._ledger.answer(time.monotonic()))
        except Exception as error:
            self._refusals.add_any(error)
            self.repair()

    def time_out(self) -> None:
        now, settings = time.monotonic(), self._stream.settings
        if not (patience := settings.consumer_timeout) or settings.overflow != "block":
            return
        for reader in (late := self._ledger.time_out(now)):
            fault = "asked for no batch" if reader in self.recipients else "did not come back"
            self._refusals.add(
                Timeout(f"{_named(reader)} {fault} in {patience:g} s, so the stream went on without it.")
            )
        if late:
            self.answer()
        if self.recipients:
            self._loop.no_later_than(now + min(max(patience / 4, 0.01), 1.0), self.time_out)


def _named(reader: Reader) -> str:
    group = f" of group {quoted(name)}" if (name := reader.rule.options.group) else ""
    return f"consumer {quoted(reader.who.program)}{group}, pid {reader.who.pid},"
