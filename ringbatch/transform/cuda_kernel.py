"""The CUDA kernel: compiled on first use, checked against the reference, and launched on the caller's stream."""

import ctypes
import logging
import signal
import struct
import threading
from dataclasses import dataclass, replace
from importlib import resources
from typing import Any

import numpy as np
import torch

from ringbatch.errors import ResourceError, import_extra
from ringbatch.frames.chunk import Launch
from ringbatch.frames.spec import Field
from ringbatch.runtime.graph_capture import RelaxedCaptureMode
from ringbatch.transform import reference
from ringbatch.transform.converter import Converter
from ringbatch.transform.image import Image, as_tensor
from ringbatch.transform.plan import Plan
from ringbatch.transform.recipe import Recipe

log = logging.getLogger("ringbatch")

# Columns and rows of threads. A warp then writes neighbouring values.
BLOCK = 32, 8
_FUNCTIONS = b"convert", b"convert_all"

_kernels: dict[int, "CudaKernel | None"] = {}
_loading = threading.Lock()


def kernel_for(device: torch.device) -> "CudaKernel | None":
    """None, with one warning, where it can't run or gives wrong values."""
    with _loading:
        if device.index not in _kernels:
            try:
                with RelaxedCaptureMode():
                    kernel = CudaKernel(device)
                    check_against_reference(kernel, device)
                _kernels[device.index] = kernel
            except Exception as error:  # cuda-bindings raises many kinds for a library or function that is missing.
                _kernels[device.index] = None
                log.warning("convert: the CUDA kernel is not used on %s, so torch does its work: %s", device, error)
        return _kernels[device.index]


def compiled(architecture: int) -> bytes:
    """Machine code for a compute capability such as 87. For a GPU that NVRTC doesn't know, it is PTX."""
    nvrtc = import_extra("cuda.bindings.nvrtc", "cuda")
    source, header = ((resources.files(__package__) / name).read_bytes() for name in ("kernel.cu", "pixel.cuh"))
    known = _call(nvrtc, "nvrtcGetSupportedArchs")
    nearest = max((number for number in known if number <= architecture), default=architecture)
    target, code = ("sm", "CUBIN") if nearest == architecture else ("compute", "PTX")
    program = _call(nvrtc, "nvrtcCreateProgram", source, b"kernel.cu", 1, [header], [b"pixel.cuh"])
    try:
        # Without fused multiply-adds, it rounds as the host does.
        options = [f"--gpu-architecture={target}_{nearest}".encode(), b"--fmad=false"]
        if tuple(nvrtc.nvrtcVersion()[1:]) >= (12, 9):  # Its cache would call into the driver, and write under ~.
            options.append(b"--no-cache")
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            messages = _fetched(nvrtc, "ProgramLog", program).rstrip(b"\0").decode(errors="replace")
            raise ResourceError(f"NVRTC can't compile it: {messages}")
        return _fetched(nvrtc, code, program)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
        for stop in signal.SIGINT, signal.SIGTERM:  # NVRTC leaves SA_RESTART on them, so they would end no wait.
            signal.siginterrupt(stop, True)


def packed_job(image: Image, out: torch.Tensor, plan: Plan) -> bytes:
    """The `Job` of pixel.cuh. The image's planes are tensors."""
    numbers, components = [], list(image.components)
    for plane in (*(components * 3)[:3], plan.along_image(out)[0]):
        numbers += [plane.data_ptr(), *(step * plane.element_size() for step in plane.stride())]
    job = struct.pack("=13q", *numbers, out.stride(0) * out.element_size()) + plan.packed
    return job + bytes(-len(job) % 8)


