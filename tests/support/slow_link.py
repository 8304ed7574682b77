"""A TCP link that delays what it carries, and a sender whose clock is wrong. The sender also runs as a program."""

import contextlib
import itertools
import queue
import random
import socket
import sys
import threading
import time

import ringbatch as rb
from tests.support.relay import Relay


class SlowLink(Relay):
    """Each way takes 5 ms, give or take 2."""

    def _carry(self, source, sink):
        waiting, jitter = queue.SimpleQueue(), random.Random(source.fileno())

        def deliver():
            with contextlib.suppress(OSError):
                for due, data in iter(waiting.get, None):
                    time.sleep(max(0, due - time.monotonic()))
                    sink.sendall(data)
                sink.shutdown(socket.SHUT_RDWR)

        threading.Thread(target=deliver, daemon=True).start()
        with contextlib.suppress(OSError), source:
            while data := source.recv(1 << 16):
                waiting.put((time.monotonic() + jitter.uniform(0.003, 0.007), data))
        waiting.put(None)


def wrong_clock_sender(pipe, endpoint, clock, offset, drift=0.0):
    """Each frame is the true time at which it was made. All the clocks of its process run at the wrong rate."""
    wall, monotonic = time.time_ns, time.monotonic_ns
    began = monotonic()
    time.monotonic_ns = lambda: (now := monotonic()) + round(drift * (now - began))
    time.time_ns = lambda: wall() + round(offset * 1e9 + drift * (monotonic() - began))
    with rb.Producer(endpoint, "s", source="far", clock=clock) as producer:
        producer.connect()
        for _ in itertools.count():
            stamp, true = time.time_ns(), wall()
            producer.push(true, stamp=stamp)
            time.sleep(0.02)


if __name__ == "__main__":
    wrong_clock_sender(None, sys.argv[1], "daemon", -0.3, 2e-4)
