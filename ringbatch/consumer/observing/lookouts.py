"""Where an observer's frames are chosen: in a daemon, or beside rings in this process."""

import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from ringbatch.consumer.link import Link
from ringbatch.consumer.local import Alarm, LocalLink, Shared
from ringbatch.consumer.remote import RemoteLink
from ringbatch.errors import ConfigError, quoted
from ringbatch.frames.at import At
from ringbatch.protocol.channel import Disconnected
from ringbatch.protocol.dialer import PATIENCE, Dialer
from ringbatch.protocol.messages import Failure, Observe
from ringbatch.ring.looking import Lack, Look, Looker, Sight, Watched
from ringbatch.runtime import deadline


class Lookout(ABC):
    can_restart: bool  # Whether frames may follow the end of a stream.

    @abstractmethod
    def link_to(self, stream: str, on_host: bool) -> Link: ...

    @abstractmethod
    def look(self, request: Look) -> Sight | Lack:
        """Waits for up to the request's timeout."""

    @abstractmethod
    def interrupt(self) -> None:
        """From another thread: makes `look` return soon."""

    @abstractmethod
    def reset(self) -> None:
        """After an interrupt, and at the end. It lets go of all that was chosen."""


class RemoteLookout(Lookout):
    can_restart = True

    def __init__(self, name: str, inputs: Mapping[str, At]) -> None:
        self._name, self._dialer = name, Dialer(name)
        self._hello = Observe({key: vars(at) for key, at in inputs.items()})
        self._is_greeted = False

    def link_to(self, stream: str, on_host: bool) -> Link:
        return RemoteLink(self._name, stream, on_host)

    def look(self, request: Look) -> Sight | Lack:
        until, away = (
            deadline.after(request.timeout),
            Lack(f"{self._dialer} doesn't answer. Is `ringbatch serve` running?"),
        )
        if not self._is_greeted and not self._dialer.greet(self._hello, until):
            return away
        channel, answer = self._dialer.channel, None
        assert channel
        if not self._is_greeted:
            channel.expect(Sight | Lack | Failure)
            self._is_greeted = True
        try:
            channel.send(Look(deadline.left(until), request.moment, request.chosen_at, request.heeds_ends))
            answer = channel.receive(until + PATIENCE)
        except Disconnected:
            pass
        if isinstance(answer, Failure):
            raise ConfigError(answer.text)
        if not answer:  # If it came later, it would be taken for the answer to the next request.
            self.reset()
        return answer or away

    def interrupt(self) -> None:
        self._dialer.interrupt()

    def reset(self) -> None:
        self._is_greeted = False
        self._dialer.hang_up()


class LocalLookout(Lookout):
    can_restart = False

    def __init__(self, rings: Mapping[str, Any], inputs: Mapping[str, At]) -> None:
        self._rings: dict[str, Shared] = {}
        for stream in (str(at.stream) for at in inputs.values()):
            if not isinstance(shared := getattr(rings.get(stream), "_shared", None), Shared):
                raise ConfigError(f"there is no Ring named {quoted(stream)} among {quoted([*rings])}.")
            self._rings[stream] = shared
        self._streams = {name: Watched(shared.ledger, lambda _: True) for name, shared in self._rings.items()}
        self._looker, self._alarm, self._is_interrupted = Looker(inputs), Alarm(), False

    def link_to(self, stream: str, on_host: bool) -> Link:
        return LocalLink(self._rings[stream])

    def look(self, request: Look) -> Sight | Lack:
        until = deadline.after(request.timeout)
        while True:
            answer: Sight | Lack = self._in_every_turn(functools.partial(self._look, request))
            if isinstance(answer, Sight) or answer.is_final or self._is_interrupted or deadline.passed(until):
                return answer
            self._alarm.wait(deadline.left(until))

    def interrupt(self) -> None:
        self._is_interrupted = True
        self._alarm.wake()

    def reset(self) -> None:
        self._in_every_turn(self._looker.let_go)

    def _look(self, request: Look) -> Sight | Lack:
        if isinstance(answer := self._looker.look(self._streams, request, time.monotonic_ns()), Lack):
            for shared in self._rings.values():
                shared.observers = tuple({*shared.observers, self._alarm})
        return answer

    def _in_every_turn(self, work: Any) -> Any:
        """All observers take the turns in one order, so no two can wait for each other."""
        for shared in sorted(set(self._rings.values()), key=id):
            work = functools.partial(shared.run, work)
        return work()
