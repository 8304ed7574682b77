"""Takes a job's pictures into one ring. A small frame is copied from scratch memory. A large one is made in place."""

import fcntl
import itertools
from collections import deque
from concurrent.futures import Future
from typing import Any, Protocol

import msgpack

from ringbatch.errors import ConfigError, FrameError, ResourceError
from ringbatch.frames.chunk import Chunk, Label
from ringbatch.frames.labels import unpack_meta
from ringbatch.frames.packet import Packet
from ringbatch.ingest.decoding.processes import DecoderProcess
from ringbatch.ingest.queue import IngestQueue
from ringbatch.ingest.sender import Sender
from ringbatch.ring.memory.host import HostBlock
from ringbatch.ring.placement import Ticket
from ringbatch.transform.conversion import recipe_of, table_of
from ringbatch.transform.packets import NEEDS, decoding_spec
from ringbatch.video.camera.backlog import BEHIND
from ringbatch.video.messages import SLOTS, Fill, Offer, Release, StreamLayout

# Below this size, copying a frame costs less than asking for its place first.
_IN_PLACE_BYTES = 512 << 10
# More than a pushed source has in flight. A camera goes on sending while its stream is full.
_MOST_UNTOLD = 64
_F_SEAL_FUTURE_WRITE = 0x10

_numbers = itertools.count()


class Owner(Protocol):
    edition: int
    number: int
    process: DecoderProcess | None

    def reopen(self) -> None: ...

    def frame_settled(self, refusal: str | None) -> None: ...


class _Offered(Chunk, gc=False, kw_only=True):
    """It has no arrays if it is yet to be made."""

    number: int
    slot: int
    sent_label: Label  # Without what the conversion adds.
    process: DecoderProcess | None  # This process must be told when the slot is free.
    taps_frame: bool


