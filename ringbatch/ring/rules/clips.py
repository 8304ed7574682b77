"""`step=`: windows over each source's unbroken frames."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from ringbatch.ring.placement import Run
from ringbatch.ring.rules.rule import BUDGET, Rule
from ringbatch.ring.settings import ReadOptions
from ringbatch.ring.window import MAX_SOURCES, Excerpt, Stored, Window

# A source whose frames have all left the ring, and which has been silent for this long, is taken to have gone.
_SILENCE = 10_000_000_000


@dataclass
class _Partial:
    """A source's next window, so far. Its frames are pinned, so a fast source can't push out a slow one's."""

    first_seq: int
    next_seq: int
    frames: list[tuple[Stored, int]] = field(default_factory=list)
    seen: int = 0  # How many of them have been in a window.


class Clips(Rule):
    def __init__(self, window: Window, options: ReadOptions, start: int) -> None:
        super().__init__(window, options, start)
        self._partials: OrderedDict[str, _Partial] = OrderedDict()  # The source heard from last comes last.

    def ready(self, stop: int, final: bool, now: float) -> bool:
        self.position = max(self.position, min(self.window.tail, stop))
        limit = min(stop, self.position + BUDGET)
        while not (full := self._full()) and self.position < limit:
            self._add(self.window.find(self.position), self.position)
        self.busy = not full and self.position < stop
        return bool(full)

    def take(self, stop: int) -> Excerpt:
        partial, step, window = self._full(), self.options.step, self.window
        assert partial and step
        frames = partial.frames
        first, last = frames[0][1], frames[-1][1]
        if first >= window.tail and last - first < len(frames):
            clip = window.excerpt(first, last + 1)
        else:
            clip = window.join([window.frame(*frame) for frame in frames])
        clip.fresh, kept = len(frames) - partial.seen, frames[step:]
        partial.frames, partial.seen, partial.first_seq = kept, len(kept), partial.first_seq + step
        return clip

    def pass_over_stale(self, stop: int, final: bool, now: float) -> bool:
        oldest, partial = self.oldest_arrival(now), self._full()
        if not partial or partial.frames[0][0].record.arrival >= oldest:
            return False
        fresh = [frame for frame in partial.frames if frame[0].record.arrival >= oldest]
        partial.frames, partial.seen = fresh, max(0, partial.seen - len(partial.frames) + len(fresh))
        self.position = max(self.position, min(self.window.first_since(oldest), stop))
        return True

    def passed(self) -> int:
        return super().passed() - sum(len(partial.frames) - partial.seen for partial in self._partials.values())

    def give_up(self, stop: int) -> None:
        super().give_up(stop)
        self._partials.clear()

    def pinned(self) -> Iterator[Run]:
        window, kept = self.window, 0
        newest = window.find(window.head - 1).record.arrival if self._partials else 0
        for name, partial in reversed(list(self._partials.items())):
            kept += len(partial.frames)
            if not partial.frames or partial.frames[0][1] >= window.tail:
                continue
            stored, last = partial.frames[-1]
            if kept > window.capacity or (last < window.tail and newest - stored.record.arrival > _SILENCE):
                del self._partials[name]
            else:
                yield from (window.frame(*frame).runs[0] for frame in partial.frames if frame[1] < window.tail)

    def forget_lapped(self) -> None:
        for name, partial in list(self._partials.items()):
            if partial.frames and partial.frames[0][1] < self.window.tail:
                del self._partials[name]

    def _full(self) -> _Partial | None:
        partial = next(reversed(self._partials.values()), None)
        return partial if partial and len(partial.frames) == self.options.batch_size else None

    def _add(self, stored: Stored, frame: int) -> None:
        label = stored.record.label
        seq, partial = (label.seq or 0) + frame - stored.first, self._partials.get(label.source)
        if not partial or partial.next_seq != seq:
            partial = self._partials[label.source] = _Partial(seq, seq)
        self._partials.move_to_end(label.source)
        if len(self._partials) > MAX_SOURCES:
            self._partials.popitem(last=False)
        added = [(stored, frame)] if seq >= partial.first_seq else []
        end = len(partial.frames)
        partial.frames[end:], partial.next_seq, self.position = added, seq + 1, frame + 1
