"""A consumer's link to a ring in the same process."""

import contextlib
import functools
import queue
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from ringbatch.consumer.bell import Bell
from ringbatch.consumer.link import Link
from ringbatch.errors import ClosedError
from ringbatch.frames.matching import Clock
from ringbatch.ring.events import Answer, Complaint, Due, End, Event, Grant, Ready, TimedOut
from ringbatch.ring.leases import Holder
from ringbatch.ring.ledger import Events
from ringbatch.ring.memory.views import Views
from ringbatch.ring.reader import Reader
from ringbatch.ring.settings import Limit, ReadOptions
from ringbatch.ring.stream import Stream
from ringbatch.runtime import deadline
from ringbatch.runtime.turn import Turn

Result = TypeVar("Result")


class Alarm:
    """Wakes a waiting thread. Unlike a condition, it has no lock that an interrupt could leave held."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[None] = queue.SimpleQueue()

    def wake(self) -> None:
        if self._calls.empty():
            self._calls.put(None)

    def wait(self, seconds: float) -> None:
        with contextlib.suppress(queue.Empty):
            self._calls.get(timeout=seconds)


class _Mailbox(Alarm):
    """Apart from the link, so that the ring's hold on it doesn't keep an abandoned link alive."""

    def __init__(self, complaints: list[str]) -> None:
        super().__init__()
        self.bell: Bell | None = None
        self._complaints = complaints

    def deliver(self, event: Event) -> None:
        if isinstance(event, Complaint):
            self._complaints.append(event.text)
        self.wake()
        if self.bell:
            self.bell.ring_at(event.time) if isinstance(event, Due) else self.bell.ring()


class Shared:
    """What the threads around an embedded ring have in common. All use of the ledger goes through `run`.

    A thread that waits only watches, and takes its batch itself. So no batch lies where an interrupt could lose it.
    """

    def __init__(self, stream: Stream) -> None:
        self.ledger = stream.ledger
        self.hold = stream.settings.hold
        self.views = Views.of(stream.store)
        self.room = Alarm()
        self.mailboxes: dict[Reader, _Mailbox] = {}
        self.observers: tuple[Alarm, ...] = ()  # The observers that wait for a frame.
        self.closed = self.inherited = False
        self.turn = Turn("this ring")
        # Filled by finalizers, which may run while their own thread has the turn.
        self.ended_leases: deque[tuple[Holder, int]] = deque()
        self.abandoned: deque[Reader] = deque()

    def run(self, work: Callable[..., Result], *arguments: Any) -> Result:
        return self.turn.run(deadline.NEVER, self._repair, work, *arguments)

    def collect(self) -> None:
        while self.ended_leases:
            self.ledger.leases.release(*self.ended_leases[0])
            self.ended_leases.popleft()
        while self.abandoned:
            self.detach(self.abandoned[0], finished=False)
            self.abandoned.popleft()

    def detach(self, reader: Reader, finished: bool) -> None:
        self.deliver(self.ledger.detach(reader, finished, time.monotonic()))
        self.mailboxes.pop(reader, None)
        self.room.wake()

    def deliver(self, events: Events) -> None:
        for reader, event in events:
            if mailbox := self.mailboxes.get(reader):
                mailbox.deliver(event)

    def end(self) -> None:
        self.closed = True
        self.deliver(self.ledger.end(time.monotonic()))
        self.room.wake()
        self.wake_observers()

    def wake_observers(self) -> None:
        observers, self.observers = self.observers, ()
        for alarm in observers:
            alarm.wake()

    def disown(self) -> None:
        self.inherited = True

    def check_owner(self) -> None:
        if self.inherited:
            raise ClosedError("this ring belongs to the parent process. Use rb.Server to share one between processes.")

    def _repair(self) -> None:
        self.ledger.repair()
        self.deliver([(reader, Ready()) for reader in self.mailboxes])


class LocalLink(Link):
    life, can_restart = 1, False

    def __init__(self, shared: Shared) -> None:
        super().__init__()
        self._shared, self._ledger = shared, shared.ledger
        self._mailbox = _Mailbox(self.complaints)
        self._interrupted = False
        self.views = shared.views
        self.hold = shared.hold

    def open(self, options: ReadOptions) -> None:
        self._shared.check_owner()
        self._shared.run(self._open, options)

    def attach(self, until: float) -> bool:
        return True

    def take(self, until: float, past_end: bool, limit: Limit | None) -> Answer:
        while not self._interrupted:
            if answer := self._shared.run(self._ask, until, limit):
                return answer
            self._mailbox.wait(deadline.left(min(until, self._reader.wake_time)))
        return TimedOut()

    def releaser(self, lease: int) -> Callable[[], object]:
        return functools.partial(self._shared.ended_leases.append, (self._reader.holder, lease))

    def resync(self, delivered: int) -> None:
        self._shared.run(self._retract, delivered)

    def clock(self, source: str | None) -> Clock | None:
        return self._shared.run(self._ledger.window.clock, source)

    def interrupt(self) -> None:
        self._interrupted = True
        self._mailbox.wake()

    def watch(self, bell: Bell) -> None:
        self._shared.run(self._watch, bell)

    def sibling(self) -> Link:
        return LocalLink(self._shared)

    def close(self, delivered: int, finished: bool) -> None:
        self._shared.run(self._retract, delivered)
        self._shared.run(self._shared.detach, self._reader, finished)

    @property
    def inherited(self) -> bool:
        return self._shared.inherited

    def _open(self, options: ReadOptions) -> None:
        shared = self._shared
        shared.collect()
        self._reader = self._ledger.attach(options, time.monotonic())
        # A consumer that is dropped without `close` must not hold up a "block" ring.
        weakref.finalize(self, shared.abandoned.append, self._reader)
        shared.mailboxes[self._reader] = self._mailbox
        if shared.closed and not options.visits:
            shared.end()
        shared.room.wake()

    def _ask(self, until: float, limit: Limit | None) -> Answer | None:
        shared, reader, now, answer = self._shared, self._reader, time.monotonic(), None
        self._mailbox.bell = None
        if shared.ended_leases or shared.abandoned:
            shared.collect()
        for other, event in self._ledger.ask(reader, now, now, limit=limit):
            if other is reader and isinstance(event, Grant | End | TimedOut):
                answer = event
            else:
                shared.deliver([(other, event)])
        shared.room.wake()
        if answer and (now >= until or not isinstance(answer, TimedOut)):
            return answer
        self._ledger.stop_waiting(reader)
        shared.deliver(self._ledger.watch(reader, now))
        return None

    def _watch(self, bell: Bell) -> None:
        bell.hush()
        self._mailbox.bell = bell
        self._ledger.stop_waiting(self._reader)
        self._shared.deliver(self._ledger.watch(self._reader, time.monotonic()))
        self._shared.room.wake()

    def _retract(self, delivered: int) -> None:
        self._shared.collect()
        self._ledger.retract(self._reader, delivered)
