"""A camera's job inside a decoder process."""

import contextlib
from collections.abc import Callable
from typing import Any, Protocol

from ringbatch.ingest.cameras.backlog import Backlog
from ringbatch.ingest.cameras.reader import CameraReader, Stamped
from ringbatch.ingest.cameras.settings import CameraSettings
from ringbatch.protocol.decoding import Down, Read
from ringbatch.transform.decoding.decoder import Coded

# How long a camera that sends nothing may take to notice that the daemon has closed it.
_LOOK = 0.25


class Job(Protocol):
    edition: int
    camera: CameraSettings | None
    tapped: bool
    reading_seconds: Callable[[], float]

    def say(self, message: Any) -> None: ...

    def flush(self, listen: bool = False) -> None: ...

    def decode(self, packet: Coded, context: Any = None) -> None: ...

    def drain(self) -> None: ...


def decode_camera(job: Job, name: str, settings: CameraSettings, name_thread: Callable[[], None]) -> None:
    """Until the daemon closes the job."""
    with contextlib.closing(CameraReader(settings, f'camera "{name}"', name_thread)) as reader:
        backlog, job.reading_seconds = Backlog(reader), lambda: reader.cpu_seconds
        while True:
            reader.settings = job.camera or settings
            event, missed = reader.take(_LOOK)
            if isinstance(event, Stamped):
                packet, (number, coded, loss) = event.packet, backlog.next_step(event)
                data = packet.data if job.tapped and packet.encoding else b""
                about = event.stamp, packet.key, packet.shown, missed, event.clock
                job.say(Read(number, job.edition, packet.encoding, data, *about))
                if coded:
                    job.decode(coded, packet.context)
                elif backlog.is_interrupted:
                    job.drain()
                if loss:
                    job.say(loss)
            elif event:
                job.drain()
                job.say(Down(event.cause))
            job.flush(listen=not isinstance(event, Stamped) or event.packet.key or not event.packet.shown)
