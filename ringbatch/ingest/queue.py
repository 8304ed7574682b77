"""The one queue before a ring. Every way in adds checked chunks to it, and it reserves, fills and commits them."""

import functools
import math
import time
import uuid
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from itertools import islice
from typing import Any, Protocol, TypeVar

from msgspec.structs import replace

from ringbatch.errors import ConfigError, Error, ResourceError, quoted
from ringbatch.frames.check import FrameCheck
from ringbatch.frames.chunk import Chunk, joined
from ringbatch.frames.packet import Encoded, Packet
from ringbatch.frames.spec import Spec
from ringbatch.ingest.decoding.processes import missing_module
from ringbatch.ingest.fills import Fill, Fills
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
from ringbatch.version import __version__

# Up to this size, copying a frame once more costs less than taking it through the ledger alone.
SMALL_BYTES = 16 << 10
_SHORT_PIECE = 256 << 10
# A decoder process takes a whole burst of them in one message.
_FILLS_OF_DECODERS = 8
_TURN = 0.001
_RETRY = 0.01
# A sender has the ring to itself when no other has written for this long.
_ALONE = 2.0
_Stream = TypeVar("_Stream")


class Readers(Protocol):
    def deliver(self, events: Events) -> None: ...

    def make_room(self) -> None: ...

    def repair(self) -> None: ...


