"""The views that a forked child inherits. It has no lease on them, so the writer would change them under it.

The parent copies their pages just before the fork, while its leases hold. The child cuts itself off from the ring, and
moves the copies to the same addresses, so every slice, array and DLPack export stays right. Views that got no copy
are an error to use.
"""

import ctypes
import mmap
import os
import threading
import weakref
from collections.abc import Iterable

import torch
from msgspec import Struct

from ringbatch.consumer.batch import faults
from ringbatch.errors import ClosedError
from ringbatch.ring.memory.host import HostMirror, round_up

# Every fork pays for the copy in time and memory, even if the child never looks. This much takes some 50 ms.
COPY_LIMIT = 64 << 20
_CAUSE = (
    "a batch that is a view of its parent's ring. A forked child can use views only if they are in host memory, and "
    f"its parent held at most {COPY_LIMIT >> 20} MiB of them. "
    "clone() the batch before the fork, or make the consumer with copy=True."
)

# From Linux's headers, the same on x86-64 and ARM. Python doesn't name them.
_PROT_NONE = 0
_MAP_FIXED = 0x10
_MREMAP_TO_ADDRESS = 3
_PRIVATE = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS

_libc = ctypes.CDLL(None)
_libc.mmap.restype = _libc.mremap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_libc.mremap.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int, ctypes.c_size_t
_libc.munmap.argtypes = ctypes.c_size_t, ctypes.c_size_t


class Leased(Struct):
    """Where a view lies. Its storage can't be asked, since another thread may be freeing it without the GIL."""

    lease: object
    address: int
    nbytes: int
    on_host: bool


_Storages = dict[weakref.ref[torch.UntypedStorage], Leased]


class _Fork(threading.local):
    """What a thread prepares for its fork."""

    def __init__(self) -> None:
        self.views: list[Leased] = []  # Holding them holds their leases.
        self.copies: dict[range, int] = {}


_fork = _Fork()
_forking = threading.RLock()
_forks: list[None] = []  # An entry for each fork that has begun.
_mirrors: weakref.WeakKeyDictionary[object, range] = weakref.WeakKeyDictionary()
# Empty, except in a child that inherited views without copies.
unusable: set[weakref.ref[torch.UntypedStorage]] = set()


def cut_off_in_children(mirror: HostMirror) -> None:
    _mirrors[mirror.owner] = range(mirror.address, mirror.address + 2 * mirror.size)


def copy_for_children(leased: _Storages) -> None:
    """`leased` has the storage of every view in this process, now and later."""
    os.register_at_fork(
        before=lambda: _copy(leased), after_in_parent=_drop_copies, after_in_child=lambda: _use_copies(leased)
    )
    # Around those: hooks run newest first before a fork, and oldest first after it.
    os.register_at_fork(before=_forking.acquire, after_in_parent=_forking.release, after_in_child=_forking.release)
    os.register_at_fork(before=lambda: _forks.append(None), after_in_parent=_forks.pop, after_in_child=_forks.clear)


def wait_for_fork() -> None:
    """A view that was leased after another thread made its copies must not be handed out until that has forked."""
    if _forks:
        with _forking:
            pass


def check_usable(storages: Iterable[torch.UntypedStorage | None]) -> None:
    if any(storage is not None and weakref.ref(storage) in unusable for storage in storages):
        raise ClosedError(f"this is {_CAUSE}")


def _mapped() -> list[tuple[object, range]]:
    """With their owners, so that none is unmapped while the list is in use. Other threads may be adding some."""
    return [(owner, _mirrors[owner]) for reference in _mirrors.keyrefs() if (owner := reference()) is not None]


def _pages(views: list[Leased]) -> list[range]:
    """Joined where they overlap, since small batches share pages."""
    spans: list[range] = []
    for address, nbytes in sorted((view.address, view.nbytes) for view in views):
        start, stop = address - address % mmap.PAGESIZE, round_up(address + nbytes, mmap.PAGESIZE)
        if spans and start < spans[-1].stop:
            last = spans.pop()
            start, stop = last.start, max(stop, last.stop)
        spans.append(range(start, stop))
    return spans


def _copy(leased: _Storages) -> None:
    mirrors = [addresses for _, addresses in _mapped()]
    on_host = [view for view in leased.copy().values() if view.on_host and view.nbytes]
    views = [view for view in on_host if any(view.address in mirror for mirror in mirrors)]
    spans = _pages(views)
    if sum(map(len, spans)) > COPY_LIMIT:
        return
    for span in spans:
        copy = _libc.mmap(0, len(span), mmap.PROT_READ | mmap.PROT_WRITE, _PRIVATE | mmap.MAP_POPULATE, -1, 0)
        if copy == -1:
            return _drop_copies()
        ctypes.memmove(copy, span.start, len(span))
        _fork.copies[span] = copy
    _fork.views = views


def _drop_copies() -> None:
    copies, _fork.copies, _fork.views = _fork.copies, {}, []
    for span, copy in copies.items():
        _libc.munmap(copy, len(span))


def _use_copies(leased: _Storages) -> None:
    mapped = _mapped()
    _mirrors.clear()  # From here on they are this process's own memory, which its children inherit as usual.
    for _, addresses in mapped:
        _libc.mmap(addresses.start, len(addresses), _PROT_NONE, _PRIVATE | _MAP_FIXED, -1, 0)
        faults.explain_instead(addresses, f"ringbatch: this process has to end, because it used {_CAUSE}")
    for span, copy in _fork.copies.items():
        _libc.mremap(copy, len(span), len(span), _MREMAP_TO_ADDRESS, span.start)
    copied = set(map(id, _fork.views))
    for reference, view in leased.copy().items():
        cut_off = not view.on_host or any(view.address in addresses for _, addresses in mapped)
        if cut_off and view.nbytes and id(view) not in copied:
            unusable.add(reference)
    _fork.copies, _fork.views = {}, []
