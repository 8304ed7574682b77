"""Queues copies and kernels for a GPU's writer. The GPU reads only pinned host memory, so no call here blocks."""

import ctypes
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ringbatch.frames.arrays import Array, dtype_name
from ringbatch.frames.chunk import Launch
from ringbatch.frames.copying import copy_for
from ringbatch.ring.memory.gpu import Gpu, side_stream
from ringbatch.ring.memory.host import mapping_of, round_up
from ringbatch.ring.memory.page_locks import PageLocks

# Other memory is copied to pinned blocks of this size. One is filled while the one before is uploaded.
STAGING_BYTES = 2 << 20
# They are made as they are needed, up to enough for 16 frames of 1080p. Past that, the writer waits and reuses them.
MAX_STAGING_BLOCKS = 64


def _pieces(array: NDArray[Any], limit: int) -> Iterator[NDArray[Any]]:
    """Views of at most `limit` bytes that make up the array in C order, whatever its strides."""
    if array.nbytes <= limit:
        yield array
    elif array.ndim > 1 and array.flags.c_contiguous:
        yield from _pieces(array.reshape(-1), limit)
    elif step := limit // array[0].nbytes:
        yield from (array[start : start + step] for start in range(0, len(array), step))
    else:
        for row in array:
            yield from _pieces(row, limit)


class Uploads:
    """A `GpuWork`. Sources must stay as they are until `finish`. `later` runs a task on the writer's thread."""

    def __init__(self, gpu: Gpu, later: Callable[[Callable[[], object]], None]) -> None:
        self._gpu = gpu
        self._stream, self._event = gpu.new_stream(), gpu.new_event(sleeping=True)
        self._locks = PageLocks(gpu, later)
        self._staging: list[NDArray[np.uint8]] = []
        self._staged = 0  # Bytes of those that are in use.
        self._jobs: dict[Launch, list[bytes]] = {}
        self._in_use: list[Array] = []

    def take_thread(self) -> None:
        """All that this thread queues from now on, through torch too, goes on the private stream."""
        self._gpu.take_thread()
        torch.cuda.set_stream(torch.cuda.ExternalStream(int(self._stream), self._gpu.device))

    def copy(self, target: Array, source: Array) -> None:
        if isinstance(source, np.ndarray):
            self.upload(target.data_ptr(), source, source.dtype.newbyteorder("="))
        else:
            target.copy_(self.fetch(source))

    def fetch(self, source: Array) -> Array:
        device = self._gpu.device
        if isinstance(source, np.ndarray):
            here = torch.empty(source.shape, dtype=getattr(torch, dtype_name(source)), device=device)
            self.copy(here, source)
        elif source.is_cpu:
            return self.fetch(source.numpy())
        elif source.device == device:
            here = source
        else:  # No other GPU has access to a ring, so the way leads through ordinary memory.
            with torch.cuda.stream(side_stream(source.device)):
                here = source.clone().to(device)
        self._in_use.append(here)
        return here

    def launch(self, kernel: Launch, job: bytes) -> None:
        self._jobs.setdefault(kernel, []).append(job)

    def upload(self, address: int, array: NDArray[Any], dtype: np.dtype[Any]) -> None:
        if not array.size:
            return
        for source, nbytes in self._pinned_parts(array, dtype) or self._staged_parts(array, dtype):
            self._gpu.call("cuMemcpyHtoDAsync", address, source, nbytes, self._stream)
            address += nbytes

    def finish(self) -> None:
        """Launches each kernel once for all of its jobs, and sleeps until the GPU has done everything."""
        try:
            for kernel, jobs in self._jobs.items():
                kernel(self.fetch(np.frombuffer(b"".join(jobs), np.uint8)).data_ptr(), len(jobs))
        finally:
            self._jobs.clear()
            try:
                self._wait()
            finally:
                self._in_use.clear()

    def _wait(self) -> None:
        self._gpu.call("cuEventRecord", self._event, self._stream)
        self._gpu.call("cuEventSynchronize", self._event)
        self._staged = 0

    def _pinned_parts(self, array: NDArray[Any], dtype: np.dtype[Any]) -> list[tuple[int, int]]:
        """Empty if the GPU can't read it where it lies."""
        if not array.flags.c_contiguous or array.dtype != dtype:
            return []
        address, driver = array.ctypes.data, self._gpu.driver
        if mapping := mapping_of(array):
            return self._locks.parts(mapping, address, array.nbytes)
        memory_type = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
        status, *_ = self._gpu.attempt("cuPointerGetAttribute", memory_type, address)
        # The driver knows nothing of pageable memory.
        return [(address, array.nbytes)] if status == driver.CUresult.CUDA_SUCCESS else []

    def _staged_parts(self, array: NDArray[Any], dtype: np.dtype[Any]) -> Iterator[tuple[int, int]]:
        for piece in _pieces(array, STAGING_BYTES):
            staged = self._staging_for(piece.nbytes).view(dtype).reshape(piece.shape)
            copy_for(self._staged, has_threads=False)(staged, piece)
            yield staged.ctypes.data, piece.nbytes

    def _staging_for(self, nbytes: int) -> NDArray[np.uint8]:
        block, start = divmod(round_up(self._staged, 64), STAGING_BYTES)
        if start + nbytes > STAGING_BYTES:
            block, start = block + 1, 0
        if block == MAX_STAGING_BLOCKS:
            self._wait()
            block = 0
        if block == len(self._staging):
            address = int(self._gpu.call("cuMemHostAlloc", STAGING_BYTES, 0))
            self._staging.append(np.asarray((ctypes.c_uint8 * STAGING_BYTES).from_address(address)))
        self._staged = block * STAGING_BYTES + start + nbytes
        return self._staging[block][start : start + nbytes]
