"""The daemon's end of an observer: answers each `Look` as soon as its streams have an observation."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from ringbatch.daemon.served_stream import ServedStream
from ringbatch.errors import ConfigError, quoted
from ringbatch.frames.at import At, checked_inputs
from ringbatch.ingest.feed import Feed
from ringbatch.ingest.loop import Loop
from ringbatch.ingest.peer import Peer
from ringbatch.ingest.refusals import Refusals
from ringbatch.protocol.channel import Channel
from ringbatch.protocol.messages import Failure, Observe
from ringbatch.ring.looking import Lack, Look, Looker, Sight, Watched


class ObserverPeer(Peer):
    def __init__(
        self, channel: Channel, loop: Loop, refusals: Refusals, hello: Observe, find: Callable[[str], ServedStream]
    ) -> None:
        try:
            inputs = checked_inputs({key: At(**given) for key, given in hello.inputs.items()})
        except TypeError:
            raise ConfigError(f"this daemon doesn't know the inputs {quoted(hello.inputs)}.") from None
        self._looker, self._find, self._names = Looker(inputs), find, {str(at.stream) for at in inputs.values()}
        self._awaited = [find(name) for name in self._names]
        self._look: Look | None = None
        self._until = 0.0
        super().__init__(channel, loop, refusals, Look)
        self._stop_waiting()
        self.send({"observes": True})

    def handle(self, messages: list[Any]) -> None:
        self._look, self._until = messages[-1], time.monotonic() + messages[-1].timeout
        self._try()

    def drop(self) -> None:
        super().drop()
        self._stop_waiting()
        self._looker.let_go()

    def _try(self) -> None:
        if not (look := self._look):
            return
        answer = self._answer(look)
        if isinstance(answer, Lack) and not answer.is_final and time.monotonic() < self._until:
            return self.loop.no_later_than(self._until, self._try)
        self._stop_waiting()
        self.send(answer)

    def _answer(self, look: Look) -> Sight | Lack | Failure:
        try:
            streams = {name: self._find(name) for name in self._names}
        except ConfigError as error:  # A reload has removed it, and the next may bring it back.
            return Lack(str(error))
        for served in streams.values():
            if served.queue.napping:
                served.queue.catch_up()
            if self._try not in served.observers:
                served.observers[self._try] = None
                self._awaited.append(served)
        watched = {name: Watched(served.ledger, partial(_has_lane, served)) for name, served in streams.items()}
        try:
            return self._looker.look(watched, look, time.monotonic_ns())
        except ConfigError as error:
            return Failure(str(error))

    def _stop_waiting(self) -> None:
        for served in self._awaited:
            served.observers.pop(self._try, None)
        self._look, self._awaited = None, []
        self.loop.cancel(self._try)


def _has_lane(served: ServedStream, source: str) -> bool:
    """A producer that has died over the network seems to be there for some seconds more."""
    feeds = (feed for feed in served.queue.producers.values() if isinstance(feed, Feed) and feed.source == source)
    return any(feed.connections and feed.describe()["transport"] == "lane" for feed in feeds)
