"""What a producer's two transports have in common: a lane of frames in flight, freed by acknowledgements.

Frames stay in the lane until the ring has them. So after a break, those of a "block" stream can be sent again.
After an interrupt, `repair` breaks the connection itself, and the daemon leaves out what it has had.
"""

import logging
import time
import uuid
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import dropwhile
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from ringbatch.errors import ConfigError, FrameError
from ringbatch.frames.arrays import Array
from ringbatch.frames.check import FrameCheck, Offer
from ringbatch.frames.chunk import Chunk, Label, end_mark, lengths_of
from ringbatch.frames.copying import copy_into
from ringbatch.frames.labels import NO_INFO
from ringbatch.frames.packet import PACKETS_IN_FLIGHT, Encoded
from ringbatch.frames.spec import CARRIERS, Spec
from ringbatch.producer.burst import Burst
from ringbatch.producer.inbox import Inbox
from ringbatch.protocol.lane import Area, Lane
from ringbatch.protocol.messages import Produce, Progress, Welcome
from ringbatch.protocol.replies import Answer
from ringbatch.transform.conversion import for_senders
from ringbatch.transform.image_check import check_for
from ringbatch.transform.packets import check_takes_packets

log = logging.getLogger("ringbatch")

# The daemon can start on one piece of a long chunk while the next is being filled.
_PIECE_BYTES = 1 << 20
# Under "overwrite", a burst may wait for a daemon that is keeping up: one that is less than this far behind,
_LATE = 0.1
# or that has just confirmed frames, as it does every 10 ms while it takes any.
_BUSY = 0.02
# The first packet may have to wait for a decoder process to start. A daemon that lives says so meanwhile.
_DECODER_START = 10.0
_LOG_PAUSE = 10.0


class Identity(NamedTuple):
    stream: str
    source: str
    first_seq: int
    finished: bool  # Whether its frames are as the ring holds them, and skip the stream's conversion.


