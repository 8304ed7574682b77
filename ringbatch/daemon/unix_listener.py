"""The daemon's Unix socket: it claims the name, and sorts callers by their first message."""

import contextlib
import fcntl
import os
import socket
import threading
import time
import weakref
from contextlib import ExitStack
from typing import Any, Protocol

from msgspec import Raw

from ringbatch.daemon.consumer_peer import ConsumerPeer
from ringbatch.daemon.loader_peer import LoaderPeer
from ringbatch.daemon.observer_peer import ObserverPeer
from ringbatch.daemon.reply_peer import ReplyPeer
from ringbatch.daemon.served_stream import ServedStream
from ringbatch.errors import ConfigError, Error, ResourceError, quoted
from ringbatch.frames import unpacking
from ringbatch.ingest.access import Access
from ringbatch.ingest.descriptors import OUT_OF_DESCRIPTORS, is_one_of_the_last
from ringbatch.ingest.lane import LanePeer
from ringbatch.ingest.loop import Loop
from ringbatch.ingest.peer import Peer
from ringbatch.ingest.refusals import Refusals
from ringbatch.protocol import address
from ringbatch.protocol.channel import Channel, Disconnected
from ringbatch.protocol.input_messages import READ_INPUT, ReadInput
from ringbatch.protocol.messages import (
    LANE_PROTOCOL,
    LOCAL_PROTOCOL,
    Consume,
    Greeting,
    Load,
    Observe,
    Refusal,
    Reload,
    Replies,
    Status,
    check_version,
    parsed,
)
from ringbatch.runtime import forks

# A consumer's greeting can name a thousand sources.
_MAX_MESSAGE = 4 << 20
_ACCEPT_PAUSE = 0.1
MAX_CONNECTIONS = 8192
_GREETING = 10.0


class Claim:
    """A lock on a daemon's name. The kernel lifts it when the process dies, however that happens."""

    def __init__(self, name: str, access: Access) -> None:
        self.path, self.access = address.socket_path(name), access
        try:
            with contextlib.suppress(FileExistsError):  # A folder that the user made keeps its mode.
                self.path.parent.mkdir(mode=0o700, parents=True)
                access.restrict(self.path.parent)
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


class Host(Protocol):
    loop: Loop
    refusals: Refusals

    def stream(self, name: str) -> ServedStream: ...

    def describe(self) -> dict[str, Any]: ...

    def reload(self) -> dict[str, list[str]]: ...


class UnixListener:
    def __init__(self, claim: Claim, host: Host, cleanup: ExitStack) -> None:
        self.host, self.loop, self.refusals = host, host.loop, host.refusals
        self.access = claim.access
        self._channels: set[Channel] = set()
        self.recorders = weakref.WeakSet[Channel]()
        self._sweep_at = 0
        self.callers: dict[Peer, float] = {}  # Peers that have no role yet, and how long they may stay.
        self._socket = cleanup.enter_context(socket.socket(socket.AF_UNIX))
        claim.path.unlink(missing_ok=True)  # With the claim in hand, it can only be a dead daemon's.
        with address.shortened(claim.path) as short:
            self._socket.bind(short)
        cleanup.callback(claim.path.unlink, missing_ok=True)
        cleanup.callback(self._hang_up)
        claim.access.restrict(claim.path)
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
        if len(self._channels) >= self._sweep_at:
            self._channels = {other for other in self._channels if other.socket.fileno() >= 0}
            self._sweep_at = min(2 * len(self._channels) + 8, MAX_CONNECTIONS)
        try:
            if len(self._channels) >= MAX_CONNECTIONS:
                raise ResourceError(f"the daemon has {MAX_CONNECTIONS} local connections already, which is the limit.")
            pid, uid = self.access.admit(channel.socket)
        except ResourceError as error:
            self.refusals.add(error)
            with contextlib.suppress(Disconnected):
                channel.send(Refusal.of(error))
            return channel.close()
        self._channels.add(channel)
        self.callers[_Caller(channel, self, pid, uid)] = due = time.monotonic() + _GREETING
        self.loop.no_later_than(due, self._drop_the_silent)

    def _drop_the_silent(self) -> None:
        for caller, due in list(self.callers.items()):
            if due > time.monotonic():
                return self.loop.no_later_than(due, self._drop_the_silent)
            caller.drop()

    def _hang_up(self) -> None:
        for channel in self._channels:
            if channel in self.recorders:
                with contextlib.suppress(OSError):
                    channel.socket.shutdown(socket.SHUT_RDWR)  # Closing it wouldn't wake its thread.
            channel.close()


class _Caller(Peer):
    def __init__(self, channel: Channel, listener: UnixListener, pid: int, uid: int) -> None:
        super().__init__(channel, listener.loop, listener.refusals, Raw)
        self._listener, self._host, self._pid, self._uid = listener, listener.host, pid, uid

    def drop(self) -> None:
        self._listener.callers.pop(self, None)
        super().drop()

    def handle(self, messages: list[Any]) -> None:
        try:
            try:
                self._admit(_greeting(messages[0]))
            except OSError as error:
                raise ResourceError(f"the daemon can't take another peer: {error.strerror}.") from error
        except Error as error:
            self.send(Refusal.of(error))
            raise

    def _admit(self, hello: Greeting | ReadInput) -> None:
        if isinstance(hello, Status):
            return self.send({"pid": os.getpid(), **self._host.describe()})
        del self._listener.callers[self]
        if isinstance(hello, Reload):
            return threading.Thread(target=self._reload, name="ringbatch reload", daemon=True).start()
        if is_one_of_the_last(self.channel.socket.fileno()):
            raise ResourceError(OUT_OF_DESCRIPTORS)
        if isinstance(hello, Observe):
            ObserverPeer(self.channel, self.loop, self._host.refusals, hello, self._host.stream)
            return
        if isinstance(hello, Replies):
            ReplyPeer(self.channel, self.loop, self._host.refusals, self._host.stream)
            return
        served = self._host.stream(hello.stream)
        if isinstance(hello, Consume):
            ConsumerPeer(self.channel, served, hello, self._pid, self._host.stream)
        elif isinstance(hello, Load):
            LoaderPeer(self.channel, served, hello)
        elif isinstance(hello, ReadInput):
            served.input.send_to(self.channel.socket, hello)
            self.loop.unwatch(self.channel.socket.fileno())
            self._listener.recorders.add(self.channel)
        else:
            LanePeer(self.channel, served.queue, hello, self._pid, trusted=self._uid == os.geteuid())

    def _reload(self) -> None:
        reply: object
        try:
            reply = self._host.reload()
        except Exception as error:
            reply = Refusal.of(error)
        self.loop.post(lambda: self.send(reply))


def _greeting(packed: Raw) -> Greeting | ReadInput:
    try:
        hello = unpacking.unpack(bytes(packed))
    except ValueError:
        hello = bytes(packed)
    if not isinstance(hello, dict):
        raise ConfigError(f"a peer began with {quoted(hello)}, which is not a ringbatch greeting.")
    if hello.get("op") == "produce" and "lane" in hello:
        check_version(hello["lane"], LANE_PROTOCOL, "lane protocol")
    else:
        check_version(hello.get("protocol"), LOCAL_PROTOCOL)
    kind = ReadInput if hello.get("op") == READ_INPUT else Greeting
    greeting: Greeting | ReadInput = parsed(hello, kind, "a ringbatch greeting")
    return greeting
