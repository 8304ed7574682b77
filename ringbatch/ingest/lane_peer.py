"""The daemon's end of a lane. Nothing that the producer says is trusted."""

import math
from itertools import groupby
from typing import Any

from ringbatch.daemon.served_stream import ServedStream
from ringbatch.errors import FrameError, quoted
from ringbatch.frames import labels
from ringbatch.frames.check import Offer
from ringbatch.frames.chunk import Label, Stamps
from ringbatch.frames.spec import CARRIERS
from ringbatch.ingest.feed import Feed, gate_of
from ringbatch.ingest.loop import Loop
from ringbatch.ingest.peer import Peer
from ringbatch.protocol.channel import Channel
from ringbatch.protocol.header import is_counts
from ringbatch.protocol.lane import Lane, lane_blocks
from ringbatch.transform.recipe import DTYPES


class LanePeer(Peer):
    def __init__(self, channel: Channel, loop: Loop, hosted: ServedStream, hello: dict[str, Any], pid: int) -> None:
        self._gate = gate_of(hosted, hello)
        spec = self._gate.spec
        self._seq, self._redelivered = 0, False
        blocks = lane_blocks(spec, hosted.depth)
        self._lane = Lane(spec, hosted.depth, [block.mirror for block in blocks])
        for block in blocks:
            hosted.stream.store.pin(block.mirror)
        self._no_lengths = [None] * len(blocks)
        self._feed = Feed.of(hosted, loop, hello, "lane", pid)
        self._feed.connect(self, self.send)
        self._source = self._feed.source
        super().__init__(channel, loop, hosted.refusals)
        self.send({**self._feed.welcome(), "sizes": [block.size for block in blocks]}, [block.fd for block in blocks])

    def handle(self, messages: list[Any]) -> None:
        for kind, group in groupby(messages, type):
            notes = list(group)
            if kind is int and not self._gate.spec.convert:
                stamps = labels.stamp(notes[0]) if len(notes) == 1 else labels.stamps(notes)
                self._take(len(notes), stamps, None, self._no_lengths)
            else:
                for note in notes:
                    self._take_described(note)
        self._feed.pump()

    def drop(self) -> None:
        super().drop()
        self._feed.disconnect(self)

    def _take_described(self, note: Any) -> None:
        spec = self._gate.spec
        match note:
            case ["at", int(seq), bool(redelivered)]:
                self._seq, self._redelivered = labels.seq(seq) or 0, redelivered
            case ["end", seq]:
                self._feed.end(seq)
            case "hurry":
                self._feed.hurry()
            case ["image", stamps, meta, str(dtype), shape] if spec.convert and dtype in DTYPES and is_counts(shape, 3):
                self._feed.check_credit(1)
                if not 0 < math.prod(shape) * CARRIERS[dtype].itemsize <= spec.sent_bytes:
                    raise self._gate.refusal(self._source, f"an image of {quoted(shape)}, which its lane can't hold.")
                (image,) = arrays = self._lane.next_image(shape, dtype)
                self._add([Offer(dtype, image)], arrays, *_checked(stamps, meta))
            case [int(count), stamps, meta, list(lengths)] if len(lengths) == len(spec.fields) and not spec.convert:
                self._take(count, *_checked(stamps, meta), lengths)
            case _:
                raise FrameError(f"the lane of source {quoted(self._source)} sent the note {quoted(note)}.")

    def _take(self, count: int, stamps: Stamps, meta: bytes | None, lengths: list[Any]) -> None:
        self._feed.check_credit(count)
        fields, rows = self._gate.spec.fields, []
        for field, sizes in zip(fields, lengths, strict=True):
            if field.ragged and not (is_counts(sizes, count) and len(sizes) == count and max(sizes) <= field.shape[0]):
                raise self._gate.refusal(self._source, f"{count} frames with the lengths {quoted(sizes)}.")
            rows.append(sum(sizes) if field.ragged else count)
        arrays = self._lane.next_arrays(rows)
        offers = [Offer(field.dtype, arrays[at], lengths[at]) for at, field in enumerate(fields)]
        self._add(offers, arrays, stamps, meta)

    def _add(self, offers: list[Offer], arrays: list[Any], stamps: Stamps, meta: bytes | None) -> None:
        chunk = self._gate.admit(
            offers,
            Label(self._source, self._seq, stamps, meta, self._redelivered),
            stacked=bool(self._gate.spec.convert),
        )
        self._feed.add(chunk)
        self._lane.advance(arrays)
        self._seq += chunk.count


def _checked(stamps: object, meta: object) -> tuple[Stamps, bytes | None]:
    checked = stamps if isinstance(stamps, bytes) else labels.stamp(stamps)
    return checked, None if meta is None else labels.packed_meta(meta)
