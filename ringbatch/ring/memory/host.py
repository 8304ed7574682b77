"""Host memory: a sealed `memfd`, mapped twice back to back. Imports no torch."""

import contextlib
import ctypes
import fcntl
import functools
import mmap
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ringbatch.errors import OutOfMemory, ResourceError
from ringbatch.runtime.on_drop import OnDrop

# From Linux's headers, the same on x86-64 and ARM. Python doesn't name them.
_PROT_NONE = 0
_MAP_FIXED = 0x10
_F_SEAL_FUTURE_WRITE = 0x10
_MOVE_PAGES = 1 | 2 | 4  # MREMAP_MAYMOVE, MREMAP_FIXED and MREMAP_DONTUNMAP.
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
# While the kernel fills or empties page tables, no other thread can map memory. So it is given this much at a time.
_PAGING_STEP = 4 << 20

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_libc.mprotect.argtypes = _libc.madvise.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int
_libc.mremap.restype = ctypes.c_ssize_t
_libc.mremap.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int, ctypes.c_size_t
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


def _map(address: int, size: int, protection: int, flags: int, fd: int, offset: int = 0) -> int:
    mapped: int = _libc.mmap(address, size, protection, flags, fd, offset)
    if mapped == -1:
        raise OutOfMemory(f"could not map {size:,} bytes: {os.strerror(ctypes.get_errno())}.")
    return mapped


class Mapping:
    """A reserved range. As the base of every array over it, it is unmapped only after the last of them."""

    def __init__(self, size: int) -> None:
        self.start, self.size = _map(0, size, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1), size
        self._on_drop = OnDrop(functools.partial(_libc.munmap, self.start, size))
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (self.start, False)}

    def unmap_through(self, tidy: Callable[[Callable[[], object]], object]) -> None:
        """After the last array, `tidy` is given the call that unmaps it."""
        self._on_drop.__del__ = functools.partial(tidy, self._on_drop.__del__)

    def abandon(self) -> None:
        """For a range with a hole in it, which another thread may have taken by now. It is never unmapped."""
        self._on_drop.__del__ = int  # Calling `int` does nothing.


def mapping_of(array: Any) -> Mapping | None:
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, Mapping) else None


class HostMirror:
    """Byte `size + i` is byte `i`, so anything up to `size` long is contiguous wherever it starts."""

    def __init__(self, fd: int, size: int, writable: bool, populate: bool = False) -> None:
        addresses = Mapping(2 * size)
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        flags, step = mmap.MAP_SHARED | _MAP_FIXED | (mmap.MAP_POPULATE * populate), _PAGING_STEP if populate else size
        for start in range(0, size, step):
            _map(addresses.start + start, min(step, size - start), protection, flags, fd, start)
        _map(addresses.start + size, size, protection, mmap.MAP_SHARED | _MAP_FIXED, fd)
        self.owner = addresses  # Lives until this and every array from it have gone.
        self.address = addresses.start
        self.size = size
        self._bytes = np.asarray(addresses)

    def empty_page_tables(self) -> None:
        """The bytes stay. Unmapping them is quick after this."""
        for start in range(0, self.size, _PAGING_STEP):
            _libc.madvise(self.address + start, min(_PAGING_STEP, self.size - start), mmap.MADV_DONTNEED)

    def protect(self, protection: int) -> None:
        if _libc.mprotect(self.address, 2 * self.size, protection):
            raise ResourceError(f"can't change the access to a ring: {os.strerror(ctypes.get_errno())}.")

    def array(self, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        return np.ndarray(shape, dtype, self._bytes, offset)


class HostBlock:
    """New memory of at least `nbytes`, and its maker's writable mirror. Pages cost nothing until they are touched.

    `writers` says who else can write through `fd`, if it is passed on: nobody but the "maker", "anyone", or processes
    of its "owner", who are given `writable_fd`.
    """

    def __init__(self, nbytes: int, populate: bool, writers: Literal["maker", "owner", "anyone"] = "maker") -> None:
        self.size = round_up(nbytes, mmap.PAGESIZE)
        try:
            self.fd = self.writable_fd = self._kept(os.memfd_create("ringbatch", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING))
            os.ftruncate(self.fd, self.size)
            if writers == "owner":
                os.fchmod(self.fd, 0o600)  # Else another user could open it again through /proc, for writing.
                self.fd = self._kept(os.open(f"/proc/self/fd/{self.fd}", os.O_RDONLY))
        except OSError as error:
            raise ResourceError(f"can't make shared memory: {error.strerror}. See `ringbatch doctor`.") from error
        self.mirror = HostMirror(self.writable_fd, self.size, writable=True, populate=populate)
        if writers == "maker":
            with contextlib.suppress(OSError):  # Linux before 5.1. Consumers map it read-only all the same.
                fcntl.fcntl(self.fd, fcntl.F_ADD_SEALS, _F_SEAL_FUTURE_WRITE)
        fcntl.fcntl(self.writable_fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)

    def read_only(self) -> HostMirror:
        return HostMirror(self.fd, self.size, writable=False)

    def _kept(self, fd: int) -> int:
        weakref.finalize(self, os.close, fd).atexit = False
        return fd


class Descriptors(list[int]):
    """Takes descriptors over from a list, and closes them when it is dropped."""

    def __init__(self, fds: list[int]) -> None:
        super().__init__(fds)
        fds.clear()
        weakref.finalize(self, _close_all, tuple(self)).atexit = False


def _close_all(fds: tuple[int, ...]) -> None:
    for fd in fds:
        os.close(fd)


class LentPages:
    """Some of a mirror's bytes at addresses of their own. After `take_back`, a write there no longer reaches it."""

    # Moving the page tables is ten times as fast as filling new ones, but needs Linux 5.13.
    _can_move = True

    def __init__(self, mirror: HostMirror, fd: int, offset: int, nbytes: int) -> None:
        self._mirror, self._fd = mirror, fd
        start, stop = offset - offset % mmap.PAGESIZE, round_up(offset + nbytes, mmap.PAGESIZE)
        while not self._place(start, stop):
            self._addresses.abandon()  # A kernel unmaps the target of a move before it refuses that.
            LentPages._can_move = False
        self.bytes = np.asarray(self._addresses)[offset - start :]

    def _place(self, start: int, stop: int) -> bool:
        mirror, self._addresses = self._mirror, Mapping(stop - start)
        halves = (start, min(stop, mirror.size)), (mirror.size, stop)
        # Where each half lies here, where it lies in the mirror, and its length.
        self._parts = [(self._addresses.start + low - start, low, high - low) for low, high in halves if low < high]
        self._moved: dict[int, bool] = {}
        for address, low, size in self._parts:
            if not self._can_move:
                flags = mmap.MAP_SHARED | _MAP_FIXED | mmap.MAP_POPULATE
                _map(address, size, _READ_WRITE, flags, self._fd, low % mirror.size)
            elif _libc.mremap(mirror.address + low, size, size, _MOVE_PAGES, address) == -1:
                return False
            else:
                self._moved[address] = True
        return True

    def take_back(self) -> None:
        while self._parts:
            address, low, size = self._parts[-1]
            if self._moved.pop(address, False):  # Only once: the private mapping must never take the mirror's place.
                _libc.mremap(address, size, size, _MOVE_PAGES, self._mirror.address + low)
            _map(address, size, _READ_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED, self._fd, low % self._mirror.size)
            self._parts.pop()
