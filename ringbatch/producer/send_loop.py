"""Drives a producer's link: who has the turn, how long to wait for room, and what goes on between calls."""

import contextlib
import logging
import select
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

from numpy.typing import NDArray

from ringbatch.errors import ClosedError, ConfigError, Error, FrameError, Timeout
from ringbatch.frames.chunk import Chunk, Label
from ringbatch.producer.backlog import Admit, Backlog
from ringbatch.producer.link import Link, checked_again
from ringbatch.runtime import deadline, forks
from ringbatch.runtime.turn import Turn

log = logging.getLogger("ringbatch")

CLOSE_PATIENCE = 5.0
# A wait is cut into slices of this length, so that `close` from another thread is noticed.
SLICE = 0.25
_BUSY_SLICE = 0.02
_LOAN_POLL = 0.0005
_ASK_AGAIN = 1.0


class OpenLoan(Protocol):
    thread: int

    def in_use(self) -> bool: ...

    def take_back(self) -> None: ...


class _LoanIsOpen(Timeout):
    pass


class SendLoop:
    """Its thread finds a broken link, reconnects and sends what is owed, whether or not the user calls again."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.backlog = Backlog()
        self.loan: OpenLoan | None = None
        self.closed = ""
        self._tending = False
        self._turn = Turn("this producer")
        self._in_line: dict[int, float] = {}  # The threads that wait for a loan to end, and when each last looked.
        self._failure: Error | None = None  # Met by the thread, for the next call to raise.
        threading.Thread(target=self._tend, name="ringbatch producer", daemon=True).start()
        forks.disown_in_children(self)

    def run(self, timeout: float | None, work: Callable[..., Any], *arguments: Any, loan: object = None) -> Any:
        """Calls `work(until, timeout, *arguments)` in its turn. While a loan is open, only that loan gets one."""
        until = deadline.NEVER if timeout is None else deadline.after(timeout)
        while not self.closed:
            try:
                # The thread's own short turns don't count against a timeout.
                patient = until if timeout is None else max(until, deadline.after(2 * SLICE))
                return self._turn.run(patient, self._repair, self._work, loan, work, until, timeout, arguments)
            except _LoanIsOpen:
                self._in_line[threading.get_ident()] = time.monotonic()
                if deadline.passed(until):
                    self._in_line.pop(threading.get_ident(), None)
                    raise Timeout(f"another thread still had a loan of this producer after {timeout} s.") from None
                time.sleep(_LOAN_POLL)
            except Error:
                raise
            except BaseException:
                self._repair_now()
                raise
        raise ClosedError(self.closed)

    def push_usual(self, frame: NDArray[Any], stamp: int, info: bytes | None) -> bool:
        """Sends a frame that needs no check and no wait. If False, nothing has been done."""
        try:
            return self._turn.run(0.0, self._repair, self._push_usual, frame, stamp, info)
        except Timeout:  # Another thread has the turn.
            return False
        except BaseException:
            self._repair_now()
            raise

    def submit(self, until: float, timeout: float | None, admit: Admit, frames: Any, label: Label) -> None:
        link = self.link
        if not link.check or self.backlog.calls:
            if not link.check and not self.backlog.calls:
                with contextlib.suppress(Timeout):
                    self.wait(lambda: link.check, min(until, link.first_patience()), timeout)
            if not link.check and not self.backlog.full:
                return self.backlog.add(admit, frames, label)
            self.wait(lambda: link.check, until, timeout)
        assert link.check
        if admit:
            self.send(admit(link.check, frames, label), until, timeout)
        else:
            link.end()

    def send(self, chunks: list[Chunk], until: float, timeout: float | None) -> None:
        link, before, first_check = self.link, self.link.seq, self.link.check
        for chunk in chunks:
            start, late, check = 0, False, first_check
            while start < chunk.count:
                if link.check is not check and link.check:  # A reload has come while it waited.
                    chunk, check = checked_again(chunk, check, link.check), link.check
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
        link.hurry(everything=False)
        self._pump(until if link.blocking else min(until, link.overdue(timeout)))
        return deadline.passed(until if link.blocking else min(until, link.overdue(timeout)))

    def confirm(self, until: float, timeout: float | None, confirmed: Callable[[], bool]) -> None:
        def done() -> bool:
            if not self.backlog.calls and confirmed():
                return True
            self.link.hurry(everything=not self.link.owed)
            return False

        self.link.pump(0.0)
        self.link.tell_of_drops()
        self.wait(done, until, timeout)

    def wait(self, done: Callable[[], object], until: float, timeout: float | None) -> None:
        late = False
        while True:
            self._check_backlog()
            if done():
                return
            if late:
                raise self.timeout(timeout)
            self._pump(until)
            late = deadline.passed(until)

    def timeout(self, timeout: float | None, detail: str = "") -> Timeout:
        link = self.link
        if not link.lane:
            within = f" within {timeout} s" * bool(timeout)
            return Timeout(f"no answer{within} from {link}. {link.trouble()}{detail}")
        cause = "a consumer is slow or absent" if link.blocking else "the daemon is busy or out of reach"
        waiting = f"{link.in_flight} frames were" if link.in_flight or not link.flying else "the end was"
        return Timeout(f"{waiting} still in flight after {timeout} s: {cause}.{detail}")

    def owes(self) -> bool:
        """Whether `close` has something to wait for or to report. Not if another thread is waiting in `push`."""
        while not self._turn.is_mine():
            try:
                return self._turn.run(deadline.after(2 * SLICE), self._repair, self._owes)
            except Timeout:
                if not self._tending:
                    break
        return False

    def close(self, timeout: float | None) -> None:
        link = self.link
        try:
            if not self.closed and self.owes():
                self.run(timeout, self.confirm, lambda: link.handed_over() if link.blocking else link.published())
        finally:
            self.abandon()

    def let_go(self) -> None:
        """The program has dropped its producer, or is ending, without `close`."""
        link = self.link
        if self.closed or not (self.backlog.calls or link.owed or link.flying or link.burst):
            return self.abandon()
        if threading.main_thread().is_alive():  # A finalizer must not wait. The program's end waits for this thread.
            with contextlib.suppress(RuntimeError):
                return threading.Thread(target=self._close_unasked, name="ringbatch producer", daemon=False).start()
        self._close_unasked()

    def abandon(self) -> None:
        """Safe in a finalizer. If the link is in use, the thread closes it."""
        if not self.closed:
            self.closed = "this producer is closed."
            self.link.interrupt()
            with contextlib.suppress(Error):
                self._turn.run(deadline.after(2 * SLICE), self._repair, self._close)

    def disown(self) -> None:
        self.closed = "this producer belongs to the parent process. Make a new one after the fork."

    def _close_unasked(self) -> None:
        try:
            self.close(CLOSE_PATIENCE)
        except Error as error:
            log.warning("source %r was not closed, and its last frames may be lost: %s", self.link.source, error)

    def _push_usual(self, frame: NDArray[Any], stamp: int, info: bytes | None) -> bool:
        link = self.link
        if burst := link.burst:
            if burst.label.info is info and burst.push(frame, stamp, link.wake_daemon):
                return True
            link.end_burst()
        if not self.loan and not self._failure and not self.backlog.calls:
            link.begin_burst(info)
        return bool(link.burst and link.burst.push(frame, stamp, link.wake_daemon))

    def _repair_now(self) -> None:
        """After an interrupt, so that the thread sends what is owed."""
        with contextlib.suppress(Error):
            self._turn.run(0.0, self._repair, lambda: None)

    def _work(self, loan: object, work: Callable[..., Any], until: float, timeout: float | None, arguments: Any) -> Any:
        self.link.end_burst()
        if self.loan is not loan and self._is_lending():
            assert self.loan
            if self.loan.thread == threading.get_ident():
                raise ConfigError("this producer has a loan open. Leave that block first.")
            raise _LoanIsOpen
        if self._in_line and not loan:
            self._take_place_in_line()
        if not self.link.lane and not self.closed:
            self._ask_again_if_refused(until)
        if self._failure or self.closed:
            error, self._failure = self._failure or ClosedError(self.closed), None
            raise error
        return work(until, timeout, *arguments)

    def _take_place_in_line(self) -> None:
        """Else a thread that fills one loan after another would never let a waiting one in."""
        me, recently = threading.get_ident(), time.monotonic() - SLICE
        for thread, looked_at in list(self._in_line.items()):
            if thread != me and looked_at > recently:
                raise _LoanIsOpen
            self._in_line.pop(thread, None)  # It also leaves the line if Ctrl-C has ended its wait.
            if thread == me:
                return

    def _ask_again_if_refused(self, until: float) -> None:
        """A refusal from before this call may no longer hold, since a reload can bring a stream back."""
        link = self.link
        if link.check and not self._failure:
            try:
                link.pump(0.0)  # The answer to the thread's last hello may be waiting.
            except ConfigError as error:
                self._failure = error
        if isinstance(refusal := self._failure, ConfigError):
            self._failure, until = None, min(until, deadline.after(_ASK_AGAIN))
            while not link.lane:
                if deadline.passed(until):
                    raise refusal
                self._pump(until)

    def _is_lending(self) -> bool:
        if self.loan and not self.loan.in_use():  # Its block was left by an interrupt.
            self.loan.take_back()
            self.loan, self.link.lending = None, False
            self.link.leave_area()
        return bool(self.loan)

    def _repair(self) -> None:
        self.link.end_burst()
        if not self._is_lending():
            self.link.repair()

    def _owes(self) -> bool:
        self.link.end_burst()
        unsent = bool(self.backlog.calls) or not self.link.published()
        return not self._is_lending() and (unsent or isinstance(self._failure, FrameError))

    def _close(self) -> None:
        if self._is_lending():  # Its bytes must stay the producer's while the block may write to them.
            raise _LoanIsOpen
        self.link.close()

    def _pump(self, until: float) -> None:
        if self.closed:
            raise ClosedError(self.closed)
        self.link.pump(min(until, time.monotonic() + SLICE))

    def _check_backlog(self) -> None:
        link = self.link
        if self.backlog.calls and link.check:
            chunks, refusal = self.backlog.checked(link.check)
            (link.owed, link.seq), self.backlog.calls = link.numbered(chunks), []
            link.pump(0.0)
            if refusal:
                raise refusal

    def _tend(self) -> None:
        link, lookout = self.link, None
        while not self.closed:
            if lookout:
                lookout.wait(deadline.NEVER, select.POLLRDHUP)
                lookout.close()
            else:
                time.sleep(_BUSY_SLICE if link.owed or not link.lane or self._turn.cut_short else SLICE)
            lookout, self._tending = None, True
            with contextlib.suppress(Timeout):
                lookout = self._turn.run(0.0, self._repair, self._look_after)
            self._tending = False
        while True:
            with contextlib.suppress(_LoanIsOpen):
                return self._turn.run(deadline.NEVER, self._repair, self._close)
            time.sleep(_BUSY_SLICE)

    def _look_after(self) -> Any:
        link = self.link
        # A refused frame holds up no other, but a refused link would only be refused again.
        if self.closed or self._is_lending() or (self._failure and not link.lane):
            return None
        link.end_burst()
        try:
            link.pump(0.0)
            self._check_backlog()
            until = deadline.after(_BUSY_SLICE)
            while link.lane and link.owed and not deadline.passed(until):
                link.hurry(everything=False)
                self._pump(until)
        except ClosedError:
            pass
        except Error as error:
            self._failure = self._failure or error
        return None if self.backlog.calls else link.lookout()
