"""A topic of a user's bag, with the same random access as a recording's stream."""

import contextlib
from pathlib import Path
from typing import Any

import numpy as np

from ringbatch.errors import FrameError, import_extra
from ringbatch.files import columns
from ringbatch.files.bags.bag import Bag
from ringbatch.files.picture import Picture
from ringbatch.files.recording import index
from ringbatch.files.recording.entry import Entry
from ringbatch.files.recording.fitting import converted
from ringbatch.files.recording.seeking import Seeker
from ringbatch.files.ros import images
from ringbatch.files.source import unreadable
from ringbatch.files.video.decoding import packet_of
from ringbatch.frames.check import Offer
from ringbatch.frames.chunk import Label
from ringbatch.frames.packet import Packet
from ringbatch.frames.spec import Spec
from ringbatch.transform.conversion import ConvertingSpec, converting
from ringbatch.transform.images import MAX_PIXELS


class BagFrames:
    """A frame's source is the topic, and its seq is its number."""

    def __init__(self, path: Path, topic: str | None, spec: Any, convert: Any, fields: str | None) -> None:
        self._arguments = path.absolute(), topic, spec, convert, fields
        self._bag, self._choice = Bag(path, topic, fields), columns.parse_choice(fields)
        self.spec = converting(self._bag.natural_spec() if spec is None else Spec.parse(spec), convert)
        self._picture = Picture(self.spec) if self._bag.pictures else None
        self._places = self._bag.places()
        rows = np.zeros(len(self._places), index.ROW)
        rows["seq"], rows["flags"] = np.arange(len(rows)), index.KEY | index.SHOWN
        self._codec = next((images.video_codec(message) for _, message, _ in self._messages()), None)
        if self._codec:
            self._find_key_frames(rows, self._codec)
        self.table = index.table_of(rows)
        self._seeker = Seeker(self.table, self._packet, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return BagFrames, self._arguments

    def seqs(self) -> Any:
        return np.arange(len(self.table.frames))

    def at(self, number: int) -> Entry:
        row = int(self.table.frames[number])
        try:
            if self._codec:
                entry = self._seeker.at(row)
                data, stamp = entry.fields[""].array, entry.stamp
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

    def _find_key_frames(self, rows: Any, name: str) -> None:
        """A bag doesn't mark them, so this reads the topic once. A key frame is one that a new decoder can give."""
        av = import_extra("av", "video")
        rows["flags"], rows["seq"] = index.VIDEO | index.SHOWN, (1 << 63) - 1
        for row, message, stamp in self._messages():
            codec, rows["seq"][row] = av.CodecContext.create(name, "r"), stamp
            codec.skip_frame, codec.thread_count, codec.options = "NONKEY", 1, {"max_pixels": str(MAX_PIXELS)}
            with contextlib.suppress(av.FFmpegError):
                if any(frame.key_frame for frame in codec.decode(packet_of(message.data)) + codec.decode(None)):
                    rows["flags"][row] |= index.KEY

    def _packet(self, row: int) -> Entry:
        message, stamp = self._bag.message_at(self._places[row])
        label, key = Label(self._bag.name, row, stamp), bool(self.table.rows["flags"][row] & index.KEY)
        return Entry(self._bag.name, stamp, label, {}, False, Packet(str(self._codec), bytes(message.data), label, key))
