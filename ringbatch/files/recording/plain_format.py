"""Version 1, the default: a channel for each stream, and a msgpack map for each frame as its ring held it."""

from collections.abc import Callable, Mapping
from typing import Any

import msgpack
import numpy as np

from ringbatch.errors import FrameError
from ringbatch.files.recording.container import Container
from ringbatch.files.recording.entry import Entry, RecordedStream
from ringbatch.files.recording.index import Channel
from ringbatch.frames import labels, unpacking
from ringbatch.frames.check import Offer
from ringbatch.frames.chunk import Label
from ringbatch.frames.spec import CARRIERS, MAX_AXES
from ringbatch.protocol import header


class PlainFormat:
    version, profile = "1", ""
    keeps_input = False

    def __init__(
        self, container: Container, streams: Mapping[str, RecordedStream], note: Callable[[str], None]
    ) -> None:
        self._container = container
        self._channels = {
            name: container.channel(name, "msgpack", {"spec": str(about.spec)}, None) for name, about in streams.items()
        }

    def write(self, entry: Entry) -> None:
        label = entry.label
        message = {
            "stream": entry.stream,
            "source": label.source,
            "seq": label.seq,
            "stamp": label.stamps,
            "meta": labels.unpack_meta(label.meta) or None if label.meta else None,
            "missed": entry.missed,
            "fields": [
                {"name": name, "dtype": offer.dtype, "shape": offer.array.shape} for name, offer in entry.fields.items()
            ],
            "payloads": [offer.array.reshape(-1).view(np.uint8).data for offer in entry.fields.values()],
        }
        if label.info:
            message["info"] = labels.unpack_meta(label.info)
        self._container.add(self._channels[entry.stream], entry.arrival, entry.stamp, entry.seq, msgpack.packb(message))

    @staticmethod
    def channel_of(record: Any) -> Channel:
        return Channel(record.topic, record.topic, True)

    @staticmethod
    def lost_channel(data: memoryview) -> Channel:
        """The first release kept its channels in its first chunk, but each message also names its stream."""
        stream = str(unpacking.unpack(data)["stream"])
        return Channel(stream, stream, True)

    @staticmethod
    def read(stream: str, arrival: int, data: memoryview, others: Mapping[str, memoryview]) -> Entry:
        match message := unpacking.unpack(data):
            case {"fields": list(fields), "payloads": list(payloads), "seq": int(), "stamp": int()}:
                label = Label(
                    labels.source(message.get("source")),
                    labels.seq(message["seq"]),
                    labels.stamp(message["stamp"]),
                    labels.pack_meta(message.get("meta")),
                    info=labels.pack_meta(message.get("info"), "info"),
                )
                offers = {
                    field["name"]: offer_of(field["dtype"], field["shape"], payload)
                    for field, payload in zip(fields, payloads, strict=True)
                }
                return Entry(stream, arrival, label, offers, missed=int(message.get("missed", 0)))
        raise FrameError("it lacks its seq, stamp, fields or payloads")


def offer_of(dtype: str, shape: list[int], payload: Any) -> Offer:
    if dtype not in CARRIERS or not header.is_counts(shape, MAX_AXES):
        raise FrameError("it has a field with no dtype or shape")
    return Offer(dtype, header.view(payload, dtype, CARRIERS[dtype], shape))
