"""A producer on the daemon's host. Frames and notes go through shared memory, and the socket only wakes either side."""

import contextlib
import select
import socket
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from ringbatch.errors import ResourceError
from ringbatch.frames.arrays import Array
from ringbatch.frames.chunk import Chunk, Label, lengths_of
from ringbatch.frames.copying import STREAMING_BYTES, Copy, copy_for, copy_past_cache
from ringbatch.frames.labels import NO_INFO
from ringbatch.frames.packet import Encoded
from ringbatch.producer.burst import Burst
from ringbatch.producer.link import Identity, Link
from ringbatch.protocol import messages
from ringbatch.protocol.channel import Channel, Disconnected
from ringbatch.protocol.dialer import PATIENCE, Dialer
from ringbatch.protocol.lane import (
    ASLEEP,
    ENDED,
    FAILED,
    IN_RING,
    LIMITS,
    NOTE,
    ON_GPU,
    OPEN,
    PUBLISHED,
    READ,
    RECEIVED,
    SHIFTS,
    STATE_BYTES,
    WAKE_SEQ,
    WRITING,
    WRITTEN,
    Area,
    Lane,
    LaneState,
)
from ringbatch.protocol.messages import (
    Form,
    GpuLane,
    LaneReceived,
    NoteDetails,
    OpenGpuLane,
    Produce,
    Progress,
    SkipTo,
    Wake,
    WakeAt,
    Welcome,
)
from ringbatch.protocol.replies import Answer
from ringbatch.ring.memory.host import Descriptors, HostMirror
from ringbatch.runtime import deadline

_WAKE = Wake()


