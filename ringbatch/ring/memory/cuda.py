"""GPU memory: one allocation, mapped twice back to back through the driver's virtual memory calls."""

import os
import weakref
from typing import Any

import numpy as np
import torch

from ringbatch.errors import OutOfMemory, ResourceError
from ringbatch.ring.memory.gpu import Gpu
from ringbatch.ring.memory.host import round_up

_WAY_OUT = 'Where GPU memory can\'t be shared, serve with --device cpu and give consumers device="cuda".'


def _posix_fd(gpu: Gpu) -> Any:
    return gpu.driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def _locate(gpu: Gpu, location: Any) -> None:
    location.type = gpu.driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    location.id = int(gpu.handle)


def _unmap(gpu: Gpu, address: int, size: int) -> None:
    """No work uses it any more: a writer waits for its own, and `Fences` keeps a reader's mapping until then."""
    halves = [("cuMemUnmap", address + offset, size) for offset in (0, size)]
    gpu.tidy(*halves, ("cuMemAddressFree", address, 2 * size))


class DeviceMirror:
    """Mirrored memory at an address that a GPU can use."""

    gpu: Gpu
    address: int

    def tensor(self, offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        nbytes = torch.Size(shape).numel() * dtype.itemsize
        flat = self.gpu.tensor(self.address + offset, nbytes, self)
        return flat.view(dtype).view(shape) if nbytes else flat.new_empty(shape, dtype=dtype)

    def array(self, offset: int, shape: tuple[int, ...], carrier: np.dtype[Any]) -> torch.Tensor:
        """As `HostMirror.array`."""
        return self.tensor(offset, shape, getattr(torch, carrier.name))


class CudaMirror(DeviceMirror):
    """Byte `size + i` is byte `i`. The mapping keeps the memory alive after its handle is released."""

    def __init__(self, gpu: Gpu, handle: Any, size: int, writable: bool) -> None:
        self.gpu = gpu
        self.size = size
        self.address = int(gpu.call("cuMemAddressReserve", 2 * size, 0, 0, 0))
        weakref.finalize(self, _unmap, gpu, self.address, size).atexit = False
        access, flags = gpu.driver.CUmemAccessDesc(), gpu.driver.CUmemAccess_flags
        _locate(gpu, access.location)
        access.flags = flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE if writable else flags.CU_MEM_ACCESS_FLAGS_PROT_READ
        for offset in (0, size):
            gpu.call("cuMemMap", self.address + offset, size, 0, handle, 0)
            gpu.call("cuMemSetAccess", self.address + offset, size, [access], 1)

    @classmethod
    def imported(cls, gpu: Gpu, fd: int, size: int, writable: bool = False) -> "CudaMirror":
        try:
            handle = gpu.call("cuMemImportFromShareableHandle", fd, _posix_fd(gpu))
        except ResourceError as error:
            raise ResourceError(f"{error} {_WAY_OUT}") from error
        try:
            return cls(gpu, handle, size, writable)
        finally:
            gpu.call("cuMemRelease", handle)


class CudaBlock:
    """New device memory of at least `nbytes`, and its maker's writable mirror. Only a `shared` one has an `fd`."""

    def __init__(self, gpu: Gpu, nbytes: int, shared: bool) -> None:
        driver = gpu.driver
        wanted = driver.CUmemAllocationProp()
        wanted.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        _locate(gpu, wanted.location)
        if shared:
            wanted.requestedHandleTypes = _posix_fd(gpu)
        minimum = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self.fd = -1
        try:
            self.size = round_up(nbytes, gpu.call("cuMemGetAllocationGranularity", wanted, minimum))
            self._handle = gpu.call("cuMemCreate", self.size, wanted, 0)
            weakref.finalize(self, gpu.tidy, ("cuMemRelease", self._handle)).atexit = False
            if shared:
                self.fd = int(gpu.call("cuMemExportToShareableHandle", self._handle, _posix_fd(gpu), 0))
                weakref.finalize(self, os.close, self.fd).atexit = False
                os.set_inheritable(self.fd, False)
        except ResourceError as error:
            if isinstance(error, OutOfMemory) or not shared:
                raise
            raise ResourceError(f"{error} {_WAY_OUT}") from error
        self.mirror = CudaMirror(gpu, self._handle, self.size, writable=True)

    def read_only(self) -> CudaMirror:
        return CudaMirror(self.mirror.gpu, self._handle, self.size, writable=False)
