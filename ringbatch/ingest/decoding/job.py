"""The daemon's end of one source's decoding: labels and counts its frames, and tells the taps of its packets."""

import socket
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ringbatch.errors import Error, FrameError, quoted
from ringbatch.frames.packet import Packet
from ringbatch.ingest.decoding.outlet import Outlet
from ringbatch.ingest.decoding.processes import DecoderProcess, DecoderProcesses
from ringbatch.ingest.peer import Peer
from ringbatch.ingest.queue import IngestQueue
from ringbatch.protocol.channel import Channel
from ringbatch.protocol.decoding import Fill, Filled, FromJob, Open, Plan, Ready, Replan, Replanned, Skip
from ringbatch.transform.decoding.decoder import Loss, put_in_shown_order


@dataclass
class _Entry:
    packet: Packet
    outlets: list[Outlet]  # Those whose streams have counted it.
    known: bool  # Whether it is settled that the packet gives a frame, or that it doesn't.


class _JobPeer(Peer):
    max_backlog = 1 << 62  # Senders have a bounded number of packets in flight.

    def __init__(self, job: "Job", process: DecoderProcess, number: int, sock: socket.socket) -> None:
        self._job, self.process, self._number = job, process, number
        super().__init__(Channel(sock), process.loop, job.outlets[0].queue.refusals, FromJob)

    def handle(self, messages: list[Any]) -> None:
        self._job.handle(messages)

    def drop(self) -> None:
        """A process closes no job by itself."""
        self.process.end("")

    def close(self) -> None:
        super().drop()
        self.process.jobs.pop(self._number, None)


