"""A recording's packets as images, by the decoder that the daemon uses."""

import functools
from collections.abc import Sequence

from msgspec.structs import replace

from ringbatch.errors import FrameError, quoted
from ringbatch.files.recording.entry import Entry, RecordedStream
from ringbatch.frames.check import Offer
from ringbatch.frames.packet import Packet
from ringbatch.frames.spec import Spec
from ringbatch.transform.packets import decoding_spec
from ringbatch.transform.view import view_in
from ringbatch.video.decoder import Coded, Decoder, Loss, Outcome
from ringbatch.video.target import Target


@functools.lru_cache(64)
def target_of(spec: Spec) -> Target | None:
    return Target("", spec) if decoding_spec(spec) else None


class SourceDecoder:
    """For one source. With a stream, a JPEG is decoded at the scale at which the daemon did so for that."""

    def __init__(self, stream: RecordedStream | None, source: str) -> None:
        specs = [stream.spec, *stream.beside.get(source, ())] if stream else []
        self._decoder = Decoder([target for target in map(target_of, specs) if target])
        self.waiting: dict[int, Entry] = {}
        self.fed = 0

    def feed(self, number: int, entry: Entry) -> dict[int, Entry | FrameError]:
        """The frames that are now settled, by their numbers, in the order in which they are shown."""
        self.fed += 1
        packet = entry.packet
        assert packet
        if packet.shown:
            self.waiting[number] = entry
        about = packet.key, packet.shown, not entry.missed, view_in(entry.label.meta)
        return self._settled(self._decoder.decode(Coded(number, packet.encoding, packet.data, *about)))

    def flush(self) -> dict[int, Entry | FrameError]:
        return self._settled(self._decoder.drain())

    def _settled(self, outcomes: Sequence[Outcome]) -> dict[int, Entry | FrameError]:
        settled: dict[int, Entry | FrameError] = {}
        for outcome in outcomes:
            if isinstance(outcome, Loss):
                lost = self.waiting.pop(outcome.token)
                text = f"frame {lost.seq} of {quoted(lost.label.source)} doesn't decode: {outcome.cause}."
                settled[outcome.token] = FrameError(text)
                continue
            for picture in outcome:
                entry, fields = self.waiting.pop(picture.token), {"": Offer(picture.image.dtype, picture.image)}
                settled[picture.token] = replace(entry, packet=None, fields=fields, reduction=picture.reduction)
        return settled


def decoded_alone(entry: Entry, stream: RecordedStream | None) -> Entry | FrameError:
    decoder = SourceDecoder(stream, entry.label.source)
    return (decoder.feed(0, entry) | decoder.flush())[0]


def size_of(packet: Packet) -> tuple[int, int]:
    found = decoded_alone(Entry("", 0, packet.label, {}, False, replace(packet, shown=True)), None)
    if isinstance(found, FrameError):
        raise found
    height, width = found.fields[""].array.size
    return height, width
