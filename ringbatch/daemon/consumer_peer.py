"""The daemon's end of a consumer: its place in the stream, and the pipe on which its leases end."""

import contextlib
import dataclasses
import os
import struct
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from ringbatch.daemon.served_stream import ServedStream
from ringbatch.errors import ConfigError, ResourceError, quoted
from ringbatch.ingest.peer import Peer
from ringbatch.protocol.channel import Channel
from ringbatch.protocol.messages import (
    Ask,
    Consume,
    FromConsumer,
    Leave,
    MapSegment,
    Memory,
    NoClock,
    ReadClock,
    Resync,
)
from ringbatch.ring.events import Due, End, Event, Grant, Revoked
from ringbatch.ring.reader import Who
from ringbatch.ring.settings import ReadOptions
from ringbatch.ring.stream import Segment
from ringbatch.transform.conversion import table_of

if TYPE_CHECKING:
    from ringbatch.ring.memory.download import Downloader


class ConsumerPeer(Peer):
    def __init__(
        self, channel: Channel, served: ServedStream, hello: Consume, pid: int, find: Callable[[str], ServedStream]
    ) -> None:
        try:
            options = ReadOptions.checked(**hello.options)
        except TypeError:
            raise ConfigError(f"this daemon doesn't know the options {quoted(hello.options)}.") from None
        if hello.older:  # It was waiting before this stream began, so every frame is its own, read or missed.
            options = dataclasses.replace(options, start=0)
        elif hello.since is not None:
            options = dataclasses.replace(options, start=served.ledger.window.first_since(hello.since))
        if hello.batches_in_ring > 0:
            fitting = max(1, served.settings.capacity // hello.batches_in_ring)
            options = dataclasses.replace(options, batch_size=min(options.batch_size, fitting))
        self._served, self._ledger, self._audience, self._find = served, served.ledger, served.audience, find
        self._options, self._on_host = options, False
        self._downloaders = weakref.WeakKeyDictionary[Segment, "Downloader"]()
        self._downloading: Future[Grant] | None = None
        self._held_back: list[Any] = []  # Messages that came during a download.
        read_end, write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._pipe = open(read_end, "rb", buffering=0)  # noqa: SIM115 (it lives as long as the leases do)
        with open(write_end, "wb", buffering=0):
            who = Who(0, pid, hello.program[:256], hello.arguments, is_model=not hello.batches_in_ring)
            self._reader = self._audience.attach(self._deliver, options, who)
            self._program = hello.worker_of
            if self._program:
                self._reader.receipts = self._ledger.open_receipts(self._program)
                self._reader.receipts.group = self._reader.group
                self._reader.receipts.hang_up_on_workers.append(self.drop)
            super().__init__(channel, served.loop, served.refusals, FromConsumer)
            self.send(served.queue.welcome(), [read_end, write_end])
        self.loop.watch_file(self._pipe, self._collect_leases)

    def handle(self, messages: list[Any]) -> None:
        self._collect_leases()  # A lease that ended before this request must not count against `hold`.
        if self._served.queue.napping:
            self._served.queue.catch_up()
        ledger, reader = self._ledger, self._reader
        for message in messages:
            if reader not in self._audience.recipients:
                return
            if isinstance(message, Leave):
                self._audience.retract(reader, message.delivered)
                self.drop(message.finished)
            elif self._downloading:
                self._held_back = [*self._held_back[-8:], message]
            elif isinstance(message, Ask):
                self._audience.ask(reader, message.timeout, message.past_end, message.limit)
            elif isinstance(message, Resync):
                self._audience.retract(reader, message.delivered)
                self.send(message)
                self._audience.answer()
            elif isinstance(message, ReadClock):
                self.send(ledger.window.clock(message.source) or NoClock())
            elif isinstance(message, MapSegment):
                self._send_memory(message)
            else:
                self._audience.deliver(ledger.watch(reader, time.monotonic()))

    def drop(self, finished: bool = False) -> None:
        super().drop()
        self._detach(finished)

    def _deliver(self, event: Event) -> None:
        if isinstance(event, End) and event.removed and self._is_replaced():
            self.dismiss()  # It connects again, to the stream that has the name now.
            self._detach(finished=True)
        elif self._on_host and isinstance(event, Grant) and (downloads := self._downloads_for(event)):
            job = self._downloading = self._served.pool.submit(_downloaded, event, downloads)
            job.add_done_callback(lambda job: self.loop.post(lambda: self._send_downloaded(job)))
        elif isinstance(event, Revoked):
            self._revoke(event)
        elif not isinstance(event, Due):
            self.send(event)

    def _revoke(self, event: Revoked) -> None:
        """The consumer looks for this once it has made its copy. So it must be there before the bytes change."""
        if self._downloading:
            return
        if self.channel.unsent:  # It has not even got the whole grant, and now never will.
            self.drop()
        self.send(event)
        if not self.channel.unsent or self.channel.socket.fileno() < 0:
            self._ledger.leases.release(self._reader.holder, event.lease)

    def _is_replaced(self) -> bool:
        with contextlib.suppress(ConfigError):
            return self._find(self._served.name) is not self._served
        return False

    def _detach(self, finished: bool) -> None:
        self._audience.detach(self._reader, finished)
        program, self._program = self._program, ""
        if program and self._reader.receipts:
            self._reader.receipts.hang_up_on_workers.remove(self.drop)
            self._audience.deliver(self._ledger.close_receipts(program, time.monotonic()))
        self._release_if_gone()

    def _send_memory(self, request: MapSegment) -> None:
        stream = self._served.stream
        segment = stream.newest if request.segment is None else stream.segments.get(request.segment, stream.newest)
        store, self._on_host = segment.store, request.on_host
        downloader = self._on_host and store.gpu_uuid and self._downloader_of(segment)
        self._reader.copy = self._options.copy or bool(downloader)
        blocks = [*(downloader.blocks if downloader else store.ring), *store.spare]
        gpu, sizes = None if downloader else store.gpu_uuid, [block.size for block in blocks]
        about = segment.number, segment.recipe, table_of(segment.spec), stream.settings.hold
        self.send(Memory(*about, gpu, store.pinned, sizes), [block.fd for block in blocks])

    def _downloader_of(self, segment: Segment) -> "Downloader":
        from ringbatch.ring.memory.download import Downloader  # Loads torch.

        if segment not in self._downloaders:
            size = self._options.batch_size  # A peek may ask for more frames than there can be.
            frames = min(size, segment.capacity) if self._options.visits in ("peek", "glance") else size
            self._downloaders[segment] = Downloader(segment.store, frames)
        return self._downloaders[segment]

    def _downloads_for(self, grant: Grant) -> list[tuple["Downloader", Segment]]:
        segments = (self._served.stream.segments[number] for number in grant.segments)
        return [(self._downloader_of(segment), segment) for segment in segments if segment.store.gpu_uuid]

    def _send_downloaded(self, job: Future[Grant]) -> None:
        if failure := job.exception():
            self._served.refusals.add(ResourceError(f"can't download a batch: {failure}"))
            self.channel.interrupt()
        else:
            self.send(job.result())
        messages, self._held_back, self._downloading = self._held_back, [], None
        self.handle(messages)

    def _collect_leases(self) -> None:
        notes = None if self._pipe.closed else self._pipe.read(1 << 16)
        if notes:
            for (lease,) in struct.iter_unpack("<Q", notes[: len(notes) // 8 * 8]):
                self._ledger.leases.release(self._reader.holder, lease)
            self._audience.deliver(())
        elif notes is not None:
            self.loop.unwatch(self._pipe.fileno())
            self._pipe.close()
            self._release_if_gone()

    def _release_if_gone(self) -> None:
        if self._pipe.closed and self._reader not in self._audience.recipients:
            self._ledger.leases.release_after(self._reader.holder, 0)
            self._audience.deliver(())


def _downloaded(grant: Grant, downloads: list[tuple["Downloader", Segment]]) -> Grant:
    for downloader, segment in downloads:
        grant.runs = downloader.download(segment.store, segment.number, grant.runs)
    grant.view, grant.past_hold, grant.sent_at = False, False, time.monotonic()
    return grant
