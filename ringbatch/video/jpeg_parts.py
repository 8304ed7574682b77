"""A JPEG's structure, without the padding and the harmless oddities that cameras add. It decodes nothing."""

import re
from collections.abc import Iterator
from typing import NamedTuple

START, END = b"\xff\xd8", b"\xff\xd9"
# This comment marks a JPEG whose encoder took red for blue.
BGR_START = START + b"\xff\xfe\x00\x0fringbatch:bgr"
SCAN = 0xDA
_JFIF, _RESTART_INTERVAL, _SEQUENTIAL = 0xE0, 0xDD, (0xC0, 0xC1)
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")
_RESTART = re.compile(rb"\xff[\xd0-\xd7]")
_END_OR_NEXT = re.compile(rb"\xff[\xd8\xd9]")
# The coded data itself may end in a few equal bytes.
_KEPT_OF_A_RUN = 4


def segments(data: bytes | bytearray) -> Iterator[tuple[int, int, int]]:
    """The kind, start and end of each segment of the header, as far as it has come. The last is that of the scan."""
    at = len(START)
    while (found := _MARKER.search(data, at)) and found[0] not in (START, END):
        at = found.end() + max(2, int.from_bytes(data[found.end() : found.end() + 2], "big"))
        yield found[0][1], found.start(), at
        if found[0][1] == SCAN:
            return


class Parts(NamedTuple):
    header: bytes
    intervals: list[bytes]  # The coded data between the restart markers.
    markers: list[bytes]  # The marker that follows each part.

    @classmethod
    def of(cls, data: bytes) -> "Parts":
        """Raises `ValueError` if some are missing."""
        found = list(segments(data))
        if not found or found[-1][0] != SCAN:
            raise ValueError("it ends within its header")
        by_kind, body = {kind: data[start:end] for kind, start, end in found}, data[found[-1][2] :]
        frame = next((by_kind[kind] for kind in _SEQUENTIAL if kind in by_kind), None)
        header = START + b"".join(data[start:end] for kind, start, end in found if kind != _JFIF)
        if end := _END_OR_NEXT.search(body):
            body = body[: end.start()]
        elif not frame:  # A progressive picture that lacks its last scans decodes without complaint.
            raise ValueError("it has no end")
        markers = _RESTART.findall(body)
        if frame:
            header = header[:-3] + bytes([0, 63, 0])  # The only coefficients that such a scan can have.
            is_in_order = all(marker[1] % 8 == number % 8 for number, marker in enumerate(markers))
            if not is_in_order or len(markers) + 1 < _intervals(frame, by_kind.get(_RESTART_INTERVAL, b"")):
                raise ValueError("a part of its data is missing")
        return cls(header, [_unpadded(interval) for interval in _RESTART.split(body)], [*markers, END])

    def joined(self, padding: bytes = b"") -> bytes:
        pairs = zip(self.intervals, self.markers, strict=True)
        return self.header + b"".join(interval + padding + marker for interval, marker in pairs)


def _intervals(frame: bytes, restart: bytes) -> int:
    if not (blocks := int.from_bytes(restart[4:], "big")):
        return 1
    height, width, samplings = int.from_bytes(frame[5:7], "big"), int.from_bytes(frame[7:9], "big"), frame[11::3]
    samplings = samplings if len(samplings) > 1 else b"\x11"
    across, down = 8 * max(1, *(each >> 4 for each in samplings)), 8 * max(1, *(each & 15 for each in samplings))
    return -(-(-width // across) * (-height // down) // blocks)


def _unpadded(interval: bytes) -> bytes:
    """Zeros are valid codes, so a cut picture in a zeroed buffer would else pass for whole."""
    interval = interval.rstrip(b"\xff")
    return interval[: len(interval.rstrip(interval[-1:])) + _KEPT_OF_A_RUN]


def marked_as_bgr(data: bytes) -> bytes:
    """The mark is a comment, so it stays with the picture through a history, a recording and a replay."""
    return BGR_START + data[len(START) :]
