"""The one queue before a ring. Every way in adds checked chunks to it, and it reserves, fills and commits them."""

import functools
import math
import time
import uuid
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future
from typing import Any, Protocol, TypeVar

from ringbatch.errors import ConfigError, ResourceError, quoted
from ringbatch.frames.check import FrameCheck
from ringbatch.frames.chunk import Chunk, joined
from ringbatch.frames.packet import Encoded, Packet
from ringbatch.frames.spec import Spec
from ringbatch.ingest.decoding.processes import missing_module
from ringbatch.ingest.loop import Loop
from ringbatch.ingest.refusals import Refusals
from ringbatch.ingest.seq_tracker import SeqTracker, Session
from ringbatch.protocol.credit import frames_in_flight
from ringbatch.protocol.messages import Welcome
from ringbatch.ring.ledger import Events
from ringbatch.ring.memory.store import FILLS_AT_ONCE
from ringbatch.ring.placement import Ticket
from ringbatch.ring.stream import Stream
from ringbatch.transform.conversion import table_of
from ringbatch.transform.image import on_host
from ringbatch.transform.workers import PARALLEL_FILLS

# Up to this size, copying a frame once more costs less than taking it through the ledger alone.
SMALL_BYTES = 16 << 10
_SHORT_PIECE = 256 << 10
_TURN = 0.001
# A sender has the ring to itself when no other has written for this long.
_ALONE = 2.0
# After a reload, a producer has this long to come back before the stream can end without it.
_RETURN = 2.0
_Stream = TypeVar("_Stream")


class Sender:
    """Whatever has frames for a queue. Its own frames keep their order, and it takes turns with other senders."""

    decodes = False  # Whether its frames are decoded from packets. It then gives those to the queue's taps itself.

    def __init__(self) -> None:
        self.chunks: deque[Chunk] = deque()
        self.start = 0  # Of the first chunk, the first frame that has no ticket.
        self.in_flight = 0  # Frames that are not yet settled.
        self.filling = 0  # Pieces that have a ticket.
        self.ended = False

    def settled(self, piece: Chunk, failed: bool) -> None:
        """The queue is done with these frames, or with an end mark."""

    def hang_up(self) -> None:
        """The stream takes nothing more."""

    def begin_fill(self, ticket: Ticket) -> "Future[None]":
        """Only one that `decodes` fills its own tickets. It completes the future on the loop's thread."""
        raise NotImplementedError


class Decoders(Protocol):
    """Where packets go. A sender's packet is settled once its decoder has had it. The keys are those of producers."""

    @property
    def is_busy(self) -> bool: ...

    def add(self, sender: Sender, chunk: Encoded, session: Session) -> None: ...

    def holds_packets(self, key: tuple[str, str]) -> bool: ...

    def drain(self, key: tuple[str, str], then: Callable[[], None]) -> None: ...

    def close(self) -> None: ...


class Slots(Protocol):
    """Room in the ring that one sender has been given ahead of time."""

    sender: Sender

    def room_for(self, chunk: Chunk, start: int) -> Ticket | None: ...

    def give_way(self, now: float) -> bool: ...


