"""Lets a thread use CUDA while another captures a graph.

By default, a capture forbids waits and allocations in every thread of the process, and one such call spoils the graph.
A thread in the driver's relaxed mode is exempt, unless it waits for the whole GPU.
"""

import contextlib
import ctypes
import functools
import sys
from typing import Any

_RELAXED = 2
_NOTHING = contextlib.nullcontext()


@functools.cache
def _driver() -> Any:
    """Not through cuda-bindings, which a host ring doesn't need."""
    return ctypes.CDLL("libcuda.so.1")


class RelaxedCaptureMode:
    def __enter__(self) -> None:
        self._mode = ctypes.c_int(_RELAXED)
        self._swap()

    def __exit__(self, *_: object) -> None:
        self._swap()

    def _swap(self) -> None:
        _driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(self._mode))


def relaxed_if_torch_uses_cuda() -> contextlib.AbstractContextManager[None]:
    in_use = getattr(sys.modules.get("torch.cuda"), "is_initialized", None)  # Another thread may be importing it.
    return RelaxedCaptureMode() if in_use and in_use() and sys.modules["torch"].version.cuda else _NOTHING
