"""Takes a decoder's pictures into one ring, one at a time. The decoder's process fills the slot."""

import fcntl
import functools
import itertools
from concurrent.futures import Future
from typing import Any, Protocol

import msgpack

from ringbatch.errors import ConfigError, ResourceError
from ringbatch.frames.chunk import Chunk, Label
from ringbatch.frames.labels import unpack_meta
from ringbatch.ingest.queue import IngestQueue
from ringbatch.ingest.sender import Sender
from ringbatch.protocol.decoding import Plan, StreamLayout
from ringbatch.ring.memory.host import HostBlock
from ringbatch.ring.memory.store import Store
from ringbatch.ring.placement import Ticket
from ringbatch.transform.conversion import recipe_of, table_of
from ringbatch.transform.decoding.target import NEEDS, Planned, decoding_spec

_F_SEAL_FUTURE_WRITE = 0x10

_numbers = itertools.count()


class Owner(Protocol):
    edition: int

    def reopen(self) -> None: ...

    def ask_for_fill(self, outlet: "Outlet", offsets: list[int] | None) -> None: ...

    def outlet_settled(self, outlet: "Outlet") -> None: ...


class Outlet(Sender):
    """Where the process can't write the ring, it writes the frame to scratch memory, and the daemon copies that."""

    decodes = True

    def __init__(self, queue: IngestQueue, job: Owner) -> None:
        super().__init__()
        self.queue, self._job, self.number = queue, job, next(_numbers)
        self.first_edition = job.edition + 1
        self.label: Label | None = None  # Of the picture that it has, until that has a ticket.
        self._scratch: list[HostBlock] = []
        self._future: Future[None] | None = None
        self._in_place = False
        self.asked = self.failed = False  # Of the latest frame.
        self.taps_frames = False  # For a source whose packets can't travel, taps get the finished frame.

    @property
    def is_being_filled(self) -> bool:
        return bool(self._future)

    def follow_change(self) -> None:
        self._job.reopen()

    def layout(self) -> tuple[StreamLayout, list[int]]:
        store, spec = self.queue.stream.store, self.queue.check.spec
        if not decoding_spec(spec):
            raise ConfigError(NEEDS)
        self._scratch = [HostBlock(field.max_bytes, populate=False, writers="anyone") for field in store.spec.fields]
        if store.gpu_uuid:  # A CUDA context in each decoder process is worth its memory only for NVDEC.
            recipe = recipe_of(spec)
            fds = [block.fd for block in store.ring] if recipe and recipe.decoder == "nvdec" else []
        else:
            fds = [block.writable_fd for block in store.host_ring]
            fds *= not fcntl.fcntl(fds[0], fcntl.F_GET_SEALS) & _F_SEAL_FUTURE_WRITE
        sizes = [block.size for block in self._scratch], [block.size for block in store.ring if fds]
        about = self.number, self.queue.name, str(spec), table_of(spec)
        return StreamLayout(*about, *sizes, store.gpu_uuid if fds else None), [b.fd for b in self._scratch] + fds

    def offer(self, plan: Plan) -> None:
        assert self.label
        label, self._in_place = self.label.part(0, 1), plan.in_place
        if plan.meta:
            label.meta = msgpack.packb(unpack_meta(label.meta) | unpack_meta(plan.meta)) if label.meta else plan.meta
        self.queue.enqueue(self, Chunk(1, [], plan.bounds, label, Planned(None)))

    def take_back_offer(self) -> bool:
        """True if its picture was waiting for room. It then needs another plan."""
        was_waiting = bool(self.chunks)
        self.chunks.clear()
        self.in_flight -= was_waiting
        self.queue.turns.pop(self, None)
        return was_waiting

    def begin_fill(self, ticket: Ticket, job: "Future[None]") -> "Future[None]":
        self._ticket, self.label = ticket, None
        self._via = None if self._in_place and not ticket.spare else self._scratch
        places = zip(ticket.starts, self._store.ring, strict=True)
        self._job.ask_for_fill(self, None if self._via else [start % block.size for start, block in places])
        self._future, self.asked = job, True
        return job

    def filled(self, error: str | None) -> None:
        """Or else the process has ended."""
        future, self._future = self._future, None
        if not future:
            return
        if error:
            return future.set_exception(ResourceError(error))
        if self._via:
            copy = functools.partial(self._store.write, self._ticket, self._rows())
            if writer := self._store.gpu_writer:
                self.queue.fills.on_gpu(writer, copy, future)
                return
            copy()
        future.set_result(None)

    def settled(self, piece: Chunk, failed: bool) -> None:
        self.failed, self.label = failed, None
        if self.taps_frames and self.queue.taps and not failed:
            fields = len(self.queue.check.spec.fields)
            self.queue.tell_taps(Chunk(1, self._rows()[:fields], piece.bounds[:fields], piece.label))
        self._job.outlet_settled(self)

    def hang_up(self) -> None:
        """Gives up a picture that has no ticket."""
        if self.label:
            self.take_back_offer()
            self.queue.tracker.lose(self.label.source, 1)
            self.failed, self.label = True, None
            self._job.outlet_settled(self)

    @property
    def _store(self) -> Store:
        return self.queue.stream.segments[self._ticket.segment].store

    def _rows(self) -> list[Any]:
        """Where the process has written the latest frame."""
        if not self._via:
            return self._store.slots(self._ticket)
        places = zip(self._via, self._store.spec.fields, _sizes(self._ticket), strict=True)
        return [block.mirror.array(0, (size // f.row_bytes, *f.row_shape), f.carrier) for block, f, size in places]


def _sizes(ticket: Ticket) -> list[int]:
    return [end - start for start, end in zip(ticket.starts, ticket.ends, strict=True)]
