"""Ends a lease when nothing views its bytes any more."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from ringbatch.consumer.batch.inherited import copy_for_children

# Storages are watched, because they alone outlive every slice, array, DLPack capsule and autograd graph of a batch.
_watched: dict[weakref.ref[Any], "_Lease"] = {}
copy_for_children(_watched)


class _Lease:
    def __init__(self, release: Callable[[], None], memory: object) -> None:
        self._release = release
        self._memory = memory

    def __del__(self) -> None:
        self._release()


def release_after(tensors: list[torch.Tensor], release: Callable[[], None], memory: object) -> None:
    """`release` may be called on any thread and under any lock, so it must not block. `memory` is kept until then."""
    lease = _Lease(release, memory)
    for tensor in tensors:
        _watched[weakref.ref(tensor.untyped_storage(), _watched.pop)] = lease
