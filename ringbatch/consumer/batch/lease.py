"""Ends a lease when nothing views its bytes any more."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from ringbatch.consumer.batch.inherited import Leased, copy_for_children
from ringbatch.runtime.on_drop import OnDrop

# Storages are watched, because they alone outlive every slice, array, DLPack capsule and autograd graph of a batch.
_watched: dict[weakref.ref[Any], Leased] = {}
copy_for_children(_watched)


def release_after(tensors: list[torch.Tensor], release: Callable[[], object], memory: object) -> None:
    """`release` may be called on any thread and under any lock, so it must not block. `memory` is kept until then."""
    lease = OnDrop(release, memory)
    for tensor in tensors:
        storage = tensor.untyped_storage()
        _watched[weakref.ref(storage, _watched.pop)] = Leased(lease, storage.data_ptr(), tensor.nbytes, tensor.is_cpu)
