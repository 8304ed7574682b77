"""Counts what each source of a stream has sent, by its `seq`: frames, the gaps between them, and duplicates."""

from collections import OrderedDict
from dataclasses import dataclass

from ringbatch.frames.chunk import Chunk
from ringbatch.ring.window import MAX_SOURCES

# Past this many, the session that has been silent longest is forgotten, and its duplicates would pass.
MAX_SESSIONS = 16384


@dataclass
class Counts:
    frames: int = 0
    gaps: int = 0
    duplicates: int = 0


@dataclass
class Sender:
    """One life of a source. Without a session, a `seq` that goes back may be a restart, so it is no duplicate."""

    source: str
    session: str | None
    next_seq: int


class SeqTracker:
    def __init__(self) -> None:
        self.sources: OrderedDict[str, Counts] = OrderedDict()
        self.gaps = self.duplicates = 0  # These still count the sources that were forgotten.
        self._senders: OrderedDict[tuple[str, str | None], Sender] = OrderedDict()

    def sender(self, source: str, session: str | None, first_seq: int) -> Sender:
        key = source, session
        if key in self._senders:
            self._senders.move_to_end(key)
        else:
            self._senders[key] = Sender(source, session, first_seq)
            if len(self._senders) > MAX_SESSIONS:
                self._senders.popitem(last=False)
        return self._senders[key]

    def fresh(self, chunk: Chunk, sender: Sender | None = None) -> Chunk:
        """The frames of a chunk that have not come before."""
        label = chunk.label
        sender = sender or self.sender(label.source, label.session, label.seq or 0)
        counts = self._counts(label.source)
        ahead = 0 if label.seq is None else label.seq - sender.next_seq
        if ahead < 0 and sender.session is not None:
            repeated, ahead = min(-ahead, chunk.count), 0
            counts.duplicates += repeated
            self.duplicates += repeated
            chunk = chunk.part(repeated, chunk.count)
        elif ahead > 0:
            counts.gaps += ahead
            self.gaps += ahead
        counts.frames += chunk.count
        sender.next_seq += ahead + chunk.count
        return chunk

    def _counts(self, source: str) -> Counts:
        if source in self.sources:
            self.sources.move_to_end(source)
        else:
            self.sources[source] = Counts()
            if len(self.sources) > MAX_SOURCES:
                self.sources.popitem(last=False)
        return self.sources[source]
