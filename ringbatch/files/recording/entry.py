"""What a recording holds, whatever its format."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec import Struct

from ringbatch.frames.check import Offer
from ringbatch.frames.chunk import Label
from ringbatch.frames.packet import VIDEO_ENCODINGS, Packet
from ringbatch.frames.spec import Spec
from ringbatch.transform.conversion import converting, table_of


class RecordedStream(NamedTuple):
    spec: Spec  # With its recipes, if it converts.
    parent: str | None = None
    stored: bool = True  # If not, its frames are made again from its parent's.

    @classmethod
    def of(cls, about: Mapping[str, Any]) -> "RecordedStream":
        """From a stream as `status` or a file describes it."""
        spec = converting(Spec.parse(about["spec"]), about.get("convert"))
        return cls(spec, about.get("from"), not about.get("left_out"))


def describe(streams: Mapping[str, RecordedStream]) -> str:
    return json.dumps(
        {
            name: {"spec": str(spec), "convert": table_of(spec), "from": parent, "left_out": not stored}
            for name, (spec, parent, stored) in streams.items()
        }
    )


class Entry(Struct):
    """One frame: as a ring held it, as arrays that a stream still had to convert, or as a packet."""

    stream: str
    arrival: int  # Nanoseconds of wall time.
    label: Label
    fields: dict[str, Offer]
    finished: bool = True
    packet: Packet | None = None
    missed: int = 0  # The frames that the recorder lost just before it.
    reduction: int = 0  # Once its packet is decoded, by how much the image is smaller than the packet says.

    @property
    def seq(self) -> int:
        return self.label.seq or 0

    @property
    def stamp(self) -> int:
        return self.label.stamp(0)

    @property
    def shown(self) -> bool:
        return not self.packet or self.packet.shown

    @property
    def key(self) -> bool:
        return not self.packet or self.packet.key

    @property
    def is_video(self) -> bool:
        return self.packet is not None and self.packet.encoding in VIDEO_ENCODINGS
