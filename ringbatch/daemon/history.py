"""The last seconds of a stream's input, as that came. No I/O and no clock."""

import heapq
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from itertools import islice
from operator import attrgetter

from msgspec import Struct

from ringbatch.frames.chunk import Chunk
from ringbatch.frames.packet import VIDEO_ENCODINGS, Packet
from ringbatch.video.bitstream import REFRESH_ROUNDS, begins_refresh

# Four minutes of a camera at 8 Mbit/s, or 41 raw 1080p frames.
DEFAULT_BYTES = 256_000_000
# After a pause everything is old at once. Freeing it a little at a time keeps the loop's turns short.
_MOST_EXPIRED = 256
_SWEEP = 1_000_000_000
_ARRIVAL = attrgetter("arrival")


class Kept(Struct, gc=False):
    """It owns its bytes and never changes, so any thread may read it. `size` includes its bookkeeping."""

    arrival: int
    size: int
    item: Chunk | Packet

    @property
    def video_source(self) -> str | None:
        item = self.item
        return item.label.source if isinstance(item, Packet) and item.encoding in VIDEO_ENCODINGS else None

    @property
    def key(self) -> bool:
        """Whether it needs nothing that came before it."""
        return not isinstance(self.item, Packet) or self.item.key


class _Track:
    """It always begins with a key frame, so it is cut only just before another."""

    def __init__(self) -> None:
        self.kept: deque[Kept] = deque()
        self.keys: deque[int] = deque()  # When each arrived.
        self.lead = 0  # How many key frames before its own a picture needs.


class History:
    def __init__(self) -> None:
        self.cap = self.size = self._span = 0
        # One for each source of video, and one for all that stands alone.
        self._tracks: dict[str | None, _Track] = {}
        self._first: int | None = None
        self._capped_at = self._sweep_at = 0

    def resize(self, seconds: float, cap: int, now: int) -> None:
        """It keeps what it has, as far as that fits."""
        self._first = self._first and self.whole_since(now)
        self._span, self.cap = int(min(seconds, 1e9) * 1e9), cap
        self._fit()

    def add(self, kept: Kept) -> None:
        source, now = kept.video_source, kept.arrival
        if not (track := self._tracks.get(source)):
            if not kept.key:
                if self._capped_at and self.is_capped(now):  # Its key frame has gone for lack of room.
                    self._capped_at = now
                return
            track = self._tracks[source] = _Track()
            self._first = self._first or now
        track.kept.append(kept)
        if kept.key:
            track.keys.append(now)
            if source is not None:
                track.lead = _lead_of(kept)
        self.size += kept.size
        if now < self._sweep_at:
            self._expire(source, now - self._span)
        else:
            self._sweep_at = now + _SWEEP
            for each in list(self._tracks):
                self._expire(each, now - self._span)
        self._fit()

    def whole_since(self, now: int) -> int:
        return max(self._first or now, self._capped_at, now - self._span)

    def is_capped(self, now: int) -> bool:
        return self._capped_at == self.whole_since(now)

    def snapshot(self) -> dict[str | None, list[Kept]]:
        return {source: list(track.kept) for source, track in self._tracks.items()}

    def clear(self) -> None:
        """Piece by piece, so that the loop gets its turns while another thread does this."""
        while self._tracks:
            self._cut(next(iter(self._tracks)))

    def _fit(self) -> None:
        while self.size > self.cap:
            oldest = min(self._tracks, key=lambda each: self._tracks[each].keys[0])
            self._capped_at = max(self._capped_at, self._cut(oldest))

    def _expire(self, source: str | None, cutoff: int) -> None:
        kept, keys = self._tracks[source].kept, self._tracks[source].keys
        # A video's packets are needed until its next key frame is too old.
        following = int(source is not None) + self._tracks[source].lead
        for _ in range(_MOST_EXPIRED):
            if not kept or (keys[following] if len(keys) > following else kept[-1].arrival) >= cutoff:
                return
            self._cut(source)

    def _cut(self, source: str | None) -> int:
        """Drops a key frame and all that needs it. Returns when the last of that arrived."""
        track = self._tracks[source]
        track.keys.popleft()
        while True:
            gone = track.kept.popleft()
            self.size -= gone.size
            if not track.kept:
                del self._tracks[source]
            if not track.kept or track.kept[0].key:
                return gone.arrival


def span_of(snapshot: dict[str | None, list[Kept]], since: int, continued: bool) -> Iterator[Kept]:
    """What arrived from `since` on, in order, after the packets that a decoder needs first. It is for any thread.

    If it is to be `continued`, a video that has nothing so new still gives what its next packet will need.
    """
    tracks = []
    for source, track in snapshot.items():
        start = bisect_left(track, since, key=_ARRIVAL)
        if continued and source is not None:
            start = min(start, len(track) - 1)
        while start < len(track) and not track[start].key:
            start -= 1
        if source is not None and start < len(track) and (lead := _lead_of(track[start])):
            start = [at for at in range(start + 1) if track[at].key][-lead - 1 :][0]
        tracks.append(islice(track, start, None))
    return heapq.merge(*tracks, key=_ARRIVAL)


def _lead_of(key: Kept) -> int:
    assert isinstance(key.item, Packet)
    return REFRESH_ROUNDS * begins_refresh(key.item.encoding, key.item.data)
