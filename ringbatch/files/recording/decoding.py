"""A recording's packets as images, by the decoder that the daemon uses."""

import functools
from collections.abc import Sequence

from msgspec.structs import replace

from ringbatch.errors import FrameError, quoted
from ringbatch.files.recording.entry import Entry
from ringbatch.frames.check import Offer
from ringbatch.frames.packet import Packet
from ringbatch.frames.spec import Spec
from ringbatch.transform.decoding.decoder import Coded, Decoder, Loss, Outcome
from ringbatch.transform.decoding.target import Target, decoding_spec


@functools.lru_cache(64)
def target_of(spec: Spec | None) -> Target | None:
    return Target("", spec) if spec and decoding_spec(spec) else None


class SourceDecoder:
    """For one source. With a spec, a JPEG is decoded at the scale at which a stream of that spec decodes it."""

    def __init__(self, spec: Spec | None) -> None:
        self._decoder = Decoder([target] if (target := target_of(spec)) else [])
        self.waiting: dict[int, Entry] = {}

    def feed(self, number: int, entry: Entry) -> dict[int, Entry | FrameError]:
        """The frames that are now settled, in the order in which they are shown, by their rising numbers."""
        packet = entry.packet
        assert packet
        if packet.shown:
            self.waiting[number] = entry
        return self._settled(
            self._decoder.decode(Coded(number, packet.encoding, packet.data, packet.key, packet.shown))
        )

    def flush(self) -> dict[int, Entry | FrameError]:
        return self._settled(self._decoder.drain())

    def _settled(self, outcomes: Sequence[Outcome]) -> dict[int, Entry | FrameError]:
        settled: dict[int, Entry | FrameError] = {}
        for outcome in outcomes:
            if isinstance(outcome, Loss):
                lost = self.waiting.pop(outcome.number)
                text = f"frame {lost.seq} of {quoted(lost.label.source)} doesn't decode: {outcome.cause}."
                settled[outcome.number] = FrameError(text)
                continue
            for number, image, reduction in outcome:
                fields = {"": Offer(image.dtype, image)}
                settled[number] = replace(self.waiting.pop(number), packet=None, fields=fields, reduction=reduction)
        return settled


def decoded_alone(entry: Entry, spec: Spec | None) -> Entry | FrameError:
    decoder = SourceDecoder(spec)
    return (decoder.feed(0, entry) | decoder.flush())[0]


def size_of(packet: Packet) -> tuple[int, int]:
    found = decoded_alone(Entry("", 0, packet.label, {}, False, replace(packet, shown=True)), None)
    if isinstance(found, FrameError):
        raise found
    height, width = found.fields[""].array.size
    return height, width
