"""A stream inside the daemon: it never waits, but wakes those who were turned away."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ringbatch.daemon.loop import Loop, Task
from ringbatch.daemon.refusals import Refusals
from ringbatch.errors import ConfigError, ResourceError, quoted
from ringbatch.frames.chunk import Chunk
from ringbatch.ledger.placement import Run
from ringbatch.settings import RingSettings
from ringbatch.stream import Stream
from ringbatch.wire.credit import frames_in_flight

# Each may have `frames_in_flight` waiting in the daemon's memory.
MAX_PRODUCERS = 1024
_SHORT_PIECE = 256 << 10


class Hosted:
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
        # For `status`: each attached peer's way to describe itself.
        self.producers: dict[object, Callable[[], dict[str, Any]]] = {}
        self.consumers: dict[object, Callable[[], dict[str, Any]]] = {}
        self._loop = loop
        self._parked: dict[Task, None] = {}
        self._writing: tuple[Run, Chunk, Callable[[int], None]] | None = None
        # On a thread, so that other streams don't wait for it.
        self._converting = ThreadPoolExecutor(1, "ringbatch convert") if settings.spec.convert else None
        self._unended: set[object] = set()
        self._end_asked = False

    def write(self, chunk: Chunk, start: int, published: Callable[[int], None], retry: Task) -> int:
        """Writes a piece of a chunk and returns its length. If that is 0, `retry` is called when there may be room."""
        place = None if self._writing else self.stream.reserve(chunk, start)
        if not place:
            self._parked[retry] = None
            if (relief := self.ledger.leases.relief) > time.monotonic():
                self._loop.no_later_than(relief, self.stir)
            return 0
        run, piece = place
        self._writing = run, piece, published
        if self._converting:
            job = self._converting.submit(self.stream.write, run, piece)
            job.add_done_callback(lambda job: self._loop.post(lambda: self._publish_when_copied(job.exception())))
        else:
            self.stream.write(run, piece)
            self._publish_when_copied()
        return run.frames

    def close(self) -> None:
        if self._converting:
            self._converting.shutdown()

    def stir(self) -> None:
        """Follows any change to the ledger."""
        if self._parked and not self._writing and self.ledger.room(1):
            for task in self._parked:
                self._loop.soon(task)
            self._parked.clear()
        self._loop.no_later_than(self.ledger.wake_time, self._answer)

    def join(self, producer: object, describe: Callable[[], dict[str, Any]]) -> None:
        if len(self.producers) >= MAX_PRODUCERS:
            raise ResourceError(f"the stream has {MAX_PRODUCERS} producers already, which is the limit.")
        self.producers[producer] = describe
        self.resume(producer)

    def resume(self, producer: object) -> None:
        self._unended.add(producer)

    def end(self, producer: object) -> None:
        self._end_asked = True
        self._unended.discard(producer)
        self._end_if_agreed()

    def leave(self, producer: object) -> None:
        self.producers.pop(producer, None)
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
        }

    def describe(self) -> dict[str, Any]:
        settings, store, window = self.stream.settings, self.stream.store, self.ledger.window
        return {
            "spec": str(settings.spec),
            "device": store.device,
            "overflow": settings.overflow,
            "capacity": settings.capacity,
            "hold": settings.hold,
            "memory_bytes": sum(block.size for block in store.ring),
            "frames": window.head,
            "held": self.ledger.leases.held,
            "refused": self.refusals.count,
            "last_refusal": self.refusals.last,
            "producers": [describe() for describe in self.producers.values()],
            "consumers": [describe() for describe in self.consumers.values()],
        }

    def _publish_when_copied(self, failure: BaseException | None = None) -> None:
        assert self._writing
        if not failure and not self.stream.store.finished():
            return self._loop.soon(self._publish_when_copied)
        (run, piece, published), self._writing = self._writing, None
        if failure:  # Such as a GPU with no memory left to convert in.
            self.refusals.add(ResourceError(f"can't convert a frame of {quoted(piece.label.source)}: {failure!r}"))
        else:
            self.stream.publish(run, piece)
        published(run.frames)
        self._end_if_agreed()
        self.stir()

    def _end_if_agreed(self) -> None:
        if self._end_asked and not self._unended and not self._writing:
            self._end_asked = False
            self.ledger.end(time.monotonic())
            self.stir()

    def _answer(self) -> None:
        self.ledger.answer(time.monotonic())
        self.stir()


def find(streams: dict[str, Hosted], name: object) -> Hosted:
    if isinstance(name, str) and name in streams:
        return streams[name]
    raise ConfigError(f"there is no stream {quoted(name)} here, only {', '.join(map(quoted, streams))}.")
