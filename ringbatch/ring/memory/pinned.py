"""Host memory that an integrated GPU, such as a Jetson's, reads in place."""

import mmap
import weakref

from ringbatch.ring.memory.cuda import DeviceMirror
from ringbatch.ring.memory.gpu import Gpu
from ringbatch.ring.memory.host import HostMirror


class PinnedMirror(DeviceMirror):
    def __init__(self, gpu: Gpu, host: HostMirror) -> None:
        self.gpu, self._host = gpu, host
        # Drivers need not take read-only pages, so these are writable while they are registered.
        host.protect(mmap.PROT_READ | mmap.PROT_WRITE)
        try:
            gpu.call("cuMemHostRegister", host.address, 2 * host.size, gpu.driver.CU_MEMHOSTREGISTER_DEVICEMAP)
        finally:
            host.protect(mmap.PROT_READ)
        # Finalizers run newest first, so this comes before the unmapping.
        weakref.finalize(host.owner, gpu.tidy, ("cuMemHostUnregister", host.address)).atexit = False
        self.address = int(gpu.call("cuMemHostGetDevicePointer", host.address, 0))
