"""A consumer's link to a daemon.

The socket is the consumer's place in the stream. Leases have a pipe of their own, which stays open for as long as
any of them lives: so closing the consumer ends none of them, and the death of its process ends them all.
"""

import contextlib
import dataclasses
import functools
import os
import sys
import uuid
from collections.abc import Callable
from typing import Any

from ringbatch import checks, deadline, forks
from ringbatch.consumer.bell import Bell
from ringbatch.consumer.link import Link
from ringbatch.errors import ConfigError, quoted
from ringbatch.frames.matching import Clock
from ringbatch.frames.spec import Spec
from ringbatch.protocol import messages
from ringbatch.protocol.channel import Disconnected
from ringbatch.protocol.dialer import PATIENCE, Dialer
from ringbatch.protocol.messages import Ask, Consume, Leave, NoClock, ReadClock, Resync, RingOnGpu, Watch, Welcome
from ringbatch.ring.events import Answer, Complaint, End, Grant, TimedOut
from ringbatch.ring.memory.gpu import resolve_device, visible_gpu
from ringbatch.ring.memory.host import Descriptors
from ringbatch.ring.memory.views import Views
from ringbatch.ring.settings import ReadOptions
from ringbatch.transform.conversion import converting, stored_spec
from ringbatch.transform.originals import shown_spec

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
    def __init__(self, name: str, stream: str, on_host: bool) -> None:
        """With `on_host`, the daemon downloads the batches of a CUDA ring, so this process needs no GPU."""
        if isinstance(name, str) and "://" in name:
            raise ConfigError(
                "a consumer shares memory with its daemon, so it takes the daemon's name, not an endpoint."
            )
        super().__init__()
        self._name, self._dialer = name, Dialer(name)
        self._stream = checks.name("stream", stream)
        self._on_host, self._sees_gpu = on_host, b""
        self._pipe: _LeasePipe | None = None
        self._asked = self._older = False
        self._identity = uuid.uuid4().hex
        self._answer: Answer | None = None  # That came while it waited for something else.

    def open(self, options: ReadOptions) -> None:
        self._options = options
        if self._dialer.dial(self._hello()):
            self.attach(deadline.after(_FIRST_GREETING))
        self._older = True  # Than any daemon that it finds from here on.

    def attach(self, until: float) -> bool:
        while not self._pipe and (reply := self._dialer.greet(self._hello(), until)):
            try:
                if "ring_on_gpu" in reply:
                    self._dialer.hang_up()
                    self._look_for_gpu(messages.parsed(reply, RingOnGpu, "a GPU").ring_on_gpu)
                else:
                    self._map(messages.parsed(reply, Welcome, "a welcome"))
            except BaseException:
                self._dialer.hang_up()
                raise
        return bool(self._pipe)

    def take(self, until: float, past_end: bool) -> Answer:
        # The daemon keeps the time, so a request that runs out leaves no batch behind to grow stale.
        # If the last wait was cut short, its answer is still to come.
        request = None if self._asked else Ask(deadline.left(until), past_end)
        self._asked = True
        self._exchange(request, until + PATIENCE, lambda _: self._answer)
        answer, self._answer, self._asked = self._answer, None, self._asked and not self._answer
        return answer or TimedOut()

    def releaser(self, lease: int) -> Callable[[], object]:
        assert self._pipe
        return self._pipe.releaser(lease)

    def resync(self, delivered: int) -> None:
        channel, self._asked, self._answer = self._dialer.channel, False, None
        if self._pipe and channel:
            channel.skip_to(message := Resync(delivered, os.urandom(16)))
            with contextlib.suppress(Disconnected):
                channel.send(message)
        else:
            self._pipe = None
            self._dialer.hang_up()

    def clock(self, source: str) -> Clock | None:
        if not self._pipe or self._asked:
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
        if self._pipe and not self._asked:
            with contextlib.suppress(Disconnected):  # Which rings the bell too.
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
            while message := channel.receive(until):
                if isinstance(message, Grant | End | TimedOut):
                    self._answer = message
                elif isinstance(message, Complaint):
                    self.complaints.append(message.text)
                if awaited(message):
                    return message
        except Disconnected:
            if not self._dialer.interrupted:
                self._pipe, self._asked = None, False
                self._dialer.redial(self._hello())
        return None

    def _hello(self) -> Consume:
        program = os.fsencode(os.path.basename(sys.argv[0] if sys.argv else "")).decode(errors="replace")
        options = dataclasses.asdict(self._options)
        hello = Consume(self._stream, options, program, self._older, self._on_host)
        hello.identity, hello.sees_gpu = self._identity, self._sees_gpu
        return hello

    def _look_for_gpu(self, uuid: bytes) -> None:
        if visible_gpu(uuid):
            self._sees_gpu = uuid
            return
        self._on_host, self.device = True, resolve_device("auto")
        self.complaints.append(
            f"stream {quoted(self._stream)} is on a GPU that this process can't see, so its batches are copies that "
            "come through host memory. For views, add that GPU to CUDA_VISIBLE_DEVICES."
        )

    def _map(self, welcome: Welcome) -> None:
        channel, spec = self._dialer.channel, Spec.parse(welcome.spec)
        assert channel and welcome.memory
        if self.views and spec.fields != (before := shown_spec(self.views.spec)).fields:
            raise ConfigError(f"{self} came back with {spec}, where it had {before}. Make a new consumer.")
        if (stored := stored_spec(converting(spec, welcome.convert))).fields != spec.fields:
            spec = stored
        pipe = _LeasePipe([channel.fds.pop(), channel.fds.pop()])
        views = Views.imported(spec, welcome.memory, channel.fds)
        channel.drop_fds()
        channel.expect(messages.ToConsumer)
        self.views, self.hold, self.life, self._pipe = views, welcome.hold, self.life + 1, pipe
