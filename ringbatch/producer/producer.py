"""The public producer."""

import contextlib
import itertools
import os
import socket
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ringbatch import checks, deadline
from ringbatch.errors import ConfigError, Error, ResourceError
from ringbatch.frames import labels
from ringbatch.frames.check import Offer
from ringbatch.frames.chunk import Label
from ringbatch.frames.spec import Field, Spec
from ringbatch.graph_capture import relaxed_if_torch_uses_cuda
from ringbatch.producer.lane_link import LaneLink
from ringbatch.producer.link import Link, Sender
from ringbatch.producer.send_loop import SLICE, SendLoop
from ringbatch.producer.zmq_link import ZmqLink
from ringbatch.protocol import keys

_numbers = itertools.count()


class Producer:
    """Sends frames to a stream of a daemon, which may start later.

    `name` is the daemon's name, for shared memory on this host, or its `--listen` endpoint, for ZeroMQ. If that has a
    key, `key` is this producer's .key_secret file, and `server_key` the daemon's .key file.
    """

    # A replay sets these.
    _sends_finished_frames = False
    _first_seq = 0

    def __init__(
        self,
        name: str,
        stream: str,
        *,
        source: str | None = None,
        key: str | os.PathLike[str] | None = None,
        server_key: str | os.PathLike[str] | None = None,
    ) -> None:
        if source is None:
            source = f"{socket.gethostname()}-{os.getpid()}-{next(_numbers)}"
        self.source = labels.source(source)
        sender = Sender(checks.name("stream", stream), source, self._first_seq, self._sends_finished_frames)
        curve = keys.client(key, server_key)
        remote = isinstance(name, str) and ":" in name
        self._link: Link = ZmqLink(name, sender, curve) if remote else LaneLink(name, sender)
        self._send_loop = SendLoop(self._link)
        self._abandon = weakref.finalize(self, self._send_loop.abandon)
        self._reported = 0

    @property
    def dropped(self) -> int:
        """Frames given up on under "overwrite", because the daemon was slow or out of reach."""
        return self._link.dropped

    def connect(self, timeout: float | None = None) -> Spec:
        """Waits for the daemon, and returns the stream's spec. The other methods connect by themselves."""
        with self._send_loop.turn(timeout) as until:
            self._send_loop.wait(lambda: self._link.lane, until, timeout)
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
        with relaxed_if_torch_uses_cuda():
            self._send_loop.submit(lambda gate, frame: [gate.frame(frame, label)], frame, timeout)

    def extend(
        self, frames: Any, *, stamps: Any = None, meta: Mapping[Any, Any] | None = None, timeout: float | None = None
    ) -> None:
        """Sends any number of frames, stacked or in a list. If one is refused, none is sent."""
        label = Label(self.source, None, labels.stamps(stamps), labels.pack_meta(meta))
        with relaxed_if_torch_uses_cuda():
            self._send_loop.submit(lambda gate, frames: gate.chunks(frames, label), frames, timeout)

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
        link, send_loop = self._link, self._send_loop
        label = Label(self.source, None, labels.stamp(stamp), labels.pack_meta(meta))
        with send_loop.turn(timeout) as until:
            send_loop.wait(lambda: link.gate and not send_loop.backlog, until, timeout)
            assert link.gate
            if link.gate.spec.convert:
                raise ConfigError("a stream that converts takes images of any size, so it has none to lend. Use push.")
            fields = link.gate.spec.fields
            slots = self._slots(fields, [_loaned_rows(field, length) for field in fields], until, timeout)
            chunk = link.gate.admit([Offer(field.dtype, slots[at]) for at, field in enumerate(fields)], label)
            lent = {
                field.name: slots[at][...] if field.ragged else slots[at][0, ...] for at, field in enumerate(fields)
            }
            send_loop.borrower = threading.get_ident()
            try:
                yield lent.get("", lent)
            finally:
                send_loop.borrower = 0
                for array in lent.values():
                    array.flags.writeable = False
            send_loop.send([chunk], deadline.after(timeout), timeout)

    def flush(self, timeout: float | None = None) -> None:
        """Returns once the ring has every frame sent so far, or raises."""
        with self._send_loop.turn(timeout) as until:
            self._send_loop.confirm(self._link.published, until, timeout)
            dropped, self._reported = self.dropped - self._reported, self.dropped
            if dropped:
                raise ResourceError(
                    f"{dropped} frames were dropped, as {self._link} was slow or out of reach. "
                    'To wait instead, give push a timeout, or the stream overflow = "block".'
                )

    def end(self, timeout: float | None = None) -> None:
        """Ends the stream, once its other producers have ended or left: consumers' loops finish."""
        self._send_loop.submit(None, None, timeout)

    def close(self, timeout: float | None = 5.0) -> None:
        """Waits for the daemon to have the frames sent so far, raising `Timeout` if it doesn't, and disconnects."""
        link, send_loop = self._link, self._send_loop
        try:
            if not send_loop.closed and send_loop.owes():
                with send_loop.turn(timeout) as until:
                    send_loop.confirm(lambda: link.handed_over() if link.blocking else link.published(), until, timeout)
        finally:
            self._abandon()

    def __enter__(self) -> "Producer":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is None:
            self.close()
        else:
            with contextlib.suppress(Error):  # It would hide the exception on its way up.
                self.close(timeout=SLICE)

    def _slots(self, fields: tuple[Field, ...], rows: list[int], until: float, timeout: float | None) -> list[Any]:
        link, late = self._link, False
        while not link.room() and not late:
            late = self._send_loop.wait_for_room(until, timeout)
        if link.lane and link.room():
            return link.lane.next_arrays(rows)
        if link.blocking:
            raise self._send_loop.timeout(timeout)
        # The sensor's loop goes on, with a frame that will most likely be dropped.
        return [np.zeros((count, *field.row_shape), field.carrier) for field, count in zip(fields, rows, strict=True)]


def _loaned_rows(field: Field, length: int | Mapping[str, int] | None) -> int:
    if field.dtype == "bfloat16":
        raise ConfigError("NumPy has no bfloat16 array to lend. Use push.")
    if not field.ragged:
        return 1
    return checks.whole("length", length.get(field.name) if isinstance(length, Mapping) else length, 0, field.shape[0])
