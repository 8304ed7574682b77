"""Sends a file's entries to a daemon, under their own sources, seqs, stamps and meta."""

import contextlib
import math
from typing import Any

from ringbatch.frames import labels
from ringbatch.producer.producer import Producer
from ringbatch.protocol import header

# Each has a lane. Past this many, the one that has been silent longest is closed.
_MAX_OPEN = 128


class ReplayProducer(Producer):
    """One life of one source. Its frames are as a ring held them, so they are not converted again."""

    _sends_finished_frames = True

    def __init__(self, name: str, message: dict[str, Any], options: dict[str, Any]) -> None:
        self._first_seq = labels.seq(message["seq"]) or 0
        super().__init__(name, message["stream"], source=message["source"], **options)

    def can_send(self, seq: int) -> bool:
        return seq >= self._link.seq

    def send(self, message: dict[str, Any]) -> None:
        self._link.seq = labels.seq(message["seq"]) or 0
        self._submit(lambda check, *_: [header.decode(check, message, message["payloads"])], None, 0, None, math.inf)


class Player:
    def __init__(self, name: str, timeout: float, **options: Any) -> None:
        self._name, self._timeout, self._options = name, timeout, options
        self._producers: dict[tuple[str, str], ReplayProducer] = {}
        self._last: dict[str, ReplayProducer] = {}  # By stream.

    def play(self, message: dict[str, Any]) -> None:
        key = message["stream"], message["source"]
        if key in self._producers and not self._producers[key].can_send(message["seq"]):  # Its sender had restarted.
            self._retire(key)
        if key not in self._producers:
            if len(self._producers) >= _MAX_OPEN:
                self._retire(next(iter(self._producers)))
            producer = ReplayProducer(self._name, message, self._options)
            producer.connect(self._timeout)
            self._producers[key] = producer
        producer = self._producers[key] = self._producers.pop(key)
        if (last := self._last.get(key[0], producer)) is not producer:
            last.flush()  # Else the two sources' frames could change places.
        self._last[key[0]] = producer
        producer.send(message)

    def finish(self, end: bool) -> None:
        for producer in self._last.values():
            producer.flush()
            if end:
                producer.end()
        for key in list(self._producers):
            self._retire(key)

    def __enter__(self) -> "Player":
        return self

    def __exit__(self, *failure: object) -> None:
        with contextlib.ExitStack() as stack:
            for producer in self._producers.values():
                stack.callback(producer.__exit__, *failure)

    def _retire(self, key: tuple[str, str]) -> None:
        with self._producers.pop(key) as producer:
            producer.flush()
        if self._last.get(key[0]) is producer:
            del self._last[key[0]]
