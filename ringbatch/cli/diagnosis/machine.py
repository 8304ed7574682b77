"""Checks of limits, permissions and packages."""

import os
import resource
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

import zmq
from rich.filesize import decimal

from ringbatch.cli.diagnosis.finding import Finding
from ringbatch.daemon.config import Config
from ringbatch.errors import Error
from ringbatch.protocol import address
from ringbatch.ring.memory.host import available_bytes
from ringbatch.runtime import compiled
from ringbatch.transform import host_kernel
from ringbatch.transform.conversion import stored_spec

# Enough for some hundreds of peers.
_DESCRIPTORS = 4096
_MAPPINGS = 16384


def check_machine(config_file: Path | None) -> Iterator[Finding]:
    yield _socket_folder()
    yield from _limits()
    if zmq.has("curve"):
        yield Finding("ok", "ZeroMQ", f"libzmq {zmq.zmq_version()}, with CURVE")
    else:
        yield Finding(
            "warn", "ZeroMQ", "it was built without CURVE", "pip install --force-reinstall --only-binary :all: pyzmq"
        )
    yield check_c_modules()
    yield _memory(config_file)


def check_c_modules() -> Finding:
    if compiled.MISSING:
        return Finding("warn", "C modules", f"they were not built, so {compiled.COST}", compiled.REMEDY)
    return Finding("ok", "C modules", f"they were built, and conversion uses {host_kernel.KERNELS[0]}")


def _socket_folder() -> Finding:
    elsewhere = "Set RINGBATCH_DIR to a folder of your own, for the daemon and its peers."
    try:
        folder = address.socket_folder()
        existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        if sockets := [path for path in folder.glob("*.sock") if not os.access(path, os.W_OK)]:
            remedy = "Serve with --unix-group GROUP, and add this user to it: usermod -aG GROUP USER."
            return Finding("fail", "socket folder", f"this user may not open {sockets[0]}", remedy)
        if existing == folder and any(folder.glob("*.sock")) and not os.access(folder, os.W_OK):
            return Finding("ok", "socket folder", f"{folder}, to use its daemons but not to start one")
        tempfile.TemporaryFile(dir=existing).close()
    except (Error, OSError) as error:
        return Finding("fail", "socket folder", str(error), elsewhere)
    if existing == folder and folder.stat().st_mode & stat.S_IWOTH:
        return Finding("warn", "socket folder", f"any user could pose as a daemon in {folder}", f"chmod o-w {folder}")
    return Finding("ok", "socket folder", str(folder))


def _limits() -> Iterator[Finding]:
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    remedy = f"Raise it to {_DESCRIPTORS} or more: LimitNOFILE in a systemd unit, or docker run --ulimit nofile=65536."
    yield Finding("ok" if descriptors >= _DESCRIPTORS else "warn", "open files", f"up to {descriptors}", remedy)
    mappings = int(Path("/proc/sys/vm/max_map_count").read_text())
    yield Finding(
        "ok" if mappings >= _MAPPINGS else "warn", "mappings", f"up to {mappings}", "sysctl vm.max_map_count=65530"
    )
    for limit, subject, flag, why in (
        (resource.RLIMIT_AS, "address space", "v", "a ring reserves about ten times its size"),
        (resource.RLIMIT_FSIZE, "file size", "f", "shared memory counts as a file"),
    ):
        if (size := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
            yield Finding("warn", subject, f"up to {decimal(size)}, and {why}", f"ulimit -{flag} unlimited")


def _memory(config_file: Path | None) -> Finding:
    free = available_bytes()
    if not config_file:
        return Finding("ok", "memory", f"{decimal(free)} free")
    try:
        rings = Config.load(config_file).streams.values()
    except Error as error:
        return Finding("fail", "config", str(error), "See docs/config.md.")
    on_host = [ring for ring in rings if not ring.device.startswith("cuda")]
    needed = sum((ring.capacity + ring.hold) * stored_spec(ring.spec).max_bytes for ring in on_host)
    has_originals = any(stored_spec(ring.spec) != ring.spec for ring in on_host)
    remedy = f"Lower capacity or hold{', or convert.max_bytes where originals are kept' * has_originals}."
    detail = f"the config's rings take up to {decimal(needed)} of the {decimal(free)} free on the host"
    return Finding("ok" if needed <= free else "fail", "memory", detail, remedy)
