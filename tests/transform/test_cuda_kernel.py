"""The CUDA kernel: its source and its launch on the host, its compilation, and on a real GPU its values."""

import ctypes
import os
import shutil
import signal
import subprocess
import threading
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

import ringbatch as rb
from ringbatch.frames.spec import Field
from ringbatch.transform import cuda_kernel
from ringbatch.transform.colors import FORMATS
from ringbatch.transform.converter import Converter
from ringbatch.transform.image import Image
from ringbatch.transform.recipe import Recipe
from tests.rehearsal.knobs import REHEARSING
from tests.support.helpers import ROOT, wait_until
from tests.support.isolation import need
from tests.transform.pictures import random_conversion


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    need(shutil.which("c++"), "a C++ compiler")
    path, source = tmp_path_factory.mktemp("gpu") / "kernel.so", ROOT / "tests/transform/gpu_on_host.cpp"
    flags = ["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", f"-I{ROOT}/ringbatch/transform"]
    subprocess.run(["c++", *flags, source, "-o", path], check=True)
    return ctypes.CDLL(str(path))


@pytest.fixture
def on_host(library, monkeypatch):
    """A CudaKernel whose launches run the same source, with the same arguments, on host tensors."""

    class OnHost(cuda_kernel.CudaKernel):
        def __init__(self, *_):
            self._one, self._all, self._device, self._driver = 0, 1, None, SimpleNamespace(CUstream=int)

        def _in_context(self, _, function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared, stream, job, end):
            library.launch(function, grid_x, grid_y, grid_z, block_x, block_y, ctypes.c_void_p(job))

    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=0))
    monkeypatch.setattr(cuda_kernel, "CudaKernel", OnHost)
    monkeypatch.setattr(cuda_kernel, "RelaxedCaptureMode", torch.no_grad)
    monkeypatch.setattr(cuda_kernel, "_kernels", {})
    return OnHost


def test_its_source_and_launch_agree_with_the_slow_way(on_host, library):
    kernel = cuda_kernel.kernel_for(torch.device("cpu"))
    for seed, color in enumerate([*FORMATS] * 12):
        conversion = random_conversion(color, seed)
        out = torch.from_numpy(conversion.blank())
        kernel.convert(conversion.image, out, conversion.plan)
        conversion.check(out.numpy())
    assert len(cuda_kernel.packed_job(Image("grey", [torch.zeros(1, 1)]), out, conversion.plan)) == library.job_bytes()


@pytest.mark.parametrize("fault", ["skips a column of blocks", "is a grey level off"])
def test_a_kernel_that_differs_gives_way_with_one_warning(on_host, monkeypatch, caplog, fault):
    convert = on_host.convert
    if fault == "skips a column of blocks":
        monkeypatch.setattr(cuda_kernel, "grid", lambda _: (1, 3))
    else:
        monkeypatch.setattr(on_host, "convert", lambda *given: (convert(*given), given[2][1, 9, 9].add_(1)))
    assert [cuda_kernel.kernel_for(torch.device("cpu")) for _ in range(2)] == [None, None]
    assert len(caplog.messages) == 1 and "differs from torch" in caplog.text


@pytest.mark.cuda
@pytest.mark.parametrize(("architecture", "mark"), [(87, b"\x7fELF"), (90, b"\x7fELF"), (990, b".entry convert")])
def test_it_compiles_for_a_jetson_a_server_and_a_gpu_yet_to_come(architecture, mark):
    assert mark in cuda_kernel.compiled(architecture)


def test_where_it_cannot_run_torch_converts_after_one_warning(driver, monkeypatch, caplog):
    driver.modules_refused = 1
    monkeypatch.setattr(cuda_kernel, "_kernels", {})
    ring = rb.Ring("uint8[3,4,6]", 2, device="cuda", convert={"color": "bgr"})
    assert caplog.messages, "the kernel is loaded as the ring opens, before any frame"
    image = np.arange(72, dtype=np.uint8).reshape(4, 6, 3)
    ring.extend(np.stack([image, image]))
    assert ring.consumer(2).get().tensor.tolist() == [image.transpose(2, 0, 1)[::-1].tolist()] * 2
    assert len(caplog.messages) == 1 and "cuModuleLoadData" in caplog.text


@pytest.mark.cuda
@pytest.mark.parametrize("color", FORMATS)
def test_a_frame_on_a_gpu_agrees_with_the_slow_way(color):
    assert cuda_kernel.kernel_for(torch.device("cuda", 0)), "the kernel gave way to torch: see the log"
    for seed in range(5 if REHEARSING else 60):
        conversion = random_conversion(color, seed)
        out = torch.from_numpy(conversion.blank()).cuda()
        Converter(conversion.recipe, conversion.field).convert(conversion.image, out, conversion.crop)
        conversion.check(out.cpu().numpy(), 0.02)


@pytest.mark.cuda
def test_it_follows_the_work_on_the_callers_stream():
    converter = Converter(Recipe("grey"), Field("", "uint8", (1, 64, 64)))
    image, out = torch.zeros(2, 1, 64, 64, dtype=torch.uint8, device="cuda")
    converter.convert(image[0], out)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        converter.convert(image.fill_(9)[0], out)
        assert out.unique().tolist() == [9]


def wait_after_compiling(pipe):
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    rb.Ring("uint8[3,8,8]", device="cuda", convert={"resize": "letterbox"})
    try:
        pipe.send("waiting")
        threading.Event().wait()
    except KeyboardInterrupt:
        pipe.send("interrupted")


@pytest.mark.cuda
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_still_ends_a_wait_after_the_kernel_is_compiled(spawn, stop):
    child = spawn(wait_after_compiling)
    assert child.hear() == "waiting"
    wait_until(lambda: psutil.Process(child.process.pid).status() == "sleeping")
    os.kill(child.process.pid, stop)
    assert child.hear() == "interrupted"
