"""Host memory: a sealed `memfd`, mapped twice back to back. Imports no torch."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import weakref
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringbatch.errors import OutOfMemory, ResourceError

# From Linux's headers, the same on x86-64 and ARM. Python doesn't name them.
_PROT_NONE = 0
_MAP_FIXED = 0x10
_F_SEAL_FUTURE_WRITE = 0x10

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_libc.mprotect.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int
_libc.munmap.argtypes = ctypes.c_size_t, ctypes.c_size_t


def round_up(nbytes: int, unit: int) -> int:
    return -(-nbytes // unit) * unit


def meminfo(*keys: str) -> int:
    """The sum of some of the kernel's memory counters, in bytes."""
    counters = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return sum(int(counters[key].split()[0]) for key in keys) * 1024


def available_bytes() -> int:
    """What can be committed without swapping, within this container's limit if it has one."""
    available = meminfo("MemAvailable")
    with contextlib.suppress(OSError, ValueError, KeyError):  # No cgroup, or a limit of "max".
        cgroup = Path("/sys/fs/cgroup") / Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
        used = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
        available = min(available, int((cgroup / "memory.max").read_text()) - int(used["anon"]) - int(used["shmem"]))
    return available


def _map(address: int, size: int, protection: int, flags: int, fd: int) -> int:
    mapped: int = _libc.mmap(address, size, protection, flags, fd, 0)
    if mapped == -1:
        raise OutOfMemory(f"could not map {size:,} bytes: {os.strerror(ctypes.get_errno())}.")
    return mapped


class _Addresses:
    """A reserved range. As the base of every array over it, it is unmapped only after the last of them."""

    def __init__(self, size: int) -> None:
        self.start = _map(0, size, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
        weakref.finalize(self, _libc.munmap, self.start, size).atexit = False
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (self.start, False)}


class HostMirror:
    """Byte `size + i` is byte `i`, so anything up to `size` long is contiguous wherever it starts."""

    def __init__(self, fd: int, size: int, writable: bool, populate: bool = False) -> None:
        addresses = _Addresses(2 * size)
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        _map(addresses.start, size, protection, mmap.MAP_SHARED | _MAP_FIXED | (mmap.MAP_POPULATE * populate), fd)
        _map(addresses.start + size, size, protection, mmap.MAP_SHARED | _MAP_FIXED, fd)
        self.owner = addresses  # Lives until this and every array from it have gone.
        self.address = addresses.start
        self.size = size
        self._bytes = np.asarray(addresses)

    def protect(self, protection: int) -> None:
        if _libc.mprotect(self.address, 2 * self.size, protection):
            raise ResourceError(f"can't change the access to a ring: {os.strerror(ctypes.get_errno())}.")

    def array(self, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        return np.ndarray(shape, dtype, self._bytes, offset)


class HostBlock:
    """New memory of at least `nbytes`, and its maker's writable mirror. Pages cost nothing until they are touched."""

    def __init__(self, nbytes: int, populate: bool, others_write: bool = False) -> None:
        self.size = round_up(nbytes, mmap.PAGESIZE)
        try:
            self.fd = os.memfd_create("ringbatch", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
            weakref.finalize(self, os.close, self.fd).atexit = False
            os.ftruncate(self.fd, self.size)
        except OSError as error:
            raise ResourceError(f"can't make shared memory: {error.strerror}. See `ringbatch doctor`.") from error
        self.mirror = HostMirror(self.fd, self.size, writable=True, populate=populate)
        if not others_write:
            with contextlib.suppress(OSError):  # Linux before 5.1. Consumers map it read-only all the same.
                fcntl.fcntl(self.fd, fcntl.F_ADD_SEALS, _F_SEAL_FUTURE_WRITE)
        fcntl.fcntl(self.fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)

    def read_only(self) -> HostMirror:
        return HostMirror(self.fd, self.size, writable=False)
