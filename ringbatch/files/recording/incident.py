"""Saves the seconds before a trigger, and some after it. It is no consumer, so it makes no stream wait."""

import contextlib
import heapq
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter

from ringbatch.errors import Error, ResourceError, checks, quoted
from ringbatch.files.recording.entry import Entry, RecordedStream
from ringbatch.files.recording.fitting import converted
from ringbatch.files.recording.input_link import InputLink, WallClock
from ringbatch.files.recording.output import Output, log_once
from ringbatch.files.recording.playback import Playback
from ringbatch.files.recording.ring_link import held_now
from ringbatch.files.recording.writer import (
    CHUNK_SECONDS,
    FORMATS,
)
from ringbatch.protocol import dialer
from ringbatch.protocol.input_messages import ReadInput

_ARRIVAL = attrgetter("arrival")
_POLL = 0.02
# A history of just the length that is asked for lacks the moment between the trigger and the request.
_SLACK = 0.25
_FOR_EVER = 1e9


def record_last(
    name: str,
    path: str | os.PathLike[str],
    seconds: float | None = None,
    *,
    after: float = 0.0,
    streams: str | Sequence[str] | None = None,
    source: str | Sequence[str] | None = None,
    format: str = "ros2",
    overwrite: bool = False,
) -> dict[str, float]:
    """Saves the last `seconds` of the daemon's streams, or all that it has, and then `after` seconds more.

    Returns how many seconds before the call the file covers, for each stream. Where that is too few, it logs why.
    """
    trigger = time.monotonic_ns()
    seconds, after = None if seconds is None else checks.seconds("seconds", seconds), checks.seconds("after", after)
    output = Output(
        dialer.status(name), path, streams, source, format, overwrite, log_once, last=True, hurried=bool(after)
    )
    with Incident(name, output, trigger, seconds, after) as incident, output:
        covered = incident.save(lambda: False)
    if incident.missed:
        raise ResourceError(f"record_last was too slow for {incident.missed} frames. {path} has the rest.")
    return covered


