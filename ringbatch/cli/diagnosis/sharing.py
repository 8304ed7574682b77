"""Checks of the GPU, and of sharing memory between processes, by doing it."""

import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import torch

import ringbatch as rb
from ringbatch.cli.children import Children
from ringbatch.cli.diagnosis.finding import Finding
from ringbatch.ring.memory import gpu

# Frames of an odd size, in batches that don't divide the ring: so some cross the seam, on a GPU's 2 MiB pages too.
_SHAPE, _CAPACITY, _BATCH, _FRAMES = (100_003,), 8, 7, 70
_DRIVER_SIGNS = Path("/proc/driver/nvidia/version"), Path("/etc/nv_tegra_release")
_REMEDIES = {
    "cpu": "It needs memfd_create, Unix sockets and /proc. Check the limits, and any seccomp or AppArmor profile.",
    "cuda": 'Update the driver, or serve with --device cpu and give consumers device="cuda".',
}


def check_sharing() -> Iterator[Finding]:
    yield _round_trip("cpu")
    if not gpu.visible_gpus():
        yield _no_gpu()
    for index in range(gpu.visible_gpus()):
        try:
            version = gpu.gpu_at(index).version
        except rb.Error as error:
            yield Finding("fail", f"cuda:{index}", str(error), 'Install the driver, and pip install "ringbatch[cuda]".')
            continue
        detail = f"the driver has CUDA {version // 1000}.{version % 1000 // 10}"
        remedy = "Before 12.5, each `get` waits for the whole GPU. Update the driver."
        yield Finding("ok" if version >= 12050 else "warn", f"cuda:{index}", detail, remedy)
        yield _round_trip(f"cuda:{index}")


def _no_gpu() -> Finding:
    if not any(path.exists() for path in _DRIVER_SIGNS):
        return Finding("ok", "GPU", "no NVIDIA driver is loaded, so rings will be in host memory")
    if torch.version.cuda:
        remedy = (
            "Check nvidia-smi, CUDA_VISIBLE_DEVICES, and that the driver is new enough. A container needs --gpus all."
        )
        return Finding("warn", "GPU", f"torch for CUDA {torch.version.cuda} finds none", remedy)
    return Finding("warn", "GPU", f"torch {torch.__version__} has no CUDA", "Install a CUDA build of torch.")


def _round_trip(device: str) -> Finding:
    subject = f"sharing on {device}"
    try:
        with (
            tempfile.TemporaryDirectory(prefix="ringbatch-") as folder,
            Children({"RINGBATCH_DIR": folder}) as children,
        ):
            children.receive(children.start("daemon", _serve_and_send, device))
            right = children.receive(children.start("consumer", _read))
    except (rb.Error, OSError) as error:
        return Finding("fail", subject, str(error), _REMEDIES[device[:4]])
    detail = f"a second process read {right} of {_FRAMES} frames right"
    return Finding("ok" if right == _FRAMES else "fail", subject, detail, _REMEDIES[device[:4]])


def _frames(start: int, stop: int) -> torch.Tensor:
    return torch.arange(start * _SHAPE[0], stop * _SHAPE[0], dtype=torch.int32).reshape(-1, *_SHAPE)


def _serve_and_send(pipe: Connection, device: str) -> None:
    stream = {"spec": f"int32[{_SHAPE[0]}]", "device": device, "capacity": _CAPACITY, "overflow": "block"}
    with rb.Server({"name": "doctor", "streams": {"s": stream}}) as server, rb.Producer("doctor", "s") as producer:
        pipe.send("ready")
        producer.extend(_frames(0, _FRAMES))
        server.wait()


def _read(pipe: Connection) -> None:
    right = 0
    with rb.Consumer("doctor", "s", _BATCH) as consumer:
        for start in range(0, _FRAMES, _BATCH):
            batch = consumer.get(30).tensor
            right += int((batch == _frames(start, start + _BATCH).to(batch.device)).all(1).sum())
    pipe.send(right)
