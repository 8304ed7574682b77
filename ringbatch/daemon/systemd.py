"""Tells a service manager that the daemon is ready, and that it still answers. See sd_notify(3)."""

import contextlib
import os
import socket
from collections.abc import Callable

from ringbatch.errors import Error
from ringbatch.protocol.dialer import status


def attend(name: str, wait: Callable[[float | None], bool]) -> None:
    """Returns when the daemon stops. Outside a service, it only waits for that."""
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    watched = microseconds.isdecimal() and os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
    interval = int(microseconds) / 4e6 if watched else 0.0
    _notify(b"READY=1")
    try:
        while not wait(interval or None):
            with contextlib.suppress(Error):
                status(name, interval)  # Through the loop, so that a daemon that hangs is not vouched for.
                _notify(b"WATCHDOG=1")
    finally:
        _notify(b"STOPPING=1")


def _notify(state: bytes) -> None:
    if path := os.environ.get("NOTIFY_SOCKET"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.sendto(state, socket.MSG_DONTWAIT, "\0" + path[1:] if path.startswith("@") else path)
