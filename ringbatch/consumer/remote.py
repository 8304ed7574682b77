"""A consumer's link to a daemon.

The socket is the consumer's place in the stream. Leases have a pipe of their own, which stays open for as long as
any of them lives: so closing the consumer ends none of them, and the death of its process ends them all.
"""

import contextlib
import functools
import logging
import os
from collections.abc import Callable
from typing import Any

from ringbatch.consumer.batch.replying import Route
from ringbatch.consumer.bell import Bell
from ringbatch.consumer.link import Link
from ringbatch.errors import ConfigError, checks, quoted
from ringbatch.frames.matching import Clock
from ringbatch.frames.spec import Spec
from ringbatch.protocol import address, messages
from ringbatch.protocol.channel import Channel, Disconnected
from ringbatch.protocol.dialer import PATIENCE, Dialer
from ringbatch.protocol.messages import (
    Ask,
    Consume,
    Leave,
    MapSegment,
    Memory,
    NoClock,
    ReadClock,
    Resync,
    Watch,
    Welcome,
)
from ringbatch.ring.events import Answer, Complaint, End, Grant, Revoked, TimedOut
from ringbatch.ring.memory.gpu import resolve_device, visible_gpu
from ringbatch.ring.memory.host import Descriptors
from ringbatch.ring.memory.views import Views
from ringbatch.ring.settings import Limit, ReadOptions
from ringbatch.runtime import deadline, forks
from ringbatch.transform.conversion import converting, stored_spec
from ringbatch.transform.originals import shown_spec

log = logging.getLogger("ringbatch")

_FIRST_GREETING = 5.0
_REDIAL = 0.1


class _LeasePipe:
    """It keeps the other end open too, so that a write never fails, whatever has become of the daemon."""

    def __init__(self, fds: list[int]) -> None:
        self._fds = Descriptors(fds)
        forks.disown_in_children(self)

    def releaser(self, lease: int) -> Callable[[], object]:
        release = functools.partial(os.write, self._fds[0], lease.to_bytes(8, "little"))
        release.pipe = self  # type: ignore[attr-defined]
        return release

    def disown(self) -> None:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), self._fds[0], inheritable=False)


