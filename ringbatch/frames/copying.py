"""The copies that fill a lane or a host ring, and the fence that keeps their order."""

import sys
import threading
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ringbatch.frames.arrays import Array
from ringbatch.runtime import compiled


def _fence_by_lock() -> None:
    """A lock's release and its next acquisition are together a full barrier."""
    lock = threading.Lock()
    lock.acquire()
    lock.release()
    lock.acquire()


def _copy_bytes(target: Any, source: Any) -> None:
    np.frombuffer(target, np.uint8)[:] = np.frombuffer(source, np.uint8)


# Both arguments of `stream_bytes` are contiguous, and of equal length.
stream_bytes: Callable[[Any, Any], None] = compiled.frames.copy if compiled.frames else _copy_bytes
fence: Callable[[], None] = compiled.frames.fence if compiled.frames else _fence_by_lock
_THREADS_ARE_FASTER = not compiled.frames or compiled.frames.streams_slowly()
Copy: TypeAlias = Callable[[NDArray[Any], Array], None]

# A ring below this size stays in the cache, where its consumers find it.
CACHE_BYTES = 8 << 20
# A shorter copy doesn't repay waiting for its stores to reach memory.
STREAMING_BYTES = 32 << 10
_PARALLEL_BYTES = 256 << 10


def copy_into(target: NDArray[Any], source: Array) -> None:
    if isinstance(source, np.ndarray):
        target[...] = source
    else:
        sys.modules["torch"].from_numpy(target).copy_(source)


def copy_past_cache(target: NDArray[Any], source: Array) -> None:
    large = target.nbytes >= STREAMING_BYTES
    if large and isinstance(source, np.ndarray) and source.flags.c_contiguous and source.dtype == target.dtype:
        stream_bytes(target, source)
    else:
        copy_into(target, source)


def copy_in_parallel(target: NDArray[Any], source: Array) -> None:
    """On torch's threads, if the copy is long enough to repay them and torch can view the source."""
    viewable = isinstance(source, np.ndarray) and source.flags.carray and source.dtype == target.dtype
    if viewable and target.nbytes >= _PARALLEL_BYTES and min(source.strides) >= 0:
        from_numpy = sys.modules["torch"].from_numpy
        from_numpy(target).copy_(from_numpy(source))
    else:
        copy_into(target, source)


def copy_for(ring_bytes: int, has_threads: bool) -> Copy:
    """The fastest way into a ring of this size."""
    if ring_bytes > CACHE_BYTES and not (has_threads and _THREADS_ARE_FASTER):
        return copy_past_cache
    return copy_in_parallel if has_threads else copy_into
