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

    def can_say(self, seq: int) -> bool:
        return seq >= self._link.seq

    def say(self, message: dict[str, Any]) -> None:
        self._link.seq = labels.seq(message["seq"]) or 0
        self._send_loop.submit(lambda gate, _: [header.decode(gate, message, message["payloads"])], None, math.inf)


class Player:
    def __init__(self, name: str, timeout: float, **options: Any) -> None:
        self._name, self._timeout, self._options = name, timeout, options
        self._voices: dict[tuple[str, str], ReplayProducer] = {}
        self._last: dict[str, ReplayProducer] = {}  # By stream.

    def play(self, message: dict[str, Any]) -> None:
        key = message["stream"], message["source"]
        if key in self._voices and not self._voices[key].can_say(message["seq"]):  # Its sender had restarted.
            self._retire(key)
        if key not in self._voices:
            if len(self._voices) >= _MAX_OPEN:
                self._retire(next(iter(self._voices)))
            voice = ReplayProducer(self._name, message, self._options)
            voice.connect(self._timeout)
            self._voices[key] = voice
        voice = self._voices[key] = self._voices.pop(key)
        if (last := self._last.get(key[0], voice)) is not voice:
            last.flush()  # Else the two sources' frames could change places.
        self._last[key[0]] = voice
        voice.say(message)

    def finish(self, end: bool) -> None:
        for voice in self._last.values():
            voice.flush()
            if end:
                voice.end()
        for key in list(self._voices):
            self._retire(key)

    def __enter__(self) -> "Player":
        return self

    def __exit__(self, *failure: object) -> None:
        with contextlib.ExitStack() as stack:
            for voice in self._voices.values():
                stack.callback(voice.__exit__, *failure)

    def _retire(self, key: tuple[str, str]) -> None:
        with self._voices.pop(key) as voice:
            voice.flush()
        if self._last.get(key[0]) is voice:
            del self._last[key[0]]
