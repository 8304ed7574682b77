"""A consumer's link to a daemon.

The socket is the consumer's place in the stream. Leases have a pipe of their own, which stays open for as long as
any of them lives: so closing the consumer ends none of them, and the death of its process ends them all.
"""

import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from ringbatch import checks, deadline, forks
from ringbatch.consumer.bell import Bell
from ringbatch.consumer.link import Link
from ringbatch.errors import ConfigError
from ringbatch.frames.spec import Spec
from ringbatch.protocol.channel import Disconnected
from ringbatch.protocol.dialer import PATIENCE, Dialer
from ringbatch.ring.memory.views import Views
from ringbatch.ring.reader import Answer, Grant
from ringbatch.ring.settings import ReadOptions

_FIRST_GREETING = 5.0
_REDIAL = 0.1


class _LeasePipe:
    def __init__(self, fd: int) -> None:
        self._fd = fd
        forks.disown_in_children(self)

    def release(self, lease: int) -> None:
        with contextlib.suppress(OSError):  # The daemon is gone, or this is a forked child.
            os.write(self._fd, lease.to_bytes(8, "little"))

    def disown(self, close: Callable[[int], None] = os.close) -> None:  # At exit, `os` may go before this does.
        fd, self._fd = self._fd, -1
        if fd >= 0:
            close(fd)

    __del__ = disown


class RemoteLink(Link):
    def __init__(self, name: str, stream: str, on_host: bool) -> None:
        """With `on_host`, the daemon downloads the batches of a CUDA ring, so this process needs no GPU."""
        if isinstance(name, str) and "://" in name:
            raise ConfigError(
                "a consumer shares memory with its daemon, so it takes the daemon's name, not an endpoint."
            )
        self._name, self._dialer = name, Dialer(name)
        self._stream = checks.name("stream", stream)
        self._on_host = on_host
        self._pipe: _LeasePipe | None = None
        self._asked = self._older = False
        self._last_lease = 0

    def open(self, options: ReadOptions) -> None:
        self._options = options
        if self._dialer.dial(self._hello()):
            self.attach(deadline.after(_FIRST_GREETING))
        self._older = True  # Than any daemon that it finds from here on.

    def attach(self, until: float) -> bool:
        if not self._pipe and (welcome := self._dialer.greet(self._hello(), until)):
            try:
                self._map(welcome)
            except BaseException:
                self._dialer.hang_up()
                raise
        return bool(self._pipe)

    def take(self, until: float) -> Answer:
        channel = self._dialer.channel
        assert channel
        try:
            # The daemon keeps the time, so a request that runs out leaves no batch behind to grow stale.
            if not self._asked:  # Else the last wait was cut short, and its answer is still to come.
                channel.send(deadline.left(until))
                self._asked = True
            while (answer := channel.receive(until + PATIENCE)) == "ready":
                pass
        except Disconnected:
            if not self._dialer.interrupted.is_set():
                self._dialer.lost()
                self._pipe, self._asked, self._last_lease = None, False, 0
            return "timeout"
        self._asked = answer is None
        return Grant(*answer) if isinstance(answer, list) else answer or "timeout"

    def releaser(self, lease: int) -> Callable[[], None]:
        assert self._pipe
        self._last_lease = lease
        return functools.partial(self._pipe.release, lease)

    def interrupt(self) -> None:
        self._dialer.interrupt()

    def watch(self, bell: Bell) -> None:
        bell.hush()
        if not (channel := self._dialer.channel):
            return bell.ring_at(deadline.after(_REDIAL))  # Only a `get` can find a new daemon.
        bell.ring_with(channel.socket)
        if self._pipe and not self._asked:
            with contextlib.suppress(Disconnected):  # Which rings the bell too.
                channel.send("watch")

    def sibling(self) -> Link:
        return RemoteLink(self._name, self._stream, self._on_host)

    def close(self, finished: bool) -> None:
        channel = self._dialer.channel
        if self._pipe and channel:
            with contextlib.suppress(Disconnected):
                channel.send({"op": "leave", "last_lease": self._last_lease, "finished": finished})
        self._dialer.hang_up()
        self._pipe = None

    @property
    def inherited(self) -> bool:
        return self._dialer.inherited

    def __str__(self) -> str:
        return str(self._dialer)

    def _hello(self) -> dict[str, Any]:
        options = dataclasses.asdict(self._options)
        program = os.fsencode(os.path.basename(sys.argv[0] if sys.argv else "")).decode(errors="replace")
        wishes = {"options": options, "older": self._older, "on_host": self._on_host}
        return {"op": "consume", "stream": self._stream, "program": program, **wishes}

    def _map(self, welcome: dict[str, Any]) -> None:
        channel, spec = self._dialer.channel, Spec.parse(welcome["spec"])
        assert channel
        if self.views and spec != self.views.spec:
            raise ConfigError(f"{self} came back with {spec}, where it had {self.views.spec}. Make a new consumer.")
        pipe = _LeasePipe(channel.fds.pop())
        views = Views.imported(spec, welcome["memory"], channel.fds)
        channel.drop_fds()
        self.restarted = bool(self.views)
        self.views, self.hold, self._pipe = views, welcome["hold"], pipe
