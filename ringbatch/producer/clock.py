"""Measures a remote daemon's clock from round trips. Times are nanoseconds."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import msgspec
import numpy as np
import zmq
from numpy.typing import NDArray

from ringbatch.protocol.messages import AskTime, encode

# The first estimate comes from so many round trips, one after the other.
_BURST, _KEPT = 16, 80
# Seconds between later ones. A clock that is only reported needs few.
_PAUSE, _PAUSE_IF_UNUSED, _PATIENCE = 0.2, 2.0, 1.0
# Crystals differ by up to 0.0001, and a clock that NTP is correcting by a little more.
_DRIFTS = np.concatenate([-np.geomspace(1e-2, 1e-5, 40), [0], np.geomspace(1e-5, 1e-2, 40)])[:, None]
_STEP = 2_000_000
# A larger step back is a clock that was set, which stamps can't wait for.
_CLOCK_SET = 30_000_000_000


class RoundTrip(NamedTuple):
    sent: int  # These two are on this host's monotonic clock, which nobody sets.
    came: int
    daemons: int


class Estimate(NamedTuple):
    """At the monotonic time `at`, the daemon's wall time was `ahead` more than that."""

    at: int
    ahead: int
    drift: float
    uncertainty: int

    def ahead_at(self, monotonic: int) -> int:
        return self.ahead + round(self.drift * min(monotonic - self.at, _CLOCK_SET))


def estimate_from(trips: list[RoundTrip]) -> Estimate:
    """A network only adds delay. So the quickest way there and the quickest way back bound the offset."""
    at, base = trips[-1].came, trips[-1].daemons - trips[-1].came
    sent, came, daemons = np.array([(one.sent - at, one.came - at, one.daemons - at - base) for one in trips], float).T
    most, least = (daemons - sent - _DRIFTS * sent).min(1), (daemons - came - _DRIFTS * came).max(1)
    # The true drift leaves the widest gap between the bounds. Over a short time jitter would win, so drift has a cost.
    best = int(np.argmax(most - least - np.abs(_DRIFTS[:, 0]) * min(-sent[0], 1e9)))
    middle, half = (most[best] + least[best]) / 2, abs(most[best] - least[best]) / 2
    return Estimate(at, base + round(middle), float(_DRIFTS[best, 0]), round(half))


class DaemonClock:
    """Its thread has a connection of its own, on which no frame delays a round trip."""

    def __init__(self, stream: str, source: str, session: str, corrects: bool) -> None:
        self._topic, self._source, self._session, self.corrects = stream.encode(), source, session, corrects
        self.estimate: Estimate | None = None
        self.is_known = threading.Event()
        self._stop = threading.Event()
        self._last_stamp: int | None = None

    def follow(self, connect: Callable[[zmq.Context[zmq.Socket[bytes]]], zmq.Socket[bytes]]) -> None:
        """For each new connection, since that may be to another daemon. Until it knows, the last estimate holds."""
        self.close()
        self._stop = threading.Event()
        threading.Thread(target=self._run, args=(connect, self._stop), name="ringbatch clock", daemon=True).start()

    def close(self) -> None:
        self._stop.set()

    def corrected(self, stamps: NDArray[np.int64]) -> NDArray[np.int64]:
        """From this host's wall clock to the daemon's. They rise, even when a better estimate comes."""
        moved, places = stamps - self._offset(), np.arange(len(stamps))
        if not len(moved):
            return moved
        if self._last_stamp is not None and 0 <= self._last_stamp - int(moved[0]) < _CLOCK_SET:
            moved[0] = self._last_stamp + 1
        moved = np.maximum.accumulate(moved - places) + places
        self._last_stamp = int(moved[-1])
        return moved

    def _offset(self) -> int:
        """By how much this host's wall clock is ahead. It reads twice, since a pause between two clocks would count."""
        assert self.estimate
        readings = [(time.monotonic_ns(), time.time_ns(), time.monotonic_ns()) for _ in range(2)]
        before, wall, _ = min(readings, key=lambda reading: reading[2] - reading[0])
        return wall - before - self.estimate.ahead_at(before)

    def _run(
        self, connect: Callable[[zmq.Context[zmq.Socket[bytes]]], zmq.Socket[bytes]], stop: threading.Event
    ) -> None:
        trips, is_new = deque[RoundTrip](maxlen=_KEPT), True
        with contextlib.suppress(zmq.ZMQError), zmq.Context() as context, connect(context) as socket:
            socket.linger, socket.sndhwm, socket.sndtimeo = 0, 4, 0
            while not stop.is_set():
                if not (trip := self._round_trip(socket, len(trips) >= _BURST)):
                    continue
                if len(trips) >= _BURST and self._was_set(trip):
                    trips.clear()
                trips.append(trip)
                if len(trips) >= _BURST and not stop.is_set():
                    self.estimate = estimate_from(list(trips))
                    self.is_known.set()
                    stop.wait(0 if is_new else _PAUSE if self.corrects else _PAUSE_IF_UNUSED)
                    is_new = False

    def _was_set(self, trip: RoundTrip) -> bool:
        """Whether the daemon's answer lies outside the time that the round trip took."""
        assert self.estimate
        local, slack = trip.daemons - self.estimate.ahead_at(trip.came), self.estimate.uncertainty + _STEP
        return not trip.sent - slack <= local <= trip.came + slack

    def _round_trip(self, socket: zmq.Socket[bytes], reports: bool) -> RoundTrip | None:
        request = AskTime(self._source, self._session, 0, None, None, self.corrects)
        if self.estimate and reports:
            request.offset, request.uncertainty = self._offset() / 1e9, self.estimate.uncertainty / 1e9
        request.sent = sent = time.monotonic_ns()
        with contextlib.suppress(zmq.Again):
            socket.send_multipart([self._topic, encode(request)])
        while socket.poll(int(_PATIENCE * 1000)):
            data, came = socket.recv(), time.monotonic_ns()
            with contextlib.suppress(msgspec.DecodeError):  # Such as a refusal, which the producer's own link gets too.
                echo, daemons = msgspec.msgpack.decode(data, type=tuple[int, int])
                if echo == sent:
                    return RoundTrip(sent, came, daemons)
        return None