def grid(out: torch.Tensor) -> tuple[int, int]:
    return -(-out.shape[2] // BLOCK[0]), -(-out.shape[1] // BLOCK[1])


class CudaKernel:
    def __init__(self, device: torch.device) -> None:
        self._driver = driver = import_extra("cuda.bindings.driver", "cuda")
        self._device = device
        major, minor = torch.cuda.get_device_capability(device)
        self._context = _call(driver, "cuDevicePrimaryCtxRetain", _call(driver, "cuDeviceGet", device.index))
        self._module = self._in_context("cuModuleLoadData", compiled(10 * major + minor))
        self._one, self._all = (self._in_context("cuModuleGetFunction", self._module, name) for name in _FUNCTIONS)

    def convert(self, image: Image, out: torch.Tensor, plan: Plan) -> None:
        """Queues the work. Planes that are elsewhere are first copied to the GPU, as they are."""
        # The copies are made on the same stream, so torch gives their memory only to work that follows the kernel.
        image = image.with_planes([as_tensor(plane).to(out.device) for plane in image.planes])
        plan = replace(plan, swapped=False) if plan.swapped else plan  # `as_tensor` has put the bytes in order.
        self._launch(self._one, (*grid(out), 1), packed_job(image, out, plan))

    def for_all(self, out: torch.Tensor) -> Launch:
        """The launch of any number of jobs whose frames have this size. It is equal for all of them."""
        return _Together(self, grid(out))

    def _launch(self, function: Any, blocks: tuple[int, int, int], argument: bytes) -> None:
        buffer = ctypes.create_string_buffer(argument)
        arguments = (ctypes.c_void_p * 1)(ctypes.addressof(buffer))
        stream = self._driver.CUstream(torch.cuda.current_stream(self._device).cuda_stream)
        self._in_context("cuLaunchKernel", function, *blocks, *BLOCK, 1, 0, stream, ctypes.addressof(arguments), 0)

    def _in_context(self, function: str, *arguments: Any) -> Any:
        _call(self._driver, "cuCtxPushCurrent", self._context)
        try:
            return _call(self._driver, function, *arguments)
        finally:
            self._driver.cuCtxPopCurrent()


@dataclass(frozen=True)
class _Together:
    kernel: CudaKernel
    blocks: tuple[int, int]

    def __call__(self, jobs: int, count: int) -> None:
        self.kernel._launch(self.kernel._all, (*self.blocks, count), struct.pack("=Q", jobs))


def check_against_reference(kernel: CudaKernel, device: torch.device) -> None:
    _check(kernel, device, Recipe("nv12", resize="letterbox", fill=114))
    _check(kernel, device, Recipe("nv12", resize="crop", antialias=True, interpolation="cubic", rotate=90))


def _check(kernel: CudaKernel, device: torch.device, recipe: Recipe) -> None:
    field = Field("", "float32", (3, 20, 37))
    image = Image.of(np.random.default_rng(0).integers(0, 256, (90, 70), np.uint8), recipe)
    plan = Converter(recipe, field).plan(image)
    expected = torch.empty(field.shape, dtype=torch.float32, device="cpu")
    reference.convert(image, expected, plan)
    outs = torch.full((3, *field.shape), torch.nan, dtype=torch.float32, device="cpu").to(device)
    image = image.with_planes([as_tensor(plane).to(device) for plane in image.planes])
    kernel.convert(image, outs[0], plan)
    packed = bytearray().join(packed_job(image, out, plan) for out in outs[1:])
    jobs = torch.frombuffer(packed, dtype=torch.uint8).to(device)
    kernel.for_all(outs[0])(jobs.data_ptr(), 2)
    if not (difference := float((outs.cpu() - expected).abs().max())) < 0.1:
        raise ResourceError(f"on a test image, it differs from torch by {difference:.3g} grey levels.")


def _call(library: Any, function: str, *arguments: Any) -> Any:
    status, *results = getattr(library, function)(*arguments)
    if status:
        raise ResourceError(f"{function} failed with {status.name}.")
    return results[0] if results else None


def _fetched(nvrtc: Any, what: str, program: Any) -> bytes:
    data = bytearray(_call(nvrtc, f"nvrtcGet{what}Size", program))
    _call(nvrtc, f"nvrtcGet{what}", program, data)
    return bytes(data)
