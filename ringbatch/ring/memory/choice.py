"""Chooses a ring's device. What a driver supports is found out by trying, as some claim more than they can do."""

import functools
import warnings

import torch

from ringbatch.errors import OutOfMemory, ResourceError
from ringbatch.ring.memory.cuda import CudaBlock, CudaMirror
from ringbatch.ring.memory.gpu import gpu_at, resolve_device


def ring_device(name: str, shared: bool) -> torch.device:
    """`shared` is for a daemon, whose consumers are other processes."""
    device = resolve_device(name)
    if device.type == "cpu":
        return device
    try:
        _try_gpu(device.index, shared)
    except ResourceError as error:
        if name != "auto" or isinstance(error, OutOfMemory):
            raise
        _warn_once(f'device "auto" uses host memory, since {device} can\'t hold a ring: {error}')
        return torch.device("cpu")
    return device


@functools.cache
def _try_gpu(index: int, shared: bool) -> None:
    block = CudaBlock(gpu := gpu_at(index), 1, shared)
    if shared:
        CudaMirror.imported(gpu, block.fd, block.size)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)
