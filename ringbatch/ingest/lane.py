"""The daemon's end of a lane. Nothing that the producer says is trusted."""

import math
import select
import socket
import time
from typing import Any

import msgspec

from ringbatch.errors import Error, FrameError, ResourceError, quoted
from ringbatch.frames import labels
from ringbatch.frames.check import Offer
from ringbatch.frames.chunk import Chunk, Label
from ringbatch.frames.packet import Encoded, encoding_named
from ringbatch.frames.spec import CARRIERS
from ringbatch.ingest.feed import Feed, check_of
from ringbatch.ingest.peer import Peer
from ringbatch.ingest.queue import IngestQueue
from ringbatch.ingest.ring_slots import RingSlots
from ringbatch.ingest.way_back import WayBack
from ringbatch.protocol import lane
from ringbatch.protocol.channel import Channel
from ringbatch.protocol.lane import (
    ASLEEP,
    ENDED,
    FAILED,
    NOTE,
    PUBLISHED,
    READ,
    RECEIVED,
    WAKE_SEQ,
    WRITTEN,
    Area,
)
from ringbatch.protocol.messages import (
    FromLane,
    GpuLane,
    LaneField,
    LaneLayout,
    LaneReceived,
    NoteDetails,
    OpenGpuLane,
    Produce,
    Refusal,
    SkipTo,
    Wake,
    WakeAt,
)
from ringbatch.protocol.replies import WINDOW_BYTES, Answer
from ringbatch.ring.memory.host import HostBlock
from ringbatch.transform.packets import check_takes_packets

_decode_details = msgspec.msgpack.Decoder(NoteDetails).decode
_NO_DETAILS = NoteDetails()
# While frames come faster than this, a producer wakes the daemon only for those that complete a batch.
_NAP = 0.001


