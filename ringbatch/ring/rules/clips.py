"""`step=`: windows over each source's unbroken frames."""

from collections import deque
from dataclasses import dataclass, field

from ringbatch.ring.rules.rule import Rule
from ringbatch.ring.settings import ReadOptions
from ringbatch.ring.window import MAX_SOURCES, Excerpt, Window

# A source whose frames have all left the ring, and which has been silent for this long, is taken to have gone.
_SILENCE = 10.0


@dataclass
class _Partial:
    """A source's next window, so far. Its frames are pinned, so a fast source can't push out a slow one's."""

    frames: deque[Excerpt] = field(default_factory=deque)
    unseen: int = 0  # How many of them have been in no window yet.
    to_skip: int = 0
    next_seq: int = -1


class Clips(Rule):
    def __init__(self, window: Window, options: ReadOptions) -> None:
        super().__init__(window, options)
        self._partials: dict[str, _Partial] = {}  # The source heard from last comes last.
        self._pinned = 0
        self._full: _Partial | None = None

    def ready(self, stop: int, final: bool, now: float) -> bool:
        self.skip_to(min(self.window.tail, stop))
        while not self._full and self.position < stop:
            self._add(self.window.excerpt(self.position, self.position + 1))
            self.position += 1
        if final and not self._full:
            self.close()
        return bool(self._full)

    def take(self, stop: int) -> Excerpt:
        partial, step, self._full = self._full, self.options.step, None
        assert partial and step
        first, last = partial.frames[0].runs[0].first, partial.frames[-1].runs[0].first
        unmixed = first >= self.window.tail and last - first < len(partial.frames)
        clip = self.window.excerpt(first, last + 1) if unmixed else self.window.join(partial.frames)
        partial.unseen, partial.to_skip = 0, max(0, step - clip.frames)
        self._unpin(partial, min(step, clip.frames))
        return clip

    def close(self) -> None:
        self._full = None
        while self._partials:
            self._forget(next(iter(self._partials)))

    def _add(self, frame: Excerpt) -> None:
        (record,) = frame.records
        if record.source in self._partials and self._partials[record.source].next_seq != record.seq:
            self._forget(record.source)
        partial = self._partials[record.source] = self._partials.pop(record.source, _Partial())
        partial.next_seq = record.seq + 1
        if partial.to_skip:
            partial.to_skip -= 1
            self.missed += 1
            return
        self.window.placement.pin(frame.runs, +1)
        self._pinned += 1
        partial.frames.append(frame)
        partial.unseen += 1
        if len(partial.frames) == self.options.batch_size:
            self._full = partial
        while (stalest := next(iter(self._partials))) != record.source and self._must_go(stalest, record.arrival):
            self._forget(stalest)

    def _must_go(self, source: str, now_ns: int) -> bool:
        frames = self._partials[source].frames
        if self._pinned > self.window.capacity or len(self._partials) > MAX_SOURCES:
            return True
        if not frames:
            return False
        (newest,) = frames[-1].records
        return newest.first < self.window.tail and now_ns - newest.arrival > _SILENCE * 1e9

    def _forget(self, source: str) -> None:
        partial = self._partials.pop(source)
        self.missed += partial.unseen
        self._unpin(partial, len(partial.frames))

    def _unpin(self, partial: _Partial, count: int) -> None:
        self._pinned -= count
        for _ in range(count):
            self.window.placement.pin(partial.frames.popleft().runs, -1)
