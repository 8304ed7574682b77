"""What a recording holds, whatever its format."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from ringbatch.frames.check import Offer
from ringbatch.frames.chunk import Label
from ringbatch.frames.packet import VIDEO_ENCODINGS, Packet
from ringbatch.frames.spec import Spec
from ringbatch.transform.conversion import converting, table_of, with_defaults


class RecordedStream(NamedTuple):
    spec: Spec  # With its recipes, if it converts.
    parent: str | None = None
    stored: bool = True  # If not, its frames are made again from its parent's.
    # By source, the other streams of a camera. The most demanding one decides the scale of a JPEG for all.
    beside: Mapping[str, list[Spec]] = {}

    @classmethod
    def of(cls, about: Mapping[str, Any]) -> "RecordedStream":
        """From a stream as `status` or a file describes it."""
        beside = {source: list(map(_spec_of, others)) for source, others in about.get("beside", {}).items()}
        return cls(_spec_of(about), about.get("from"), not about.get("left_out"), beside)

    def describe(self) -> dict[str, Any]:
        beside = {source: list(map(_described, specs)) for source, specs in self.beside.items()}
        return {**_described(self.spec), "from": self.parent, "left_out": not self.stored, "beside": beside}


def _spec_of(about: Mapping[str, Any]) -> Spec:
    """Tables of version 0.1 leave their defaults out, and that of `interpolation` was "linear" for depth too."""
    spec = Spec.parse(about["spec"])
    return converting(spec, with_defaults(spec, about.get("convert"), {"interpolation": "linear"}))


def _described(spec: Spec) -> dict[str, Any]:
    return {"spec": str(spec), "convert": table_of(spec, whole=True)}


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
    def identity(self) -> tuple[str, str, int, int]:
        """The same for a frame in a ring and for its input."""
        return self.stream, self.label.source, self.seq, self.stamp

    @property
    def shown(self) -> bool:
        return not self.packet or self.packet.shown

    @property
    def key(self) -> bool:
        return not self.packet or self.packet.key

    @property
    def is_video(self) -> bool:
        return self.packet is not None and self.packet.encoding in VIDEO_ENCODINGS

    def unshown(self) -> "Entry":
        """A packet that is there only for the decoder."""
        assert self.packet
        return replace(self, packet=replace(self.packet, shown=False), missed=0)

    def owned(self) -> "Entry":
        """Not a view of a ring."""
        return replace(self, fields={name: Offer(one.dtype, one.array.copy()) for name, one in self.fields.items()})
