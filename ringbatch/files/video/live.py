"""A camera or a network stream, read in this process."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

from ringbatch.errors import FrameError, import_extra
from ringbatch.files.picture import Picture, natural_spec
from ringbatch.files.source import OnError, Reading, Source, unreadable
from ringbatch.files.video.packets import SENT_AS_THEY_ARE
from ringbatch.frames.chunk import Label
from ringbatch.frames.packet import Packet
from ringbatch.frames.spec import Spec
from ringbatch.ingest.cameras.backlog import Backlog
from ringbatch.ingest.cameras.reader import CameraReader, Failure
from ringbatch.ingest.cameras.settings import CameraSettings
from ringbatch.ingest.cameras.urls import expanded, source_name
from ringbatch.transform.decoding import decoder as decoding
from ringbatch.url_secrets import is_url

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
                    frame = picture.fit_video(found.frame) if found.frame else picture.fit(found.image)
                reading, warned = Reading(frame, stamp), False
            except FrameError as error:
                if not warned:
                    log.warning("%s Trying again until it is back.", error)
                warned = True
            else:
                yield reading

    def _pictures(self, as_packets: bool) -> Iterator[tuple[decoding.Picture | Packet | str, int]]:
        """Or else what has gone wrong."""
        with contextlib.closing(CameraReader(self._settings, self.name)) as reader:
            backlog, decoder, stamps, fruitless = Backlog(reader), decoding.Decoder(), dict[int, int](), 0
            while True:
                if not (event := reader.take(1.0)[0]):
                    continue
                if isinstance(event, Failure):
                    yield event.cause, 0
                    continue
                if not (coded := backlog.next_step(event)[1]):
                    continue
                if as_packets and coded.encoding in SENT_AS_THEY_ARE:
                    label = Label("", None, event.stamp)
                    yield Packet(coded.encoding, coded.data, label, coded.key, coded.shown), event.stamp
                    continue
                if coded.shown:
                    stamps[coded.number] = event.stamp
                for outcome in decoder.decode(coded, event.packet.context):
                    if isinstance(outcome, decoding.Loss):
                        del stamps[outcome.number]
                        if not (fruitless := (fruitless + 1) % _HOPELESS):
                            yield f"it sends no whole frame: {outcome.cause}", 0
                    else:
                        in_order, fruitless = sorted(stamps.pop(picture.number) for picture in outcome), 0
                        yield from zip(outcome, in_order, strict=True)
