"""Drives a producer's link: who has the turn, how long to wait for room, and what goes on between calls."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from ringbatch import deadline, forks
from ringbatch.errors import ClosedError, ConfigError, Error, FrameError, Timeout
from ringbatch.frames.chunk import Chunk
from ringbatch.producer.backlog import Backlog, Check
from ringbatch.producer.link import Link

# A wait is cut into slices of this length, so that `close` from another thread is noticed.
SLICE = 0.25
_BUSY_SLICE = 0.02


class SendLoop:
    """Its thread finds a broken link, reconnects and sends what is owed, whether or not the user calls again."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.backlog = Backlog()
        self.borrower = 0  # The thread that has a loan open.
        self.closed = ""
        self._inherited = self._tending = False
        self._lock = threading.Lock()
        self._failure: Error | None = None  # Met by the thread, for the next call to raise.
        threading.Thread(target=self._tend, name="ringbatch send_loop", daemon=True).start()
        forks.disown_in_children(self)

    @contextlib.contextmanager
    def turn(self, timeout: float | None) -> Iterator[float]:
        until = self._acquire(timeout)
        try:
            self.link.pump(0.0)
            yield until
        finally:
            self._lock.release()

    def submit(self, check: Check | None, frames: Any, timeout: float | None) -> None:
        """A `check` of None stands for the end of the stream."""
        link, until = self.link, self._acquire(timeout)
        try:
            if not link.gate and not self.backlog:
                with contextlib.suppress(Timeout):
                    self.wait(lambda: link.gate, min(until, link.first_patience()), timeout)
            if not link.gate and not self.backlog.full:
                return self.backlog.add(check, frames)
            if self.backlog:
                self.wait(lambda: not self.backlog, until, timeout)
            assert link.gate
            if check:
                self.send(check(link.gate, frames), until, timeout)
            else:
                link.end()
        finally:
            self._lock.release()

    def send(self, chunks: list[Chunk], until: float, timeout: float | None) -> None:
        link, before = self.link, self.link.seq
        for chunk in chunks:
            start, late = 0, False
            while start < chunk.count:
                if sent := link.send(chunk, start):
                    start, late = start + sent, False
                elif not late:
                    late = self.wait_for_room(until, timeout)
                elif link.blocking:
                    total = sum(chunk.count for chunk in chunks)
                    raise self.timeout(timeout, f" {link.seq - before} of this call's {total} frames were sent.")
                else:
                    link.drop(chunk.count - start)
                    break

    def wait_for_room(self, until: float, timeout: float | None) -> bool:
        """Waits a little, and says whether it is now too late."""
        link = self.link
        self._pump(until if link.blocking else min(until, link.overdue(timeout)))
        return deadline.passed(until if link.blocking else min(until, link.overdue(timeout)))

    def confirm(self, confirmed: Callable[[], bool], until: float, timeout: float | None) -> None:
        self.wait(lambda: not self.backlog, until, timeout)
        if not confirmed():
            self.link.hurry()
            self.wait(confirmed, until, timeout)

    def wait(self, done: Callable[[], object], until: float, timeout: float | None) -> None:
        late = False
        while True:
            self._drain()
            if done():
                return
            if late:
                raise self.timeout(timeout)
            self._pump(until)
            late = deadline.passed(until)

    def timeout(self, timeout: float | None, detail: str = "") -> Timeout:
        link = self.link
        if not link.lane:
            return Timeout(f"no answer within {timeout} s from {link}. {link.trouble()}{detail}")
        cause = "a consumer is slow or absent" if link.blocking else "the daemon is busy or out of reach"
        return Timeout(f"{link.in_flight} frames were still in flight after {timeout} s: {cause}.{detail}")

    def owes(self) -> bool:
        """Whether `close` has something to wait for or to report. Not if another thread is waiting in `push`."""
        while not self._lock.acquire(timeout=2 * SLICE):
            if not self._tending:
                return False
        try:
            return bool(self.backlog) or not self.link.published() or isinstance(self._failure, FrameError)
        finally:
            self._lock.release()

    def abandon(self) -> None:
        """Safe in a finalizer. If the link is in use, the thread closes it."""
        if not self._inherited:
            self.closed = "this producer is closed."
            if self.borrower != threading.get_ident() and self._lock.acquire(timeout=2 * SLICE):
                try:
                    self.link.close()
                finally:
                    self._lock.release()

    def disown(self) -> None:
        self._inherited = True
        self.closed = "this producer belongs to the parent process. Make a new one after the fork."

    def _acquire(self, timeout: float | None) -> float:
        until = deadline.after(timeout)
        if self.closed:
            raise ClosedError(self.closed)
        if self.borrower and self.borrower == threading.get_ident():
            raise ConfigError("this producer has a loan open. Leave that block first.")
        # The send_loop's own short turns don't count against a timeout.
        if not self._lock.acquire(False) and not deadline.acquire(self._lock, max(until, deadline.after(2 * SLICE))):
            raise Timeout(f"another thread was still using this producer after {timeout} s.")
        if error := self._failure or (self.closed and ClosedError(self.closed)):
            self._failure = None
            self._lock.release()
            raise error
        return until

    def _pump(self, until: float) -> None:
        if self.closed:
            raise ClosedError(self.closed)
        self.link.pump(min(until, time.monotonic() + SLICE))

    def _drain(self) -> None:
        link = self.link
        if self.backlog and link.gate:
            self.backlog.drain(link.gate, link.send if link.blocking else self._send_or_drop, link.end)

    def _send_or_drop(self, chunk: Chunk, _: int) -> int:
        self.send([chunk], deadline.NEVER, None)
        return chunk.count

    def _tend(self) -> None:
        link = self.link
        while not self.closed:
            time.sleep(_BUSY_SLICE if self.backlog or link.has_unsent or not link.lane else SLICE)
            if not self._lock.acquire(False):
                continue
            self._tending = True
            try:
                # A refused frame holds up no other, but a refused link would only be refused again.
                if not self.closed and (not self._failure or link.lane):
                    link.pump(0.0)
                    self.wait(lambda: not self.backlog, deadline.after(_BUSY_SLICE if link.lane else 0), None)
            except (Timeout, ClosedError):
                pass
            except Error as error:
                self._failure = self._failure or error
            finally:
                self._lock.release()
                self._tending = False
        with self._lock:
            link.close()