class Job(ABC):
    """The process's messages are taken in order, each once the frame before it is in its rings."""

    def __init__(self, source: str, queues: Sequence[IngestQueue], processes: DecoderProcesses) -> None:
        self.source, self._processes = source, processes
        self.edition = 0  # Of the last `Open`.
        self.outlets = [Outlet(queue, self) for queue in queues]
        self.camera: dict[str, Any] | None = None
        self.peer: _JobPeer | None = None
        self.alone = self.closed = self._advancing = False
        self._entries: dict[int, _Entry] = {}  # In decoding order, until the taps have had them.
        self._inbox: deque[Any] = deque()
        self._unsettled: dict[int, Outlet] = {}  # Those that have the current frame, even if a reload has removed them.

    @property
    def holds_packets(self) -> bool:
        return bool(self._entries or self._unsettled or self._inbox)

    def start(self) -> None:
        opening, fds = self._opening()
        gpu = next((layout.gpu for layout in opening.streams if layout.gpu), None)
        self.peer = _JobPeer(self, *self._processes.start(self, gpu))
        self._send_opening(opening, fds)

    def reopen(self) -> None:
        """After a reload. The camera stays connected, and the decoder keeps its pictures."""
        if not self.peer or self.closed:
            return
        try:
            self._send_opening(*self._opening())
        except (Error, OSError) as error:
            is_writing = any(outlet.is_being_filled for outlet in self._unsettled.values())
            return (self.peer.process.end if is_writing else self.process_ended)(str(error).rstrip("."))
        for outlet in self._unsettled.values():
            if outlet.take_back_offer():
                self.peer.send(Replan(outlet.number))

    def close(self) -> None:
        """A slot that is being filled is finished first, since the process could else write to it later."""
        self.closed = True
        self._inbox.clear()
        for entry in self._entries.values():
            if not entry.known:
                self._count_as_gap(entry)
        self._tell_taps()  # Other frames are built on the packets of those.
        for outlet in self.outlets:
            outlet.hang_up()
        if not any(outlet.is_being_filled for outlet in self._unsettled.values()):
            if self.peer:
                self.peer.close()
            self.peer, self.outlets = None, []

    def expect(self, number: int, packet: Packet, outlets: list[Outlet]) -> None:
        """The process has this packet, or is about to."""
        self._entries[number] = _Entry(packet, outlets, not packet.shown)
        if not packet.shown:
            self._tell_taps()

    def handle(self, messages: list[Any]) -> None:
        for message in messages:
            if type(message) is Filled:
                self._unsettled[message.stream].filled(message.error)
            elif type(message) is Replanned:
                if (outlet := self._unsettled.get(message.stream)) and outlet.label:
                    self._follow_plan(outlet, message.plan, message.edition)
                    outlet.queue.pump()
            else:
                self._inbox.append(message)
        self.close() if self.closed else self._advance()

    def process_ended(self, cause: str) -> None:
        if self.peer:
            self.peer.close()
        self.peer = None
        self._inbox.clear()
        for outlet in list(self._unsettled.values()):
            outlet.filled(cause)
            outlet.hang_up()
        for number in [number for number, entry in self._entries.items() if not entry.known]:
            self.lose(number, cause)

    def measured(self, cpu_seconds: float) -> None:  # noqa: B027 (only cameras report it)
        pass

    def lose(self, number: int, cause: str) -> None:
        self._count_as_gap(self._entries[number])
        self.frame_lost(cause)
        self._tell_taps()

    def refuse(self, cause: str) -> None:
        for outlet in self.outlets:
            outlet.queue.refusals.add(FrameError(f"a frame of {quoted(self.source)} is lost: {cause}."))

    @abstractmethod
    def take(self, message: Any) -> None:
        """Any message but `Ready` and `Loss`."""

    @abstractmethod
    def frame_lost(self, cause: str) -> None: ...

    @abstractmethod
    def frame_settled(self, refusal: str | None) -> None:
        """Follows each picture, for each stream."""

    def _count_as_gap(self, entry: _Entry) -> None:
        entry.packet.shown, entry.known = False, True
        for outlet in entry.outlets:
            outlet.queue.tracker.lose(self.source, 1)

    def _advance(self) -> None:
        if self._advancing:
            return
        self._advancing = True
        try:
            while self._inbox and not self._unsettled:
                message = self._inbox.popleft()
                if type(message) is Ready:
                    self._offer(message)
                elif type(message) is Loss:
                    self.lose(message.number, message.cause)
                else:
                    self.take(message)
        except Exception as error:  # A process whose memory is damaged can say anything.
            self.outlets[0].queue.refusals.add_any(error)
            if self.peer:
                self.peer.drop()
        finally:
            self._advancing = False

    def _offer(self, ready: Ready) -> None:
        if ready.run:
            put_in_shown_order([self._entries[number].packet.label for number in ready.run])
        entry = self._entries[ready.number]
        entry.known = True
        outlets = {outlet.number: outlet for outlet in entry.outlets if outlet in self.outlets}
        assert self.peer
        for number in ready.plans.keys() - outlets.keys():
            self.peer.send(Skip(number))
        self._unsettled = outlets.copy()
        for number, outlet in outlets.items():
            outlet.label, outlet.asked, outlet.taps_frames = entry.packet.label, False, not entry.packet.encoding
            self._follow_plan(outlet, ready.plans[number], ready.edition)
        for outlet in outlets.values():
            outlet.queue.pump()
        self._tell_taps()

    def _follow_plan(self, outlet: Outlet, plan: Plan | str, edition: int) -> None:
        if edition != self.edition and self.peer:
            self.peer.send(Replan(outlet.number))
        elif isinstance(plan, str):
            outlet.queue.refusals.add(FrameError(plan))
            outlet.hang_up()
        else:
            outlet.offer(plan)

    def ask_for_fill(self, outlet: Outlet, offsets: list[int] | None) -> None:
        assert self.peer
        self.peer.send(Fill(outlet.number, offsets, self._is_tapped()))

    def outlet_settled(self, outlet: Outlet) -> None:
        if self.peer and not outlet.asked:
            self.peer.send(Skip(outlet.number))
        del self._unsettled[outlet.number]
        self.frame_settled(outlet.queue.refusals.last or "its frame was given up." if outlet.failed else None)
        self._advance()

    def _opening(self) -> tuple[Open, list[int]]:
        layouts, self.edition = [outlet.layout() for outlet in self.outlets], self.edition + 1
        blocks = all(outlet.queue.stream.settings.overflow == "block" for outlet in self.outlets)
        opening = Open(self.edition, self.source, [its for its, _ in layouts], self.camera, self._is_tapped(), blocks)
        return opening, [fd for _, fds in layouts for fd in fds]

    def _send_opening(self, opening: Open, fds: list[int]) -> None:
        assert self.peer
        if any(layout.gpu for layout in opening.streams):
            self.peer.process.excuse()
        self.peer.send(opening, fds)

    def _is_tapped(self) -> bool:
        return any(outlet.queue.taps for outlet in self.outlets)

    def _tell_taps(self) -> None:
        entries = self._entries
        while entries and entries[number := next(iter(entries))].known:
            if (entry := entries.pop(number)).packet.data:
                for outlet in entry.outlets:
                    outlet.queue.tell_taps(entry.packet)
