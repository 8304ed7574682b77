"""Records a daemon's streams as they come."""

import contextlib
import heapq
import select
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from ringbatch.errors import ConfigError, EndOfStream, ResourceError
from ringbatch.files.recording.entry import Entry, RecordedStream
from ringbatch.files.recording.input_link import InputLink, WallClock
from ringbatch.files.recording.ring_link import BATCHES_IN_RING, RingLink
from ringbatch.files.recording.series import Series
from ringbatch.files.recording.writer import CHUNK_SECONDS, FORMATS, WriteOptions, Writer
from ringbatch.frames.check import Offer
from ringbatch.protocol.input_messages import ReadInput
from ringbatch.ring.settings import ReadOptions
from ringbatch.transform.conversion import ConvertingSpec
from ringbatch.transform.packets import decoding_spec

_BATCH_BYTES = 8 << 20
_MAX_BATCH = 256
_MAX_WAIT = 0.02
_ARRIVAL = attrgetter("arrival")


class _Frames:
    """A stream's frames, as its ring holds them."""

    def __init__(self, name: str, stream: str, about: Mapping[str, Any], recorded: RecordedStream, clock: WallClock):
        self._name, self._stream, self._spec, self._clock = name, stream, recorded.spec, clock
        self._recorded, self._stored = recorded, recorded.stored
        self.missed = 0
        size = max(1, min(_BATCH_BYTES // self._spec.max_bytes, _MAX_BATCH, about["capacity"] // BATCHES_IN_RING))
        copy = self._needs_bytes() or about["hold"] < 4 * size
        self.ring = RingLink(name, stream, self._spec, ReadOptions.checked(size, _MAX_WAIT, copy=copy), clock)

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
        request = ReadInput(self._stream, None, True, not isinstance(self._spec, ConvertingSpec))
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
        self._first: dict[str, Entry] = {}  # Of each source's input.
        self._leading = set[str]()  # Those that have sent nothing that is shown after their first.

    def _lacks(self, entry: Entry) -> bool:
        """Whether a frame of the ring must stand in for its input. It counts those that have neither."""
        first = self._first.get(entry.label.source)
        if first and (entry.arrival >= first.arrival or entry.identity == first.identity):
            return False
        if self.ring.blocks or not (link := self._link):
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
        return replace(entry, fields={name: Offer(one.dtype, one.array.copy()) for name, one in entry.fields.items()})


def record(
    name: str,
    running: Mapping[str, Any],
    options: WriteOptions,
    writer: Writer | Series,
    ready: Callable[[], None],
    stop: Callable[[], bool],
) -> int:
    """Until every stream has ended, or `stop` says so. Returns how many frames it was too slow for."""
    clock, readers = WallClock(), list[_Frames]()
    with contextlib.ExitStack() as stack:
        for stream, recorded in options.streams.items():
            differs = isinstance(recorded.spec, ConvertingSpec) or decoding_spec(recorded.spec)
            as_input = FORMATS[options.format].keeps_input and differs and not recorded.parent
            reader = (_Input if as_input else _Frames)(name, stream, running[stream], recorded, clock)
            stack.callback(reader.close)
            readers.append(reader)
        everyone, chunk_ends = list(readers), time.monotonic() + CHUNK_SECONDS
        ready()
        while readers and not stop():
            each = []
            try:
                for reader in _answered(readers):
                    try:
                        if batch := reader.ring.take(0):
                            each.append(reader.entries(batch))
                    except EndOfStream:
                        each.append(reader.rest())
                        readers.remove(reader)
                        reader.close()
            except ConfigError:  # A stream has changed. What came before that still belongs in the file.
                _write(each, writer)
                _write([reader.rest() for reader in readers], writer)
                raise
            _write(each, writer)
            if time.monotonic() >= chunk_ends:
                writer.end_chunk()
                chunk_ends = time.monotonic() + CHUNK_SECONDS
        _write([reader.rest() for reader in readers], writer)
    return sum(reader.missed for reader in everyone)


def _answered(readers: list[_Frames]) -> list[_Frames]:
    """Asks each ring for a batch, and waits a little for the first answer."""
    poll, asking = select.poll(), {}
    for reader in readers:
        reader.ring.ask()
        if (descriptor := reader.ring.descriptor) is not None:
            asking[descriptor] = reader
            poll.register(descriptor, select.POLLIN)
    return [asking[descriptor] for descriptor, _ in poll.poll(CHUNK_SECONDS * 200)]


def _write(each: list[Iterable[Entry]], writer: Writer | Series) -> None:
    for entry in heapq.merge(*each, key=_ARRIVAL):
        writer.write(entry)
