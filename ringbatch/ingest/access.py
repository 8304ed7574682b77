"""Who may reach a daemon: keys for the network, and a user and group on this host."""

import array
import contextlib
import ctypes
import grp
import os
import socket
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ringbatch.errors import ConfigError, ResourceError, checks, quoted
from ringbatch.protocol import address, keys

KEYS = "key", "allow", "insecure", "unix_group"
_SO_PEERGROUPS = 59
_MAX_GROUPS = 65536


@dataclass(frozen=True)
class Access:
    key: keys.KeyPair | None
    allowed: frozenset[bytes]
    insecure: bool
    gid: int | None

    @classmethod
    def checked(cls, table: Mapping[str, Any], folder: Path) -> "Access":
        """Paths are relative to `folder`."""
        places = checks.listed(table.get("allow", []))
        if ("key" in table) != bool(places):
            raise ConfigError("key and allow go together: the daemon's secret key, and its senders' public keys.")
        return cls(
            keys.secret(checks.path("key", table["key"], folder)) if places else None,
            frozenset(key for place in places for key in keys.all_public(checks.path("allow", place, folder))),
            checks.flag("insecure", table.get("insecure", False)),
            _gid(table["unix_group"]) if "unix_group" in table else None,
        )

    def check_bind(self, endpoint: str) -> None:
        if not (self.key or self.insecure or address.is_local(endpoint)):
            raise ConfigError(
                f"{endpoint} is beyond loopback, where anyone could send frames. "
                "Set key and allow (see `ringbatch keygen`), or accept that with --insecure."
            )

    def restrict(self, path: Path) -> None:
        """Opens a socket or its folder to the daemon's user and group alone."""
        ours, theirs = (0o700, 0o050) if path.is_dir() else (0o600, 0o060)
        try:
            if self.gid is not None:
                os.chown(path, -1, self.gid)
            path.chmod(ours if self.gid is None else ours | theirs)
        except OSError as error:
            raise ResourceError(
                f"can't set who may use {path}: {error.strerror}. Is this user in unix_group?"
            ) from error

    def admit(self, peer: socket.socket) -> tuple[int, int]:
        """The pid and user of a peer that is allowed. The socket's mode says the same, but a mode can be changed."""
        pid, uid, gid = struct.unpack("iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if uid not in (os.geteuid(), 0) and (self.gid is None or self.gid not in (gid, *_further_groups(peer))):
            raise ResourceError(f"user {uid} is neither the daemon's user nor in its unix_group.")
        return pid, uid


def _further_groups(peer: socket.socket) -> list[int]:
    """Through libc, since Python's `getsockopt` has room for only 256 groups."""
    groups, size = ctypes.create_string_buffer(4 * _MAX_GROUPS), ctypes.c_uint(4 * _MAX_GROUPS)
    failed = ctypes.CDLL(None).getsockopt(peer.fileno(), socket.SOL_SOCKET, _SO_PEERGROUPS, groups, ctypes.byref(size))
    return [] if failed else list(array.array("I", groups.raw[: size.value]))


def _gid(group: object) -> int:
    if isinstance(group, str) and not (group.strip().isdecimal() and len(group) < 12):
        with contextlib.suppress(KeyError, ValueError):
            return grp.getgrnam(group.strip()).gr_gid
        raise ConfigError(f"unix_group names {quoted(group)}, but this machine has no such group.")
    return checks.whole("unix_group", int(group) if isinstance(group, str) else group, 0, (1 << 32) - 2)