class IngestQueue:
    """A step fails as a whole: values that must agree change in one statement, and `_recover` works out the rest."""

    def __init__(
        self,
        name: str,
        stream: Stream,
        loop: Loop,
        pool: Executor,
        refusals: Refusals,
        readers: Readers,
        review: Task,
    ) -> None:
        """`review` is called when something has happened that may move the stream's life on."""
        self.name, self.stream, self.loop, self._readers, self.review = name, stream, loop, readers, review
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
        self.turns: dict[Sender, None] = {}  # The senders that have chunks, in the order of their turns.
        self.fills = Fills(loop, pool, self.pump)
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
        about = str(spec), table_of(spec), settings.overflow, settings.hold, self.depth, self.id, decodes
        return Welcome(*about, version=__version__)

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
        """Settles what has been filled, and writes a piece for each sender in turn, for about a millisecond."""
        try:
            self._take_turns()
        except Exception as error:
            self._recover(error)

    def tell_taps(self, item: Chunk | Packet) -> None:
        for tap in self.taps:
            try:
                tap(item)
            except Exception as error:  # The frame goes into the ring all the same.
                self.refusals.add_any(error)

    def abort(self, ticket: Ticket) -> None:
        self.stream.ledger.abort(ticket)
        self._readers.deliver(())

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
            producer.hang_up()  # This takes what is left in its lane.

    def give_up(self) -> None:
        """All frames that have no ticket count as gaps."""
        self.hang_up()
        for sender in list(self.turns):
            sender.hang_up()
            self.withdraw(sender)
        self.slots = self._writer = None
        if self.decoders:
            self.decoders.close()

    def _take_turns(self) -> None:
        turns, pending, skipped, now = self.turns, self.fills.pending, 0, time.monotonic()
        stop = math.inf if self._gpu_writer else now + _TURN  # A GPU's fills are few, and take the loop no time.
        if pending:
            self._settle_filled()
        while skipped < len(turns):
            sender = next(iter(turns))
            if len(pending) >= (max(self._most_filling, _FILLS_OF_DECODERS) if sender.decodes else self._most_filling):
                return
            if now > stop:
                return self.loop.soon(self.pump)
            if not sender.chunks:
                moved = True
            elif not sender.chunks[0].count:
                moved = self._take_end(sender)
            elif self.stream.ledger.room(1) > 0:
                moved = self._write(sender, now)
            elif any(self._take_end(other) for other in list(turns) if other.chunks and not other.chunks[0].count):
                continue
            else:
                return  # It stays first, ahead of the sender that filled the ring.
            skipped, now = 0 if moved else skipped + 1, time.monotonic()
            if sender.chunks:
                turns[sender] = turns.pop(sender, None)
            else:
                turns.pop(sender, None)

    def _write(self, sender: Sender, now: float) -> bool:
        stream, slots = self.stream, self.slots
        if slots and slots.sender is not sender and not slots.give_way(now):
            self.loop.no_later_than(now + _TURN, self.pump)
            return False
        if self._joins and len(sender.chunks) > 1 and not sender.start and not sender.decodes:
            sender.chunks = _with_leading_frames_joined(sender.chunks)
        chunk = sender.chunks[0]
        within = slots.room_for(chunk, sender.start) if slots and slots.sender is sender else None
        try:
            if type(chunk.transform) is Conversion and chunk.transform is not self.check.transform:
                chunk = replace(chunk, transform=carried_over(chunk.transform.spec, self.check.spec))
            place = stream.reserve(chunk, sender.start, now, within)
        except Error as error:
            fill = Fill(sender, chunk.part(sender.start, sender.start + 1), None, error)
        else:
            if not place:
                self._ask_for_room(now)
                return False
            fill = Fill(sender, place[1], place[0])
        sender.start, _ = sender.start + fill.piece.count, self.fills.pending.append(fill)  # type: ignore[func-returns-value]
        _drop_first_if_written(sender)
        if sender is not self._writer:
            self._writer, self._written_by_other_at = sender, self._written_at
        self._written_at = now
        if fill.ticket:
            self._begin(fill, fill.ticket, is_in_place=bool(within and fill.piece.in_ring))
        self._settle_filled()
        return True

    def _ask_for_room(self, now: float) -> None:
        """The policy allows a frame, but consumers have pinned every byte."""
        if (relief := self.stream.ledger.leases.relief) > now:
            self.loop.no_later_than(relief, self.pump)
        if self.stream.settings.overflow == "overwrite":
            self._readers.make_room()
            self.loop.no_later_than(now + _RETRY, self.pump)

    def _begin(self, fill: Fill, ticket: Ticket, is_in_place: bool) -> None:
        fills, piece = self.fills, fill.piece
        try:
            if not piece.arrays:
                fill.job = fill.sender.begin_fill(ticket, piece, fills.new_job())
            elif self._gpu_writer:
                work = functools.partial(self._fill_from_gpu_writer, ticket, piece)
                fill.job = fills.on_gpu(self._gpu_writer, work, fills.new_job())
            elif piece.transform:
                fills.on_a_worker(fill, functools.partial(self.stream.fill, ticket, piece))
            else:
                if not is_in_place:
                    self.stream.fill(ticket, piece)
                fill.is_written = True
        except Exception as error:
            fill.failure = None if fill.job else error

    def _fill_from_gpu_writer(self, ticket: Ticket, piece: Chunk, uploads: Any) -> None:
        self.stream.fill(ticket, piece, uploads)
        if self.keeps_input:  # Else the loop would have to wait for the download.
            piece.arrays = [on_host(array) for array in piece.arrays]

    def _settle_filled(self) -> None:
        pending, ledger = self.fills.pending, self.stream.ledger
        while pending and (not (fill := pending[0]).job or fill.job.done()):
            piece, ticket = fill.piece, fill.ticket
            failure = fill.failure or (fill.job.exception() if fill.job else None)
            if ticket and ticket in ledger.tickets:
                self.abort(ticket) if failure else self._commit(fill, ticket)
            if not fill.is_counted:
                self._count(fill, failure)
            pending.popleft().sender.settled(piece, bool(failure))
            if self.life.state is not State.OPEN:
                self.review()

    def _commit(self, fill: Fill, ticket: Ticket) -> None:
        ledger, is_first_try = self.stream.ledger, fill.committed_at is None
        fill.committed_at, self._settling = ledger.window.head, True  # A `pump` is running, so none need be woken.
        if self.taps and is_first_try and not fill.sender.decodes:
            self.tell_taps(fill.piece)
        self._readers.deliver(ledger.commit(ticket, fill.piece.label, time.monotonic()))
        self._settling = False

    def _count(self, fill: Fill, failure: BaseException | None) -> None:
        sender, count, source = fill.sender, fill.piece.count, fill.piece.label.source
        sender.in_flight, fill.is_counted = sender.in_flight - count, True
        if failure:
            self.tracker.lose(source, count)
            self.refusals.add(ResourceError(f"can't write {count} frames of {quoted(source)}: {failure!r}"))

    def _take_end(self, sender: Sender) -> bool:
        if self.fills.has_any_of(sender):
            return False
        self.life.end(sender)
        sender.settled(sender.chunks.popleft(), False)
        self.review()
        return True

    def _recover(self, error: Exception) -> None:
        """After an exception that nobody foresaw. It costs at most the piece that was being written."""
        ledger, pending, self._settling = self.stream.ledger, self.fills.pending, False
        self.refusals.add_any(error)
        self._readers.repair()
        for fill in pending:
            is_half_committed = fill.ticket not in ledger.tickets and fill.committed_at == ledger.window.head
            if is_half_committed or not (fill.job or fill.is_written):
                fill.failure = fill.failure or error
        if self.slots:  # They may have moved on by a frame that has no ticket.
            self.slots.retire()
        for ticket in ledger.tickets.keys() - {fill.ticket for fill in pending}:
            if ticket.frames:  # The others are slots ahead of time.
                ledger.abort(ticket)
        for sender in self.turns:
            _drop_first_if_written(sender)
        self.loop.soon(self.review)
        self.loop.no_later_than(time.monotonic() + _RETRY, self.pump)


def _drop_first_if_written(sender: Sender) -> None:
    if sender.start and sender.start == sender.chunks[0].count:
        sender.start, _ = 0, sender.chunks.popleft()


def _with_leading_frames_joined(chunks: deque[Chunk]) -> deque[Chunk]:
    run = [chunks[0]]
    for chunk in islice(chunks, 1, None):
        if run[0].transform or chunk.transform or not chunk.continues(run[-1]) or not _on_host(run[-1], chunk):
            break
        run.append(chunk)
    return deque([joined(run), *islice(chunks, len(run), None)]) if len(run) > 1 else chunks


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
