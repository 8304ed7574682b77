"""Counts what each source of a stream has sent, by its `seq`: frames, the gaps between them, and duplicates."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

from ringbatch.frames.chunk import Chunk, Label, Record
from ringbatch.frames.labels import NO_INFO
from ringbatch.ring.window import MAX_SOURCES

# Past this many, the session that has been silent longest is forgotten, and its duplicates would pass.
MAX_SESSIONS = 16384
# A sender whose seqs jump to and fro could take `gaps` past any integer that a status can hold.
_MAX_COUNT = (1 << 63) - 1


@dataclass
class Counts:
    frames: int = 0
    gaps: int = 0
    duplicates: int = 0
    next_seq: int = 0
    is_retired: bool = False  # It was a camera that a reload has removed, so its silence means nothing.


@dataclass
class Session:
    """One life of a source. If it has no name, a `seq` that goes back may be a restart, so it is no duplicate."""

    name: str | None
    next_seq: int
    failed: int = 0
    info: bytes | None = None  # The last that came.
    origin: int = 0


class SeqTracker:
    def __init__(self) -> None:
        self.sources: OrderedDict[str, Counts] = OrderedDict()
        self.gaps = self.duplicates = 0  # These still count the sources that were forgotten.
        self._sessions: OrderedDict[tuple[str, str | None], Session] = OrderedDict()

    def session(self, source: str, name: str | None, first_seq: int | None) -> Session:
        key = source, name
        if key in self._sessions:
            self._sessions.move_to_end(key)
        else:
            self._sessions[key] = Session(name, self._counts(source).next_seq if first_seq is None else first_seq)
            if len(self._sessions) > MAX_SESSIONS:
                self._sessions.popitem(last=False)
        return self._sessions[key]

    def fresh(self, chunk: Chunk, session: Session) -> Chunk:
        """The frames of a chunk that have not come before, with a seq and their session's `info`."""
        label = chunk.label
        counts = self._counts(label.source)
        seq = counts.next_seq if label.seq is None else label.seq
        ahead = 0 if label.seq is None else seq - session.next_seq
        if label.info or (ahead < 0 and session.name is None):
            session.info = None if label.info == NO_INFO else label.info
        origin = label.origin = label.origin or session.origin
        if label.seq is None or label.info is not session.info:
            chunk.label = Label(label.source, seq, label.stamps, label.meta, label.redelivered, session.info, origin)
        if ahead < 0 and session.name is not None:
            repeated = min(-ahead, chunk.count)
            counts.duplicates += repeated
            self.duplicates += repeated
            chunk, seq = chunk.part(repeated, chunk.count), session.next_seq
        elif ahead > 0:
            self._add_gap(counts, ahead)
        counts.frames, counts.is_retired = counts.frames + chunk.count, False
        counts.next_seq = session.next_seq = seq + chunk.count
        return chunk

    def lose(self, source: str, frames: int) -> None:
        """Frames that came, but never reach the ring."""
        counts = self._counts(source)
        counts.frames = max(0, counts.frames - frames)
        self._add_gap(counts, frames)

    def skip(self, source: str, session: Session, frames: int) -> None:
        """The session's next frames will never come."""
        session.next_seq += frames
        self._add_gap(self._counts(source), frames)

    def retire(self, source: str) -> None:
        if counts := self.sources.get(source):
            counts.is_retired = True

    def uncount(self, source: str) -> None:
        """For a packet that has a seq, but stands for no frame."""
        self._counts(source).frames -= 1

    def lose_all(self, records: Iterable[Record]) -> int:
        """Frames of a ring that no consumer of this stream will get. Returns how many."""
        gaps = self.gaps
        for record in records:
            self.lose(record.label.source, record.frames)
        return self.gaps - gaps

    def _add_gap(self, counts: Counts, frames: int) -> None:
        counts.gaps, self.gaps = min(counts.gaps + frames, _MAX_COUNT), min(self.gaps + frames, _MAX_COUNT)

    def _counts(self, source: str) -> Counts:
        if source in self.sources:
            self.sources.move_to_end(source)
        else:
            self.sources[source] = Counts()
            if len(self.sources) > MAX_SOURCES:
                self.sources.popitem(last=False)
        return self.sources[source]
