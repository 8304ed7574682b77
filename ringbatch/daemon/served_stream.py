"""A stream inside the daemon: it never waits, but wakes those who were turned away."""

import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

from ringbatch.errors import ConfigError, ResourceError, Timeout, quoted
from ringbatch.frames.chunk import Chunk
from ringbatch.ingest.loop import Loop, Task
from ringbatch.ingest.refusals import Refusals
from ringbatch.ingest.seq_tracker import SeqTracker
from ringbatch.protocol.credit import frames_in_flight
from ringbatch.ring.placement import Run
from ringbatch.ring.reader import Reader
from ringbatch.ring.settings import RingSettings
from ringbatch.ring.stream import Stream

# Each may have `frames_in_flight` waiting in the daemon's memory.
MAX_PRODUCERS = 1024
_SHORT_PIECE = 256 << 10
_Stream = TypeVar("_Stream")


class Described(Protocol):
    def describe(self) -> dict[str, Any]: ...


class ServedStream:
    def __init__(self, name: str, settings: RingSettings, loop: Loop) -> None:
        self.stream = Stream(name, settings, shared=True)
        self.ledger = self.stream.ledger
        self.gate = self.stream.gate
        self.depth = frames_in_flight(settings)
        # A producer refills one part of its lane while the daemon empties another.
        self.stream.longest_piece = min(
            self.stream.longest_piece, max(self.depth // 4, _SHORT_PIECE // settings.spec.max_bytes, 1)
        )
        self.refusals = Refusals()
        self.tally = SeqTracker()
        self.producers: dict[tuple[str, str | None], Described] = {}  # By source and session.
        self.consumers: dict[Reader, dict[str, Any]] = {}  # With who each is.
        self._life = uuid.uuid4().hex
        self._loop = loop
        self._parked: dict[Task, None] = {}
        self._writing: tuple[Run, Chunk, Callable[[Chunk], None]] | None = None
        # On a thread, so that other streams don't wait for it.
        self._converting = ThreadPoolExecutor(1, "ringbatch convert") if settings.spec.convert else None
        self.downloads = ThreadPoolExecutor(1, "ringbatch download")
        self._unended: set[object] = set()
        self._end_asked = False
        if settings.consumer_timeout and settings.overflow == "block":
            self._time_out()

    def write(self, chunk: Chunk, start: int, published: Callable[[Chunk], None], retry: Task) -> int:
        """Writes a piece of a chunk and returns its length. If that is 0, `retry` is called when there may be room."""
        place = None if self._writing else self.stream.reserve(chunk, start)
        if not place:
            self._parked[retry] = None
            if (relief := self.ledger.leases.relief) > time.monotonic():
                self._loop.no_later_than(relief, self.wake_waiters)
            return 0
        run, piece = place
        self._writing = run, piece, published
        if self._converting and piece.raw:
            job = self._converting.submit(self.stream.write, run, piece)
            job.add_done_callback(lambda job: self._loop.post(lambda: self._publish_when_copied(job.exception())))
        else:
            self.stream.write(run, piece)
            self._publish_when_copied()
        return run.frames

    def close(self) -> None:
        self.downloads.shutdown()
        if self._converting:
            self._converting.shutdown()

    def wake_waiters(self) -> None:
        """Follows any change to the ledger."""
        if self._parked and not self._writing and self.ledger.room(1):
            for task in self._parked:
                self._loop.soon(task)
            self._parked.clear()
        self._loop.no_later_than(self.ledger.wake_time, self._answer)

    def join(self, source: str, session: str | None, producer: Described) -> None:
        if len(self.producers) >= MAX_PRODUCERS:
            raise ResourceError(f"the stream has {MAX_PRODUCERS} producers already, which is the limit.")
        self.producers[source, session] = producer
        self.resume(producer)

    def resume(self, producer: object) -> None:
        self._unended.add(producer)

    def end(self, producer: object) -> None:
        self._end_asked = True
        self._unended.discard(producer)
        self._end_if_agreed()

    def leave(self, source: str, session: str | None, producer: Described) -> None:
        if self.producers.get((source, session)) is producer:
            del self.producers[source, session]
        self._unended.discard(producer)
        self._end_if_agreed()

    def welcome(self) -> dict[str, Any]:
        settings = self.stream.settings
        return {
            "spec": str(settings.spec),
            "convert": settings.spec.convert and vars(settings.spec.convert),
            "overflow": settings.overflow,
            "hold": settings.hold,
            "depth": self.depth,
            "life": self._life,
        }

    def _time_out(self) -> None:
        now, patience = time.monotonic(), self.stream.settings.consumer_timeout or 0.0
        for reader in self.ledger.time_out(now):
            who = self.consumers[reader]
            name = f"consumer {quoted(who['program'])}, pid {who['pid']},"
            self.refusals.add(
                Timeout(f"{name} asked for no batch in {patience:g} s, so the stream went on without it.")
            )
        self.wake_waiters()
        self._loop.no_later_than(now + min(max(patience / 4, 0.01), 1.0), self._time_out)

    def _publish_when_copied(self, failure: BaseException | None = None) -> None:
        assert self._writing
        if not failure and not self.stream.store.finished():
            return self._loop.soon(self._publish_when_copied)
        (run, piece, published), self._writing = self._writing, None
        if failure:  # Such as a GPU with no memory left to convert in.
            self.refusals.add(ResourceError(f"can't convert a frame of {quoted(piece.label.source)}: {failure!r}"))
        else:
            self.stream.publish(run, piece)
        published(piece)
        self._end_if_agreed()
        self.wake_waiters()

    def _end_if_agreed(self) -> None:
        if self._end_asked and not self._unended and not self._writing:
            self._end_asked = False
            self.ledger.end(time.monotonic())
            self.wake_waiters()

    def _answer(self) -> None:
        self.ledger.answer(time.monotonic())
        self.wake_waiters()


def find(streams: dict[str, _Stream], name: object) -> _Stream:
    if isinstance(name, str) and name in streams:
        return streams[name]
    if not streams:
        raise ConfigError(
            "this is a cluster's coordinator. Use its listen endpoint, or the name of one of its daemons."
        )
    raise ConfigError(f"there is no stream {quoted(name)} here, only {', '.join(map(quoted, streams))}.")
