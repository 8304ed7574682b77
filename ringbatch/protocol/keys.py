"""CURVE keys, in the files that ZeroMQ's own tools read: NAME.key is public, and NAME.key_secret has both halves."""

import os
import re
from pathlib import Path
from typing import NamedTuple

import zmq
from zmq.auth import certs

from ringbatch.errors import ConfigError, ResourceError, checks

_MAX_FILE_BYTES = 1 << 16
_Z85_KEY = re.compile(rb"[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}")


class KeyPair(NamedTuple):
    public: bytes
    secret: bytes


def generate(base: Path) -> list[Path]:
    """Writes the public and the secret file, and never over one that exists."""
    files = [base.with_name(f"{base.name}.{suffix}") for suffix in ("key", "key_secret")]
    try:
        if existing := next((file for file in files if os.path.lexists(file)), None):
            raise ConfigError(f"{existing} exists already. Choose another name, or remove it.")
        base.parent.mkdir(parents=True, exist_ok=True)
        files[1].touch(0o600, exist_ok=False)  # Private before the secret is in it.
        certs.create_certificates(base.parent, base.name)
    except OSError as error:
        raise ResourceError(f"can't write {error.filename}: {error.strerror}.") from error
    return files


def public(path: Path) -> bytes:
    return _read(path)[0]


def all_public(path: Path) -> list[bytes]:
    """The keys in one file, or in a folder's .key files."""
    files = [path]
    if os.path.isdir(path):  # Not the hidden files that macOS and editors leave beside them.
        files = sorted(file for file in path.glob("[!.]*") if file.suffix.lower() == ".key")
    if not files:
        raise ConfigError(f"the folder {path} has no .key file.")
    return list(map(public, files))


def secret(path: Path) -> KeyPair:
    public_half, secret_half = _read(path)
    if not secret_half:
        raise ConfigError(f"{path} has only a public key. Give the .key_secret file.")
    return KeyPair(public_half, secret_half)


def client(key: object, server_key: object, folder: Path = Path()) -> tuple[KeyPair, bytes] | None:
    if key is None and server_key is None:
        return None
    if key is None or server_key is None:
        raise ConfigError("key and server_key go together: this side's .key_secret file, and the other's .key file.")
    return secret(checks.path("key", key, folder)), public(checks.path("server_key", server_key, folder))


def present(socket: zmq.Socket[bytes], own: KeyPair, server: bytes) -> None:
    """Makes a socket that will connect prove its own key, and check its peer's."""
    socket.curve_publickey, socket.curve_secretkey = own
    socket.curve_serverkey = server


def _read(path: Path) -> tuple[bytes, bytes | None]:
    try:
        if path.stat().st_size <= _MAX_FILE_BYTES and path.is_file():
            halves = certs.load_certificate(path)
            if all(_Z85_KEY.fullmatch(half) for half in halves if half is not None):
                return halves
    except OSError as error:
        raise ConfigError(f"can't read the key {path}: {error.strerror}.") from error
    except (ValueError, IndexError):
        pass
    raise ConfigError(f"{path} is not a key file. Make one with `ringbatch keygen`.")
