"""Records a daemon's streams as they come."""

import contextlib
import heapq
import select
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from ringbatch.errors import ConfigError, EndOfStream, ResourceError
from ringbatch.files.recording.entry import Entry, RecordedStream
from ringbatch.files.recording.input_link import InputLink, WallClock
from ringbatch.files.recording.output import Output
from ringbatch.files.recording.ring_link import BATCHES_IN_RING, RingLink
from ringbatch.files.recording.span import Span
from ringbatch.files.recording.writer import CHUNK_SECONDS, FORMATS
from ringbatch.protocol.input_messages import ReadInput
from ringbatch.ring.settings import ReadOptions
from ringbatch.transform.conversion import ConvertingSpec
from ringbatch.transform.packets import decoding_spec

_BATCH_BYTES = 8 << 20
_MAX_BATCH = 256
_MAX_WAIT = 0.02
# A span's recorder has all of a stream once a request that began after the end has lasted twice this long.
_SPAN_WAIT = 0.01
_ARRIVAL = attrgetter("arrival")


class _Frames:
    """A stream's frames, as its ring holds them."""

    def __init__(
        self,
        name: str,
        stream: str,
        about: Mapping[str, Any],
        recorded: RecordedStream,
        clock: WallClock,
        span: Span | None,
    ) -> None:
        self._name, self._stream, self._spec, self._clock, self._span = name, stream, recorded.spec, clock, span
        self._recorded, self._stored = recorded, recorded.stored
        self.missed = 0
        size = max(1, min(_BATCH_BYTES // self._spec.max_bytes, _MAX_BATCH, about["capacity"] // BATCHES_IN_RING))
        copy = self._needs_bytes() or about["hold"] < 4 * size
        options = ReadOptions.checked(size, _SPAN_WAIT if span else _MAX_WAIT, copy=copy)
        self.ring = RingLink(name, stream, self._spec, options, clock, span.start if span else None)

    def entries(self, batch: list[Entry]) -> Iterable[Entry]:
        if not self._stored:
            return ()
        self.missed += batch[0].missed
        return batch

    def rest(self) -> Iterable[Entry]:
        return ()

    def close(self) -> None:
        self.ring.close()

    def _needs_bytes(self) -> bool:
        return self._stored


class _Input(_Frames):
    """A stream's input. Its consumer sets the pace, and gives the frames whose input had gone before it began."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._waiting: deque[Entry] = deque()
        self._link: InputLink | None = None
        self._resumed = False
        self._use(self._connected())

    def entries(self, batch: list[Entry]) -> Iterable[Entry]:
        self._fetch(until := batch[-1].arrival)
        if self._life != self.ring.life and (not self._link or self._link.lost):
            yield from self._resume()
            self._fetch(until)
        due = [self._waiting.popleft() for _ in range(sum(entry.arrival <= until for entry in self._waiting))]
        ring = [self._kept(one) for one in batch if self._lacks(one)]
        yield from heapq.merge(ring, due, key=_ARRIVAL)

    def rest(self) -> Iterable[Entry]:
        self._fetch(self._clock.at(time.monotonic_ns()), to_the_end=True)
        rest, self._waiting = self._waiting, deque()
        return rest

    def close(self) -> None:
        super().close()
        if self._link:
            self._link.close()

    def _needs_bytes(self) -> bool:
        return False

    def _connected(self) -> InputLink | None:
        """None if a restart has come between, since the next daemon's input says nothing of this one's frames."""
        self._life = self.ring.life
        since = self._span.start if self._span and not self._resumed else None
        request = ReadInput(self._stream, since, True, not isinstance(self._spec, ConvertingSpec), None, True)
        link = InputLink(self._name, request, self._recorded, self._clock)
        if link.welcome.life == self._life:
            return link
        link.close()
        return None

    def _resume(self) -> Iterable[Entry]:
        """The input goes on through a reload by itself, but not through a restart. Gives what is left of it."""
        yield from self.rest()
        self._resumed = True
        try:
            self._use(self._connected())
        except ResourceError:  # It has stopped again, and the ring's frames are all that is left.
            self._use(None)

    def _use(self, link: InputLink | None) -> None:
        if self._link:
            self._link.close()
        self._link, self._began = link, self._clock.at(time.monotonic_ns())
        self._past = link.past() if link else iter(())
        self._first: dict[str, Entry] = {}  # Each source's first input.
        self._leading = set[str]()  # Sources whose only shown frame so far is their first.

    def _lacks(self, entry: Entry) -> bool:
        """Whether a frame of the ring must stand in for its input. It counts those that have neither."""
        first = self._first.get(entry.label.source)
        if first and (entry.arrival >= first.arrival or entry.identity == first.identity):
            return False
        if self.ring.blocks or (self._span and not self._resumed) or not (link := self._link):
            return True
        # A camera's decoded frames would outweigh minutes of its packets, so it is recorded from its next key frame.
        compressed = entry.label.source in link.awaited or (first and first.packet)
        left_out = bool(compressed or (link.welcome.decodes and entry.arrival < self._began))
        self.missed += left_out and self._resumed  # At the start, they leave no hole in the file.
        return not left_out

    def _fetch(self, until: int, to_the_end: bool = False) -> None:
        if not (link := self._link) or (self._waiting and self._waiting[-1].arrival > until and not to_the_end):
            return
        before = link.missed
        for entry in self._past:
            self._add(entry)
            if entry.arrival > until:
                return
        for entry in link.fresh(until):
            self._add(entry)
        self.missed += link.missed - before

    def _add(self, entry: Entry) -> None:
        if not (first := self._first.get(source := entry.label.source)):
            self._first[source] = replace(entry, fields={})
            self._leading.add(source)
        elif source in self._leading and entry.packet and not entry.key and entry.seq < first.seq:
            entry.packet.shown = False  # It is shown before the first key frame, and built on packets that are gone.
        else:
            self._leading.discard(source)
        self._waiting.append(entry)

    def _kept(self, entry: Entry) -> Entry:
        self.missed += entry.missed
        return entry.owned()


class Recorder:
    """With a span, it takes what arrives within that. Else it begins with the oldest frames that the rings have."""

    def __init__(self, name: str, output: Output, span: Span | None, past_ends: bool = False) -> None:
        self._output, self._span, self._past_ends, options = output, span, past_ends, output.options
        clock, self._readers = span.clock if span else WallClock(), list[_Frames]()
        with contextlib.ExitStack() as stack:
            for stream, recorded in options.streams.items():
                differs = isinstance(recorded.spec, ConvertingSpec) or decoding_spec(recorded.spec)
                as_input = FORMATS[options.format].keeps_input and differs and not recorded.parent
                reader = (_Input if as_input else _Frames)(name, stream, output.running[stream], recorded, clock, span)
                stack.callback(reader.close)
                self._readers.append(reader)
            self.close = stack.pop_all().close

    def run(self, stop: Callable[[], bool]) -> int:
        """Until the streams or the span have ended, or `stop` says so. Returns how many frames it was too slow for."""
        readers, chunk_ends = list(self._readers), time.monotonic() + CHUNK_SECONDS
        while readers and not stop():
            each = []
            try:
                for reader in self._answered(readers):
                    entries, is_done = self._take(reader)
                    each.append(_with_rest(entries, reader) if is_done else entries)
                    if is_done:
                        readers.remove(reader)
            except ConfigError:  # A stream has changed. What came before that still belongs in the file.
                self._write(each)
                self._finish(readers)
                raise
            self._write(each)
            if time.monotonic() >= chunk_ends:
                self._output.end_chunk()
                chunk_ends = time.monotonic() + CHUNK_SECONDS
        self._finish(readers)
        return sum(reader.missed for reader in self._readers)

    def _answered(self, readers: list[_Frames]) -> list[_Frames]:
        """Asks each ring for a batch, and waits a little for the first answer."""
        poll, asking = select.poll(), {}
        for reader in readers:
            reader.ring.ask(*((2 * _SPAN_WAIT, self._past_ends) if self._span else ()))
            if (descriptor := reader.ring.descriptor) is not None:
                asking[descriptor] = reader
                poll.register(descriptor, select.POLLIN)
        return [asking[descriptor] for descriptor, _ in poll.poll(CHUNK_SECONDS * 200)] or (
            readers if self._span else []
        )

    def _take(self, reader: _Frames) -> tuple[Iterable[Entry], bool]:
        """Its next entries, and whether they are its last."""
        span, ring = self._span, reader.ring
        try:
            batch = ring.take(0)
        except EndOfStream:
            return (), not self._past_ends or ring.is_removed
        if not span:
            return reader.entries(batch) if batch else (), False
        if not batch:
            return (), ring.is_read_up_to(span.end)
        return reader.entries(batch), span.is_past(batch[-1].arrival)

    def _finish(self, readers: list[_Frames]) -> None:
        self._write([reader.rest() for reader in readers])
        for entry in self._span.rest() if self._span else ():
            self._output.write(entry)

    def _write(self, each: list[Iterable[Entry]]) -> None:
        entries = heapq.merge(*each, key=_ARRIVAL)
        for entry in self._span.chosen(entries) if self._span else entries:
            self._output.write(entry)


def _with_rest(entries: Iterable[Entry], reader: _Frames) -> Iterator[Entry]:
    yield from entries
    yield from reader.rest()
    reader.close()
