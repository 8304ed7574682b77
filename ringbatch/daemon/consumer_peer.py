"""The daemon's end of a consumer: its place in the stream, and the pipe on which its leases end."""

import dataclasses
import itertools
import os
import struct
import time
from concurrent.futures import Future
from typing import Any

from ringbatch import checks
from ringbatch.daemon.served_stream import ServedStream
from ringbatch.errors import ConfigError, ResourceError, quoted
from ringbatch.ingest.loop import Loop
from ringbatch.ingest.peer import Peer
from ringbatch.protocol.channel import Channel
from ringbatch.ring.placement import Run
from ringbatch.ring.reader import Answer, Grant
from ringbatch.ring.settings import ReadOptions

_numbers = itertools.count(1)


class ConsumerPeer(Peer):
    def __init__(self, channel: Channel, loop: Loop, hosted: ServedStream, hello: dict[str, Any], pid: int) -> None:
        try:
            options = ReadOptions.checked(**hello["options"])
        except (KeyError, TypeError):
            raise ConfigError(f"this daemon doesn't know the options {quoted(hello.get('options'))}.") from None
        if hello.get("older"):  # It was waiting before this daemon began, so every frame is its own, read or missed.
            options = dataclasses.replace(options, start="first")
        self._hosted, self._ledger = hosted, hosted.ledger
        self._downloader = None
        if hello.get("on_host") and (store := hosted.stream.store).gpu_uuid:
            from ringbatch.ring.memory.download import Downloader  # Loads torch.

            options = dataclasses.replace(options, copy=True)
            self._downloader = Downloader(store, min(options.batch_size, hosted.stream.settings.capacity))
        program = str(hello["program"])[:256] if isinstance(hello.get("program"), str) else ""
        number = next(_numbers)  # A peer in another PID namespace has the pid 0.
        read_end, write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._pipe = open(read_end, "rb", buffering=0)  # noqa: SIM115 (it lives as long as the leases do)
        with open(write_end, "wb", buffering=0):
            self._reader = hosted.ledger.attach(options, self._deliver, time.monotonic(), pid or -number)
            super().__init__(channel, loop, hosted.refusals)
            layout, fds = (self._downloader or hosted.stream.store).export()
            self.send({**hosted.welcome(), "memory": layout}, [*fds, write_end])
        loop.watch(read_end, self._collect_leases)
        hosted.consumers[self._reader] = {"id": number, "pid": pid, "program": program}
        hosted.wake_waiters()

    def handle(self, messages: list[Any]) -> None:
        self._collect_leases()  # A lease that ended before this request must not count against `hold`.
        now = time.monotonic()
        for message in messages:
            if isinstance(message, dict) and message.get("op") == "leave":
                return self._leave(message)
            if message == "watch":
                self._ledger.watch(self._reader, now)
            else:
                self._ledger.ask(self._reader, now + checks.seconds("a request", message), now)
        self._hosted.wake_waiters()

    def drop(self, finished: bool = False) -> None:
        super().drop()
        self._ledger.detach(self._reader, finished, time.monotonic())
        self._reader.deliver = lambda answer: None  # Else the two would keep each other until a full collection.
        self._hosted.consumers.pop(self._reader, None)
        self._release_if_gone()

    def _deliver(self, answer: Answer) -> None:
        if self._downloader and isinstance(answer, Grant):
            job = self._hosted.downloads.submit(self._downloader.download, answer.runs)
            job.add_done_callback(lambda job: self.loop.post(lambda: self._send_downloaded(answer, job)))
        else:
            self.send(answer)

    def _send_downloaded(self, grant: Grant, job: Future[list[Run]]) -> None:
        if failure := job.exception():
            self._hosted.refusals.add(ResourceError(f"can't download a batch: {failure}"))
            self.channel.interrupt()
        else:
            self.send(grant._replace(runs=job.result()))

    def _leave(self, message: dict[str, Any]) -> None:
        seen = checks.whole("last_lease", message.get("last_lease"), 0, 1 << 63)
        unread = [lease for lease in self._reader.holder.leases if lease > seen]
        for lease in unread:
            self._ledger.leases.release(self._reader.holder, lease)
        self.drop(bool(message.get("finished")) and not unread)

    def _collect_leases(self) -> None:
        notes = None if self._pipe.closed else self._pipe.read(1 << 16)
        if notes:
            for (lease,) in struct.iter_unpack("<Q", notes[: len(notes) // 8 * 8]):
                self._ledger.leases.release(self._reader.holder, lease)
            self._hosted.wake_waiters()
        elif notes is not None:
            self.loop.unwatch(self._pipe.fileno())
            self._pipe.close()
            self._release_if_gone()

    def _release_if_gone(self) -> None:
        if self._pipe.closed and self._reader not in self._hosted.consumers:
            self._ledger.leases.release_all(self._reader.holder)
        self._hosted.wake_waiters()
