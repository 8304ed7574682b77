"""The one queue before a ring. Every way in adds checked chunks to it, and it reserves, fills and commits them."""

import functools
import math
import time
import uuid
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

from msgspec.structs import replace

from ringbatch.errors import ConfigError, ResourceError, quoted
from ringbatch.frames.check import FrameCheck
from ringbatch.frames.chunk import Chunk, joined
from ringbatch.frames.packet import Encoded, Packet
from ringbatch.frames.spec import Spec
from ringbatch.ingest.decoding.processes import missing_module
from ringbatch.ingest.fills import Fills
from ringbatch.ingest.loop import Loop, Task
from ringbatch.ingest.refusals import Refusals
from ringbatch.ingest.sender import Decoders, Sender, Slots
from ringbatch.ingest.seq_tracker import SeqTracker, Session
from ringbatch.protocol.credit import frames_in_flight
from ringbatch.protocol.messages import Welcome
from ringbatch.ring.ledger import Events
from ringbatch.ring.life import Life, State
from ringbatch.ring.memory.store import FILLS_AT_ONCE
from ringbatch.ring.placement import Ticket
from ringbatch.ring.stream import Stream
from ringbatch.transform.conversion import Conversion, carried_over, input_of, table_of
from ringbatch.transform.image import on_host
from ringbatch.transform.image_check import check_for
from ringbatch.transform.workers import PARALLEL_FILLS

# Up to this size, copying a frame once more costs less than taking it through the ledger alone.
SMALL_BYTES = 16 << 10
_SHORT_PIECE = 256 << 10
_TURN = 0.001
# A sender has the ring to itself when no other has written for this long.
_ALONE = 2.0
_Stream = TypeVar("_Stream")


