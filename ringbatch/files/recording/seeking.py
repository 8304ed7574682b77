"""Any frame of a stream by its number, decoded from the nearest key frame if it is a video's."""

import os
from collections.abc import Callable

from ringbatch.errors import FrameError, quoted
from ringbatch.files.recording.decoding import SourceDecoder
from ringbatch.files.recording.entry import Entry
from ringbatch.files.recording.index import KEY, VIDEO, Table
from ringbatch.files.recording.playback import MAX_DELAY
from ringbatch.frames.chunk import Label
from ringbatch.frames.spec import Spec

_MAX_CURSORS = 32
# The pictures that each keeps: those that came out early, and those that an overlapping clip will want again.
_MAX_READY = 20


class _Cursor:
    """A decoder that began at the row `start`, so that reading in order decodes each packet once."""

    def __init__(self, start: int, decoder: SourceDecoder) -> None:
        self.start = self.next = start
        self.decoder = decoder
        self.waiting: dict[int, Label] = {}  # By row.
        self.ready: dict[int, Entry] = {}
        self.finished = False

    def take(self, entries: list[Entry]) -> None:
        for entry in entries:
            row = next(row for row, label in self.waiting.items() if label is entry.label)
            del self.waiting[row]
            self.ready[row] = entry

    def reaches(self, row: int, start: int) -> bool:
        ahead = row >= self.next or row in self.waiting
        return row in self.ready or (self.start <= start <= self.next and ahead and not self.finished)


class Seeker:
    def __init__(self, table: Table, load: Callable[[int], Entry], spec: Spec | None) -> None:
        self._rows, self._load, self._spec = table.rows, load, spec
        self._cursors: dict[tuple[int, int], _Cursor] = {}  # By process and source.

    def at(self, row: int) -> Entry:
        """With an image in the place of a packet."""
        if self._rows["flags"][row] & VIDEO:
            found = self._from_video(row)
        elif (found := self._load(row)).packet:
            decoder = SourceDecoder(found.packet.encoding, self._spec)
            found = next(iter(decoder.feed(found) + decoder.flush()), None)
        if not found:
            entry = self._load(row)
            raise FrameError(f"frame {entry.seq} of {quoted(entry.label.source)} doesn't decode whole.")
        return found

    def _from_video(self, row: int) -> Entry | None:
        rows, start = self._rows, self._key_before(row)
        if rows["seq"][row] < rows["seq"][start]:
            start = self._key_before(start - 1)
        source = int(rows["source"][row])
        cursor = self._cursors.pop((os.getpid(), source), None)  # After an error or an interrupt it is not used again.
        if not cursor or not cursor.reaches(row, start):
            packet = self._load(start).packet
            assert packet
            cursor = _Cursor(start, SourceDecoder(packet.encoding, self._spec))
        while row not in cursor.ready and not cursor.finished:
            while len(cursor.ready) > _MAX_READY:
                del cursor.ready[next(iter(cursor.ready))]
            at, cursor.next = cursor.next, cursor.next + 1
            there = at < min(len(rows), row + MAX_DELAY) and rows["source"][at] == source
            if there and not rows["flags"][at] & VIDEO:
                continue
            if (entry := self._following(at, row) if there else None) and cursor.decoder.takes(entry):
                cursor.waiting[at] = entry.label
                cursor.waiting.pop(at - MAX_DELAY, None)
                cursor.take(cursor.decoder.feed(entry))
            else:
                cursor.finished = True
                cursor.take(cursor.decoder.flush())
        if len(self._cursors) >= _MAX_CURSORS:
            del self._cursors[next(iter(self._cursors))]
        self._cursors[os.getpid(), source] = cursor
        return cursor.ready.get(row)

    def _following(self, at: int, wanted: int) -> Entry | None:
        """Damage after the packet that is wanted only ends the video there."""
        try:
            return self._load(at)
        except FrameError:
            if at <= wanted:
                raise
            return None

    def _key_before(self, row: int) -> int:
        flags = self._rows["flags"]
        while row > 0 and flags[row] & (KEY | VIDEO) != KEY | VIDEO:
            row -= 1
        return row
