"""The daemon's end of a consumer: its place in the stream, and the pipe on which its leases end."""

import dataclasses
import itertools
import os
import struct
import time
from concurrent.futures import Future
from typing import Any

from ringbatch.daemon.move import Move
from ringbatch.daemon.served_stream import ServedStream
from ringbatch.errors import ConfigError, ResourceError, quoted
from ringbatch.ingest.peer import Peer
from ringbatch.protocol.channel import Channel
from ringbatch.protocol.messages import Ask, Consume, FromConsumer, Leave, NoClock, ReadClock, Resync
from ringbatch.ring.events import Due, End, Event, Grant
from ringbatch.ring.placement import Run
from ringbatch.ring.settings import ReadOptions

numbers = itertools.count(1)


class ConsumerPeer(Peer):
    def __init__(self, channel: Channel, served: ServedStream, hello: Consume, pid: int) -> None:
        try:
            options = ReadOptions.checked(**hello.options)
        except TypeError:
            raise ConfigError(f"this daemon doesn't know the options {quoted(hello.options)}.") from None
        self.identity, self._told_of_end = hello.identity, False
        self._move: Move | None = None
        self._told_missed = 0
        if hello.older:  # It was waiting before this ring began, so every frame is its own, read or missed.
            options = dataclasses.replace(options, start="first")
        if hello.batches_in_ring > 0:
            fitting = max(1, served.settings.capacity // hello.batches_in_ring)
            options = dataclasses.replace(options, batch_size=min(options.batch_size, fitting))
        self._served, self._ledger = served, served.ledger
        self._downloader = None
        self._downloading: Future[list[Run]] | None = None
        self._held_back: list[Any] = []  # Messages that came during a download.
        if hello.on_host and (store := served.stream.store).gpu_uuid:
            from ringbatch.ring.memory.download import Downloader  # Loads torch.

            options = dataclasses.replace(options, copy=True)
            self._downloader = Downloader(store, min(options.batch_size, served.settings.capacity))
        number = next(numbers)  # A peer in another PID namespace has the pid 0.
        self.who = {"id": number, "pid": pid, "program": hello.program[:256]}
        read_end, write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._pipe = open(read_end, "rb", buffering=0)  # noqa: SIM115 (it lives as long as the leases do)
        with open(write_end, "wb", buffering=0):
            self._reader = served.attach(self, options, pid or -number)
            super().__init__(channel, served.loop, served.queue.refusals, FromConsumer)
            welcome = served.queue.welcome()
            welcome.memory, fds = (self._downloader or served.stream.store).export()
            self.send(welcome, [*fds, read_end, write_end])
        self.loop.watch(read_end, self._collect_leases)

    def handle(self, messages: list[Any]) -> None:
        self._collect_leases()  # A lease that ended before this request must not count against `hold`.
        if self._served.queue.napping:
            self._served.queue.catch_up()
        ledger, reader, now = self._ledger, self._reader, time.monotonic()
        for message in messages:
            if reader not in self._served.consumers:
                return
            if isinstance(message, Leave):
                ledger.retract(reader, message.delivered)
                self.drop(message.finished)
            elif self._downloading:
                self._held_back = [*self._held_back[-8:], message]
            elif isinstance(message, Ask):
                past_end = message.past_end and not self._served.queue.retired
                self._served.deliver(ledger.ask(reader, now + message.timeout, now, past_end))
            elif isinstance(message, Resync):
                ledger.retract(reader, message.delivered)
                self.send(message)
                self._served.deliver(ledger.answer(now))
            elif isinstance(message, ReadClock):
                self.send(ledger.window.clock(message.source) or NoClock())
            else:
                self._served.deliver(ledger.watch(reader, now))

    def deliver(self, event: Event) -> None:
        last = isinstance(event, End) and event.frames == self._ledger.window.head
        told = self._told_of_end
        untold = 0
        if isinstance(event, End | Grant):
            self._told_of_end, self._told_missed, untold = last, event.missed, event.missed - self._told_missed
        if last and self._served.has_successor and (told or not self._served.ended_itself):
            self.dismiss()  # It connects again, to the ring that has taken this one's place. It may be frozen now.
            self._detach(finished=True)
            if self._move:
                self._move.missed += untold
        elif isinstance(event, End) and self._served.queue.retired:
            self.send(End(event.frames, event.missed, repeated=False))  # No next epoch is worth waiting for.
        elif self._downloader and isinstance(event, Grant):
            job = self._downloading = self._served.pool.submit(self._downloader.download, event.runs)
            job.add_done_callback(lambda job: self.loop.post(lambda: self._send_downloaded(event, job)))
        elif not isinstance(event, Due):
            self.send(event)

    def drop(self, finished: bool = False) -> None:
        super().drop()
        self._detach(finished)
        if self._move:
            self._move.hurry()

    def _detach(self, finished: bool) -> None:
        self._move = self._served.detach(self._reader, finished) or self._move
        self._release_if_gone()

    def _send_downloaded(self, grant: Grant, job: Future[list[Run]]) -> None:
        if failure := job.exception():
            self._served.queue.refusals.add(ResourceError(f"can't download a batch: {failure}"))
            self.channel.interrupt()
        else:
            grant.runs = job.result()
            self.send(grant)
        messages, self._held_back, self._downloading = self._held_back, [], None
        self.handle(messages)

    def _collect_leases(self) -> None:
        notes = None if self._pipe.closed else self._pipe.read(1 << 16)
        if notes:
            for (lease,) in struct.iter_unpack("<Q", notes[: len(notes) // 8 * 8]):
                self._ledger.leases.release(self._reader.holder, lease)
            self._served.wake_waiters()
        elif notes is not None:
            self.loop.unwatch(self._pipe.fileno())
            self._pipe.close()
            self._release_if_gone()

    def _release_if_gone(self) -> None:
        if self._pipe.closed and self._reader not in self._served.consumers:
            self._ledger.leases.release_after(self._reader.holder, 0)
            self._served.wake_waiters()
