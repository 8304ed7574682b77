"""A recorder's connection for a stream's input, as that came."""

import math
import time
from collections.abc import Iterator

import msgspec
import numpy as np
from msgspec.structs import replace

from ringbatch.errors import ConfigError, ResourceError, quoted
from ringbatch.files.recording.entry import Entry, RecordedStream
from ringbatch.files.recording.fitting import as_sent, converted
from ringbatch.frames.check import Offer
from ringbatch.frames.chunk import Chunk
from ringbatch.frames.packet import Packet
from ringbatch.frames.spec import CARRIERS, Spec
from ringbatch.protocol import address
from ringbatch.protocol.channel import Channel, Disconnected
from ringbatch.protocol.input_messages import MORE, PAGE_LENGTH, InputWelcome, Page, Piece, ReadInput
from ringbatch.protocol.messages import parsed, raise_if_refusal
from ringbatch.runtime import deadline
from ringbatch.transform.conversion import converting, recipe_of, stored_spec, takes_images_of
from ringbatch.transform.image import Image
from ringbatch.transform.originals import shown_label

_PATIENCE = 30.0
_decode_page = msgspec.msgpack.Decoder(Page).decode


class WallClock:
    """One difference for a whole recording keeps its arrivals in order when the wall clock is set."""

    def __init__(self) -> None:
        self._ahead = time.time_ns() - time.monotonic_ns()

    def at(self, monotonic: int) -> int:
        return max(0, monotonic + self._ahead)


class InputLink:
    def __init__(self, name: str, request: ReadInput, about: RecordedStream, clock: WallClock) -> None:
        self._stream, self._spec, self._clock = request.stream, about.spec, clock
        self._derived = bool(about.parent)  # A replay can send such a stream only finished frames.
        self.awaited: list[str] = []
        self.missed, self.lost = 0, False
        gone = ResourceError(f"daemon {quoted(name)} has stopped, or doesn't answer.")
        if not (channel := Channel.connect(address.socket_path(name))):
            raise gone
        self._channel = channel
        try:
            channel.send(request)
            if not (reply := channel.receive(deadline.after(_PATIENCE))):
                raise gone
        except Disconnected:
            raise gone from None
        raise_if_refusal(reply)
        self.welcome: InputWelcome = parsed(reply, InputWelcome, "a welcome")
        if RecordedStream.of(msgspec.structs.asdict(self.welcome)).spec != about.spec:
            raise changed(request.stream)
        channel.socket.settimeout(_PATIENCE)
        self._input = channel.socket.makefile("rb")

    def past(self) -> Iterator[Entry]:
        """The history. It comes before anything else."""
        while entries := self._page()[0]:
            yield from entries

    def fresh(self, until: float = math.inf) -> Iterator[Entry]:
        """What has come since, or enough of it to get past the arrival `until`."""
        more = True
        while more:
            entries, more = self._page()
            yield from entries
            more = more and (not entries or entries[-1].arrival <= until)

    def close(self) -> None:
        self._input.close()
        self._channel.close()

    def _page(self) -> tuple[list[Entry], bool]:
        if self.lost:
            return [], False
        try:
            self._channel.socket.sendall(MORE)
            page = _decode_page(self._read(PAGE_LENGTH.unpack(self._read(PAGE_LENGTH.size))[0]))
            entries = [entry for piece in page.pieces for entry in self._entries(piece)]
        except (OSError, EOFError):
            self.lost = True
            return [], False
        self.missed, self.awaited = page.missed, page.awaited
        return entries, page.more

    def _read(self, size: int) -> bytes:
        if len(data := self._input.read(size)) < size:
            raise EOFError
        return data

    def _entries(self, piece: Piece) -> Iterator[Entry]:
        arrival, label, spec = self._clock.at(piece.arrival), piece.label, self._spec
        buffers = [self._read(math.prod(part.shape) * CARRIERS[part.dtype].itemsize) for part in piece.parts]
        if piece.encoding:
            packet = Packet(piece.encoding, buffers[0], label, piece.key, piece.shown)
            yield Entry(self._stream, arrival, label, {}, False, packet, piece.missed)
            return
        arrays: list[object] = []
        for part, buffer in zip(piece.parts, buffers, strict=True):
            array = np.frombuffer(buffer, CARRIERS[part.dtype]).reshape(part.shape)
            arrays.append([Image.from_bytes(array, part.image)] if part.image else array)
        came_to = spec if piece.convert is None else converting(Spec(spec.fields), piece.convert)
        chunk = Chunk(piece.count, arrays, piece.bounds, shown_label(stored_spec(came_to), label))
        for number in range(piece.count):
            frame = chunk.part(number, number + 1)
            fields = {
                field.name: Offer(
                    field.dtype, rows if field.ragged else rows[0] if type(rows) is list else rows[0, ...]
                )
                for field, rows in zip(spec.fields, frame.arrays, strict=True)
            }
            entry = Entry(self._stream, arrival, replace(frame.label, stamps=frame.label.stamp(0)), fields)
            if not piece.finished:
                entry = self._as_input(entry) if takes_images_of(spec, came_to) else converted(entry, came_to)
            entry.missed = 0 if number else piece.missed
            yield entry

    def _as_input(self, entry: Entry) -> Entry:
        """With arrays that a producer can send again. An image that has no such form is converted instead."""
        fields = dict(entry.fields)
        for index, name in enumerate(self._spec.names):
            if recipe := recipe_of(self._spec, index):
                if self._derived or (array := as_sent(Image.of(fields[name].array, recipe), recipe)) is None:
                    return converted(entry, self._spec)
                fields[name] = Offer(array.dtype.name, array)
        return replace(entry, fields=fields, finished=False)


def changed(stream: str) -> ConfigError:
    return ConfigError(f"stream {quoted(stream)} has changed its spec or its conversion, so the recording ends here.")
