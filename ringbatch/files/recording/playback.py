"""Decodes a recording's entries in order, with a decoder for each source."""

from collections.abc import Iterable, Iterator, Mapping

from ringbatch.errors import FrameError
from ringbatch.files.recording.decoding import SourceDecoder
from ringbatch.files.recording.entry import Entry, RecordedStream
from ringbatch.files.source import OnError

# Past this many, the source that has been silent longest goes on at its next key frame.
_MAX_DECODERS = 512


class Playback:
    """`streams` say what each stream's images are for."""

    def __init__(self, streams: Mapping[str, RecordedStream | None], on_error: OnError) -> None:
        self._streams, self._on_error = streams, on_error
        self._decoders: dict[tuple[str, str], SourceDecoder] = {}
        self._first_keys: dict[tuple[str, str], int] = {}  # Each video's first seq, until its second key frame.

    def feed(self, entry: Entry) -> Iterator[Entry]:
        """The frames that are ready, with an image in the place of each packet."""
        decoder = self._decoders.pop(key := (entry.stream, entry.label.source), None)
        if not entry.packet:
            yield from self._whole(decoder.flush()) if decoder else ()
            yield entry
            return
        if len(self._decoders) >= _MAX_DECODERS:
            yield from self._whole(self._decoders.pop(next(iter(self._decoders))).flush())
        decoder = self._decoders[key] = decoder or SourceDecoder(self._streams[entry.stream], key[1])
        if entry.key and entry.is_video:
            self._first_keys[key] = 0 if decoder.fed else entry.seq
        if entry.is_video and entry.seq < self._first_keys.get(key, 0):  # It needs the key frame before the first.
            entry = entry.unshown()
        yield from self._whole(decoder.feed(decoder.fed, entry))

    def flush(self) -> Iterator[Entry]:
        decoders, self._decoders = self._decoders, {}
        for decoder in decoders.values():
            yield from self._whole(decoder.flush())

    def all(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        for entry in entries:
            yield from self.feed(entry)
        yield from self.flush()

    def _whole(self, settled: Mapping[int, Entry | FrameError]) -> Iterator[Entry]:
        for found in settled.values():
            if isinstance(found, FrameError):
                self._on_error(found)
            else:
                yield found
