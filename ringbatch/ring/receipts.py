"""The batches that a `DataLoader`'s workers have taken from a "block" stream, until their program has had them."""

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from ringbatch.ring.groups import Group
from ringbatch.ring.placement import Run
from ringbatch.ring.window import Excerpt

# In capacities. The spare has room for these beside a full ring, so they never stop the writer.
_MOST_KEPT = 4


class Receipts:
    def __init__(self) -> None:
        self.users = 0  # The program and its workers.
        self.hang_up_on_workers: list[Callable[[], None]] = []
        self.group: Group | None = None
        self.has_no_name = False  # Whether the group's name was made up, so that the next run has another.
        self._open: dict[int, Excerpt] = {}  # By lease.
        self._beyond: dict[int, int] = {}  # The frames of those that found no room, which can only be counted.
        self._frames = 0

    def add(self, lease: int, excerpt: Excerpt, capacity: int) -> None:
        if self._frames + excerpt.frames > _MOST_KEPT * capacity:
            self._beyond[lease] = excerpt.fresh
        else:
            self._open[lease], self._frames = excerpt, self._frames + excerpt.frames

    def settle(self, lease: int) -> None:
        self._beyond.pop(lease, None)
        if excerpt := self._open.pop(lease, None):
            self._frames -= excerpt.frames

    def pinned(self) -> Iterator[Run]:
        return (run for excerpt in self._open.values() for run in excerpt.runs)

    def give_back(self) -> Group | None:
        """The program has gone. Returns the group, if it gets anything."""
        if not (group := self.group) or not (self._open or self._beyond):
            return None
        again = [replace(excerpt, redelivered=True) for excerpt in self._open.values()]
        group.returned = sorted([*again, *group.returned], key=lambda excerpt: excerpt.runs[0].first)
        group.accounted -= sum(self._beyond.values())
        return group
