"""Messages of msgpack, and file descriptors, over a Unix socket. Nothing here blocks unless it is given a deadline."""

import contextlib
import math
import os
import select
import socket
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgpack

from ringbatch import deadline, errors, forks
from ringbatch.protocol import address
from ringbatch.protocol.credit import MAX_QUEUED_FRAMES

# Both ends of a Unix socket or a `--listen` socket must speak the same version.
PROTOCOL = 1
_READ_BYTES = 1 << 16
_MAX_FDS = 253


class Disconnected(Exception):
    """The other end has closed, died or sent nonsense."""


class Channel:
    def __init__(self, sock: socket.socket, max_message: int = 0, takes_fds: bool = False) -> None:
        sock.setblocking(False)
        self.socket = sock
        self.takes_fds = takes_fds
        self.fds: list[int] = []
        self.unsent = bytearray()
        # msgpack allocates what a list claims to hold, and bounds only the bytes that it has yet to parse.
        limits = {"max_array_len": MAX_QUEUED_FRAMES, "max_map_len": 64} if max_message else {}
        self._unpacker = msgpack.Unpacker(read_size=_READ_BYTES, max_buffer_size=max_message, **limits)
        self._max_message, self._unfinished = max_message or math.inf, 0
        self._inbox: deque[Any] = deque()
        self._poll = select.poll()
        forks.disown_in_children(self)

    @classmethod
    def connect(cls, path: Path) -> "Channel | None":
        """None if no daemon is listening there now."""
        channel = cls(socket.socket(socket.AF_UNIX), takes_fds=True)
        try:
            with address.shortened(path) as short:
                channel.socket.connect(short)
        except OSError as error:
            channel.close()
            if isinstance(error, FileNotFoundError | ConnectionRefusedError | BlockingIOError):
                return None
            advice = " Run as its user, or give it a unix_group of yours." * isinstance(error, PermissionError)
            raise errors.ResourceError(f"can't reach the daemon at {path}: {error.strerror}.{advice}") from error
        return channel

    def send(self, message: Any, fds: Sequence[int] = ()) -> None:
        """What doesn't fit stays in `unsent`, for `flush`. Only a first message can carry `fds`."""
        self.unsent += msgpack.packb(message)
        self.flush(fds)

    def flush(self, fds: Sequence[int] = ()) -> bool:
        try:
            if fds:
                del self.unsent[: socket.send_fds(self.socket, [self.unsent], fds, socket.MSG_NOSIGNAL)]
            elif self.unsent:
                del self.unsent[: self.socket.send(self.unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError as error:
            raise Disconnected(error.strerror) from error
        return not self.unsent

    def read(self) -> list[Any]:
        """The messages that one read completes."""
        try:
            if self.takes_fds:
                data, fds, *_ = socket.recv_fds(self.socket, _READ_BYTES, _MAX_FDS)
                self.fds += fds
                for fd in fds:
                    os.set_inheritable(fd, False)
            else:
                data = self.socket.recv(_READ_BYTES)
            if not data:
                raise Disconnected("closed")
            self._unpacker.feed(data)
            messages = list(self._unpacker)
            self._unfinished = 0 if messages else self._unfinished + len(data)
            if self._unfinished > self._max_message:
                raise Disconnected("a message over the limit")
            return messages
        except BlockingIOError:
            return []
        except (OSError, ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
            raise Disconnected(repr(error)) from error

    def last_words(self) -> list[Any]:
        """What a peer that has gone had sent before."""
        messages = []
        with contextlib.suppress(Disconnected):
            while self.wait(0.0):
                messages += self.read()
        return messages

    def receive(self, until: float) -> Any:
        """The next message, or None once `until` has passed."""
        while not self._inbox:
            if self.wait(until, select.POLLIN if self.flush() else select.POLLIN | select.POLLOUT):
                self._inbox.extend(self.read())
            elif deadline.passed(until):
                return None
        return self._inbox.popleft()

    def wait(self, until: float, events: int = select.POLLIN) -> bool:
        self._poll.register(self.socket, events)
        return bool(self._poll.poll(deadline.left(until) * 1000))

    def interrupt(self) -> None:
        """From another thread: ends a wait as if the peer had gone."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RD)

    def drop_fds(self) -> None:
        self.takes_fds = False
        while self.fds:
            os.close(self.fds.pop())

    def close(self) -> None:
        self.drop_fds()
        self.socket.close()

    disown = __del__ = close


def refusal(error: errors.Error) -> dict[str, str]:
    return {"error": type(error).__name__, "message": str(error)}


def raise_if_refusal(reply: dict[str, Any]) -> None:
    if "error" in reply:
        kinds = {"ConfigError": errors.ConfigError, "FrameError": errors.FrameError}
        raise kinds.get(reply["error"], errors.ResourceError)(reply["message"])


def check_protocol(hello: dict[str, Any]) -> None:
    if hello.get("protocol") != PROTOCOL:
        raise errors.ConfigError(
            f"this daemon speaks protocol {PROTOCOL}, not {errors.quoted(hello.get('protocol'))}. "
            "Use the same ringbatch on both sides."
        )