class Incident:
    """Making one secures what there is to save, so do that before anything slow."""

    def __init__(self, name: str, output: Output, trigger: int, seconds: float | None, after: float) -> None:
        running, options, self._output = output.running, output.options, output
        self._name, self._running, self._streams, self._note = name, running, options.streams, options.note
        self._trigger, self._seconds, self._clock = trigger, seconds, WallClock()
        self._since = 0 if seconds is None else max(0, trigger - int(min(seconds, _FOR_EVER) * 1e9))
        self._until = trigger + int(min(after, _FOR_EVER) * 1e9)
        self._playback = None if FORMATS[options.format].keeps_input else Playback(self._streams, self._report)
        self._from_ring = set[tuple[str, str, int, int]]()
        self._ring_ends: dict[tuple[str, str], int] = {}  # The last seq of each source, until its input follows.
        self._covered: dict[str, float] = {}
        self.missed = 0
        self._links: dict[str, InputLink] = {}
        stored = {stream: about for stream, about in self._streams.items() if about.stored}
        with contextlib.ExitStack() as stack:
            for stream, about in stored.items():  # Before the rings are copied, so that no frame falls between.
                if after or running[stream].get("history"):
                    request = ReadInput(stream, self._since, bool(after), until=self._until)
                    link = InputLink(name, request, about, self._clock)
                    self._links[stream] = stack.enter_context(contextlib.closing(link))
            self._reached = time.monotonic_ns()
            self._pasts = [self._past(stream, about, self._links.get(stream)) for stream, about in stored.items()]
            self._stack = stack.pop_all()

    def __enter__(self) -> "Incident":
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def save(self, stop: Callable[[], bool]) -> dict[str, float]:
        links, chunk_ends, last_turn = self._links, 0.0, self._until == self._trigger
        self._write(self._pasts)
        self._pasts = []
        while not last_turn:
            time.sleep(_POLL)
            now = time.monotonic_ns()
            last_turn = now >= self._until or stop() or all(link.lost for link in links.values())
            self._write([self._new(link, min(now, self._until)) for link in links.values()])
            if time.monotonic() >= chunk_ends:
                self._output.end_chunk()
                chunk_ends = time.monotonic() + CHUNK_SECONDS
        for entry in self._playback.flush() if self._playback else ():
            self._output.write(converted(entry, self._streams[entry.stream].spec))
        for stream, source in self._ring_ends:
            if stream in links and source in links[stream].awaited:
                self._note_gap(stream, source)
        self.missed = sum(link.missed for link in links.values())
        if any(link.lost for link in links.values()):
            raise ResourceError(
                f"daemon {quoted(self._name)} stopped or changed its streams meanwhile. The file has what came before."
            )
        return {stream: self._covered[self._stored_for(stream)] for stream in self._streams}

    def _stored_for(self, stream: str) -> str:
        about = self._streams[stream]
        return stream if about.stored else self._stored_for(str(about.parent))

    def _past(self, stream: str, about: RecordedStream, link: InputLink | None) -> Iterable[Entry]:
        entries: Iterable[Entry] = link.past() if link else ()
        delay = (self._reached - self._trigger) / 1e9
        late = f", and {delay:.1f} s of that went by while the recorder started" * (delay > _SLACK)
        if link and (history := self._running[stream].get("history")):
            covered = (self._trigger - link.welcome.whole_since) / 1e9
            cause = "Nothing came before that."
            if link.welcome.capped:
                cause = f"Its history is full at {history['max_bytes']} bytes: raise history_bytes."
            elif covered + delay > history["seconds"] - _SLACK:
                cause = f"It keeps history = {history['seconds']:g}{late}."
        else:
            ring = self._ring(stream, about)
            entries = [*entries, *ring]
            covered = (self._clock.at(self._trigger) - entries[0].arrival) / 1e9 if entries else 0.0
            entries = [entry for entry in entries if entry.arrival >= self._clock.at(self._since)]
            self._from_ring.update(entry.identity for entry in entries if link)
            is_full = len(ring) >= self._running[stream]["capacity"] or any(entry.seq for entry in ring[:1])
            self._ring_ends |= {(stream, entry.label.source): entry.seq for entry in ring}
            cause = f"It has no history, so this is what its ring holds{late * is_full}."
        covered = self._covered[stream] = max(0.0, min(covered, (self._trigger - self._since) / 1e9))
        if self._seconds is not None and covered < self._seconds - _SLACK:
            span = f"{covered:.1f} of the {self._seconds:g} s before the trigger"
            self._note(f"stream {quoted(stream)} has only {span}. {cause}")
        return entries

    def _ring(self, stream: str, about: RecordedStream) -> list[Entry]:
        status = self._running[stream]
        return held_now(self._name, stream, about.spec, status["capacity"], self._clock) if status["stored"] else []

    def _new(self, link: InputLink, until: int) -> Iterator[Entry]:
        for entry in link.fresh(self._clock.at(until)):
            if entry.arrival > self._clock.at(self._until):
                continue
            last = self._ring_ends.pop((entry.stream, entry.label.source), None)
            if entry.is_video and last is not None and entry.seq > last + 1:
                self._note_gap(entry.stream, entry.label.source)
            if entry.identity not in self._from_ring or not entry.shown:
                yield entry
                continue
            self._from_ring.remove(entry.identity)
            if entry.packet:
                yield entry.unshown()

    def _write(self, each: list[Iterable[Entry]]) -> None:
        for entry in heapq.merge(*each, key=_ARRIVAL):
            if not self._playback:
                self._output.write(entry)
                continue
            for frame in self._playback.feed(entry):
                self._output.write(frame if frame.finished else converted(frame, self._streams[frame.stream].spec))

    def _note_gap(self, stream: str, source: str) -> None:
        if self._output.takes(source):
            self._note(
                f"stream {quoted(stream)} lacks the frames of {quoted(source)} between those of its ring and the "
                "next key frame. Give it a history."
            )

    def _report(self, error: Error) -> None:
        self._note(str(error))