class LanePeer(Peer):
    """Only a `trusted` producer, which is of the daemon's own user, may write into the ring."""

    max_backlog = 2 * WINDOW_BYTES

    def __init__(self, channel: Channel, queue: IngestQueue, hello: Produce, pid: int, trusted: bool) -> None:
        check, store = check_of(queue, hello), queue.stream.store
        self._queue, self._check, self._fields = queue, check, check.spec.fields
        self._usual = not check.takes_other_shapes and not check.spec.ragged
        self._no_bounds = (None,) * len(self._fields)
        sizes = lane.STATE_BYTES, lane.notes_bytes(check, queue.depth)
        state, notes = (HostBlock(size, populate=False, writers="anyone") for size in sizes)
        blocks = lane.lane_blocks(check, queue.depth)
        self._state = lane.LaneState(state.mirror, notes.mirror)
        self._lane = lane.Lane(check, queue.depth, Area([block.mirror for block in blocks]))
        self._areas = {0: self._lane.own}
        self._read, self._awaited, self._broken = 0, math.inf, False
        self._read_at = 0.0
        self._finished = hello.finished
        self._welcomed_with = self._terms()
        self._feed = Feed.of(queue, hello, "lane", pid)
        self._feed.connect(self)
        super().__init__(channel, queue.loop, queue.refusals, FromLane)
        self._way_back = WayBack(self._feed.session, self._send_reply) if hello.takes_replies else None
        ring = store.host_ring if trusted and self._can_write_to_ring() else []
        self._slots = RingSlots(self._feed, self._lane, self._state, self._read_notes) if ring else None
        if self._slots:
            self._areas[lane.IN_RING] = self._slots.area
        self._state.words[ASLEEP] = 1
        self.report()
        welcome = queue.welcome()
        fields = [
            LaneField(f.name, f.row_bytes, f.shape[0] if f.ragged else 1, f.ragged, slot, block.size, 0)
            for f, slot, block in zip(self._fields, lane.slot_bytes(check), blocks, strict=True)
        ]
        for field, block in zip(fields, ring, strict=False):
            field.ring_bytes = block.size
        welcome.progress, welcome.lane = self._feed.progress, LaneLayout(notes.size, fields, store.gpu_uuid)
        self.send(welcome, [block.writable_fd for block in (state, notes, *blocks, *ring)])

    def handle(self, messages: list[Any]) -> None:
        for message in messages:
            if type(message) is WakeAt:
                self._awaited = message.seq
            elif type(message) is SkipTo:
                self._read_notes()
                self._feed.skip_to(message.seq)
            elif type(message) is OpenGpuLane:
                self._open_gpu_lane()
            elif type(message) is LaneReceived and self._way_back:
                self._way_back.note_received(message.cost)
        self._take_news(may_nap=True)

    def catch_up(self, may_nap: bool = True) -> None:
        self._queue.napping.pop(self.catch_up, None)
        try:
            self._take_news(may_nap)
        except Exception as error:
            self._queue.refusals.add_any(error)
            self.drop()

    def report(self) -> None:
        feed, words = self._feed, self._state.words
        if self._slots:
            self._slots.tend()
        words[FAILED] = feed.session.failed
        self._state.fence()  # The producer may now write over the frames that were read.
        words[RECEIVED], words[ENDED], words[PUBLISHED] = feed.session.next_seq, feed.ended_seq, feed.published
        reached = feed.published >= self._awaited and feed.ended_seq == feed.end_received
        if reached or (self._awaited < math.inf and not feed.in_flight):
            self._awaited = math.inf
            self.send(Wake())

    def drop(self) -> None:
        if self not in self._feed.connections:
            return
        if self._slots and self._slots.close_to_writer() and self.channel.socket.fileno() >= 0:
            self._end_slots_on_hang_up(self._slots)
        super().drop()
        if self._way_back:
            self._way_back.close()
        self._read_notes()
        self._broken = True
        self._queue.napping.pop(self.catch_up, None)
        if self._slots:
            self._slots.end()
        self._queue.wake()
        self._feed.disconnect(self)

    hang_up = drop

    def reassure(self) -> None:
        self.send(Wake())

    def dismiss_if_outdated(self) -> bool:
        if self._terms() == self._welcomed_with:
            return False
        if self._slots:
            self._slots.tend()
        self.dismiss()
        return True

    def _send_reply(self, answer: Answer) -> bool:
        self.send(answer)
        return not self._deaf

    def _terms(self) -> object:
        """The welcome has also given the producer the ring to write into, or named its GPU."""
        stream = self._queue.stream
        place = stream.newest.number if self._can_write_to_ring() else stream.store.gpu_uuid
        return self._queue.terms(self._finished), place

    def _can_write_to_ring(self) -> bool:
        """Not if the stream converts, even for a replay's finished frames: its ring may have a field for originals."""
        return bool(self._queue.stream.store.ahead) and not self._queue.check.transform

    def _take_news(self, may_nap: bool) -> None:
        words, session, now = self._state.words, self._feed.session, time.monotonic()
        before, unannounced = session.next_seq, 0
        self._read_notes()
        self._queue.pump()
        if self._awaited < math.inf:
            self.report()
        if self._broken:
            return
        if may_nap and now - self._read_at < _NAP / 2 * (session.next_seq - before):
            unannounced = self._queue.frames_worth_a_wake() - 1
            self._queue.napping[self.catch_up] = None
            self.loop.at(now + _NAP, self.catch_up)
        self._read_at, words[WAKE_SEQ], words[ASLEEP] = now, session.next_seq + unannounced, 1
        self._state.fence()
        if words[WRITTEN] - self._read > unannounced * NOTE.size:  # They came while it was awake.
            self.loop.soon(self.catch_up)

    def _end_slots_on_hang_up(self, slots: RingSlots) -> None:
        """The producer is in mid-frame. It keeps its slots until it has hung up too: it may send from them again."""
        sock, slots.writer_may_live = self.channel.socket.dup(), True
        sock.shutdown(socket.SHUT_WR)

        def finish() -> None:
            self.loop.unwatch(sock.fileno())
            sock.close()
            slots.writer_may_live = False
            slots.tend()
            self._queue.wake()

        self.loop.watch(sock.fileno(), finish, select.EPOLLRDHUP)

    def _read_notes(self) -> None:
        state = self._state
        state.fence()
        unread, start = state.words[WRITTEN] - self._read, self._read % state.notes_bytes
        if not unread or self._broken:
            return
        state.fence()
        try:
            if not 0 < unread <= state.notes_bytes:
                raise ValueError("its notes are longer than their memory")
            self._take_notes(state.notes[start : start + unread].tobytes())
        except (ValueError, TypeError, KeyError, RecursionError, msgspec.DecodeError) as error:
            source = quoted(self._feed.source)
            clear = error if isinstance(error, Error) else FrameError(f"source {source} sent a bad note: {error}.")
            self._queue.refusals.add(clear)
            self._broken = True
            self.send(Refusal.of(clear))
            self.loop.soon(self.drop)
        state.words[READ] = self._read = self._read + unread

    def _take_notes(self, notes: bytes) -> None:
        count, at = len(notes) // NOTE.size, 0
        if count > 1 and self._usual and len(notes) == count * NOTE.size:
            # Many usual frames are taken at once: their notes differ only in their seqs and stamps.
            seq, _, details, frames, flags = NOTE.unpack_from(notes)
            words = memoryview(notes).cast("q")
            alike = not details and frames == 1 and words[2::3].tobytes() == notes[16:24] * count
            if alike and words[-3] == seq + count - 1:
                return self._take(seq, words[1::3].tobytes(), count, flags, _NO_DETAILS)
        while at < len(notes):
            if at + NOTE.size > len(notes):
                raise ValueError("it is cut short")
            seq, stamp, size, frames, flags = NOTE.unpack_from(notes, at)
            at += NOTE.size + size
            self._take(seq, stamp, frames, flags, _decode_details(notes[at - size : at]) if size else _NO_DETAILS)

    def _take(self, seq: int, stamps: int | bytes, count: int, flags: int, details: NoteDetails) -> None:
        feed, area = self._feed, self._areas[flags & ~lane.REDELIVERED]
        if not 0 <= seq <= labels.MAX_SEQ or count > self._lane.depth:
            raise ValueError(f"it has seq {seq} and {count} frames")
        if not count:
            return feed.end(seq)
        if not area.mirrors:
            raise ValueError("it names slots that are closed")
        label = Label(feed.source, seq, stamps, None, bool(flags & lane.REDELIVERED))
        if details.encoding is not None:
            arrays, chunk = self._packet(area, count, label, details)
        elif details is _NO_DETAILS and self._usual:
            shapes = []
            for field in self._fields:
                shapes.append((count, *field.shape))
            arrays = self._lane.next_arrays(area, shapes, self._lane.carriers)
            chunk = Chunk(count, arrays, self._no_bounds, label)
        else:
            arrays, chunk = self._described(area, count, label, details)
        self._lane.advance(arrays)
        chunk.in_ring = area.flag == lane.IN_RING
        fresh = feed.add(chunk)
        if self._slots:
            if area is self._slots.area:
                self._slots.needed_until = seq + count
            if fresh < count or not chunk.arrays:
                self._slots.fall_out_of_step()

    def _described(self, area: Area, count: int, label: Label, details: NoteDetails) -> tuple[list[Any], Chunk]:
        check, fields = self._check, self._fields
        label.stamps = label.stamps if details.stamps is None else details.stamps
        label.meta = details.meta and labels.packed_meta(details.meta)
        label.info = details.info and labels.packed_meta(details.info, "info")
        lengths, names = details.lengths or [None] * len(fields), [field.dtype for field in fields]
        if check.takes_other_shapes:
            forms = details.forms or []
            names, shapes = [form.dtype for form in forms], [(1, *form.shape) for form in forms]
            for form, limit in zip(forms, check.sent_bytes, strict=True):
                if count != 1 or math.prod(form.shape) * CARRIERS[form.dtype].itemsize > limit:
                    raise check.refusal(label.source, f"an array of {quoted(form.shape)}, which its lane can't hold.")
        else:
            shapes = []
            for field, sizes in zip(fields, lengths, strict=True):
                if field.ragged and (not sizes or len(sizes) != count or max(sizes) > field.shape[0]):
                    raise check.refusal(label.source, f"{count} frames with the lengths {quoted(sizes)}.")
                shapes.append((sum(sizes or ()) if field.ragged else count, *field.row_shape))
        arrays = self._lane.next_arrays(area, shapes, [CARRIERS[name] for name in names])
        offers = [Offer(*offer) for offer in zip(names, arrays, lengths, strict=True)]
        return arrays, check.admit(offers, label, stacked=check.takes_other_shapes)

    def _packet(self, area: Area, count: int, label: Label, details: NoteDetails) -> tuple[list[Any], Chunk]:
        """It takes the room of one whole frame, and is copied out of that at once."""
        encoding = encoding_named(details.encoding)
        check_takes_packets(self._check, label.source, encoding, details.packet_bytes)
        if count != 1 or area is not self._lane.own:
            raise ValueError("a packet must be one frame in the lane's own memory")
        label.meta = details.meta and labels.packed_meta(details.meta)
        label.info = details.info and labels.packed_meta(details.info, "info")
        arrays = self._lane.next_arrays(area, [(self._check.sent_bytes[0],)], [CARRIERS["uint8"]])
        data = arrays[0][: details.packet_bytes].tobytes()
        self.loop.soon(self.report)
        return arrays, Encoded(
            1, [], (), label, encoding=encoding, data=data, shown=details.shown, frame_seq=details.frame_seq
        )

    def _open_gpu_lane(self) -> None:
        blocks = []
        try:
            if lane.ON_GPU not in self._areas:
                blocks = self._queue.stream.store.gpu_blocks([mirror.size for mirror in self._lane.own.mirrors])
        except ResourceError as error:
            self._queue.refusals.add(error)
        if blocks:
            self._areas[lane.ON_GPU] = Area([block.mirror for block in blocks], lane.ON_GPU)
        self.send(GpuLane([block.size for block in blocks]), [block.fd for block in blocks])
