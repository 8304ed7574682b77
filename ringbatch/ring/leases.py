"""Which frames consumers hold, and whether the next batch can be a view."""

from itertools import count
from typing import NamedTuple

from ringbatch.ring.coverage import Coverage
from ringbatch.ring.placement import Placement, Run

# A consumer reports the end of a lease with 8 bytes in a pipe of 64 KiB, which must never fill.
MAX_VIEWS = 4096
# How long a writer that may wait does so for a lease that is about to end, before it turns to the spare.
GRACE = 0.05


class Lease(NamedTuple):
    runs: list[Run]
    view: bool


class Holder:
    """The leases of one consumer. They outlive its place in the stream."""

    def __init__(self) -> None:
        self.leases: dict[int, Lease] = {}
        self.views = 0


class Leases:
    def __init__(self, placement: Placement, hold: int) -> None:
        self._placement = placement
        self._hold = hold
        self._viewed = Coverage()
        self._numbers = count(1)
        self._brief: dict[int, float] = {}

    @property
    def held(self) -> int:
        """Frames held as views. One that several consumers hold counts once."""
        return self._viewed.covered

    @property
    def relief(self) -> float:
        """The time until which some bytes are likely to come free."""
        return max(self._brief.values(), default=0.0)

    def allows_view(self, holder: Holder, run: Run) -> bool:
        if holder.views >= MAX_VIEWS:
            return False
        if self.held + run.frames <= self._hold:
            return True
        new = sum(stop - start for start, stop in self._viewed.gaps(run.first, run.first + run.frames))
        # A loop still has its last batch when it is handed the next, so `hold` stretches for that one.
        handing_over = holder.views <= 1 and max(self.held, run.frames) <= self._hold
        return not new or self.held + new <= self._hold or handing_over

    def grant(self, holder: Holder, runs: list[Run], view: bool, now: float) -> int:
        number = next(self._numbers)
        lease = holder.leases[number] = Lease(runs, view)
        self._count(holder, lease, +1)
        if not view or self.held > self._hold:
            self._brief[number] = now + GRACE
        return number

    def release(self, holder: Holder, number: int) -> None:
        if lease := holder.leases.pop(number, None):
            self._count(holder, lease, -1)
            self._brief.pop(number, None)

    def release_all(self, holder: Holder) -> None:
        for number in list(holder.leases):
            self.release(holder, number)

    def _count(self, holder: Holder, lease: Lease, change: int) -> None:
        self._placement.pin(lease.runs, change)
        if lease.view:
            (run,) = lease.runs
            self._viewed.add(run.first, run.first + run.frames, change)
            holder.views += change
