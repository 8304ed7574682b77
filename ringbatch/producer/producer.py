"""The public producer."""

import contextlib
import itertools
import os
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ringbatch import checks, deadline, forks
from ringbatch.errors import ClosedError, ConfigError, Error, ResourceError, Timeout
from ringbatch.frames import labels
from ringbatch.frames.admit import Offer
from ringbatch.frames.chunk import Chunk, Label
from ringbatch.frames.spec import Field, Spec
from ringbatch.producer.backlog import Backlog, Check
from ringbatch.producer.lane_link import LaneLink
from ringbatch.producer.link import Link
from ringbatch.producer.zmq_link import ZmqLink

# A wait is cut into slices of this length, so that `close` from another thread is noticed.
_SLICE = 0.25
_COURIER_SLICE = 0.02
_numbers = itertools.count()


class Producer:
    """Sends frames to a stream of a daemon, which may start later.

    `name` is the daemon's name, for shared memory on this host, or its `--listen` endpoint, for ZeroMQ.
    """

    def __init__(self, name: str, stream: str, *, source: str | None = None) -> None:
        if source is None:
            source = f"{socket.gethostname()}-{os.getpid()}-{next(_numbers)}"
        self.source = labels.source(source)
        kind = ZmqLink if isinstance(name, str) and ":" in name else LaneLink
        self._link: Link = kind(name, checks.name("stream", stream), source)
        self._close_link = weakref.finalize(self, self._link.close)
        self._backlog = Backlog()
        self._courier: threading.Thread | None = None
        self._courier_error: Error | None = None
        self._lock = threading.Lock()
        self._borrower = 0
        self._closed = ""
        forks.disown_in_children(self)

    def connect(self, timeout: float | None = None) -> Spec:
        """Waits for the daemon, and returns the stream's spec. The other methods connect by themselves."""
        with self._turn(timeout) as until:
            self._wait(lambda: self._link.lane, until, timeout)
            assert self._link.gate
            return self._link.gate.spec

    def push(
        self,
        frame: Any,
        *,
        stamp: int | None = None,
        meta: Mapping[Any, Any] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Sends one frame. The caller's buffer is free again on return."""
        label = Label(self.source, None, labels.stamp(stamp), labels.pack_meta(meta))
        self._submit(lambda gate, frame: [gate.frame(frame, label)], frame, timeout)

    def extend(
        self, frames: Any, *, stamps: Any = None, meta: Mapping[Any, Any] | None = None, timeout: float | None = None
    ) -> None:
        """Sends any number of frames, stacked or in a list. If one is refused, none is sent."""
        label = Label(self.source, None, labels.stamps(stamps), labels.pack_meta(meta))
        self._submit(lambda gate, frames: gate.chunks(frames, label), frames, timeout)

    @contextlib.contextmanager
    def loan(
        self,
        length: int | Mapping[str, int] | None = None,
        *,
        stamp: int | None = None,
        meta: Mapping[Any, Any] | None = None,
        timeout: float | None = None,
    ) -> Iterator[Any]:
        """An array, or a dict of them, to fill in place: sent on leaving the block, and dropped on an exception.

        It starts out with an earlier frame's bytes. A ragged field needs its `length`.
        """
        link, label = self._link, Label(self.source, None, labels.stamp(stamp), labels.pack_meta(meta))
        with self._turn(timeout) as until:
            self._wait(lambda: not self._backlog and link.room(), until, timeout)
            assert link.lane and link.gate
            if link.gate.spec.convert:
                raise ConfigError("a stream that converts takes images of any size, so it has none to lend. Use push.")
            fields = link.gate.spec.fields
            slots = link.lane.next_arrays([_loaned_rows(field, length) for field in fields])
            chunk = link.gate.admit([Offer(field.dtype, slots[at]) for at, field in enumerate(fields)], label)
            lent = {
                field.name: slots[at][...] if field.ragged else slots[at][0, ...] for at, field in enumerate(fields)
            }
            self._borrower = threading.get_ident()
            try:
                yield lent.get("", lent)
            finally:
                self._borrower = 0
                for array in lent.values():
                    array.flags.writeable = False
            self._send([chunk], deadline.after(timeout), timeout)

    def flush(self, timeout: float | None = None) -> None:
        """Returns once the ring has every frame sent so far, or raises."""
        link = self._link
        with self._turn(timeout) as until:
            self._confirm(lambda: link.published, until, timeout)
            if unconfirmed := link.unconfirmed:
                link.unconfirmed = 0
                raise ResourceError(f"lost {link} before it confirmed {unconfirmed} frames.")

    def end(self, timeout: float | None = None) -> None:
        """Ends the stream, once its other producers have ended or left: consumers' loops finish."""
        self._submit(None, None, timeout)

    def close(self, timeout: float | None = 5.0) -> None:
        """Waits for the daemon to have the frames sent so far, raising `Timeout` if it doesn't, and disconnects."""
        if self._closed:
            return
        link = self._link
        try:
            # If not, another of the user's threads is waiting in `push`, and is cut short.
            if self._courier or self._is_idle():
                with self._turn(timeout) as until:
                    self._confirm(lambda: link.received if link.blocking else link.published, until, timeout)
        finally:
            self._abandon()

    def disown(self) -> None:
        self._closed = "this producer belongs to the parent process. Make a new one after the fork."
        self._close_link.detach()

    def __enter__(self) -> "Producer":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is None:
            self.close()
        else:
            with contextlib.suppress(Error):  # It would hide the exception on its way up.
                self.close(timeout=_SLICE)

    def _is_idle(self) -> bool:
        if idle := self._lock.acquire(timeout=_SLICE):
            self._lock.release()
        return idle

    def _abandon(self) -> None:
        self._closed = "this producer is closed."
        with contextlib.nullcontext() if self._borrower == threading.get_ident() else self._lock:
            self._close_link()

    def _acquire(self, timeout: float | None) -> float:
        until = deadline.after(timeout)
        if self._closed:
            raise ClosedError(self._closed)
        if self._borrower and self._borrower == threading.get_ident():
            raise ConfigError("this producer has a loan open. Leave that block first.")
        if not deadline.acquire(self._lock, until):
            raise Timeout(f"another thread was still using this producer after {timeout} s.")
        if error := self._courier_error or (self._closed and ClosedError(self._closed)):
            self._courier_error = None
            self._lock.release()
            raise error
        return until

    @contextlib.contextmanager
    def _turn(self, timeout: float | None) -> Iterator[float]:
        until = self._acquire(timeout)
        try:
            yield until
        finally:
            self._lock.release()

    def _submit(self, check: Check | None, frames: Any, timeout: float | None) -> None:
        link, until = self._link, self._acquire(timeout)
        try:
            if not link.gate and not self._backlog:
                with contextlib.suppress(Timeout):
                    self._wait(lambda: link.gate, min(until, link.first_patience()), timeout)
            if not link.gate and not self._backlog.full:
                return self._postpone(check, frames)
            if self._backlog:
                self._wait(lambda: not self._backlog, until, timeout)
            assert link.gate
            if check:
                self._send(check(link.gate, frames), until, timeout)
            else:
                self._wait(link.end, until, timeout)
        finally:
            self._lock.release()

    def _send(self, chunks: list[Chunk], until: float, timeout: float | None) -> None:
        link, before = self._link, self._link.seq
        for chunk in chunks:
            start, late = 0, False
            while start < chunk.count:
                if sent := link.send(chunk, start):
                    start, late = start + sent, False
                elif late:
                    total = sum(chunk.count for chunk in chunks)
                    raise self._timeout(timeout, f" {link.seq - before} of this call's {total} frames were sent.")
                else:
                    late = self._pump(until)

    def _confirm(self, confirmed: Callable[[], int], until: float, timeout: float | None) -> None:
        link = self._link
        self._wait(lambda: not self._backlog, until, timeout)
        if confirmed() != link.sent:
            link.hurry()
            self._wait(lambda: confirmed() == link.sent, until, timeout)

    def _wait(self, done: Callable[[], object], until: float, timeout: float | None) -> None:
        link, late = self._link, False
        while True:
            if self._backlog and link.gate:
                self._backlog.drain(link.gate, link.send, link.end)
            if done():
                return
            if late:
                raise self._timeout(timeout)
            late = self._pump(until)

    def _pump(self, until: float) -> bool:
        if self._closed:
            raise ClosedError(self._closed)
        self._link.pump(min(until, time.monotonic() + _SLICE))
        return deadline.passed(until)

    def _timeout(self, timeout: float | None, detail: str = "") -> Timeout:
        link = self._link
        if not link.lane:
            return Timeout(f"no answer within {timeout} s from {link}. Is `ringbatch serve` running?{detail}")
        cause = "a consumer is slow or absent" if link.blocking else "the daemon is busy or out of reach"
        return Timeout(f"{link.sent - link.published} frames were still in flight after {timeout} s: {cause}.{detail}")

    def _postpone(self, check: Check | None, frames: Any) -> None:
        self._backlog.add(check, frames)
        if not self._courier:
            self._courier = threading.Thread(target=self._deliver_backlog, name="ringbatch courier", daemon=True)
            self._courier.start()

    def _deliver_backlog(self) -> None:
        """Sends the backlog when the daemon appears, whether or not the user calls again."""
        while True:
            time.sleep(_COURIER_SLICE)
            with self._lock:
                if self._closed or not self._backlog:
                    self._courier = None
                    return
                try:
                    self._wait(
                        lambda: not self._backlog, deadline.after(_COURIER_SLICE if self._link.lane else 0), None
                    )
                except Timeout:
                    continue
                except Error as error:
                    self._courier_error = self._courier_error or error


def _loaned_rows(field: Field, length: int | Mapping[str, int] | None) -> int:
    if field.dtype == "bfloat16":
        raise ConfigError("NumPy has no bfloat16 array to lend. Use push.")
    if not field.ragged:
        return 1
    return checks.whole("length", length.get(field.name) if isinstance(length, Mapping) else length, 0, field.shape[0])