class IngestQueue:
    def __init__(
        self,
        name: str,
        stream: Stream,
        loop: Loop,
        pool: Executor,
        refusals: Refusals,
        deliver: Callable[[Events], None],
        review: Task,
    ) -> None:
        """`review` is called when something has happened that may move the stream's life on."""
        self.name, self.stream, self.loop, self._deliver, self.review = name, stream, loop, deliver, review
        self.life, self.id = Life(), uuid.uuid4().hex
        self.refusals = refusals
        self.tracker = SeqTracker()
        self.producers: dict[tuple[str, str], Sender] = {}  # By source and session.
        self.slots: Slots | None = None
        self.napping: dict[Callable[[bool], None], None] = {}  # Each reads a lane whose frames may wake nobody.
        self.decoders: Decoders | None = None
        # They see the stream's input as it came. A chunk's arrays are valid only during the call.
        self.taps: list[Callable[[Chunk | Packet], None]] = []
        self.keeps_input = False  # Whether a tap copies them.
        self.turns: dict[Sender, None] = {}  # Those that have chunks, the next to be served first.
        self.fills = Fills(loop, pool, self._settle_filled)
        self._settling = False
        self._writer: Sender | None = None
        self._written_at = self._written_by_other_at = -math.inf

    def follow_change(self, derived_from: str | None) -> None:
        """Takes on the stream's settings and its newest segment. Frames that are waiting go there too."""
        stream, spec = self.stream, self.stream.settings.spec
        self.check, self.derived_from = check_for(self.name, spec, converts=True), derived_from
        self.finished_check = FrameCheck(self.name, Spec(spec.fields))  # For frames as the ring holds them.
        self.depth = frames_in_flight(sum(self.check.sent_bytes), stream.settings.capacity)
        # A producer refills one part of its lane while the daemon empties another.
        stream.longest_piece = min(stream.longest_piece, max(self.depth // 2, _SHORT_PIECE // spec.max_bytes, 1))
        self._joins = not spec.ragged and spec.max_bytes <= SMALL_BYTES
        self._gpu_writer = stream.store.gpu_writer
        self._most_filling = FILLS_AT_ONCE if self._gpu_writer else PARALLEL_FILLS + 1
        if self.slots and self.slots.segment != stream.newest.number:
            self.slots.retire()
        for producer in list(self.producers.values()):
            producer.follow_change()
        if self.decoders:
            self.decoders.follow_change()
        self.wake()

    def welcome(self) -> Welcome:
        settings = self.stream.settings
        spec, decodes = settings.spec, not missing_module()
        return Welcome(str(spec), table_of(spec), settings.overflow, settings.hold, self.depth, self.id, decodes)

    def terms(self, finished: bool) -> object:
        """What a producer has taken from its welcome. If a reload changes this, it must connect again."""
        settings, table = self.stream.settings, table_of(self.stream.settings.spec)
        return table if finished else input_of(settings.spec, table), settings.overflow, self.depth, self.derived_from

    def add(self, sender: Sender, chunk: Chunk, session: Session) -> int:
        """Returns how many of the frames are new. They wait for a `pump`."""
        fresh = self.tracker.fresh(chunk, session)
        if type(fresh) is Encoded and self.decoders:
            self.decoders.add(sender, fresh, session)
        elif fresh.count:
            self.enqueue(sender, fresh)
        return fresh.count

    def enqueue(self, sender: Sender, chunk: Chunk) -> None:
        """For frames that the tracker has counted already."""
        sender.chunks.append(chunk)
        sender.in_flight += chunk.count
        self.turns[sender] = None

    def add_end(self, sender: Sender, mark: Chunk) -> None:
        if not sender.chunks or sender.chunks[-1].count:
            sender.chunks.append(mark)
            self.turns[sender] = None

    def withdraw(self, sender: Sender) -> int:
        """Gives up a sender's frames that have no ticket, counts them as gaps, and returns how many they were."""
        given_up = 0
        while sender.chunks:
            chunk = sender.chunks.popleft()
            if chunk.count:
                self.tracker.lose(chunk.label.source, chunk.count - sender.start)
            given_up, sender.start = given_up + chunk.count - sender.start, 0
        sender.in_flight -= given_up
        self.turns.pop(sender, None)
        return given_up

    def pump(self) -> None:
        """Writes a piece for each sender in turn, for about a millisecond."""
        turns, skipped, now = self.turns, 0, time.monotonic()
        stop = math.inf if self._gpu_writer else now + _TURN  # A GPU's fills are few, and take the loop no time.
        while skipped < len(turns) and len(self.fills.pending) < self._most_filling:
            sender = next(iter(turns))
            if now > stop:
                return self.loop.soon(self.pump)
            if sender.chunks[0].count and self.stream.ledger.room(1) <= 0:
                if any(self._take_end(other) for other in list(turns) if not other.chunks[0].count):
                    continue
                return  # It stays first, ahead of the sender that filled the ring.
            moved = self._write(sender, now) if sender.chunks[0].count else self._take_end(sender)
            skipped = 0 if moved else skipped + 1
            if turns.pop(sender, self) is None and sender.chunks:
                turns[sender] = None
            now = time.monotonic()

    def abort(self, ticket: Ticket) -> None:
        self.stream.ledger.abort(ticket)
        self._deliver(())

    def wake(self) -> None:
        """Follows any change to the ledger that may have made room."""
        if self.turns and not self._settling:
            self.loop.soon(self.pump)

    def frames_worth_a_wake(self) -> int:
        """How many more a producer may send before a consumer could use them, or its lane runs short."""
        return max(1, min(self.depth // 2, self.stream.ledger.awaited(self.depth) // (len(self.producers) or 1)))

    def catch_up(self) -> None:
        """Before a consumer's request, so that the answer leaves out no frame that has been sent."""
        for read in list(self.napping):
            read(False)  # The request may change which frames are worth a wake.

    def has_frames_waiting(self) -> bool:
        """For room in the ring, or in a decoder."""
        return any(sender.chunks for sender in self.turns) or bool(self.decoders and self.decoders.is_busy)

    def is_alone(self, sender: Sender) -> bool:
        last = self._written_by_other_at if sender is self._writer else self._written_at
        return not self.fills.pending and not self.life.is_removed and time.monotonic() - last > _ALONE

    def join(self, key: tuple[str, str], producer: Sender) -> None:
        """The stream doesn't end until this one has ended or left."""
        self.producers[key] = producer
        self.life.sending.add(producer)

    def leave(self, key: tuple[str, str]) -> None:
        self.life.sending.discard(self.producers.pop(key))
        if not self.producers:
            self._written_at = self._written_by_other_at = -math.inf
        self._writer = None
        self.review()

    def hang_up(self) -> None:
        """Turns the producers away. What they have handed over still goes in."""
        for producer in list(self.producers.values()):
            producer.hang_up()  # Which takes what is left in its lane.

    def give_up(self) -> None:
        """All frames that have no ticket count as gaps."""
        self.hang_up()
        for sender in list(self.turns):
            sender.hang_up()
            self.withdraw(sender)
        self.slots = self._writer = None
        if self.decoders:
            self.decoders.close()

    def _write(self, sender: Sender, now: float) -> bool:
        chunks, stream, slots = sender.chunks, self.stream, self.slots
        if slots and slots.sender is not sender and not slots.give_way(now):
            self.loop.no_later_than(now + _TURN, self.pump)
            return False
        if self._joins and len(chunks) > 1 and not sender.start and not chunks[0].transform:
            _join_leading_frames(chunks)
        within = slots.room_for(chunks[0], sender.start) if slots and slots.sender is sender else None
        work: Any = None
        chunk, ticket, failure = chunks[0], None, None
        try:
            if type(chunk.transform) is Conversion and chunk.transform is not self.check.transform:
                chunk = replace(chunk, transform=carried_over(chunk.transform.spec, self.check.spec))
            if not (place := stream.reserve(chunk, sender.start, now, within)):
                if (relief := stream.ledger.leases.relief) > now:
                    self.loop.no_later_than(relief, self.pump)
                return False
            ticket, piece = place
            if sender.decodes:
                work = sender.begin_fill(ticket)
            elif self._gpu_writer:
                fill = functools.partial(self._fill_from_gpu_writer, ticket, piece)
                work = self.fills.on_gpu(self._gpu_writer, fill, Future())
            elif piece.transform:
                work = functools.partial(stream.fill, ticket, piece)
            elif not (within and piece.in_ring):
                stream.fill(ticket, piece)
        except Exception as error:  # Such as a GPU with no memory left.
            piece, failure = piece if ticket else chunk.part(sender.start, sender.start + 1), error
        sender.start += piece.count
        if sender.start == chunks[0].count:
            sender.start = 0
            chunks.popleft()
        if sender is not self._writer:
            self._writer, self._written_by_other_at = sender, self._written_at
        self._written_at = now
        if work or self.fills.pending:
            self.fills.add(sender, ticket, piece, work, failure)
        else:
            self._settle(sender, ticket, piece, failure)
        return True

    def _fill_from_gpu_writer(self, ticket: Ticket, piece: Chunk, uploads: Any) -> None:
        self.stream.fill(ticket, piece, uploads)
        if self.keeps_input:  # Else the loop would have to wait for the download.
            piece.arrays = [on_host(array) for array in piece.arrays]

    def _settle_filled(self) -> None:
        for fill in self.fills.finished():
            self._settle(*fill)
        self.pump()

    def _settle(self, sender: Sender, ticket: Ticket | None, piece: Chunk, failure: BaseException | None) -> None:
        ledger, source = self.stream.ledger, piece.label.source
        if failure:
            if ticket:
                self.abort(ticket)
            self.tracker.lose(source, piece.count)
            self.refusals.add(ResourceError(f"can't write {piece.count} frames of {quoted(source)}: {failure!r}"))
        elif ticket:
            for tap in () if sender.decodes else self.taps:
                tap(piece)
            self._settling = True  # A `pump` follows in any case.
            try:
                self._deliver(ledger.commit(ticket, piece.label, time.monotonic()))
            finally:
                self._settling = False
        sender.in_flight -= piece.count
        sender.settled(piece, bool(failure))
        if self.life.state is not State.OPEN:
            self.review()

    def _take_end(self, sender: Sender) -> bool:
        if sender.filling:
            return False
        mark = sender.chunks.popleft()
        if not sender.chunks:
            del self.turns[sender]
        self.life.end(sender)
        self.review()
        sender.settled(mark, False)
        return True


def _join_leading_frames(chunks: deque[Chunk]) -> None:
    run = [chunks.popleft()]
    while chunks and chunks[0].continues(run[-1]) and not chunks[0].transform and _on_host(run[-1], chunks[0]):
        run.append(chunks.popleft())
    chunks.appendleft(joined(run))


def _on_host(*chunks: Chunk) -> bool:
    return not any(hasattr(chunk.arrays[0], "is_cuda") for chunk in chunks)


def find(streams: Mapping[str, _Stream], name: object) -> _Stream:
    if isinstance(name, str) and name in streams:
        return streams[name]
    if not streams:
        raise ConfigError(
            "this is a cluster's coordinator. Use its listen endpoint, or the name of one of its daemons."
        )
    raise ConfigError(f"there is no stream {quoted(name)} here, only {', '.join(map(quoted, streams))}.")
