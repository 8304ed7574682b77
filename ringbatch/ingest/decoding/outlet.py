"""Takes a decoder's pictures into one ring, one at a time. The decoder's process fills the slot."""

import fcntl
import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import msgpack

from ringbatch.errors import ResourceError
from ringbatch.frames.chunk import Chunk, Label
from ringbatch.frames.labels import unpack_meta
from ringbatch.ingest.queue import IngestQueue, Sender
from ringbatch.protocol.decoding import Plan, StreamLayout
from ringbatch.ring.memory.host import HostBlock
from ringbatch.ring.placement import Ticket
from ringbatch.transform.conversion import recipe_of, table_of
from ringbatch.transform.decoding.target import Planned

_F_SEAL_FUTURE_WRITE = 0x10


class Outlet(Sender):
    """Where the process can't write the ring, it writes the frame to scratch memory, and the daemon copies that."""

    decodes = True

    def __init__(
        self, queue: IngestQueue, ask: Callable[["Outlet", list[int] | None], None], done: Callable[["Outlet"], None]
    ) -> None:
        super().__init__()
        self.queue, self._store, self._ask, self._done = queue, queue.stream.store, ask, done
        self._scratch: list[HostBlock] = []
        self._fill: tuple[Ticket, Future[None]] | None = None
        self._in_place = False
        self.asked = self.failed = False  # Of the latest frame.
        self.taps_frames = False  # For a source whose packets can't travel, taps get the finished frame.

    @property
    def is_being_filled(self) -> bool:
        return bool(self._fill)

    def layout(self) -> tuple[StreamLayout, list[int]]:
        store, spec = self._store, self.queue.check.spec
        self._scratch = [HostBlock(field.max_bytes, populate=False, writers="anyone") for field in store.spec.fields]
        if store.gpu_uuid:  # A CUDA context in each decoder process is worth its memory only for NVDEC.
            recipe = recipe_of(spec)
            fds = [block.fd for block in store.ring] if recipe and recipe.decoder == "nvdec" else []
        else:
            fds = [block.writable_fd for block in store.host_ring]
            fds *= not fcntl.fcntl(fds[0], fcntl.F_GET_SEALS) & _F_SEAL_FUTURE_WRITE
        sizes = [block.size for block in self._scratch], [block.size for block in store.ring if fds]
        layout = StreamLayout(self.queue.name, str(spec), table_of(spec), *sizes, store.gpu_uuid if fds else None)
        return layout, [block.fd for block in self._scratch] + fds

    def offer(self, label: Label, plan: Plan) -> None:
        label = label.part(0, 1)
        if plan.meta:
            label.meta = msgpack.packb(unpack_meta(label.meta) | unpack_meta(plan.meta)) if label.meta else plan.meta
        self.asked, self._in_place = False, plan.in_place
        self.queue.enqueue(self, Chunk(1, [], plan.bounds, label, Planned(None)))

    def begin_fill(self, ticket: Ticket) -> "Future[None]":
        future: Future[None] = Future()
        self._fill, self._ticket, self.asked = (ticket, future), ticket, True
        places = zip(ticket.starts, self._store.ring, strict=True)
        self._ask(self, [start % block.size for start, block in places] if self._writes(ticket) else None)
        return future

    def filled(self, error: str | None) -> None:
        """Or else the process has ended."""
        if not self._fill:
            return
        (ticket, future), self._fill = self._fill, None
        if error:
            return future.set_exception(ResourceError(error))
        if not self._writes(ticket):
            copy = functools.partial(self._store.write, ticket, self._in_scratch(ticket))
            if self._store.gpu_writer:
                return self.queue.fill_on_gpu(copy, future)
            copy()
        future.set_result(None)

    def settled(self, piece: Chunk, failed: bool) -> None:
        self.failed = failed
        if self.taps_frames and self.queue.taps and not failed:
            ticket, fields = self._ticket, len(self.queue.check.spec.fields)
            rows = self._store.slots(ticket) if self._writes(ticket) else self._in_scratch(ticket)
            for tap in self.queue.taps:
                tap(Chunk(1, rows[:fields], piece.bounds[:fields], piece.label))
        self._done(self)

    def hang_up(self) -> None:
        """Gives up a frame that is waiting for room."""
        if self.queue.withdraw(self):
            self.failed = True
            self._done(self)

    def _writes(self, ticket: Ticket) -> bool:
        return self._in_place and not ticket.spare

    def _in_scratch(self, ticket: Ticket) -> list[Any]:
        places = zip(self._scratch, self._store.spec.fields, _sizes(ticket), strict=True)
        return [block.mirror.array(0, (size // f.row_bytes, *f.row_shape), f.carrier) for block, f, size in places]


def _sizes(ticket: Ticket) -> list[int]:
    return [end - start for start, end in zip(ticket.starts, ticket.ends, strict=True)]
