"""Messages and file descriptors over a Unix socket. Nothing here blocks unless it is given a deadline."""

import contextlib
import functools
import math
import os
import select
import socket
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgpack
import msgspec

from ringbatch.errors import ResourceError, needing_descriptors
from ringbatch.protocol import address
from ringbatch.protocol.messages import encode
from ringbatch.runtime import deadline, forks

_READ_BYTES = 1 << 16
_MAX_FDS = 253
_NO_SIGNAL = int(socket.MSG_NOSIGNAL)
decoder_of = functools.cache(msgspec.msgpack.Decoder)


class Disconnected(Exception):
    """The other end has closed or died."""


class Garbled(Disconnected):
    """The other end sent what is not a message of the expected kinds."""


class Channel:
    _unread: bytearray
    _walked: int

    def __init__(self, sock: socket.socket, max_message: float = math.inf, takes_fds: bool = False) -> None:
        sock.setblocking(False)
        self.socket = sock
        self.takes_fds = takes_fds
        self.fds: list[int] = []
        self.unsent = bytearray()
        self._unsent_fds: list[int] = []
        self.inbox: deque[Any] = deque()
        self._max_message = max_message
        self._poll = select.poll()
        self._awaited = b""
        self.expect(Any)
        self._start_afresh(b"")
        forks.disown_in_children(self)

    @classmethod
    def connect(cls, path: Path) -> "Channel | None":
        """None if no daemon is listening there now."""
        try:
            with needing_descriptors(), contextlib.ExitStack() as cleanup, address.shortened(path) as short:
                sock = cleanup.enter_context(socket.socket(socket.AF_UNIX))
                sock.setblocking(False)
                sock.connect(short)
                cleanup.pop_all()
        except (FileNotFoundError, ConnectionRefusedError, BlockingIOError):
            return None
        except OSError as error:
            advice = " Run as its user, or give it a unix_group of yours." * isinstance(error, PermissionError)
            raise ResourceError(f"can't reach the daemon at {path}: {error.strerror}.{advice}") from error
        return cls(sock, takes_fds=True)

    def expect(self, kinds: Any) -> None:
        self._decode = decoder_of(kinds).decode

    def send(self, message: Any, fds: Sequence[int] = ()) -> None:
        """What doesn't fit stays in `unsent`, for `flush`. `fds` come no later than their message."""
        self.unsent += encode(message)
        self._unsent_fds += map(os.dup, fds)
        self.flush()

    def flush(self) -> bool:
        try:
            while self._unsent_fds and self.unsent:
                fds = self._unsent_fds[:_MAX_FDS]
                data = self.unsent[:1] if len(self._unsent_fds) > _MAX_FDS else self.unsent
                del self.unsent[: socket.send_fds(self.socket, [data], fds, _NO_SIGNAL)]
                del self._unsent_fds[: len(fds)]
                _close_all(fds)
            if self.unsent:
                del self.unsent[: self.socket.send(self.unsent, _NO_SIGNAL)]
        except BlockingIOError:
            pass
        except OSError as error:
            raise Disconnected(error.strerror) from error
        return not self.unsent

    def read(self) -> list[Any]:
        """The messages that one read completes."""
        try:
            data: bytes | bytearray = self._read_with_fds() if self.takes_fds else self.socket.recv(_READ_BYTES)
        except BlockingIOError:
            return []
        except OSError as error:
            raise Disconnected(error.strerror) from error
        if not data:
            raise Disconnected("closed")
        unread, messages = self._unread, []
        unread += data
        if self._awaited:
            if (at := unread.find(self._awaited)) < 0:
                return []
            self._awaited = b""
            data = unread = self._start_afresh(unread[at:])
        try:
            # The walker finds where a message ends, and allocates nothing for the lengths that it claims.
            self._walker.feed(data)
            while unread:
                self._walker.skip()
                size, self._walked = self._walker.tell() - self._walked, self._walker.tell()
                messages.append(self._decode(unread[:size]))
                del unread[:size]
        except msgpack.OutOfData:
            if len(unread) > self._max_message:
                raise Garbled(f"a message of over {self._max_message} bytes") from None
        except (ValueError, RecursionError, msgspec.DecodeError, msgpack.UnpackException) as error:
            raise Garbled(str(error)[:200] or repr(error)) from error
        return messages

    def skip_to(self, message: Any) -> None:
        """Forgets all that was being sent or read. Reading carries on with this message, when it comes."""
        self._awaited, self.unsent = encode(message), bytearray()
        self._start_afresh(b"")

    def receive(self, until: float) -> Any:
        """The next message, or None once `until` has passed."""
        while not self.inbox:
            if self.wait(until, select.POLLIN if not self.unsent or self.flush() else select.POLLIN | select.POLLOUT):
                self.inbox.extend(self.read())
            elif deadline.passed(until):
                return None
        return self.inbox.popleft()

    def wait(self, until: float, events: int = select.POLLIN) -> bool:
        self._poll.register(self.socket, events)
        return bool(self._poll.poll(deadline.left(until) * 1000))

    def interrupt(self) -> None:
        """From another thread: ends a wait as if the peer had gone."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RD)

    def drop_fds(self) -> None:
        self.takes_fds = False
        _close_all(self.fds)

    def close(self) -> None:
        self.drop_fds()
        _close_all(self._unsent_fds)
        self.socket.close()

    disown = close

    def __del__(self) -> None:
        if hasattr(self, "_unsent_fds"):  # Ctrl-C may have cut `__init__` short.
            self.close()

    def _start_afresh(self, unread: bytes | bytearray) -> bytearray:
        self._walker, self._walked = msgpack.Unpacker(read_size=_READ_BYTES, max_buffer_size=0), 0
        self._unread = bytearray(unread)
        self.inbox.clear()
        return self._unread

    def _read_with_fds(self) -> bytes:
        data, fds, flags, _ = socket.recv_fds(self.socket, _READ_BYTES, _MAX_FDS)
        self.fds += fds
        for fd in fds:
            os.set_inheritable(fd, False)
        if flags & socket.MSG_CTRUNC:
            raise ResourceError("this process has too many open files to map a ring. Close some, or raise `ulimit -n`.")
        return data


def _close_all(fds: list[int]) -> None:
    while fds:
        os.close(fds.pop())