class IngestQueue:
    def __init__(
        self,
        name: str,
        stream: Stream,
        check: FrameCheck,
        loop: Loop,
        pool: Executor,
        deliver: Callable[[Events], None],
    ) -> None:
        self.name, self.stream, self.loop, self.pool, self._deliver = name, stream, loop, pool, deliver
        self.check = check
        self.finished_check = FrameCheck(name, Spec(check.spec.fields))  # For frames as the ring holds them.
        self.depth = frames_in_flight(sum(check.sent_bytes), stream.settings.capacity)
        # A producer refills one part of its lane while the daemon empties another.
        stream.longest_piece = min(stream.longest_piece, max(self.depth // 2, _SHORT_PIECE // check.spec.max_bytes, 1))
        self.refusals = Refusals()
        self.tracker = SeqTracker()
        self.producers: dict[tuple[str, str], Sender] = {}  # By source and session. The stream ends when they all have.
        self.returning: dict[tuple[str, str], bool] = {}  # Those of the ring before, and whether each had ended.
        self.slots: Slots | None = None
        self.napping: dict[Callable[[bool], None], None] = {}  # Each reads a lane whose frames may wake nobody.
        self.decoders: Decoders | None = None
        self.derived_from: str | None = None
        # They see the stream's input as it came. A chunk's arrays are valid only during the call.
        self.taps: list[Callable[[Chunk | Packet], None]] = []
        self.keeps_input = False  # Whether a tap copies them.
        self.retired = self.end_asked = self._settling = False
        self.is_being_replaced = False  # Senders leave one by one then, which must not end the stream.
        self.life = uuid.uuid4().hex
        self._joins = not check.spec.ragged and check.spec.max_bytes <= SMALL_BYTES
        self.turns: dict[Sender, None] = {}  # Those that have chunks, the next to be served first.
        # Pieces that workers have, in the order of their tickets.
        self._filling: deque[tuple[Sender, Ticket | None, Chunk, Future[Any]]] = deque()
        self._gpu_writer = stream.store.gpu_writer
        self._most_filling = FILLS_AT_ONCE if self._gpu_writer else PARALLEL_FILLS + 1
        self._for_gpu: list[tuple[Callable[..., None], Future[None]]] = []
        self._writer: Sender | None = None
        self._written_at = self._written_by_other_at = -math.inf

    def welcome(self) -> Welcome:
        settings = self.stream.settings
        spec = settings.spec
        welcome = Welcome(str(spec), table_of(spec), settings.overflow, settings.hold, self.depth, self.life)
        welcome.decodes = not missing_module()
        return welcome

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
        while skipped < len(turns) and len(self._filling) < self._most_filling:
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

    def fill_on_gpu(self, fill: Callable[..., None], future: "Future[None]") -> None:
        """The fills of one turn of the loop go to the GPU's writer together. `future` is completed on the loop."""
        self._for_gpu.append((fill, future))
        self.loop.soon(self._hand_to_gpu)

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
        return not self._filling and not self.retired and time.monotonic() - last > _ALONE

    def leave(self, key: tuple[str, str]) -> None:
        del self.producers[key]
        if not self.producers:
            self._written_at = self._written_by_other_at = -math.inf
        self._writer = None
        self.end_if_agreed()

    def retire(self) -> None:
        """Turns the senders away. What they have handed over still goes in, and `end_once_drained` must follow."""
        self.retired = self.is_being_replaced = True
        for producer in list(self.producers.values()):
            producer.hang_up()  # Which takes what is left in its lane.

    def end_once_drained(self) -> None:
        self.is_being_replaced, self.end_asked = False, True
        self.end_if_agreed()

    def expect(self, producers: dict[tuple[str, str], bool], end_asked: bool) -> None:
        """Goes on from a ring that it replaces, so that a reload neither ends the stream nor forgets an end."""
        self.returning, self.end_asked = producers, end_asked
        self.loop.no_later_than(time.monotonic() + _RETURN, self._expect_nobody)

    def _expect_nobody(self) -> None:
        if not self.retired:
            self.returning.clear()
            self.end_if_agreed()

    def close(self) -> int:
        """Lets go of all that refers back to it, so that its memory is freed. Returns how many frames were waiting."""
        waiting = sum(sender.in_flight for sender in self.turns)
        for sender in list(self.turns):
            sender.hang_up()
            self.withdraw(sender)
        self.turns.clear()
        self.loop.cancel(self._expect_nobody)
        if self.decoders:
            self.decoders.close()
        self.producers.clear()
        self.taps.clear()
        self.napping.clear()
        self.slots = self._writer = self.decoders = None
        self._deliver = lambda events: None
        return waiting

    def _write(self, sender: Sender, now: float) -> bool:
        chunks, stream, slots = sender.chunks, self.stream, self.slots
        if slots and slots.sender is not sender and not slots.give_way(now):
            self.loop.no_later_than(now + _TURN, self.pump)
            return False
        if self._joins and len(chunks) > 1 and not sender.start and not chunks[0].transform:
            _join_leading_frames(chunks)
        within = slots.room_for(chunks[0], sender.start) if slots and slots.sender is sender else None
        work: Any = None
        ticket, failure = None, None
        try:
            if not (place := stream.reserve(chunks[0], sender.start, now, within)):
                if (relief := stream.ledger.leases.relief) > now:
                    self.loop.no_later_than(relief, self.pump)
                return False
            ticket, piece = place
            if sender.decodes:
                work = sender.begin_fill(ticket)
            elif self._gpu_writer:
                self.fill_on_gpu(functools.partial(self._fill_from_gpu_writer, ticket, piece), work := Future())
            elif piece.transform:
                work = functools.partial(stream.fill, ticket, piece)
            elif not (within and piece.in_ring):
                stream.fill(ticket, piece)
        except Exception as error:  # Such as a GPU with no memory left.
            piece, failure = piece if ticket else chunks[0].part(sender.start, sender.start + 1), error
        sender.start += piece.count
        if sender.start == chunks[0].count:
            sender.start = 0
            chunks.popleft()
        if sender is not self._writer:
            self._writer, self._written_by_other_at = sender, self._written_at
        self._written_at = now
        if work or self._filling:
            self._fill_on_a_worker(sender, ticket, piece, work, failure)
        else:
            self._settle(sender, ticket, piece, failure)
        return True

    def _hand_to_gpu(self) -> None:
        assert self._gpu_writer
        (fills, futures), post = zip(*self._for_gpu, strict=True), self.loop.post
        self._for_gpu.clear()
        self._gpu_writer.submit(fills, lambda failures: post(functools.partial(_complete, futures, failures)))

    def _fill_from_gpu_writer(self, ticket: Ticket, piece: Chunk, uploads: Any) -> None:
        self.stream.fill(ticket, piece, uploads)
        if self.keeps_input:  # Else the loop would have to wait for the download.
            piece.arrays = [on_host(array) for array in piece.arrays]

    def _fill_on_a_worker(
        self, sender: Sender, ticket: Ticket | None, piece: Chunk, work: Any, failure: Exception | None
    ) -> None:
        job: Future[Any] = work if isinstance(work, Future) else self.pool.submit(work) if work else Future()
        if not work:
            job.set_exception(failure) if failure else job.set_result(None)
        sender.filling += 1
        self._filling.append((sender, ticket, piece, job))
        wake = self.loop.soon if job is work else self.loop.post  # Only the pool ends a fill on another thread.
        job.add_done_callback(lambda _: wake(self._settle_filled))

    def _settle_filled(self) -> None:
        while self._filling and self._filling[0][3].done():
            sender, ticket, piece, job = self._filling.popleft()
            sender.filling -= 1
            self._settle(sender, ticket, piece, job.exception())
        self.pump()

    def _settle(self, sender: Sender, ticket: Ticket | None, piece: Chunk, failure: BaseException | None) -> None:
        ledger, source = self.stream.ledger, piece.label.source
        if failure:
            if ticket:
                ledger.abort(ticket)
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
        sender.ended = False
        sender.settled(piece, bool(failure))
        if self.end_asked:
            self.end_if_agreed()

    def _take_end(self, sender: Sender) -> bool:
        if sender.filling:
            return False
        mark, sender.ended, self.end_asked = sender.chunks.popleft(), True, True
        if not sender.chunks:
            del self.turns[sender]
        self.end_if_agreed()
        sender.settled(mark, False)
        return True

    def end_if_agreed(self) -> None:
        if not self.end_asked or self._filling or self.is_being_replaced:
            return
        if self.retired:
            agreed = not self.has_frames_waiting()
        else:
            agreed = all(producer.ended for producer in self.producers.values()) and all(self.returning.values())
        if agreed:
            self.end_asked = self.retired
            self._deliver(self.stream.ledger.end(time.monotonic()))


def _complete(futures: Sequence["Future[None]"], failures: list[Exception | None]) -> None:
    for future, failure in zip(futures, failures, strict=True):
        future.set_exception(failure) if failure else future.set_result(None)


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
