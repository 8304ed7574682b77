"""Turns one topic's messages into frames, on a thread of its own, so that a slow stream holds up no other topic."""

import collections
import contextlib
import threading
from typing import Any, NamedTuple

import ringbatch as rb
from ringbatch.files.ros.joints import JointOrder
from ringbatch_ros import packets
from ringbatch_ros.losses import Losses
from ringbatch_ros.parameters import RouteSettings

# Seconds that one frame waits for room in its stream.
PATIENCE = 1.0
_STOPPED = "the bridge stopped before the stream took them."


class Waiting(NamedTuple):
    message: Any
    info: dict[str, Any] | None  # The calibration that held when it came.
    position: int  # Consecutive, unless messages were lost in between.


class Sender:
    _dropped: int  # The count of the present producer, as far as it has been reported.

    def __init__(self, settings: RouteSettings, losses: Losses) -> None:
        self.sent = 0
        self._settings, self._losses = settings, losses
        self._joint_order: JointOrder | None = None
        self._open()
        self._queue: collections.deque[Waiting] = collections.deque()
        self._changed, self._finishing = threading.Condition(), False
        self._thread = threading.Thread(target=self._run, name=f"ringbatch {settings.topic}", daemon=True)
        self._thread.start()

    def put(self, waiting: Waiting, depth: int) -> None:
        """It never waits. If `depth` messages are waiting already, the oldest is left out."""
        with self._changed:
            self._queue.append(waiting)
            if len(self._queue) > depth:
                self._queue.popleft()
                self._losses.add("lost_in_queue", "they came faster than the bridge or the stream could take them.")
            self._changed.notify()

    def count_dropped(self) -> None:
        with self._changed:
            before, self._dropped = self._dropped, self._producer.dropped
            count = self._dropped - before
        reason = "the daemon was too slow for them, or couldn't write them. `ringbatch status` says more."
        self._losses.add("dropped_by_daemon", reason, count)

    def finish(self) -> None:
        """Lets the thread end once it has sent what is waiting."""
        with self._changed:
            self._finishing = True
            self._changed.notify()

    def close(self, timeout: float) -> None:
        self._thread.join(timeout)
        with self._changed:
            self._losses.add("undelivered", _STOPPED, len(self._queue))
            self._queue.clear()
        with contextlib.suppress(rb.Error):
            self._producer.close(timeout=timeout)
        self._thread.join()
        self.count_dropped()

    def _open(self) -> None:
        given = self._settings
        self._producer = rb.Producer(
            given.daemon, given.stream, source=given.topic, key=given.key, server_key=given.server_key
        )
        self._info: dict[str, Any] | None = None
        self._dropped = 0
        self._has_connected = False
        self._gate = packets.KeyFrameGate()

    def _connect(self) -> Any:
        """The stream's spec. A producer serves only one, so a daemon that comes back with another needs a new one."""
        try:
            spec = self._producer.connect(timeout=0)
        except rb.ConfigError:
            if not self._has_connected or self._finishing:
                raise
            with contextlib.suppress(rb.Error):
                self._producer.close(timeout=0)
            with self._changed:
                self.count_dropped()
                self._open()
            spec = self._producer.connect(timeout=PATIENCE)
        self._has_connected = True
        return spec

    def _run(self) -> None:
        while waiting := self._next():
            try:
                self._send(waiting)
                self.sent += 1
            except (rb.Timeout, rb.ClosedError, rb.ResourceError) as error:
                self._losses.add("undelivered", _STOPPED if self._finishing else str(error))
            except Exception as error:  # Whatever one message holds, the next must still be sent.
                self._losses.add("refused", str(error) if isinstance(error, rb.Error) else repr(error))

    def _next(self) -> Waiting | None:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._finishing)
            return self._queue.popleft() if self._queue else None

    def _send(self, waiting: Waiting) -> None:
        spec = self._connect()
        message, producer = waiting.message, self._producer
        if waiting.info is not self._info:
            self._info = producer.info = waiting.info
        meta, time = {"frame_id": message.header.frame_id}, message.header.stamp
        stamp = time.sec * 10**9 + time.nanosec or None
        if encoding := packets.encoding_of(message, spec):
            data = bytes(message.data)
            if not self._gate.admits(data, encoding, waiting.position):
                raise rb.FrameError("it is built on a picture that is missing. Video goes on at the next key frame.")
            producer.push_encoded(data, encoding, stamp=stamp, meta=meta, timeout=PATIENCE)
            self._gate.sent(waiting.position)
        else:
            if type(message).__name__ == "JointState":
                self._joint_order = self._joint_order or JointOrder(message, self._settings.fields)
                self._joint_order.apply(message)
            frame, _ = rb.from_ros(message, spec, fields=self._settings.fields)
            producer.push(frame, stamp=stamp, meta=meta, timeout=PATIENCE)