class LaneLink(Link):
    def __init__(self, name: str, identity: Identity) -> None:
        super().__init__(identity)
        self._dialer = Dialer(name)
        self._state: LaneState | None = None
        self._ring: Area | None = None
        self._copies: dict[int, Copy] = {}  # By the flag of the area that each fills.
        self._gpu_uuid: bytes | None = None  # It is cleared once a lane on that GPU has been asked for.
        self._gpu_lane: Any = None
        self._awaited = -1
        self._dialer.dial(self._hello())

    def first_patience(self) -> float:
        return deadline.after(2.0 if self._dialer.dial(self._hello()) else 0.0)

    def handed_over(self) -> bool:
        return not self.owed  # The daemon empties a lane even after its producer has gone.

    def area_for(self, arrays: Sequence[Array]) -> Area:
        lane, state, ring = self.lane, self._state, self._ring
        assert lane and state
        if ring:
            words = state.words
            words[WRITING] = 1
            state.fence()
            if words[OPEN]:
                state.fence()
                for field, array in enumerate(arrays):
                    if lane.positions[field] + array.nbytes > words[LIMITS + field]:
                        break
                    ring.shifts[field] = words[SHIFTS + field]
                else:
                    return ring
            words[WRITING] = int(self.lending)
        elif (self._gpu_uuid or self._gpu_lane) and not isinstance(arrays[0], np.ndarray):
            return self._area_on_gpu(arrays[0]) or lane.own
        return lane.own

    def leave_area(self) -> None:
        if self._state:
            self._state.words[WRITING] = 0

    def begin_burst(self, info: bytes | None) -> None:
        lane, state, field = self.lane, self._state, self.check and self.check.usual_field
        if not lane or not state or not field or self.owed or self._is_new(info):
            return
        self._refresh()
        words, area = state.words, lane.own
        free_notes = (state.notes_bytes - words[WRITTEN] + words[READ]) // NOTE.size - 1  # One is for an end mark.
        count = min(lane.depth - self.in_flight, free_notes)
        if self._ring and words[OPEN]:
            area, self._ring.shifts[0] = self._ring, words[SHIFTS]  # The burst makes sure of both for each frame.
            count = min(count, (words[LIMITS] - lane.positions[0]) // field.max_bytes)
        if count > 0:
            slots: Any = lane.next_arrays(area, [(count, *field.shape)], lane.carriers)[0]
            streams = field.max_bytes >= STREAMING_BYTES and self._copies[area.flag] is copy_past_cache
            self.burst = Burst(lane, state, area, slots, Label(self.source, self.seq, 0, info=info), streams)

    def end_burst(self) -> None:
        if not (burst := self.burst):
            return
        lane, state = self.lane, self._state
        assert lane and state
        (_, chunk), flying = (sent := burst.sent(state.words[PUBLISHED])), self.flying.copy()
        flying.extend([sent] if chunk.count else ())
        books = self.seq + chunk.count, self.in_flight + chunk.count, burst.position + chunk.arrays[0].nbytes
        self.flying, (self.seq, self.in_flight, lane.positions[0]), self.burst = flying, books, None

    def wake_daemon(self) -> None:
        assert self._state
        self._state.words[ASLEEP] = 0
        self._say(_WAKE)

    def hurry(self, everything: bool) -> None:
        if self.lane and self.flying:
            seq = self.seq if everything else (self.flying[0][1].label.seq or 0) + max(1, self.lane.depth // 2)
            if seq != self._awaited:
                self._awaited = seq
                self._say(WakeAt(seq))

    def lookout(self) -> Channel | None:
        channel = self._dialer.channel
        with contextlib.suppress(OSError):
            if self.lane and channel and not self.owed and not channel.unsent:
                return Channel(channel.socket.dup())
        return None

    def interrupt(self) -> None:
        super().interrupt()
        if channel := self._dialer.channel:
            channel.interrupt()

    def close(self) -> None:
        self.tell_of_drops()
        self.lane = self.burst = None
        self.flying.clear()
        self._hang_up()

    def __str__(self) -> str:
        return str(self._dialer)

    def _hello(self) -> Produce:
        hello = super()._hello()
        hello.lane = messages.LANE_PROTOCOL
        return hello

    def descriptor(self) -> int | None:
        return self._dialer.channel.socket.fileno() if self._dialer.channel else None

    def _tell_received(self, cost: int) -> None:
        self._say(LaneReceived(cost))

    def _skip_to(self, seq: int) -> None:
        self._say(SkipTo(seq))

    def _hang_up(self) -> None:
        self._close(self._dialer.channel)
        self._dialer.channel = None

    def _close(self, channel: Channel | None) -> None:
        if channel:
            with contextlib.suppress(OSError):
                channel.socket.shutdown(socket.SHUT_RDWR)  # The lookout has a descriptor of its own.
            channel.close()
        self._state = self._ring = self._gpu_lane = None

    def _refresh(self) -> None:
        if state := self._state:
            words = state.words
            published, ended = words[PUBLISHED], words[ENDED]
            state.fence()
            self._acknowledged(Progress(words[RECEIVED], published, ended, words[FAILED]))

    def _listen(self, until: float) -> None:
        channel = self._dialer.channel
        if not self.lane or not channel:
            return self._greet(until)
        try:
            if channel.wait(until, select.POLLIN if channel.flush() else select.POLLIN | select.POLLOUT):
                for message in channel.read():
                    if isinstance(message, Answer):
                        self.inbox.add(message)
                        continue
                    self._awaited, self._heard_at = -1, time.monotonic()
                    if isinstance(message, GpuLane):
                        self._map_gpu_lane(channel, message.sizes)
            self._refresh()
        except Disconnected:
            # A daemon that dismisses a producer goes on reading, and closes only its own direction.
            self._lost(daemon_lives=not channel.wait(0.0, select.POLLHUP))
            self._dialer.channel = None
            try:  # First, so that a daemon which has asked for this never takes the producer for gone.
                if not self.closing:
                    self._dialer.dial(self._hello())
            finally:
                self._close(channel)

    def _copy(self, area: Area, targets: list[Array], sources: list[Array]) -> None:
        if area.flag == ON_GPU:
            return self._gpu_lane.copy(targets, sources)  # type: ignore[no-any-return]
        copy = self._copies[area.flag]
        for index, target in enumerate(targets):
            copy(target, sources[index])

    def _announce(self, chunk: Chunk, flag: int) -> bool:
        state, label, check = self._state, chunk.label, self.check
        assert state and check
        words, stamp, details = state.words, label.stamps, b""
        new_info = self._is_new(label.info) and bool(chunk.count)
        unusual = check.takes_other_shapes or check.spec.ragged or type(chunk) is Encoded
        if label.meta or new_info or type(stamp) is bytes or unusual:
            details, stamp = self._details(chunk, new_info), label.stamp(0)
        written, size = words[WRITTEN], NOTE.size + len(details)
        # There is always room for an end mark.
        fits = written + size + NOTE.size * bool(chunk.count) - words[READ] <= state.notes_bytes
        if fits:
            at = written % state.notes_bytes
            NOTE.pack_into(state.notes, at, label.seq, stamp, len(details), chunk.count, flag | label.redelivered)
            if details:
                state.notes[at + NOTE.size : at + size] = details
                self._info_sent = (label.info or NO_INFO) if new_info else self._info_sent
            state.fence()
            words[WRITTEN] = written + size
            state.fence()
        if self._ring and (fits or not self.lending):
            words[WRITING] = 0
        if words[ASLEEP] and (not fits or not chunk.count or (label.seq or 0) + chunk.count > words[WAKE_SEQ]):
            self.wake_daemon()
        return fits

    def _announce_packet(self, lane: Lane, packet: Encoded) -> bool:
        """The daemon copies a packet as it reads its note, so the room is free again before the packet is decoded."""
        assert self.check
        if sum(sent.count for _, sent in self.flying if not self._reached(sent, self._progress.received)) > lane.depth:
            return False
        arrays = lane.next_arrays(lane.own, [(self.check.sent_bytes[0],)], [np.dtype("uint8")])
        arrays[0][: len(packet.data)] = np.frombuffer(packet.data, "uint8")
        if announced := self._announce(packet, 0):
            lane.advance(arrays)
        return announced

    def _details(self, chunk: Chunk, new_info: bool) -> bytes:
        check, label = self.check, chunk.label
        if not check or not chunk.count:
            return b""
        details = NoteDetails(label.stamps if isinstance(label.stamps, bytes) else None, label.meta)
        if new_info:
            details.info = label.info or NO_INFO
        if type(chunk) is Encoded:
            details.encoding, details.packet_bytes = chunk.encoding, len(chunk.data)
            details.shown, details.frame_seq = chunk.shown, chunk.frame_seq
        elif check.takes_other_shapes:
            details.forms = [
                Form(check.dtype_of(at, array), array.shape if chunk.bounds[at] else array.shape[1:])
                for at, array in enumerate(chunk.arrays)
            ]
        elif check.spec.ragged:
            details.lengths = [rows and lengths_of(rows) for rows in chunk.bounds]
        return messages.encode(details)

    def _say(self, message: Any) -> None:
        if channel := self._dialer.channel:
            try:
                channel.send(message)
            except Disconnected:  # The next read finds it too.
                channel.unsent.clear()

    def _greet(self, until: float) -> None:
        if not self._dialer.channel and self._dialer.dial(self._hello()):
            self._dialled_at = time.monotonic()
        reply = self._dialer.greet(self._hello(), until, 0.0 if self.check else PATIENCE)
        if reply and (channel := self._dialer.channel):
            try:
                self._map(channel, messages.parsed(reply, Welcome, "a welcome"))
            except BaseException:
                self._hang_up()
                raise

    def _map(self, channel: Channel, welcome: Welcome) -> None:
        check, layout = self._welcomed(welcome), welcome.lane
        assert layout
        fds, count = Descriptors(channel.fds), len(layout.fields)
        state = LaneState(HostMirror(fds[0], STATE_BYTES, True), HostMirror(fds[1], layout.notes_bytes, True))
        own_fds, ring_fds = fds[2 : 2 + count], fds[2 + count :]
        own = [HostMirror(fd, field.lane_bytes, True) for fd, field in zip(own_fds, layout.fields, strict=True)]
        self._copies[0] = copy_for(sum(mirror.size for mirror in own), False)
        if ring_fds:
            # Else every frame of the first lap would pay for its page faults.
            populate, sizes = bool(state.words[OPEN]), [field.ring_bytes for field in layout.fields]
            mirrors = [HostMirror(fd, size, True, populate) for fd, size in zip(ring_fds, sizes, strict=True)]
            self._ring, self._copies[IN_RING] = Area(mirrors, IN_RING, ring_fds, fds), copy_for(sum(sizes), False)
        channel.expect(messages.ToLane)
        while channel.inbox:  # These came in one read with the welcome.
            if isinstance(message := messages.parsed(channel.inbox.popleft(), messages.ToLane, "a message"), Answer):
                self.inbox.add(message)
        channel.takes_fds, self._gpu_uuid, self._awaited = bool(layout.gpu), layout.gpu, -1
        self._state, self._dialled_at = state, time.monotonic()
        self.lane = Lane(check, welcome.depth, Area(own, 0, own_fds, fds))

    def _area_on_gpu(self, tensor: Any) -> Area | None:
        from ringbatch.producer.gpu_lane import gpu_of  # It has a tensor, so torch is loaded.

        channel = self._dialer.channel
        if self._gpu_uuid and channel and (gpu := gpu_of(tensor, self._gpu_uuid)):
            self._gpu_uuid, self._gpu = None, gpu
            self._say(OpenGpuLane())
            until = deadline.after(PATIENCE)
            with contextlib.suppress(Disconnected):  # The next read finds it too.
                while not isinstance(reply := channel.receive(until), GpuLane | None):
                    self._awaited = -1
                    if isinstance(reply, Answer):
                        self.inbox.add(reply)
                if reply:
                    self._map_gpu_lane(channel, reply.sizes)
        return self._gpu_lane.area if self._gpu_lane and tensor.device == self._gpu.device else None

    def _map_gpu_lane(self, channel: Channel, sizes: list[int]) -> None:
        from ringbatch.producer.gpu_lane import GpuMemory

        with contextlib.suppress(ResourceError):  # Frames then go by way of the host.
            self._gpu_lane = GpuMemory(self._gpu, channel.fds, sizes) if sizes else None
        channel.drop_fds()
