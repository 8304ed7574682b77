"""Any frame of a stream by its row, decoded from the nearest key frame if it is a video's."""

from collections.abc import Callable

from ringbatch.errors import FrameError
from ringbatch.files.recording.decoding import SourceDecoder, decoded_alone
from ringbatch.files.recording.entry import Entry, RecordedStream
from ringbatch.files.recording.index import KEY, VIDEO, Table
from ringbatch.video.bitstream import REFRESH_ROUNDS, begins_refresh

_MAX_CURSORS = 32
# The pictures that each keeps: those that came out early, and those that an overlapping clip will want again.
_MAX_READY = 20


class _Cursor:
    """A decoder that began at the row `start`, so that reading in order decodes each packet once."""

    def __init__(self, start: int, stream: RecordedStream | None) -> None:
        self.start = self.next = start
        self.decoder = SourceDecoder(stream, "")  # Video is decoded at one scale, whoever sent it.
        self.ready: dict[int, Entry | FrameError] = {}
        self.finished = False

    def reaches(self, row: int, start: int) -> bool:
        if isinstance(self.ready.get(row), Entry):
            return True
        ahead = row >= self.next or row in self.decoder.waiting
        return ahead and self.start <= start <= self.next and not self.finished


class Seeker:
    def __init__(self, table: Table, load: Callable[[int], Entry], stream: RecordedStream | None) -> None:
        self._rows, self._load, self._stream = table.rows, load, stream
        self._cursors: dict[int, _Cursor] = {}  # By source.
        self._refreshing: dict[int, bool] = {}  # By the row of a key frame.

    def at(self, row: int) -> Entry:
        """With an image in the place of a packet."""
        if self._rows["flags"][row] & VIDEO:
            found = self._from_video(row)
        else:
            found = decoded_alone(entry, self._stream) if (entry := self._load(row)).packet else entry
        if isinstance(found, FrameError):
            raise found
        return found

    def forget(self) -> None:
        """Frees its decoders and their pictures."""
        self._cursors = {}

    def _from_video(self, row: int) -> Entry | FrameError:
        rows, start = self._rows, self._key_before(row)
        if rows["seq"][row] < rows["seq"][start]:
            start = self._key_before(max(0, start - 1))
        for _ in range(REFRESH_ROUNDS):
            earlier = self._key_before(max(0, start - 1))
            start = earlier if rows["source"][earlier] == rows["source"][row] and self._refreshes(start) else start
        # While it is in use it is nobody else's, and after an error or an interrupt it is not used again.
        cursor = self._cursors.pop(source := int(rows["source"][row]), None)
        if not cursor or not cursor.reaches(row, start):
            cursor = _Cursor(start, self._stream)
        while row not in cursor.ready and not cursor.finished:
            while len(cursor.ready) > _MAX_READY:
                del cursor.ready[next(iter(cursor.ready))]
            at, cursor.next = cursor.next, cursor.next + 1
            there = at < len(rows) and rows["source"][at] == source
            if there and not rows["flags"][at] & VIDEO:
                continue
            entry = self._following(at, row) if there else None
            cursor.finished = not (entry and entry.packet)
            cursor.ready |= cursor.decoder.feed(at, entry) if entry and entry.packet else cursor.decoder.flush()
        if len(self._cursors) >= _MAX_CURSORS:
            self._cursors.pop(next(iter(self._cursors)), None)
        found = cursor.ready.get(row) or FrameError("the recording's index is damaged.")
        self._cursors[source] = cursor
        return found

    def _refreshes(self, row: int) -> bool:
        if row not in self._refreshing:
            packet = self._load(row).packet
            self._refreshing[row] = bool(packet and begins_refresh(packet.encoding, packet.data))
        return self._refreshing[row]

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
