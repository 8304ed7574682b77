"""The daemon's Unix socket: it claims the name, and sorts callers by their first message."""

import fcntl
import os
import socket
import struct
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ringbatch import forks
from ringbatch.daemon.consumer_peer import ConsumerPeer
from ringbatch.daemon.hosted import Hosted, find
from ringbatch.daemon.lane_peer import LanePeer
from ringbatch.daemon.loop import Loop
from ringbatch.daemon.peer import Peer
from ringbatch.daemon.refusals import Refusals
from ringbatch.errors import ConfigError, Error, ResourceError, quoted
from ringbatch.wire import address
from ringbatch.wire.channel import Channel, check_protocol, refusal

# A lane's longest note has a stamp, and a length for each field, for all of its frames.
_MAX_MESSAGE = 4 << 20
_ACCEPT_PAUSE = 0.1


class Claim:
    """A lock on a daemon's name. The kernel lifts it when the process dies, however that happens."""

    def __init__(self, name: str) -> None:
        self.path = address.socket_path(name)
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._file = self.path.with_suffix(".lock").open("a")
        except OSError as error:
            raise ResourceError(f"can't use {self.path.parent}: {error.strerror}. Set RINGBATCH_DIR.") from error
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise ResourceError(f"a daemon named {quoted(name)} is already running in {self.path.parent}.") from None
        forks.disown_in_children(self)

    def close(self) -> None:
        self._file.close()

    disown = close


class Door:
    def __init__(
        self,
        claim: Claim,
        loop: Loop,
        streams: dict[str, Hosted],
        refusals: Refusals,
        describe: Callable[[], dict[str, Any]],
        cleanup: ExitStack,
    ) -> None:
        self.loop, self.streams, self.refusals, self.describe = loop, streams, refusals, describe
        self._channels: set[Channel] = set()
        self._socket = cleanup.enter_context(socket.socket(socket.AF_UNIX))
        claim.path.unlink(missing_ok=True)  # With the claim in hand, it can only be a dead daemon's.
        with address.shortened(claim.path) as short:
            self._socket.bind(short)
        cleanup.callback(claim.path.unlink, missing_ok=True)
        cleanup.callback(self._hang_up)
        claim.path.chmod(0o600)
        self._socket.listen(socket.SOMAXCONN)
        self._socket.setblocking(False)
        self._open()
        forks.disown_in_children(self)

    def disown(self) -> None:
        self._socket.close()

    def _open(self) -> None:
        self.loop.watch(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            channel = Channel(self._socket.accept()[0], _MAX_MESSAGE)
        except BlockingIOError:
            return
        except OSError as error:  # Out of descriptors. Callers wait in the backlog.
            self.refusals.add(ResourceError(f"can't accept a peer: {error.strerror}. See ulimit -n."))
            self.loop.unwatch(self._socket.fileno())
            return self.loop.no_later_than(time.monotonic() + _ACCEPT_PAUSE, self._open)
        self._channels = {channel, *(other for other in self._channels if other.socket.fileno() >= 0)}
        _Caller(channel, self)

    def _hang_up(self) -> None:
        for channel in self._channels:
            channel.close()


class _Caller(Peer):
    def __init__(self, channel: Channel, door: Door) -> None:
        super().__init__(channel, door.loop, door.refusals)
        self._door = door

    def handle(self, messages: list[Any]) -> None:
        try:
            try:
                self._admit(messages[0])
            except OSError as error:
                raise ResourceError(f"the daemon can't take another peer: {error.strerror}.") from error
        except Error as error:
            self.send(refusal(error))
            raise

    def _admit(self, hello: Any) -> None:
        if not isinstance(hello, dict) or hello.get("op") not in ("status", "produce", "consume"):
            raise ConfigError(f"a peer began with {quoted(hello)}, which is not a ringbatch greeting.")
        check_protocol(hello)
        if hello["op"] == "status":
            return self.send({"pid": os.getpid(), **self._door.describe()})
        (pid,) = struct.unpack_from("i", self.channel.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        kind = LanePeer if hello["op"] == "produce" else ConsumerPeer
        kind(self.channel, self.loop, find(self._door.streams, hello.get("stream")), hello, pid)
