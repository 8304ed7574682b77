"""A consumer's link to a ring in the same process."""

import functools
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable

from ringbatch import deadline
from ringbatch.consumer.bell import Bell
from ringbatch.consumer.link import Link
from ringbatch.errors import ClosedError
from ringbatch.ring.leases import Holder
from ringbatch.ring.memory.views import Views
from ringbatch.ring.reader import Answer, Grant, Reader
from ringbatch.ring.settings import ReadOptions
from ringbatch.ring.stream import Stream


class Shared:
    """What the threads around an embedded ring have in common. `lock` guards the ledger."""

    def __init__(self, stream: Stream) -> None:
        self.ledger = stream.ledger
        self.hold = stream.settings.hold
        self.views = Views.of(stream.store)
        self.lock = threading.Lock()
        self.room = threading.Condition(self.lock)
        self.closed = self.inherited = False
        # Filled by finalizers, which may run while their own thread holds the lock.
        self.ended_leases: deque[tuple[Holder, int]] = deque()
        self.abandoned: deque[Reader] = deque()

    def collect(self) -> None:
        while self.ended_leases:
            self.ledger.leases.release(*self.ended_leases.popleft())
        while self.abandoned:
            self.ledger.detach(self.abandoned.popleft(), False, time.monotonic())

    def disown(self) -> None:
        self.inherited = True

    def check_owner(self) -> None:
        if self.inherited:
            raise ClosedError("this ring belongs to the parent process. Use rb.Server to share one between processes.")


class LocalLink(Link):
    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._mailbox = _Mailbox(shared.lock)
        self._interrupted = False
        self.views = shared.views
        self.hold = shared.hold

    def open(self, options: ReadOptions) -> None:
        shared = self._shared
        shared.check_owner()
        with shared.lock:
            shared.collect()
            self._reader = shared.ledger.attach(options, self._mailbox.deliver, time.monotonic())
            self._reader.nudge = self._mailbox.nudge
            if shared.closed and not options.visits:
                shared.ledger.end(time.monotonic())
            shared.room.notify_all()
        # A consumer that is dropped without `close` must not hold up a "block" ring.
        weakref.finalize(self, shared.abandoned.append, self._reader)

    def attach(self, until: float) -> bool:
        return True

    def take(self, until: float) -> Answer:
        shared, mailbox = self._shared, self._mailbox
        with shared.lock:
            mailbox.bell = None
            while not self._interrupted:
                if not mailbox.answer:
                    shared.collect()
                    shared.ledger.ask(self._reader, until, time.monotonic())
                    shared.room.notify_all()
                if answer := mailbox.answer:
                    mailbox.answer = None
                    return answer
                mailbox.changed.wait(deadline.left(self._reader.wake_time))
        return "timeout"

    def releaser(self, lease: int) -> Callable[[], None]:
        return functools.partial(self._shared.ended_leases.append, (self._reader.holder, lease))

    def interrupt(self) -> None:
        with self._shared.lock:
            self._interrupted = True
            self._mailbox.changed.notify()

    def watch(self, bell: Bell) -> None:
        mailbox = self._mailbox
        with self._shared.lock:
            bell.hush()
            mailbox.bell = bell
            if mailbox.answer:
                bell.ring()
            else:
                self._shared.ledger.watch(self._reader, time.monotonic())
                self._shared.room.notify_all()

    def sibling(self) -> Link:
        return LocalLink(self._shared)

    def close(self, finished: bool) -> None:
        shared = self._shared
        with shared.lock:
            if isinstance(unread := self._mailbox.answer, Grant):
                shared.ledger.leases.release(self._reader.holder, unread.lease)
                finished = False
            shared.ledger.detach(self._reader, finished, time.monotonic())
            shared.room.notify_all()

    @property
    def inherited(self) -> bool:
        return self._shared.inherited


class _Mailbox:
    """Apart from the link, so that the ledger's hold on it doesn't keep an abandoned link alive."""

    def __init__(self, lock: threading.Lock) -> None:
        self.answer: Answer | None = None
        self.bell: Bell | None = None
        self.changed = threading.Condition(lock)

    def deliver(self, answer: Answer) -> None:
        if answer != "ready":
            self.answer = answer
            self.changed.notify()
        if self.bell:
            self.bell.ring()

    def nudge(self, wake_time: float) -> None:
        self.changed.notify()
        if self.bell:
            self.bell.ring_at(wake_time)
