"""A topic of a user's bag, with the same random access as a recording's stream."""

import contextlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringbatch.errors import FrameError
from ringbatch.files import columns
from ringbatch.files.bags.bag import Bag
from ringbatch.files.picture import Picture
from ringbatch.files.recording import index
from ringbatch.files.recording.entry import Entry
from ringbatch.files.recording.fitting import converted
from ringbatch.files.recording.seeking import Seeker
from ringbatch.files.ros import images
from ringbatch.files.source import unreadable
from ringbatch.frames.check import Offer
from ringbatch.frames.chunk import Label
from ringbatch.frames.packet import Packet
from ringbatch.frames.spec import Spec
from ringbatch.transform.conversion import ConvertingSpec, converting
from ringbatch.video.bitstream import AccessUnits
from ringbatch.video.decoder import Coded, Decoder


class BagFrames:
    """A frame's source is the topic, and its seq is its number."""

    def __init__(self, path: Path, topic: str | None, spec: Any, convert: Any, fields: str | None) -> None:
        self._arguments = path.absolute(), topic, spec, convert, fields
        self._bag, self._choice = Bag(path, topic, fields), columns.parse_choice(fields)
        self.spec = converting(self._bag.natural_spec() if spec is None else Spec.parse(spec), convert)
        self._picture = Picture(self.spec) if self._bag.pictures else None
        self._places = self._bag.places()
        self._stamps: NDArray[np.int64] | None = None
        first = next((message for _, message, _ in self._messages()), None)
        self._codec, self._color = images.video_codec(first), images.color_in_luma(first)
        # For some rows of a video: the bytes that must go before its message's, and whether no picture is missing.
        self._leads: dict[int, tuple[bytes, bool]] = {}
        rows = np.zeros(len(self._places), index.ROW)
        rows["seq"], rows["flags"] = np.arange(len(rows)), index.KEY | index.SHOWN
        if self._codec:
            rows = self._index_video(rows, self._codec)
        self.table = index.table_of(rows)
        self.seeker = Seeker(self.table, self._packet, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return BagFrames, self._arguments

    def seqs(self) -> Any:
        return np.arange(len(self.table.frames))

    def stamps(self) -> NDArray[np.int64]:
        """It reads the topic once. A damaged message has its time of recording."""
        if self._stamps is None:
            stamps = self._places[:, 1].copy()
            for row, _, stamp in self._messages():
                stamps[row] = stamp
            self._stamps = stamps[self.table.frames]
        return self._stamps

    def sources(self) -> dict[str, NDArray[Any]]:
        return {self._bag.name: np.arange(len(self.table.frames))}

    def at(self, number: int) -> Entry:
        row = int(self.table.frames[number])
        try:
            if self._codec:
                entry = self.seeker.at(row)
                stamp = entry.stamp
                data: Any = images.as_published(entry.fields[""].array, self._color)
            else:
                data, stamp = self._bag.decode(*self._bag.message_at(self._places[row]))
            frame = self._picture.fit(data) if self._picture else columns.fit(data, self.spec, self._choice)
            arrays = frame if isinstance(frame, dict) else {self.spec.names[0]: frame}
            fields = {name: Offer(array.dtype.name, array) for name, array in arrays.items()}
            entry = Entry(self._bag.name, stamp, Label(self._bag.name, number, stamp), fields)
            return converted(entry, self.spec) if isinstance(self.spec, ConvertingSpec) else entry
        except FrameError as error:
            raise unreadable(f"{self._arguments[0].name}, {self._bag.name}, frame {number}", error) from None

    def _messages(self) -> Any:
        for row, place in enumerate(self._places):
            try:
                yield row, *self._bag.message_at(place)
            except FrameError:
                continue  # It raises again when it is asked for.

    def _index_video(self, rows: Any, encoding: str) -> Any:
        """A bag doesn't mark key frames, so this reads the topic once. Only messages with a picture keep their rows."""
        rows["flags"], rows["seq"] = index.VIDEO | index.SHOWN, (1 << 63) - 1
        units, keeps, left_out, first_key = AccessUnits(encoding), np.ones(len(rows), bool), 0, None
        for row, message, stamp in self._messages():
            unit, rows["seq"][row] = units.read(data := bytes(message.data)), stamp
            rows["flags"][row] |= index.KEY * unit.key
            if not unit.has_picture:
                keeps[row], left_out = False, left_out + 1
            elif not unit.follows or len(unit.data) > len(data):
                self._leads[row - left_out] = unit.data[: len(unit.data) - len(data)], unit.follows
            if unit.key and first_key is None:
                first_key = row - left_out if unit.refreshes else len(rows)
        self._places, rows = self._places[keeps], rows[keeps]
        decoder = Decoder()
        for row in range(len(rows) if first_key is None else first_key, len(rows)):
            with contextlib.suppress(FrameError):
                data, is_key = self._data_of(row)[0], bool(rows["flags"][row] & index.KEY)
                if whole := [
                    run for run in decoder.decode(Coded(row, encoding, data, is_key)) if isinstance(run, list)
                ]:
                    rows["flags"][: min(picture.token for picture in whole[0])] &= index.KEY | index.VIDEO
                    break
        return rows

    def _data_of(self, row: int) -> tuple[bytes, int]:
        message, stamp = self._bag.message_at(self._places[row])
        return self._leads.get(row, (b"",))[0] + bytes(message.data), stamp

    def _packet(self, row: int) -> Entry:
        (data, stamp), key = self._data_of(row), bool(self.table.rows["flags"][row] & index.KEY)
        label, follows = Label(self._bag.name, row, stamp), self._leads.get(row, (b"", True))[1]
        return Entry(self._bag.name, stamp, label, {}, False, Packet(str(self._codec), data, label, key), not follows)
