"""H.265 that has intra refresh in the place of key frames. FFmpeg can't tell when its pictures have become whole."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Filters at the edge of the refreshed part let a trace of the old picture through.
_LEVELS_APART = 2


class RefreshingContext:
    """Stands in for FFmpeg's decoder, and gives pictures only once they no longer depend on what came before the start.

    To know when that is, a twin decodes the same packets from a first picture that was spoilt, until the two agree.
    """

    is_open, is_hwaccel, reorder_depth = True, False, 0

    def __init__(self, new_context: Callable[[], Any], options: dict[str, str]) -> None:
        self._context, self._twin = new_context(), new_context()
        for context in self._context, self._twin:
            context.thread_count, context.options = 1, options | {"flags2": "+showall"}
        self._is_spoilt = False

    @property
    def sample_aspect_ratio(self) -> Any:
        return self._context.sample_aspect_ratio

    def decode(self, packet: Any) -> list[Any]:
        frames: list[Any] = self._context.decode(packet)
        if not self._twin:
            return frames
        for frame, twin in zip(frames, self._twin.decode(packet), strict=False):
            if not self._is_spoilt:
                for samples in _samples(twin):  # The decoder builds the next picture on this memory.
                    samples ^= 1 << twin.format.components[0].bits - 1
                self._is_spoilt = True
            elif all(map(_agree, _samples(frame), _samples(twin))):
                self._twin = None
        return [] if self._twin else frames

    def flush_buffers(self) -> None:
        """It is not used again after that."""


def _samples(frame: Any) -> list[NDArray[Any]]:
    dtype = np.dtype("u1" if frame.format.components[0].bits <= 8 else "u2")
    return [np.ndarray((p.height, p.width), dtype, p, 0, (p.line_size, dtype.itemsize)) for p in frame.planes]


def _agree(one: NDArray[Any], other: NDArray[Any]) -> bool:
    return bool((np.maximum(one, other) - np.minimum(one, other)).max() <= _LEVELS_APART)
