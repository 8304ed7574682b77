"""Reaches a daemon over its Unix socket, whenever it is there."""

import contextlib
import time
from typing import Any

from ringbatch.errors import Error, ResourceError, quoted
from ringbatch.protocol import address
from ringbatch.protocol.channel import Channel, Disconnected
from ringbatch.protocol.messages import Greeting, Reload, Status, raise_if_refusal
from ringbatch.runtime import deadline, forks

_REDIAL = 0.05
# How long a daemon that is there gets to answer, even when the caller has no time left.
PATIENCE = 0.25


class Dialer:
    def __init__(self, name: str) -> None:
        self._name = name
        self._path = address.socket_path(name)
        self.interrupted = False
        self.channel: Channel | None = None
        self.inherited = False
        forks.disown_in_children(self)

    def dial(self, hello: Greeting) -> bool:
        """Says hello, unless that is done or no daemon is there. Never waits."""
        if not self.channel and (channel := Channel.connect(self._path)):
            self.channel = channel
            try:
                channel.send(hello)
            except Disconnected:
                channel.unsent.clear()  # It may have said why before it hung up, which `greet` will read.
        return bool(self.channel)

    def greet(self, hello: Greeting, until: float, patience: float = PATIENCE) -> dict[str, Any] | None:
        """The daemon's reply, with any descriptors left in `channel.fds`. After None, a later call carries on."""
        while not self.interrupted:
            if self.dial(hello) and self.channel:
                try:
                    if reply := self.channel.receive(max(until, deadline.after(patience))):
                        raise_if_refusal(reply)
                    return dict(reply) if reply else None
                except Disconnected:
                    self.hang_up()
                except Error:
                    self.hang_up()
                    raise
            if deadline.passed(until):
                break
            time.sleep(deadline.left(until, _REDIAL))
        return None

    def hang_up(self) -> None:
        channel, self.channel = self.channel, None
        if channel:
            channel.close()

    def interrupt(self) -> None:
        self.interrupted = True
        if channel := self.channel:
            channel.interrupt()

    def disown(self) -> None:
        self.inherited = True

    def __str__(self) -> str:
        return f"daemon {quoted(self._name)} at {self._path}"


def status(name: str, timeout: float = 5.0) -> dict[str, Any]:
    """The streams, peers and counters of the daemon `name`, as `ringbatch status --json` prints them."""
    return _request(name, Status(), timeout)


def status_when_up(name: str, timeout: float) -> dict[str, Any]:
    """Waits for a daemon that hasn't started yet."""
    dialer = Dialer(name)
    try:
        return dialer.greet(Status(), deadline.after(timeout)) or status(name)
    finally:
        dialer.hang_up()


def name_of_process(pid: int) -> str:
    """A service manager knows its daemon's process, but not the name that the config gives it."""
    for path in address.socket_folder().glob("*.sock"):
        with contextlib.suppress(Error):
            if status(path.stem)["pid"] == pid:
                return path.stem
    raise ResourceError(f"process {pid} is none of the daemons in {address.socket_folder()}.")


def reload(name: str, timeout: float) -> dict[str, Any]:
    return _request(name, Reload(), timeout)


def _request(name: str, hello: Greeting, timeout: float) -> dict[str, Any]:
    dialer = Dialer(name)
    try:
        if not dialer.dial(hello):
            running = sorted(path.stem for path in address.socket_folder().glob("*.sock") if path.stem != name)
            others = f" There are sockets for {quoted(running)}." if running else ""
            raise ResourceError(f"there is no {dialer}. Start one with `ringbatch serve`.{others}")
        if reply := dialer.greet(hello, deadline.after(timeout)):
            return reply
        raise ResourceError(f"{dialer} didn't answer within {timeout} s.")
    finally:
        dialer.hang_up()
