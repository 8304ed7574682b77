"""A stream inside the daemon. It is one object for as long as its name and its spec's fields last."""

import contextlib
import logging
import time
from concurrent.futures import Executor

from ringbatch.daemon.audience import Audience
from ringbatch.daemon.config import StreamSettings
from ringbatch.daemon.input_log import InputLog
from ringbatch.errors import ConfigError, quoted
from ringbatch.ingest.loop import Loop, Task
from ringbatch.ingest.queue import SMALL_BYTES, IngestQueue
from ringbatch.ingest.refusals import Refusals
from ringbatch.protocol.credit import frames_in_flight
from ringbatch.ring.life import Action, State
from ringbatch.ring.stream import Segment, Stream
from ringbatch.transform.conversion import ConvertingSpec, stored_spec, warm_up

log = logging.getLogger("ringbatch")

# Finding an old segment unused takes a look at every lease, so one look covers the changes of this many seconds.
_SWEEP = 0.05


def new_segment(settings: StreamSettings, served: "ServedStream | None") -> Segment | None:
    """None if the memory that the stream has will do. This takes long, so it is not for the loop."""
    if served and _memory_of(served.settings) == _memory_of(settings):
        return None
    spec = settings.spec
    # A small frame is not worth the bookkeeping of slots.
    direct = settings.direct and not settings.parent and spec.max_bytes > SMALL_BYTES
    # Only decoders write into a ring that converts, and they get no slots ahead of time.
    ahead = (1 if isinstance(spec, ConvertingSpec) else frames_in_flight(spec.max_bytes, settings.capacity)) * direct
    segment = Segment(settings, True, stored_spec(spec), ahead, served.stream.newest if served else None)
    warm_up(spec, segment.store.device)
    return segment


def _memory_of(settings: StreamSettings) -> object:
    return settings.spec, settings.capacity, settings.hold, settings.device, settings.direct and not settings.parent


class ServedStream:
    """It can be made on any thread. From then on it is the loop's."""

    def __init__(self, name: str, settings: StreamSettings, segment: Segment, loop: Loop, pool: Executor) -> None:
        self.name, self.settings, self.loop, self.pool = name, settings, loop, pool
        self.stream, self.refusals = Stream(settings, segment), Refusals()
        self.ledger = self.stream.ledger
        self.observers: dict[Task, None] = {}  # The observers that wait for a change.
        self.audience = Audience(name, self.stream, loop, self.refusals, self._follow_ledger)
        self.queue = IngestQueue(name, self.stream, loop, pool, self.refusals, self.audience, self._review)
        self.queue.follow_change(settings.parent)
        self.input = InputLog(self.queue, settings)
        self.replies = self.replies_dropped = 0
        self._given_up = 0  # Frames that were on their way when its last consumer left.

    def check_change(self, settings: StreamSettings) -> None:
        for reader in self.ledger.readers:
            if reader.who.is_model and (size := reader.rule.options.batch_size) > settings.capacity:
                raise ConfigError(
                    f"stream {quoted(self.name)} can't have a capacity of {settings.capacity}, since consumer "
                    f"{quoted(reader.who.program)}, pid {reader.who.pid}, reads batches of {size}. Stop that first."
                )

    def change(self, settings: StreamSettings, segment: Segment | None) -> None:
        self.settings = settings
        self.stream.change(settings, segment)
        self.queue.follow_change(settings.parent)
        self.input.change(settings)
        self.audience.time_out()
        self.audience.answer()

    def remove(self) -> int:
        """Consumers read the rest, and then it ends. Returns how many frames are lost to those that are absent."""
        ledger, queue = self.ledger, self.queue
        kept_from = [max(place.rule.floor(), ledger.window.tail) for place in ledger.places.kept if not place.timed_out]
        kept_from += [] if self.audience.recipients else [ledger.first_unread()]
        queue.life.remove()
        queue.hang_up()
        on_the_way = sum(sender.in_flight for sender in {*queue.turns, *(fill.sender for fill in queue.fills.pending)})
        lost = ledger.window.head - min(kept_from) + on_the_way if kept_from else 0
        ledger.expect(0)
        self._review()
        self._follow_ledger()
        return max(lost, self._given_up)

    def close(self) -> None:
        """As the daemon stops."""
        self.queue.give_up()
        self.input.close()
        for segment in self.stream.all_segments():
            segment.close()

    def _follow_ledger(self) -> None:
        if self.queue.turns:
            self.queue.wake()
        for observer in self.observers:
            self.loop.soon(observer)
        if len(self.stream.segments) > 1:
            self.loop.no_later_than(time.monotonic() + _SWEEP, self._sweep)
        if self.queue.life.state is not State.OPEN:
            self.loop.soon(self._review)

    def _sweep(self) -> None:
        if self.stream.segments:
            self._close_on_a_worker(self.stream.unused_segments())

    def _review(self) -> None:
        queue, audience = self.queue, self.audience
        while action := queue.life.next_action(
            bool(queue.fills.pending), queue.has_frames_waiting(), bool(audience.recipients)
        ):
            if action is Action.ANNOUNCE_END:
                audience.deliver(self.ledger.end(time.monotonic()))
            elif action is Action.ANNOUNCE_REMOVAL:
                self.input.finish()
                audience.deliver(self.ledger.remove(time.monotonic()))
            elif action is Action.GIVE_UP_WAITING_FRAMES:
                gaps = queue.tracker.gaps
                queue.give_up()
                self._given_up = queue.tracker.gaps - gaps
            else:
                self._free()

    def _free(self) -> None:
        if lost := self._given_up + self.queue.tracker.lose_all(self.ledger.window.records(self.ledger.first_unread())):
            log.warning("stream %s has gone, with %d frames that nobody read.", quoted(self.name), lost)
        self.queue.give_up()
        self.input.close()
        self._close_on_a_worker(self.stream.all_segments())

    def _close_on_a_worker(self, segments: list[Segment]) -> None:
        """The kernel takes a tenth of a second to free a gigabyte."""
        for segment in segments:
            with contextlib.suppress(RuntimeError):  # With no thread to spare, it waits for one in the pool.
                self.pool.submit(segment.close)
