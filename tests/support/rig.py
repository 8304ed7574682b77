"""A ring behind any transport, so that one test runs on them all."""

import itertools

import ringbatch as rb
from tests.support.helpers import PATIENCE

_names = itertools.count()


class Rig:
    def __init__(self, cleanup, transport, device, spec, **settings):
        self._cleanup = cleanup
        self.embedded = transport == "embedded"
        self._producers = {}
        if self.embedded:
            self.ring = cleanup.enter_context(rb.Ring(spec, device=device, **settings))
            return
        self.name = f"rig{next(_names)}"
        stream = {"spec": spec, "device": device, **settings}
        config = {"name": self.name, "listen": "tcp://127.0.0.1:*", "streams": {"s": stream}}
        self.server = cleanup.enter_context(rb.Server(config))
        self.address = self.server.listen[0] if transport == "zmq" else self.name

    def producer(self, source=""):
        if source not in self._producers:
            self._producers[source] = self._cleanup.enter_context(rb.Producer(self.address, "s", source=source))
            self._producers[source].connect(PATIENCE)
        return self._producers[source]

    def push(self, frame, **options):
        self._send("push", frame, **options)

    def extend(self, frames, **options):
        self._send("extend", frames, **options)

    def _send(self, method, frames, source="", timeout=PATIENCE, **options):
        """Returns once the ring has the frames."""
        if self.embedded:
            return getattr(self.ring, method)(frames, source=source, timeout=timeout, **options)
        getattr(self.producer(source), method)(frames, timeout=timeout, **options)
        self.producer(source).flush(timeout)

    def end(self):
        if self.embedded:
            return self.ring.close()
        for producer in list(self._producers.values()) or [self.producer()]:
            producer.end()

    def consumer(self, *arguments, **options):
        if self.embedded:
            return self._cleanup.enter_context(self.ring.consumer(*arguments, **options))
        return self._cleanup.enter_context(rb.Consumer(self.name, "s", *arguments, **options))

    def status(self):
        return rb.status(self.name)["streams"]["s"]
