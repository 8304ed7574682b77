"""A camera or a network stream, read in this process."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from pathlib import Path

from ringbatch.errors import FrameError, import_extra
from ringbatch.errors.url_secrets import is_url
from ringbatch.files.picture import Picture, natural_spec
from ringbatch.files.source import OnError, Reading, Source, unreadable
from ringbatch.files.video.packets import SENT_AS_THEY_ARE, decoded_for_daemon
from ringbatch.frames.chunk import Label
from ringbatch.frames.packet import Packet
from ringbatch.frames.spec import Spec
from ringbatch.transform.view import as_meta
from ringbatch.video import decoder as decoding
from ringbatch.video.camera.backlog import Backlog
from ringbatch.video.camera.reader import CameraReader, Failure
from ringbatch.video.camera.settings import CameraSettings
from ringbatch.video.camera.urls import expanded, source_name

log = logging.getLogger("ringbatch")

# It has sent this many packets, and no whole frame.
_HOPELESS = 300


class LiveVideo(Source):
    """If it drops, it is opened again for as long as it is read.

    FFmpeg waits on another thread, since it would swallow a Ctrl-C that came during the wait.
    """

    live = True

    def __init__(self, where: str) -> None:
        import_extra("av", "video")
        super().__init__(source_name(where) if is_url(where) else Path(where).name)
        self._settings = CameraSettings(expanded(where))

    def natural_spec(self) -> Spec:
        first, _ = next(self._pictures(as_packets=False))
        if not isinstance(first, decoding.Picture):
            raise unreadable(self.name, first)
        return natural_spec(first.image)

    def read(self, spec: Spec, on_error: OnError, as_packets: bool = False) -> Iterator[Reading]:
        """With `as_packets`, a frame whose codec can travel is a `Packet`."""
        picture, warned = Picture(spec), False
        for found, stamp in self._pictures(as_packets):
            try:
                if isinstance(found, str):
                    raise unreadable(self.name, found)
                frame: object = found
                if isinstance(found, decoding.Picture):
                    frame = decoded_for_daemon(found, picture) if as_packets else picture.fit_video(found)
                reading, warned = Reading(frame, stamp), False
            except FrameError as error:
                if not warned:
                    log.warning("%s Trying again until it is back.", error)
                warned = True
            else:
                yield reading

    def _pictures(self, as_packets: bool) -> Iterator[tuple[decoding.Picture | Packet | str, int]]:
        """Each picture or packet with its stamp. Text says what has gone wrong."""
        has_news = threading.Event()
        with contextlib.closing(CameraReader(self._settings, self.name, has_news.set)) as reader:
            backlog, decoder, fruitless = Backlog(), decoding.Decoder(), 0
            while True:
                has_news.clear()
                if not (event := reader.take()):
                    has_news.wait()
                    continue
                if isinstance(event, Failure):
                    yield event.cause, 0
                    continue
                if as_packets and event.packet.encoding in SENT_AS_THEY_ARE:
                    for coded in backlog.next_step(event, event.stamp, reader)[0]:
                        label = Label("", None, event.stamp, as_meta(coded.view))
                        yield Packet(coded.encoding, coded.data, label, coded.key, coded.shown), event.stamp
                    continue
                for outcome in backlog.decode(event, event.stamp, decoder, reader):
                    if isinstance(outcome, decoding.Loss):
                        if not (fruitless := (fruitless + 1) % _HOPELESS):
                            yield f"it sends no whole frame: {outcome.cause}", 0
                    else:
                        in_order, fruitless = sorted(picture.token for picture in outcome), 0
                        yield from zip(outcome, in_order, strict=True)
