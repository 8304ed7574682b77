"""A stream inside the daemon: its queue on one side of the ledger, and its consumers on the other."""

import logging
import math
import time
from concurrent.futures import Executor
from typing import Any, Protocol

from ringbatch.daemon.config import StreamSettings
from ringbatch.errors import Timeout, quoted
from ringbatch.ingest.loop import Loop
from ringbatch.ingest.queue import SMALL_BYTES, IngestQueue
from ringbatch.protocol.credit import frames_in_flight
from ringbatch.ring.events import Event
from ringbatch.ring.ledger import Events
from ringbatch.ring.reader import Reader
from ringbatch.ring.settings import ReadOptions
from ringbatch.ring.stream import Stream
from ringbatch.transform.conversion import stored_spec, warm_up
from ringbatch.transform.image_check import check_for

log = logging.getLogger("ringbatch")


class Recipient(Protocol):
    who: dict[str, Any]

    def deliver(self, event: Event) -> None: ...


class ServedStream:
    """It can be made on any thread. From then on it is the loop's."""

    def __init__(self, name: str, settings: StreamSettings, loop: Loop, pool: Executor) -> None:
        self.name, self.settings, self.loop, self.pool = name, settings, loop, pool
        check = check_for(name, settings.spec, converts=True)
        # A small frame is not worth the bookkeeping of slots.
        direct = settings.direct and not check.transform and not settings.parent and check.spec.max_bytes > SMALL_BYTES
        ahead = frames_in_flight(check.spec.max_bytes, settings.capacity) * direct
        self.stream = Stream(settings, True, ahead, stored_spec(settings.spec))
        warm_up(settings.spec, self.stream.store.device)
        self.ledger = self.stream.ledger
        self.queue = IngestQueue(name, self.stream, check, loop, pool, self.deliver)
        self.queue.derived_from = settings.parent
        self.consumers: dict[Reader, Recipient] = {}
        self.has_successor = False  # Once it is retired: whether another ring has its name.

    def attach(self, recipient: Recipient, options: ReadOptions, process: int) -> Reader:
        reader = self.ledger.attach(options, time.monotonic(), process)
        self.consumers[reader] = recipient
        if self.settings.consumer_timeout and self.settings.overflow == "block":
            self.loop.soon(self._time_out)
        self.wake_waiters()
        return reader

    def detach(self, reader: Reader, finished: bool) -> None:
        if self.consumers.pop(reader, None):
            self.deliver(self.ledger.detach(reader, finished, time.monotonic()))
            self._close_if_unused()

    def deliver(self, events: Events) -> None:
        for reader, event in events:
            if recipient := self.consumers.get(reader):
                recipient.deliver(event)
        self.wake_waiters()

    def wake_waiters(self) -> None:
        """Follows any change to the ledger."""
        if self.queue.turns:
            self.queue.wake()
        if self.ledger.wake_time < math.inf:
            self.loop.no_later_than(self.ledger.wake_time, self._answer)

    def retire(self) -> None:
        """It takes no more frames. Consumers read the rest, and then it ends."""
        self.queue.retire()
        self._close_if_unused()

    def _close_if_unused(self) -> None:
        if self.queue.retired and not self.consumers and (waiting := self.queue.close()):
            log.warning("stream %s is gone, with %d frames that were waiting for room.", quoted(self.name), waiting)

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