class Outlet(Sender):
    decodes = True

    def __init__(self, queue: IngestQueue, job: Owner) -> None:
        super().__init__()
        self.queue, self._job, self.number = queue, job, next(_numbers)
        self.first_edition = job.edition + 1
        self.pictures = self.pictures_settled = 0
        # By number: the labels of pictures whose offers a reload has made void, and whether taps want their frames.
        self._unplanned: dict[int, tuple[Label, bool]] = {}
        self._untold: deque[tuple[int, Packet]] = deque()  # Each with how many pictures come before it.
        self._scratch: list[HostBlock] = []

    def follow_change(self) -> None:
        self._job.reopen()

    def layout(self) -> tuple[StreamLayout, list[int]]:
        store, spec = self.queue.stream.store, self.queue.check.spec
        if not decoding_spec(spec):
            raise ConfigError(NEEDS)
        self._take_back_offers()
        self._fields = store.spec.fields
        self._scratch = [HostBlock(SLOTS * field.max_bytes, populate=False, writers="anyone") for field in self._fields]
        if store.gpu_uuid:  # A CUDA context in each decoder process is worth its memory only for NVDEC.
            recipe = recipe_of(spec)
            fds = [block.fd for block in store.ring] if recipe and recipe.decoder == "nvdec" else []
        else:
            fds = [block.writable_fd for block in store.host_ring]
            is_sealed = fcntl.fcntl(fds[0], fcntl.F_GET_SEALS) & _F_SEAL_FUTURE_WRITE
            fds *= store.spec.max_bytes >= _IN_PLACE_BYTES and not is_sealed
        sizes = [block.size for block in self._scratch], [block.size for block in store.ring if fds]
        about = self.number, self.queue.name, str(spec), table_of(spec)
        return StreamLayout(*about, *sizes, store.gpu_uuid if fds else None), [b.fd for b in self._scratch] + fds

    def take(self, number: int, label: Label, taps_frame: bool, offer: Offer, edition: int) -> None:
        """With `taps_frame`, its packet can't travel, so taps get the finished frame."""
        self.pictures += 1
        if edition == self._job.edition or offer is None or isinstance(offer, str):
            self._enqueue(number, label, taps_frame, offer)
        else:
            self._unplanned[number] = label, taps_frame

    def tap(self, packet: Packet) -> None:
        """Taps get it once the frames before it are in the ring, so a recorder can merge the two by their arrival."""
        self._untold.append((self.pictures, packet))
        self._tell_taps()

    def take_again(self, offers: dict[int, Offer]) -> None:
        """The other pictures among them had their tickets before the reload."""
        unplanned, self._unplanned = self._unplanned, {}
        for number, (label, taps_frame) in unplanned.items():
            self._enqueue(number, label, taps_frame, offers.get(number))

    def begin_fill(self, ticket: Ticket, piece: Chunk, done: "Future[None]") -> "Future[None]":
        assert isinstance(piece, _Offered) and piece.process
        process, store = piece.process, self.queue.stream.store
        in_slot = self._rows(piece.slot, piece.bounds) if ticket.spare else None
        offsets = [start % block.size for start, block in zip(ticket.starts, store.ring, strict=True)]

        def filled(error: str | None) -> None:
            if error:
                return done.set_exception(ResourceError(error))
            if in_slot:
                store.write(ticket, in_slot)
            if piece.taps_frame:
                piece.arrays = store.slots(ticket)
            done.set_result(None)

        process.fill(Fill(self._job.number, self.number, piece.number, None if in_slot else offsets), filled)
        piece.process = process if in_slot else None
        return done

    def settled(self, piece: Chunk, failed: bool) -> None:
        assert isinstance(piece, _Offered)
        if piece.taps_frame and not failed:
            fields = len(self.queue.check.spec.fields)
            self.queue.tell_taps(Chunk(1, piece.arrays[:fields], piece.bounds[:fields], piece.label))
        if piece.process and piece.process is self._job.process:
            piece.process.order(Release(self._job.number, self.number, piece.number))
        self.pictures_settled += 1
        self._tell_taps()
        self._job.frame_settled(self.queue.refusals.last or "its frame was given up." if failed else None)

    def hang_up(self) -> None:
        """Gives up the pictures that have no ticket."""
        self._take_back_offers()
        while self._unplanned:
            number, (label, _) = self._unplanned.popitem()
            if self._job.process:
                self._job.process.order(Release(self._job.number, self.number, number))
            self._lose(label, "its frame was given up")

    def free_scratch(self) -> None:
        """A frame that is still being copied keeps its own part."""
        self._scratch = []

    def _enqueue(self, number: int, sent: Label, taps_frame: bool, plan: Offer) -> None:
        if plan is None or isinstance(plan, str):
            if plan:
                self.queue.refusals.add(FrameError(plan))
            return self._lose(sent, plan or BEHIND)
        meta = plan.meta or sent.meta
        if plan.meta and sent.meta:
            meta = msgpack.packb(unpack_meta(sent.meta) | unpack_meta(plan.meta))
        label = Label(sent.source, sent.seq, sent.stamps, meta, sent.redelivered, sent.info, sent.origin)
        arrays, process = self._rows(plan.slot, plan.bounds) if plan.is_written else [], self._job.process
        about = {"number": number, "slot": plan.slot, "sent_label": sent, "process": process, "taps_frame": taps_frame}
        self.queue.enqueue(self, _Offered(1, arrays, plan.bounds, label, **about))  # type: ignore[arg-type]
        if process:
            process.pumps[self.queue.pump] = None

    def _lose(self, label: Label, cause: str) -> None:
        self.queue.tracker.lose(label.source, 1)
        self.pictures_settled += 1
        self._tell_taps()
        self._job.frame_settled(cause)

    def _tell_taps(self) -> None:
        untold = self._untold
        while untold and (untold[0][0] <= self.pictures_settled or len(untold) > _MOST_UNTOLD):
            self.queue.tell_taps(untold.popleft()[1])

    def _take_back_offers(self) -> None:
        offered: list[Any] = list(self.chunks)
        self._unplanned = {each.number: (each.sent_label, each.taps_frame) for each in offered} | self._unplanned
        self.in_flight -= len(offered)
        self.chunks.clear()
        self.queue.turns.pop(self, None)

    def _rows(self, slot: int, bounds: Any) -> list[Any]:
        return [
            block.mirror.array(slot * field.max_bytes, (rows[1] if rows else 1, *field.row_shape), field.carrier)
            for block, field, rows in zip(self._scratch, self._fields, bounds, strict=True)
        ]