class RemoteLink(Link):
    def __init__(self, name: str, stream: str, on_host: bool, worker_of: str = "") -> None:
        """With `on_host`, the daemon downloads the batches of a CUDA ring, so this process needs no GPU."""
        if isinstance(name, str) and "://" in name:
            raise ConfigError(
                "a consumer shares memory with its daemon, so it takes the daemon's name, not an endpoint."
            )
        super().__init__()
        self._name, self._dialer = name, Dialer(name)
        self._stream = checks.name("stream", stream)
        self.route = Route(address.socket_path(name), self._stream)
        self._on_host, self._worker_of = on_host, worker_of
        self._revoked = 0
        self.stream_life = ""
        self._pipe: _LeasePipe | None = None
        self._asked = self._older = self._mapping = False
        self._answer: Answer | None = None  # An answer that came while it waited for something else.

    def open(self, options: ReadOptions) -> None:
        self._options = options
        if self._dialer.dial(self._hello()):
            self.attach(deadline.after(_FIRST_GREETING))
        self._older = True  # A daemon that is found from here on started later than this consumer.

    def attach(self, until: float) -> bool:
        while not (self._pipe and self.segments):
            if not self._pipe:
                if not (reply := self._dialer.greet(self._hello(), until)):
                    return False
                try:
                    self._welcomed(messages.parsed(reply, Welcome, "a welcome"))
                except BaseException:
                    self._dialer.hang_up()
                    raise
            if not self._exchange(None, max(until, deadline.after(PATIENCE)), lambda _: self.segments) and self._pipe:
                return False
        return True

    def take(self, until: float, past_end: bool, limit: Limit | None) -> Answer:
        """The daemon keeps the time, so a request that runs out leaves no batch behind to grow stale."""
        # One that has left a request unanswered gets no more grace, and that answer is still to come.
        request, patience = (None, 0.0) if self._asked else (Ask(deadline.left(until), past_end, limit), PATIENCE)
        self._asked = True
        if not self._exchange(request, until + patience, lambda _: not self._asked or self._has_answer()):
            return TimedOut()
        answer, self._answer, self._asked = self._answer, None, False
        if not request and not isinstance(answer, Grant | End):
            return self.take(until, past_end, limit)
        if isinstance(answer, Grant) and (len(self.segments) > 1 or answer.runs[0].segment != self.segment):
            segments = {number: self.segments[number] for number in answer.segments}
            self.segments, self.segment, self.views = segments, max(segments), segments[max(segments)]
        return answer or TimedOut()

    def releaser(self, lease: int) -> Callable[[], object]:
        assert self._pipe
        return self._pipe.releaser(lease)

    def was_revoked(self, lease: int) -> bool:
        if self._revoked != lease:
            self._exchange(None, 0.0, lambda _: self._revoked == lease)
        return self._revoked == lease

    def resync(self, delivered: int) -> None:
        channel, self._asked, self._answer, self._mapping = self._dialer.channel, False, None, False
        if self._pipe and channel:
            channel.skip_to(message := Resync(delivered, os.urandom(16)))
            with contextlib.suppress(Disconnected):
                channel.send(message)
        else:
            self._pipe = None
            self._dialer.hang_up()

    def clock(self, source: str | None) -> Clock | None:
        if not self._pipe or not self.segments or self._asked:
            return None
        reply = self._exchange(
            ReadClock(source), deadline.after(PATIENCE), lambda got: isinstance(got, Clock | NoClock)
        )
        return reply if isinstance(reply, Clock) else None

    def interrupt(self) -> None:
        self._dialer.interrupt()

    def watch(self, bell: Bell) -> None:
        bell.hush()
        if not (channel := self._dialer.channel):
            return bell.ring_at(deadline.after(_REDIAL))  # Only a `get` can find a new daemon.
        bell.ring_with(channel.socket)
        if channel.inbox:
            bell.ring()
        if self._pipe and self.segments and not self._asked:
            with contextlib.suppress(Disconnected):  # A closed connection rings the bell too.
                channel.send(Watch())

    def sibling(self) -> Link:
        return RemoteLink(self._name, self._stream, self._on_host)

    def close(self, delivered: int, finished: bool) -> None:
        channel = self._dialer.channel
        if self._pipe and channel:
            with contextlib.suppress(Disconnected):
                channel.send(Leave(delivered, finished))
        self._dialer.hang_up()
        self._pipe = None

    @property
    def inherited(self) -> bool:
        return self._dialer.inherited

    def __str__(self) -> str:
        return str(self._dialer)

    def _exchange(self, request: Any, until: float, awaited: Callable[[Any], object]) -> Any:
        channel = self._dialer.channel
        assert channel
        try:
            if request:
                channel.send(request)
            while True:
                if not self._mapping and (wanted := self._wanted_memory()):
                    self._mapping = True
                    channel.send(wanted)
                if not (message := channel.receive(until)):
                    return None
                if isinstance(message, Grant | End | TimedOut):
                    self._answer = message
                elif isinstance(message, Revoked):
                    self._revoked = message.lease
                    if isinstance(self._answer, Grant) and self._answer.lease == message.lease:
                        self.resync(message.lease - 1)
                elif isinstance(message, Memory):
                    self._map(message, channel)
                elif isinstance(message, Complaint):
                    self.complaints.append(message.text)
                if awaited(message):
                    return message
        except Disconnected:
            if not self._dialer.interrupted:
                log.warning("lost %s, or it has replaced this stream; waiting for it to come back.", self)
                self._pipe, self._asked, self._answer = None, False, None
                self._dialer.hang_up()
                self._dialer.dial(self._hello())
        return None

    def _hello(self) -> Consume:
        hello = messages.consume(self._stream, self._options, self._older)
        hello.worker_of = self._worker_of
        return hello

    def _welcomed(self, welcome: Welcome) -> None:
        channel, spec = self._dialer.channel, Spec.parse(welcome.spec)
        assert channel
        if self.views and spec.fields != (before := shown_spec(self.views.spec)).fields:
            raise ConfigError(f"{self} came back with {spec}, where it had {before}. Make a new consumer.")
        pipe = _LeasePipe([channel.fds.pop(), channel.fds.pop()])
        channel.expect(messages.ToConsumer)
        self._revoked, self.stream_life = 0, welcome.life
        self._spec, self.segments, self._mapping, self.life, self._pipe = spec, {}, False, self.life + 1, pipe

    def _has_answer(self) -> bool:
        return bool(self._answer) and not self._wanted_memory()

    def _wanted_memory(self) -> MapSegment | None:
        for run in self._answer.runs if isinstance(self._answer, Grant) else ():
            if run.segment not in self.segments:
                return MapSegment(run.segment, self._on_host)
        return None if self.segments else MapSegment(None, self._on_host)

    def _map(self, memory: Memory, channel: Channel) -> None:
        fds, self._mapping = Descriptors(channel.fds), False
        if memory.gpu and not visible_gpu(memory.gpu):
            self._on_host, self.device = True, resolve_device("auto")
            self.complaints.append(
                f"stream {quoted(self._stream)} is on a GPU that this process can't see, so its batches are copies "
                "that come through host memory. For views, add that GPU to CUDA_VISIBLE_DEVICES."
            )
            if isinstance(self._answer, Grant):  # It comes again, downloaded.
                lease, self._answer = self._answer.lease, None
                channel.send(MapSegment(memory.segment, True))
                self.resync(lease - 1)
            return
        stored = stored_spec(with_recipes := converting(self._spec, memory.convert))
        spec = self._spec if stored.fields == self._spec.fields else stored
        # Any descriptors before its own belong to a message that an interrupt has skipped.
        blocks = list(zip(fds[-len(memory.sizes) :], memory.sizes, strict=True))
        views, self.hold = Views.imported(spec, memory.gpu, memory.pinned, blocks), memory.hold
        views.with_recipes = with_recipes
        if not self.segments:
            self.segment, self.first_segment, self.views = memory.segment, memory.segment, views
        self.segments[memory.segment] = views
