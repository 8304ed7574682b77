"""Decodes a recording's entries in order, with a decoder for each source."""

from collections.abc import Iterable, Iterator, Mapping

from ringbatch.errors import FrameError, quoted
from ringbatch.files.recording.decoding import SourceDecoder
from ringbatch.files.recording.entry import Entry
from ringbatch.files.source import OnError
from ringbatch.frames.spec import Spec

# Past this many, the source that has been silent longest goes on at its next key frame.
_MAX_DECODERS = 128
# More packets than a decoder holds back.
MAX_DELAY = 64


class Playback:
    """`specs` say what each stream's images are for, which may allow a JPEG to be decoded at a smaller scale."""

    def __init__(self, specs: Mapping[str, Spec | None], on_error: OnError) -> None:
        self._specs, self._on_error = specs, on_error
        self._decoders: dict[tuple[str, str], SourceDecoder] = {}

    def feed(self, entry: Entry) -> list[Entry]:
        """The frames that are ready, with an image in the place of each packet."""
        key = entry.stream, entry.label.source
        decoder, ready = self._decoders.pop(key, None), list[Entry]()
        if decoder and not decoder.takes(entry):
            decoder, ready = None, decoder.flush()
        if not entry.packet:
            return [*ready, entry]
        if not decoder and not entry.key:
            self._report(entry, "its key frame is missing")
            return ready
        if len(self._decoders) >= _MAX_DECODERS:
            ready += self._decoders.pop(next(iter(self._decoders))).flush()
        decoder = self._decoders[key] = decoder or SourceDecoder(entry.packet.encoding, self._specs[entry.stream])
        return ready + decoder.feed(entry)

    def flush(self) -> list[Entry]:
        decoders, self._decoders = self._decoders, {}
        return [entry for decoder in decoders.values() for entry in decoder.flush()]

    def all(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        for entry in entries:
            yield from self.feed(entry)
        yield from self.flush()

    def _report(self, entry: Entry, cause: str) -> None:
        if entry.shown:
            self._on_error(FrameError(f"can't decode frame {entry.seq} of {quoted(entry.label.source)}: {cause}."))
