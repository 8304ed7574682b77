"""Pins ringbatch's own shared memory, such as lanes, so that a GPU uploads from it in place."""

import functools
import weakref
from bisect import bisect_right
from collections.abc import Callable

from ringbatch.ring.memory.gpu import Gpu
from ringbatch.ring.memory.host import Mapping, round_up

# Pinning commits memory, and a lane for images is sized for the largest. So only what frames have used is pinned.
_STEP = 1 << 20


class PageLocks:
    """For the writer's thread alone. `later` runs a task there, between uploads from the memory in question."""

    def __init__(self, gpu: Gpu, later: Callable[[Callable[[], object]], None]) -> None:
        self._gpu, self._later = gpu, later
        # The start and end of each pinned stretch, in order.
        self._stretches = weakref.WeakKeyDictionary[Mapping, list[tuple[int, int]]]()

    def parts(self, mapping: Mapping, address: int, nbytes: int) -> list[tuple[int, int]]:
        """The address and length of each part, since a copy can't span two stretches. Empty if the driver declines."""
        stretches, parts, end = self._stretches_of(mapping), [], address + nbytes
        while address < end:
            at = bisect_right(stretches, address, key=lambda stretch: stretch[1])
            limit = stretches[at][0] if at < len(stretches) else mapping.start + mapping.size
            if address < limit:
                start = address - (address - mapping.start) % _STEP
                stop = min(mapping.start + round_up(end - mapping.start, _STEP), limit)
                if self._gpu.attempt("cuMemHostRegister", start, stop - start, 0)[0]:
                    return []
                stretches.insert(at, (start, stop))
            parts.append((address, min(end, stretches[at][1]) - address))
            address += parts[-1][1]
        return parts

    def _stretches_of(self, mapping: Mapping) -> list[tuple[int, int]]:
        if mapping not in self._stretches:
            stretches = self._stretches[mapping] = []
            # Unpinning may wait for the GPU, so it is not for whichever thread drops the memory.
            mapping.unmap_through(functools.partial(self._unpin_later, stretches))
        return self._stretches[mapping]

    def _unpin_later(self, stretches: list[tuple[int, int]], unmap: Callable[[], object]) -> None:
        def unpin() -> None:
            self._gpu.tidy(*[("cuMemHostUnregister", start) for start, _ in stretches])
            unmap()

        self._later(unpin)
