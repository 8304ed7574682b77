"""Which frames consumers hold, and whether the next batch can be a view."""

from collections.abc import Iterator
from itertools import count

from msgspec import Struct

from ringbatch.ring.coverage import Coverage
from ringbatch.ring.placement import Placement, Run

# A consumer reports the end of a lease with 8 bytes in a pipe of 64 KiB, which must never fill.
MAX_VIEWS = 4096
# How long a writer that may wait does so for a lease that is about to end, before it turns to the spare.
GRACE = 0.05
_MOST_UNPINNED = 16


class Holder:
    """The leases of one consumer. They outlive its place in the stream."""

    def __init__(self) -> None:
        self.views = 0


class Lease(Struct, gc=False):
    holder: Holder
    runs: list[Run]
    view: bool


class Leases:
    def __init__(self, placement: Placement, hold: int) -> None:
        self.placement = placement  # Only the newest segment is written to, so only it needs pins.
        self.hold = hold
        self._numbers = count(1)
        self.open: dict[int, Lease] = {}
        # These follow from the open leases. Views can be many, so they are pinned once, and not at every seek.
        self._viewed = Coverage()
        self._brief: dict[int, float] = {}
        # Most views end before a writer looks for room, so the newest few are pinned only when that matters.
        self._unpinned: dict[int, Lease] = {}
        self._unpinned_frames = 0

    @property
    def held(self) -> int:
        """Frames held as views. One that several consumers hold counts once."""
        self.pin_views()
        return self._viewed.covered

    @property
    def relief(self) -> float:
        """The time until which some bytes are likely to come free."""
        return max(self._brief.values(), default=0.0)

    def being_copied(self) -> Iterator[Run]:
        for number in self._brief:
            if not (lease := self.open[number]).view:
                yield from lease.runs

    def overdue_copies(self, now: float) -> list[tuple[int, Lease]]:
        return [(n, self.open[n]) for n, due in self._brief.items() if due <= now and not self.open[n].view]

    def pin_views(self) -> None:
        while self._unpinned:
            self._pin(self._unpinned.popitem()[1], +1)
        self._unpinned_frames = 0

    def allows_view(self, holder: Holder, run: Run) -> bool:
        if holder.views >= MAX_VIEWS:
            return False
        if self._viewed.covered + self._unpinned_frames + run.frames <= self.hold:
            return True
        held = self.held
        new = sum(stop - start for start, stop in self._viewed.gaps(run.first, run.first + run.frames))
        # A loop still has its last batch when it is handed the next, so `hold` stretches for that one.
        handing_over = holder.views <= 1 and max(held, run.frames) <= self.hold
        return not new or held + new <= self.hold or handing_over

    def grant(self, holder: Holder, runs: list[Run], view: bool, now: float) -> int:
        number = next(self._numbers)
        lease = self.open[number] = Lease(holder, runs, view)
        if view:
            holder.views += 1
            self._unpinned[number] = lease
            self._unpinned_frames += runs[0].frames
            if self._viewed.covered + self._unpinned_frames > self.hold or len(self._unpinned) > _MOST_UNPINNED:
                self.pin_views()
        if not view or self._viewed.covered > self.hold:
            self._brief[number] = now + GRACE
        return number

    def release(self, holder: Holder, number: int) -> None:
        if (lease := self.open.get(number)) and lease.holder is holder:
            del self.open[number]
            self._brief.pop(number, None)
            holder.views -= lease.view
            if self._unpinned.pop(number, None):
                self._unpinned_frames -= lease.runs[0].frames
            elif lease.view:
                self._pin(lease, -1)

    def release_after(self, holder: Holder, number: int) -> None:
        """Ends the leases that were granted after this one. With 0, it ends all."""
        for later in [later for later, lease in self.open.items() if later > number and lease.holder is holder]:
            self.release(holder, later)

    def repair(self) -> None:
        self.placement.forget_pins()
        self._viewed = Coverage()
        self._brief = {number: 0.0 for number, lease in self.open.items() if not lease.view}
        for lease in self.open.values():
            lease.holder.views = 0
        self._unpinned = {number: lease for number, lease in self.open.items() if lease.view}
        for lease in self._unpinned.values():
            lease.holder.views += 1
        self.pin_views()

    def _pin(self, lease: Lease, change: int) -> None:
        (run,) = lease.runs
        self.placement.pin(lease.runs, change)
        self._viewed.add(run.first, run.first + run.frames, change)
