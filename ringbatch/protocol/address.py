"""Where a daemon's Unix socket is, and how ZeroMQ endpoints may be written."""

import contextlib
import errno
import ipaddress
import os
import re
import socket
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ringbatch.errors import ConfigError, ResourceError, checks, quoted


def daemon_name(name: object) -> str:
    if isinstance(name, str) and ":" in name and ("//" in name or "@" in name):  # Not quoted: it may have a password.
        raise ConfigError('a daemon name is a word such as "robot", not a URL or an endpoint.')
    return checks.name("daemon", name, "_-.")


def socket_folder() -> Path:
    if chosen := os.environ.get("RINGBATCH_DIR"):
        return Path(chosen).expanduser()
    if runtime := os.environ.get("XDG_RUNTIME_DIR"):
        return Path(runtime, "ringbatch")
    folder = Path(tempfile.gettempdir(), f"ringbatch-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():  # Anyone could have made it first.
        raise ResourceError(f"{folder} belongs to another user. Set RINGBATCH_DIR to a folder of your own.")
    return folder


def socket_path(name: str) -> Path:
    return socket_folder() / f"{daemon_name(name)}.sock"


@contextlib.contextmanager
def shortened(path: Path) -> Iterator[str]:
    """The same file by a name that fits the 108 bytes of a socket address, however deep its folder is."""
    folder = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def endpoint(value: object) -> str:
    """A ZeroMQ endpoint. A port alone is on loopback, and so is "localhost", which libzmq won't bind to."""
    text = str(value).strip()
    if match := re.fullmatch(r"ipc://([^\0\ud800-\udfff]+)", text, re.I):
        return f"ipc://{match[1]}"
    match = re.fullmatch(r"(?:tcp://)?(?:([\w.*-]*|\[[\w:.%]+\]):)?([0-9]{1,5}|\*)", text, re.I)
    if not match or (match[2] != "*" and int(match[2]) > 65535):
        shown = "a URL" if re.search(r":.*[@=]", text, re.S) else quoted(value)  # That may have a password.
        raise ConfigError(f"{shown} is not an endpoint. Write 5555, tcp://127.0.0.1:5555 or ipc:///a/path.")
    host = "127.0.0.1" if (match[1] or "localhost").lower() == "localhost" else match[1]
    return f"tcp://{host}:{match[2]}"


def is_file(endpoint: str) -> bool:
    """A name after "@" is in the abstract namespace, where no permissions guard it."""
    return endpoint.startswith("ipc://") and not endpoint.startswith("ipc://@")


def check_vacant(endpoint: str) -> None:
    """libzmq deletes whatever has the path that it binds. Only a socket that nobody listens on may go."""
    path = Path(endpoint.removeprefix("ipc://"))
    if not is_file(endpoint) or not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(path.lstat().st_mode):
        raise ResourceError(f"can't bind {endpoint}: a file that is not a socket has that path. Choose another.")
    with socket.socket(socket.AF_UNIX) as probe, shortened(path) as short:
        probe.setblocking(False)
        if probe.connect_ex(short) not in (errno.ECONNREFUSED, errno.ENOENT):
            raise ResourceError(f"can't bind {endpoint}: Address already in use, by a program that is running.")


def host_and_port(endpoint: str) -> tuple[str, str]:
    host, _, port = endpoint.removeprefix("tcp://").rpartition(":")
    return host.strip("[]"), port


def is_local(endpoint: str) -> bool:
    host = host_and_port(endpoint)[0]
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback and endpoint.startswith("tcp://")
    return is_file(endpoint) or host == "lo"
