"""Sends a file's entries to a daemon, under their own sources, seqs, stamps, meta and info."""

import contextlib
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from ringbatch.errors import FrameError, ResourceError
from ringbatch.files.recording.entry import Entry, RecordedStream
from ringbatch.files.recording.fitting import Fitter, converted, offers_for
from ringbatch.files.recording.playback import Playback
from ringbatch.files.source import OnError
from ringbatch.frames.check import FrameCheck
from ringbatch.frames.chunk import Chunk
from ringbatch.frames.spec import Spec
from ringbatch.producer.producer import Producer
from ringbatch.transform.conversion import ConvertingSpec, converting

# Each has a lane. Past this many, the one that has been silent longest is closed.
_MAX_OPEN = 128


def to_send(
    streams: Mapping[str, RecordedStream], wanted: Sequence[str], target: Mapping[str, Any] | None
) -> list[str]:
    """Without the streams that the target derives from others among them. `target` is its status, if known."""
    chosen = [stream for stream in wanted or streams if stream in streams]

    def follows(stream: str) -> bool:
        for _ in range(len(streams) + len(target or ())):
            about = streams.get(stream)
            if not (parent := target[stream]["from"] if target and stream in target else about and about.parent):
                break
            if (stream := parent) in chosen:
                return True
        return False

    return [stream for stream in chosen if not follows(stream)]


def entries_for(
    streams: Mapping[str, RecordedStream], chosen: Sequence[str], entries: Iterable[Entry], on_error: OnError
) -> Iterator[Entry]:
    """Those of the chosen streams. The frames of one that the file left out are made again."""
    fitters = [Fitter(streams, stream) for stream in chosen if not streams[stream].stored]
    playback = Playback({fitter.stored: fitter.decoded_for for fitter in fitters}, on_error)

    def derived(frames: Iterable[Entry]) -> Iterator[Entry]:
        for frame in frames:
            yield from (replace(one.live(frame), stream=one.stream) for one in fitters if one.stored == frame.stream)

    for entry in entries:
        if entry.stream in chosen or entry.stream not in streams:
            yield entry
        if any(fitter.stored == entry.stream for fitter in fitters):
            yield from derived(playback.feed(entry))
    yield from derived(playback.flush())


class ReplayProducer(Producer):
    """One life of one source. Frames that are as a ring held them are not converted again."""

    def __init__(self, name: str, entry: Entry, options: dict[str, Any]) -> None:
        self._sends_finished_frames, self._sends_packets = entry.finished, bool(entry.packet)
        self._first_seq = entry.seq
        super().__init__(name, entry.stream, source=entry.label.source, **options)

    def can_send(self, entry: Entry) -> bool:
        same_kind = (entry.finished, bool(entry.packet)) == (self._sends_finished_frames, self._sends_packets)
        return same_kind and (self._sends_packets or entry.seq >= self._link.seq)

    def ring_spec(self) -> Spec:
        """With the stream's recipes, even if its own frames skip them."""
        assert self._link.check
        return converting(Spec(self._link.check.spec.fields), self._link.convert)

    def send(self, entry: Entry) -> None:
        def admit(check: FrameCheck, *_: object) -> list[Chunk]:
            chunk = check.admit(offers_for(check, entry), entry.label)
            if chunk.count != 1:
                raise check.refusal(self.source, f"{chunk.count} frames at once.")
            return [chunk]

        if entry.packet:
            self._push_packet(entry.packet, math.inf)
        else:
            self._link.seq = entry.seq
            self._submit(admit, None, 0, None, math.inf)


class Player:
    """Frames that the daemon takes but can't decode or write go to `on_error`.

    A file that `keeps_input` may begin with converted frames. They follow a changed recipe, as the rest does.
    """

    def __init__(
        self,
        name: str,
        streams: Mapping[str, RecordedStream],
        timeout: float,
        on_error: OnError,
        keeps_input: bool,
        **options: Any,
    ) -> None:
        self._name, self._streams, self._timeout, self._options = name, streams, timeout, options
        self._on_error, self._keeps_input = on_error, keeps_input
        self._producers: dict[tuple[str, str], ReplayProducer] = {}
        self._last: dict[str, ReplayProducer] = {}  # By stream.
        self._plain = set[str]()  # The streams that were found not to convert.
        self.failed = 0

    def play(self, entry: Entry) -> None:
        is_raw_input, key = not entry.finished and not entry.packet, (entry.stream, entry.label.source)
        if is_raw_input and entry.stream in self._plain:
            return self.play(converted(entry, self._streams[entry.stream].spec))
        if key in self._producers and not self._producers[key].can_send(entry):  # As when its sender had restarted.
            self._retire(key)
        if key not in self._producers:
            if len(self._producers) >= _MAX_OPEN:
                self._retire(next(iter(self._producers)))
            self._producers[key] = ReplayProducer(self._name, entry, self._options)
            if not isinstance(self._producers[key].connect(self._timeout), ConvertingSpec) and is_raw_input:
                self._plain.add(entry.stream)
                return self.play(entry)
        producer = self._producers[key] = self._producers.pop(key)
        if (last := self._last.get(key[0], producer)) is not producer:
            self._flush(last)  # Else the two sources' frames could change places.
        self._last[key[0]] = producer
        producer.send(self._refitted(entry, producer) if self._keeps_input and entry.finished else entry)

    def finish(self, end: bool) -> None:
        for key, producer in list(self._producers.items()):
            if producer is not self._last.get(key[0]):
                self._retire(key)
        for key, producer in list(self._producers.items()):
            self._flush(producer)
            if end:
                producer.end()
            self._retire(key)

    def __enter__(self) -> "Player":
        return self

    def __exit__(self, *failure: object) -> None:
        with contextlib.ExitStack() as stack:
            for producer in self._producers.values():
                stack.callback(producer.__exit__, *failure)

    def _refitted(self, entry: Entry, producer: ReplayProducer) -> Entry:
        recorded, target = self._streams.get(entry.stream), producer.ring_spec()
        if recorded and recorded.stored and _makes_other_frames(target, recorded.spec):
            return Fitter(self._streams, entry.stream).for_model(entry, target)
        return entry

    def _flush(self, producer: ReplayProducer) -> None:
        before = producer._reported
        try:
            producer.flush()
        except ResourceError as error:
            if producer._reported == before:
                raise
            self.failed += producer._reported - before
            self._on_error(FrameError(str(error)))

    def _retire(self, key: tuple[str, str]) -> None:
        with (producer := self._producers.pop(key)):
            self._flush(producer)
        if self._last.get(key[0]) is producer:
            del self._last[key[0]]


def _makes_other_frames(one: Spec, other: Spec) -> bool:
    if not isinstance(one, ConvertingSpec) or not isinstance(other, ConvertingSpec):
        return False
    look = operator.attrgetter("to", "resize", "fill", "scale", "mean", "std", "crop_fraction", "view")
    looks = [[recipe and look(recipe) for recipe in spec.recipes] for spec in (one, other)]
    return one.fields != other.fields or looks[0] != looks[1]
