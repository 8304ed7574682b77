"""The daemon's end of one source's decoding: labels and counts its frames, and tells the taps of its packets."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from ringbatch.errors import Error, FrameError, ResourceError, quoted
from ringbatch.frames.packet import Packet
from ringbatch.ingest.decoding.outlet import Outlet
from ringbatch.ingest.decoding.processes import DecoderProcess, DecoderProcesses
from ringbatch.ingest.queue import IngestQueue
from ringbatch.video.decoder import put_in_shown_order
from ringbatch.video.messages import Lost, Open, Ready, Release, Replanned


class _Entry(Struct, gc=False):
    packet: Packet
    outlets: list[Outlet]  # The outlets whose streams have counted this packet.
    known: bool  # Whether it is settled that the packet gives a frame, or that it doesn't.


class Job(ABC):
    def __init__(self, source: str, queues: Sequence[IngestQueue], processes: DecoderProcesses) -> None:
        self.source, self._processes = source, processes
        self.edition = self.number = 0  # The last `Open`'s edition, and the job's number in its process.
        self.outlets = [Outlet(queue, self) for queue in queues]
        self.camera: dict[str, Any] | None = None
        self.process: DecoderProcess | None = None
        self.alone = self.closed = False
        self._entries: dict[int, _Entry] = {}  # In decoding order, until the taps have had them.

    @property
    def holds_packets(self) -> bool:
        return bool(self._entries) or any(outlet.pictures > outlet.pictures_settled for outlet in self.outlets)

    def start(self) -> None:
        opening, fds = self._opening()
        gpu = next((layout.gpu for layout in opening.streams if layout.gpu), None)
        self.process, self.number = self._processes.start(self, gpu)
        opening.job = self.number
        self.process.order(opening, fds)

    def reopen(self) -> None:
        """After a reload. The camera stays connected, and the decoder keeps its pictures."""
        try:
            if self.process:
                self.process.order(*self._opening())
        except Error as error:
            self.process_ended(str(error).rstrip("."))

    def close(self) -> None:
        self.closed = True
        for entry in self._entries.values():
            if not entry.known:
                self._count_as_gap(entry)
        self.leave_process("")
        for outlet in self.outlets:
            outlet.free_scratch()

    def leave_process(self, cause: str) -> None:
        """All its frames that have no ticket are lost."""
        if self.process:
            self.process.close_job(self.number)
        self.process = None
        for outlet in self.outlets:
            outlet.hang_up()
        for number in [number for number, entry in self._entries.items() if not entry.known]:
            self.lose(number, cause)
        self._tell_taps()  # Other frames are built on the packets of those.

    def process_ended(self, cause: str) -> None:
        self.leave_process(cause)

    def expect(self, number: int, packet: Packet, outlets: list[Outlet]) -> None:
        """The process has this packet, or is about to."""
        self._entries[number] = _Entry(packet, outlets, not packet.shown)
        if not packet.shown:
            self._tell_taps()

    def handle(self, message: Any) -> None:
        if type(message) is Ready:
            self._offer(message)
        elif type(message) is Lost:
            self.lose(message.number, message.cause)
        elif type(message) is not Replanned:
            self.take(message)
        elif message.edition == self.edition:
            next(outlet for outlet in self.outlets if outlet.number == message.outlet).take_again(message.offers)

    def lose(self, number: int, cause: str) -> None:
        self._count_as_gap(self._entries[number])
        self.frame_lost(cause)
        self._tell_taps()

    def refuse(self, cause: str) -> None:
        for outlet in self.outlets:
            outlet.queue.refusals.add(FrameError(f"a frame of {quoted(self.source)} is lost: {cause}."))

    @abstractmethod
    def take(self, message: Any) -> None:
        """One that only this kind of job gets."""

    @abstractmethod
    def frame_lost(self, cause: str) -> None: ...

    @abstractmethod
    def frame_settled(self, refusal: str | None) -> None:
        """Follows each picture, for each stream."""

    def _count_as_gap(self, entry: _Entry) -> None:
        entry.packet.shown, entry.known = False, True
        for outlet in entry.outlets:
            outlet.queue.tracker.lose(self.source, 1)

    def _offer(self, ready: Ready) -> None:
        if ready.run:
            put_in_shown_order([self._entries[number].packet.label for number in ready.run])
        entry, offers = self._entries[ready.number], ready.offers
        entry.known, packet = True, entry.packet
        self._tell_taps()
        for outlet in entry.outlets:
            if outlet in self.outlets:
                outlet.take(ready.number, packet.label, not packet.encoding, offers.pop(outlet.number), ready.edition)
            else:
                outlet.queue.tracker.lose(self.source, 1)
        for number in offers if self.process else ():  # These streams were added, or removed, since its packet came.
            self.process.order(Release(self.number, number, ready.number))  # type: ignore[union-attr]

    def _opening(self) -> tuple[Open, list[int]]:
        try:
            layouts, self.edition = [outlet.layout() for outlet in self.outlets], self.edition + 1
        except OSError as error:
            raise ResourceError(f"can't give a decoder its streams: {error.strerror}.") from error
        opening = Open(self.number, self.edition, self.source, [layout for layout, _ in layouts], self.camera)
        return opening, [fd for _, fds in layouts for fd in fds]

    def _tell_taps(self) -> None:
        entries = self._entries
        while entries and entries[number := next(iter(entries))].known:
            if (entry := entries.pop(number)).packet.data:
                for outlet in entry.outlets:
                    outlet.tap(entry.packet)