class Link(ABC):
    def __init__(self, identity: Identity) -> None:
        self.stream, self.source, self.seq, self._finished = identity  # `seq` is that of the next frame.
        self.check: FrameCheck | None = None  # From the first welcome on.
        self.convert: dict[str, Any] | None = None  # The stream's, also if these frames skip it.
        self.lane: Lane | None = None  # There is one only while it is connected.
        self.blocking = self.closing = self.lending = self.daemon_decodes = False
        self.in_flight = self.dropped = 0
        self.flying: deque[tuple[float, Chunk]] = deque()  # With when each was sent.
        self.owed: deque[Chunk] = deque()  # These have their seqs, and go before any other frame.
        self.burst: Burst | None = None  # While there is one, `end_burst` comes before any other call.
        self.inbox = Inbox()
        self.daemon_version = ""
        self._session = uuid.uuid4().hex
        self._life = ""  # The life of the stream that last welcomed it.
        self._info_sent: bytes | None = None  # None only until one has been sent.
        self._told_dropped = 0
        self._first_packet: int | None = None  # The seq of this connection's first packet.
        self._progress = Progress(self.seq, self.seq, -1)
        self._heard_at = self._confirmed_at = self._dialled_at = self._lost_at = self._quiet_until = 0.0

    @property
    def failed(self) -> int:
        """How many of the dropped frames the present daemon couldn't write."""
        return self._progress.failed

    def room(self) -> int:
        if self.lane and self.in_flight >= self.lane.depth:
            self._refresh()
        return max(0, self.lane.depth - self.in_flight) if self.lane and not self.owed else 0

    def send(self, chunk: Chunk, start: int) -> int:
        """Sends some of a chunk from frame `start` on, without waiting, and returns how many frames."""
        sent = 0 if self.owed else self._transmit(chunk, start, self.seq)
        self.seq += sent
        return sent

    def numbered(self, chunks: Iterable[Chunk]) -> tuple[deque[Chunk], int]:
        """What `owed` and `seq` would be with these chunks added. It changes nothing."""
        owed, seq = self.owed.copy(), self.seq
        for chunk in chunks:
            label = chunk.label.part(0, chunk.count)
            label.seq, seq = seq, seq + chunk.count
            owed.append(replace(chunk, label=label, transform=None))
        return owed, seq

    def drop(self, count: int) -> None:
        """Gives up on frames. They use up their seqs, so that the daemon counts the gap."""
        self.seq, self.dropped = self.seq + count, self.dropped + count
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + _LOG_PAUSE
            log.warning("%s is slow or out of reach: source %r has dropped %d frames.", self, self.source, self.dropped)

    def tell_of_drops(self) -> None:
        """Only a later frame would show the daemon the gap, and there may be none."""
        if self.lane and not self.owed and self.dropped != self._told_dropped:
            self._told_dropped = self.dropped
            self._skip_to(self.seq)

    def end(self) -> None:
        last = self.owed[-1] if self.owed else self.flying[-1][1] if self.flying else None
        if not last or last.count or last.label.seq != self.seq:
            self.owed.append(end_mark(self.source, self.seq))
        self._send_owed()

    def pump(self, until: float) -> None:
        """Connects if need be, and waits for news. It may return early, with none."""
        self._listen(until)
        if self.owed:
            self._send_owed()

    def repair(self) -> None:
        """A frame that was being sent is sent whole, or was never numbered."""
        if self.flying:
            self.seq = max(self.seq, _stop(self.flying[-1][1]))
        self._take_back(resend=True)
        self._hang_up()
        self.lending, self._dialled_at = False, time.monotonic()
        self._lost_at = self._dialled_at

    def overdue(self, patience: float | None) -> float:
        """When to stop waiting for room under "overwrite"."""
        since = self.flying[0][0] if self.flying else self._dialled_at
        if patience is None:
            starting = self.flying and self.flying[0][1].label.seq == self._first_packet
            reassured = min(self._heard_at + _LATE, since + _DECODER_START) if starting else 0.0
            return max(since + _LATE, reassured, self._confirmed_at + _BUSY)
        return max(since, self._lost_at) + patience

    def published(self) -> bool:
        """Whether the daemon is done with all that was sent."""
        self._refresh()
        return not self.flying and not self.owed

    def handed_over(self) -> bool:
        """Whether the daemon needs nothing more from this producer."""
        if self.owed or not self.flying:
            return not self.owed
        last, progress = self.flying[-1][1], self._progress
        return self._reached(last, progress.received) or (not last.count and _stop(last) <= progress.end_received)

    def take_reply(self) -> Answer | None:
        """After None, `inbox.wait` returns when there may be one."""
        self.inbox.hush()
        if not self.inbox:
            self.pump(0.0)
        if not self.inbox:
            return None
        answer, cost = self.inbox.take()
        if cost is not None and self.lane:
            self._tell_received(cost)
        return answer

    def trouble(self) -> str:
        """Why there may be no connection."""
        return "Is `ringbatch serve` running?"

    def area_for(self, arrays: Sequence[Array]) -> Area:
        """Where the next frames go. They must then be announced, or `leave_area` called."""
        assert self.lane
        return self.lane.own

    def leave_area(self) -> None:  # noqa: B027 (only a lane by shared memory has several)
        pass

    def begin_burst(self, info: bytes | None) -> None:  # noqa: B027 (as above)
        pass

    def end_burst(self) -> None:  # noqa: B027 (as above)
        pass

    def wake_daemon(self) -> None:  # noqa: B027 (as above)
        pass

    def lookout(self) -> Any:
        """A channel that hangs up when the link does, if there is no other reason to look after the link."""
        return None

    @abstractmethod
    def first_patience(self) -> float:
        """Until when a first `push` should wait for the welcome, so that it can refuse a wrong frame itself."""

    @abstractmethod
    def hurry(self, everything: bool) -> None:
        """Asks to be told when the daemon is done with everything, or else with enough to make room."""

    @abstractmethod
    def close(self) -> None: ...

    def interrupt(self) -> None:
        """From another thread, when the producer is closed."""
        self.closing = True
        self.inbox.ring()

    @abstractmethod
    def _listen(self, until: float) -> None: ...

    @abstractmethod
    def descriptor(self) -> int | None:
        """Readable when something has come since the last `pump`."""

    @abstractmethod
    def _tell_received(self, cost: int) -> None: ...

    @abstractmethod
    def _skip_to(self, seq: int) -> None: ...

    @abstractmethod
    def _hang_up(self) -> None: ...

    @abstractmethod
    def _announce(self, chunk: Chunk, flag: int) -> bool:
        """Hands over frames that are in the lane, or an end mark. If False, the daemon will see nothing of them."""

    def _refresh(self) -> None:  # noqa: B027 (over ZeroMQ, progress comes as messages)
        """Takes in progress that costs no system call."""

    def _copy(self, area: Area, targets: list[Array], sources: list[Array]) -> None:
        for index, target in enumerate(targets):
            copy_into(target, sources[index])  # NumPy skips this for a loan, which is in place already.

    def _transmit(self, chunk: Chunk, start: int, seq: int) -> int:
        lane, check = self.lane, self.check
        if not lane or not check:
            return 0
        if type(chunk) is Encoded:
            return self._transmit_packet(lane, chunk, seq)
        if self._first_packet is not None and self._has_other_kind_in_flight(chunk):
            return 0
        if self.in_flight + chunk.count - start > lane.depth:
            self._refresh()
            if self.in_flight >= lane.depth:
                return 0
        if chunk.count > 1:
            most = 1 if check.takes_other_shapes else max(1, _PIECE_BYTES // check.spec.max_bytes)
            chunk = chunk.part(start, start + min(lane.depth - self.in_flight, most))
        sources, label, dtypes = chunk.arrays, chunk.label, lane.carriers
        if check.takes_other_shapes:
            dtypes = [CARRIERS[check.dtype_of(index, array)] for index, array in enumerate(sources)]
        area = self.area_for(sources)
        arrays = lane.next_arrays(area, [array.shape for array in sources], dtypes)
        self._copy(area, arrays, sources)
        label = Label(self.source, seq, label.stamps, label.meta, label.redelivered, label.info)
        chunk = Chunk(chunk.count, arrays, chunk.bounds, label)
        self.flying.append((time.monotonic(), chunk))
        if not self._announce(chunk, area.flag):
            self.flying.pop()
            return 0
        lane.advance(arrays)
        self.in_flight += chunk.count
        return chunk.count

    def _has_other_kind_in_flight(self, chunk: Chunk) -> bool:
        """Packets and raw frames take different ways through the daemon, where one could overtake the other."""
        self._refresh()
        return any(sent.count and type(sent) is not type(chunk) for _, sent in self.flying)

    def _transmit_packet(self, lane: Lane, packet: Encoded, seq: int) -> int:
        if self._has_other_kind_in_flight(packet) or self.in_flight >= max(lane.depth, PACKETS_IN_FLIGHT):
            return 0
        label = packet.label.part(0, 1)
        label.seq = seq
        self.flying.append((time.monotonic(), packet := replace(packet, label=label)))
        if not self._announce_packet(lane, packet):
            self.flying.pop()
            return 0
        self._first_packet = seq if self._first_packet is None else self._first_packet
        self.in_flight += 1
        return 1

    def _announce_packet(self, lane: Lane, packet: Encoded) -> bool:
        """It is the last of `flying`."""
        return self._announce(packet, 0)

    def _send_owed(self) -> None:
        owed = self.owed
        while owed and self.lane:
            chunk, sent = owed[0], 0
            if not self._reached(chunk, self._progress.published):
                if chunk.count and self._reached(chunk, self._progress.received):  # This daemon has it already.
                    self.flying.append((time.monotonic(), chunk))
                    self.in_flight += chunk.count
                elif chunk.count and not (sent := self._transmit(chunk, 0, chunk.label.seq or 0)):
                    return
                if not chunk.count:
                    if not self._announce(chunk, 0):
                        return
                    self.flying.append((time.monotonic(), chunk))
            if 0 < sent < chunk.count:
                owed[0] = chunk.part(sent, chunk.count)
            else:
                owed.popleft()

    def _is_new(self, info: bytes | None) -> bool:
        return info is not self._info_sent and not (info is None and self._info_sent is NO_INFO)

    def _reached(self, chunk: Chunk, seq: int) -> bool:
        stop = (chunk.label.seq or 0) + chunk.count
        return stop <= seq if chunk.count else stop < seq or stop <= self._progress.ended

    def _acknowledged(self, progress: Progress) -> None:
        before, flying, published = self._progress, self.flying, progress.published
        self._progress, self.dropped = progress, self.dropped + max(0, progress.failed - before.failed)
        if published > before.published:
            self._confirmed_at = time.monotonic()
        while flying and self._reached(flying[0][1], published):
            self.in_flight -= flying.popleft()[1].count
        if flying and (oldest := flying[0][1]).count > 1 and (done := published - (oldest.label.seq or 0)) > 0:
            flying[0], self.in_flight = (flying[0][0], oldest.part(done, oldest.count)), self.in_flight - done

    def _hello(self) -> Produce:
        # A new daemon counts as a gap all that no daemon is known to have had.
        about = self.stream, self.source, self._session, self._progress.published, self._finished
        return Produce(*about, revision=1, takes_replies=True)

    def _welcomed(self, welcome: Welcome) -> FrameCheck:
        spec = for_senders(Spec.parse(welcome.spec), None if self._finished else welcome.convert)
        if self.check and spec.fields != self.check.spec.fields:
            raise ConfigError(f"{self} came back with {spec}, where it had {self.check.spec}. Make a new producer.")
        progress = Progress(*welcome.progress[: len(Progress._fields)])
        if welcome.life != self._life:  # The last daemon may have passed these on, and this one can't tell.
            for chunk in self.owed:
                chunk.label.redelivered = True
            self._life, self._progress = welcome.life, progress
        self._acknowledged(progress)
        self.blocking, self._dialled_at = welcome.overflow == "block", time.monotonic()
        self._info_sent = None if self._info_sent is None else b""  # No info is empty, so the next is sent.
        self.daemon_decodes, self.convert, self.daemon_version = welcome.decodes, welcome.convert, welcome.version
        self.inbox.connected()
        if not self.check or spec != self.check.spec:
            self._change_check(check_for(self.stream, spec), progress.received)
        assert self.check
        self._first_packet = None
        return self.check

    def _change_check(self, check: FrameCheck, received: int) -> None:
        """After a reload has changed `convert`. The daemon keeps frames that it has, whatever their form."""
        owed, dropped = deque[Chunk](), self.dropped
        for chunk in self.owed:
            try:
                owed.append(checked_again(chunk, self.check, check))
            except FrameError as error:
                if lost := min(chunk.count, max(0, _stop(chunk) - received)):
                    log.warning("%d frames that were waiting are dropped: %s", lost, error)
                    dropped += lost
        self.owed, self.dropped, self.check = owed, dropped, check

    def _lost(self, daemon_lives: bool = False) -> None:
        self._refresh()
        if not self.closing and not daemon_lives:
            fate = "will be sent again" if self.blocking else "count as dropped"
            log.warning("lost %s; waiting for it to come back. %d unconfirmed frames %s.", self, self.in_flight, fate)
        self._take_back(resend=self.blocking or daemon_lives)  # Else they would be stale by then.
        self._lost_at = time.monotonic()

    def _take_back(self, resend: bool) -> None:
        """Frames in the ring's own slots are safe only until the daemon is done with them. So it looks once more."""
        copies = [_copied(chunk) if resend else chunk for _, chunk in self.flying]
        self._refresh()
        published = self._progress.published
        # An end that the daemon has had is sent again too, if frames before it are.
        unconfirmed = dropwhile(lambda chunk: self._reached(chunk, published), copies)
        waiting = [_unconfirmed_part(chunk, published) for chunk in unconfirmed] + list(self.owed)
        owed = deque(chunk for chunk in waiting if resend or not chunk.count)
        dropped, none = self.dropped + (0 if resend else sum(chunk.count for chunk in waiting)), deque[Any]()
        self.owed, self.flying, self.in_flight, self.dropped, self.lane = owed, none, 0, dropped, None


def checked_again(chunk: Chunk, old: FrameCheck | None, new: FrameCheck) -> Chunk:
    """Raises `FrameError` unless a chunk that passed one check passes the other."""
    if type(chunk) is Encoded:
        check_takes_packets(new, chunk.label.source, chunk.encoding, len(chunk.data))
    elif old and chunk.count:
        parts = enumerate(zip(chunk.arrays, chunk.bounds, strict=True))
        offers = [Offer(old.dtype_of(at, array), array, rows and lengths_of(rows)) for at, (array, rows) in parts]
        return new.admit(offers, chunk.label, stacked=True)
    return chunk


def _stop(chunk: Chunk) -> int:
    return (chunk.label.seq or 0) + chunk.count


def _copied(chunk: Chunk) -> Chunk:
    arrays = [array.copy() if isinstance(array, np.ndarray) else array.clone() for array in chunk.arrays]
    return replace(chunk, arrays=arrays)


def _unconfirmed_part(chunk: Chunk, published: int) -> Chunk:
    return chunk.part(max(0, published - (chunk.label.seq or 0)), chunk.count) if chunk.count else chunk
