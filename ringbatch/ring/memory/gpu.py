"""One GPU, and calls to its driver inside the primary context, which is the one that torch uses."""

import functools
import os
import threading
from types import SimpleNamespace
from typing import Any

import torch

from ringbatch.errors import OutOfMemory, ResourceError, import_extra
from ringbatch.runtime.graph_capture import RelaxedCaptureMode

_HINTS = {
    "CUDA_ERROR_NOT_INITIALIZED": (
        " A process that is forked after its parent has used CUDA can't use it. "
        'Start it with multiprocessing\'s "spawn", or give the consumer device="cpu".'
    ),
    "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED": " Don't call a consumer's get or close while a CUDA graph is captured.",
}


def resolve_device(name: str) -> torch.device:
    """`name` has passed `settings.device_name`."""
    count = 0 if name == "cpu" else visible_gpus()
    if name == "cpu" or (name == "auto" and not count):
        return torch.device("cpu")
    if not count:
        raise ResourceError(f'device "{name}" was asked for, but torch {torch.__version__} finds no GPU. Use "cpu".')
    index = int(name.partition(":")[2] or current_gpu())
    if index >= count:
        raise ResourceError(f'device "{name}" was asked for, but the last GPU here is "cuda:{count - 1}".')
    return torch.device("cuda", index)


def visible_gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def current_gpu() -> int:
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0


@functools.cache
def gpu_at(index: int) -> "Gpu":
    return Gpu(index)


@functools.cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    """For copies that must not wait for the model. Programs seldom use torch's streams of high priority."""
    return torch.cuda.Stream(device, priority=-1)


def visible_gpu(uuid: bytes) -> "Gpu | None":
    """Processes number GPUs differently, by their CUDA_VISIBLE_DEVICES."""
    return next((gpu for gpu in map(gpu_at, range(visible_gpus())) if gpu.uuid == uuid), None)


def gpu_with_uuid(uuid: bytes) -> "Gpu":
    if gpu := visible_gpu(uuid):
        return gpu
    raise ResourceError(
        f"the ring is on GPU {uuid.hex()}, which torch can't see in this process. "
        "Check CUDA_VISIBLE_DEVICES, or serve the stream with --device cpu."
    )


class Gpu:
    def __init__(self, index: int) -> None:
        self.driver: Any = import_extra("cuda.bindings.driver", "cuda")
        self.index = index
        self.device = torch.device("cuda", index)
        self._pid, self._thread = os.getpid(), 0
        self._checked("cuInit", self.driver.cuInit(0))
        self.handle = self._checked("cuDeviceGet", self.driver.cuDeviceGet(index))
        self.uuid = bytes(self._checked("cuDeviceGetUuid", self.driver.cuDeviceGetUuid(self.handle)).bytes)
        self.version: int = self._checked("cuDriverGetVersion", self.driver.cuDriverGetVersion())

    @functools.cached_property
    def context(self) -> Any:
        """Taken on first use, since a context costs device memory."""
        return self._checked("cuDevicePrimaryCtxRetain", self.driver.cuDevicePrimaryCtxRetain(self.handle))

    @property
    def integrated(self) -> bool:
        """Whether it shares the host's memory."""
        attribute = self.driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_INTEGRATED
        return bool(self._checked("cuDeviceGetAttribute", self.driver.cuDeviceGetAttribute(attribute, self.handle)))

    def take_thread(self) -> None:
        """The calling thread is this GPU's for good. Its calls then let go of the GIL once each, and not five times."""
        RelaxedCaptureMode().__enter__()
        self._checked("cuCtxPushCurrent", self.driver.cuCtxPushCurrent(self.context))
        self._thread = threading.get_ident()

    def attempt(self, function: str, *arguments: Any) -> tuple[Any, ...]:
        """The driver's status and results. Any thread may call, and its current device stays as it was."""
        if threading.get_ident() == self._thread:
            return tuple(getattr(self.driver, function)(*arguments))
        self._checked("cuCtxPushCurrent", self.driver.cuCtxPushCurrent(self.context))
        try:
            with RelaxedCaptureMode():
                return tuple(getattr(self.driver, function)(*arguments))
        finally:
            self.driver.cuCtxPopCurrent()

    def call(self, function: str, *arguments: Any) -> Any:
        return self._checked(function, self.attempt(function, *arguments))

    def tidy(self, *calls: tuple[Any, ...]) -> None:
        """For finalizers, which can't report a failure, and which also run in forked children that have no context."""
        if os.getpid() == self._pid:
            for call in calls:
                self.attempt(*call)

    def new_stream(self) -> Any:
        """It neither waits for the default stream, where the model runs, nor holds that up."""
        return self.call("cuStreamCreate", int(self.driver.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def new_event(self, sleeping: bool = False) -> Any:
        flags = self.driver.CUevent_flags
        return self.call(
            "cuEventCreate", int(flags.CU_EVENT_DISABLE_TIMING) | int(flags.CU_EVENT_BLOCKING_SYNC) * sleeping
        )

    def has_passed(self, event: Any) -> bool:
        result = self.attempt("cuEventQuery", event)
        if result[0] == self.driver.CUresult.CUDA_ERROR_NOT_READY:
            return False
        self._checked("cuEventQuery", result)
        return True

    def tensor(self, address: int, nbytes: int, owner: object) -> torch.Tensor:
        """Bytes of device memory as a tensor with a storage of its own, which keeps `owner` alive."""
        if not nbytes:
            return torch.empty(0, dtype=torch.uint8, device=self.device)
        interface = {"version": 2, "shape": (nbytes,), "typestr": "|u1", "data": (address, False), "strides": None}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface, owner=owner), device=self.device)

    def finish_torch_work(self) -> None:
        """Waits for what the calling thread has queued through torch."""
        torch.cuda.current_stream(self.device).synchronize()

    def _checked(self, function: str, result: tuple[Any, ...]) -> Any:
        status = result[0]
        if status != self.driver.CUresult.CUDA_SUCCESS:
            kind = OutOfMemory if status == self.driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY else ResourceError
            raise kind(f"{function} failed on {self.device} with {status.name}.{_HINTS.get(status.name, '')}")
        return result[1] if len(result) > 1 else None
