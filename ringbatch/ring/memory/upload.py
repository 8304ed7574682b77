"""Copies from the host into a CUDA ring, on a stream of their own."""

import ctypes
import functools
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringbatch.ring.memory.gpu import Gpu
from ringbatch.ring.memory.host import HostMirror

# Each of two staging buffers. One is filled while the other is read, so a 1080p frame already overlaps itself.
STAGING_BYTES = 2 << 20
MAX_MARKS = 16


def _pieces(array: NDArray[Any], limit: int) -> Iterator[NDArray[Any]]:
    """Views of at most `limit` bytes that make up the array in C order, whatever its strides."""
    if array.nbytes <= limit:
        yield array
    elif step := limit // array[0].nbytes:
        yield from (array[start : start + step] for start in range(0, len(array), step))
    else:
        for row in array:
            yield from _pieces(row, limit)


class Uploader:
    """Pinned sources are read in place, and must stay as they are until the uploads end. Others are staged at once."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._stream = gpu.new_stream()
        address = int(gpu.call("cuMemHostAlloc", 2 * STAGING_BYTES, 0))
        self._staging = [(address + half * STAGING_BYTES, gpu.new_event()) for half in (0, 1)]
        # Events for `mark`. The thread that waits for one sleeps, rather than spin as it would by default.
        self._marks = deque(gpu.new_event(sleeping=True) for _ in range(MAX_MARKS))
        events = [("cuEventDestroy", event) for event in (*self._marks, *(event for _, event in self._staging))]
        stream = [("cuStreamSynchronize", self._stream), ("cuStreamDestroy", self._stream)]
        weakref.finalize(self, gpu.tidy, *stream, *events, ("cuMemFreeHost", address)).atexit = False

    def upload(self, address: int, array: NDArray[Any], dtype: np.dtype[Any]) -> None:
        if not array.size:
            return
        if array.flags.c_contiguous and array.dtype == dtype and self._is_pinned(array):
            self._gpu.call("cuMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, self._stream)
            return
        for piece in _pieces(array, STAGING_BYTES):
            self._staging.reverse()
            staged, free_again = self._staging[0]
            self._gpu.call("cuEventSynchronize", free_again)
            buffer = memoryview((ctypes.c_char * STAGING_BYTES).from_address(staged))
            np.ndarray(piece.shape, dtype, buffer)[...] = piece
            self._gpu.call("cuMemcpyHtoDAsync", address, staged, piece.nbytes, self._stream)
            self._gpu.call("cuEventRecord", free_again, self._stream)
            address += piece.nbytes

    def mark(self) -> Callable[[], None]:
        """A call, for any thread, that waits for the uploads so far. If its event is used again, it waits longer."""
        self._marks.rotate()
        self._gpu.call("cuEventRecord", self._marks[0], self._stream)
        return functools.partial(self._gpu.call, "cuEventSynchronize", self._marks[0])

    def drain(self) -> None:
        self._gpu.attempt("cuStreamSynchronize", self._stream)

    def pin(self, mirror: HostMirror) -> None:
        """Lets uploads read a mirror in place for as long as it lives. If the driver declines, they are staged."""
        status, *_ = self._gpu.attempt("cuMemHostRegister", mirror.address, 2 * mirror.size, 0)
        if status == self._gpu.driver.CUresult.CUDA_SUCCESS:
            # Finalizers run newest first, so this comes before the unmapping.
            weakref.finalize(mirror.owner, self._gpu.tidy, ("cuMemHostUnregister", mirror.address)).atexit = False

    def _is_pinned(self, array: NDArray[Any]) -> bool:
        driver = self._gpu.driver
        memory_type = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
        status, *_ = self._gpu.attempt("cuPointerGetAttribute", memory_type, array.ctypes.data)
        return bool(status == driver.CUresult.CUDA_SUCCESS)  # The driver knows nothing of pageable memory.
