"""A recording's packets as images."""

from typing import Any

from msgspec.structs import replace

from ringbatch.errors import FrameError, import_extra, quoted
from ringbatch.files.recording.entry import Entry
from ringbatch.files.video.decoding import Decoder, packet_of
from ringbatch.frames.check import Offer
from ringbatch.frames.packet import Packet
from ringbatch.frames.spec import Spec
from ringbatch.transform.video_frames import image_of

_CODECS = {"h265": "hevc", "jpeg": "mjpeg"}


class SourceDecoder:
    def __init__(self, encoding: str, spec: Spec | None) -> None:
        codec = import_extra("av", "video").CodecContext.create(_CODECS.get(encoding, encoding), "r")
        codec.thread_count = 1
        self.encoding, self._decoder, self._count = encoding, Decoder(codec, encoding), 0
        self._waiting: dict[int, Entry] = {}

    def takes(self, entry: Entry) -> bool:
        return entry.packet is not None and entry.packet.encoding == self.encoding

    def feed(self, entry: Entry) -> list[Entry]:
        assert entry.packet
        packet = packet_of(entry.packet.data)
        packet.pts = self._count = self._count + 1
        self._waiting[packet.pts] = entry
        return self._out(self._decoder.decode(packet))

    def flush(self) -> list[Entry]:
        return self._out(self._decoder.finish())

    def _out(self, runs: Any) -> list[Entry]:
        pairs = [(self._waiting.pop(f.pts), image_of(f)) for run in runs if isinstance(run, list) for f in run]
        return [replace(e, packet=None, fields={"": Offer(i.dtype, i)}) for e, i in pairs if e.shown]


def size_of(packet: Packet) -> tuple[int, int]:
    decoder = SourceDecoder(packet.encoding, None)
    entry = Entry("", 0, packet.label, {}, False, replace(packet, shown=True))
    for found in decoder.feed(entry) + decoder.flush():
        return found.fields[""].array.size
    raise FrameError(f"a packet of {quoted(packet.label.source)} doesn't decode.")
