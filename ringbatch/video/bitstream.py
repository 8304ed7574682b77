"""What the headers of an H.264 or H.265 packet say, without decoding it."""

import re
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from ringbatch.frames.packet import VIDEO_ENCODINGS

_START = b"\0\0\1"
_H264_IDR, _H264_SPS, _H265_SPS, _H265_PPS = 5, 7, 33, 34
_H265_KEYS = range(16, 22)
_B_SLICE, _I_SLICE = 1, 2
_RECOVERY_POINT = 6
_SEI = {"h264": 6, "h265": 39}
_PARAMETER_SETS = {"h264": (7, 8), "h265": (32, 33, 34)}
_SLICES = {"h264": range(1, 6), "h265": range(32)}
# The start of an H.264 slice that begins a picture.
_FIRST_SLICE = re.compile(rb"\0\0\x01[\x01\x21\x41\x61\x25\x45\x65][\x80-\xff]")
_SEI_HEAD = re.compile(rb"(\xff*[^\xff])(\xff*[^\xff])")
# The H.264 profiles whose SPS has a chroma format and scaling lists.
_HIGH_PROFILES = {44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 244}
# Encoders put a handful of short units before a picture.
_MAX_HEADERS = 64
_MAX_SET_BYTES = 4096
_PROFILE_BITS = 88
# With intra refresh, decoding must begin up to this many keys before the one that a picture follows.
REFRESH_ROUNDS = 3


class Unit(Struct, gc=False):
    data: bytes  # With the parameter sets that it needs, and with both fields of an interlaced frame.
    key: bool = True  # Decoding can begin here.
    has_picture: bool = True
    disposable: bool = False  # No other picture is built on it.
    follows: bool = True  # If not, a picture before it is missing. FFmpeg would put an older one in its place.
    refreshes: bool = False  # A key that only begins an intra refresh. Pictures are whole once that has gone round.
    reorders: bool = False  # It may be shown before a packet that came earlier.
    is_first_field: bool = False


class AccessUnits:
    """Reads the packets of one source in decoding order. `headers` may have parameter sets that came apart."""

    def __init__(self, encoding: str, headers: bytes = b"") -> None:
        self.encoding = encoding
        self._sets: dict[int, bytes] = {}
        self._sets_unused = False
        self.sampling = 0, 0  # The last SPS's chroma format, of which 1 is 4:2:0, and its bits.
        # A picture's number is its frame_num in H.264, and its order count in H.265.
        self._number_bits = self._plane_bits = 0
        self._number: int | None = None
        self._allows_gaps = self._has_fields = False
        self._first_field: tuple[Unit, int] | None = None
        self._top_layer = self._extra_bits = self._output_bits = self._true_keys = 0
        self._reorders = self._is_refreshing = False
        self._number_step: int | None = None
        self.read(headers)

    @property
    def parameter_sets(self) -> bytes:
        return b"".join(self._sets[kind] for kind in sorted(self._sets))

    def read(self, data: bytes) -> Unit:
        """A packet with only parameter sets, or with the first field of a frame, has no picture. It joins the next."""
        if self.encoding not in VIDEO_ENCODINGS:
            return Unit(data, _is_key_frame(self.encoding, data))
        sets: dict[int, bytes] = {}
        recovers, picture = False, b""
        for kind, nal in self._units(data):
            if kind in _SLICES[self.encoding]:
                picture = nal
            elif kind in _PARAMETER_SETS[self.encoding] and len(nal) <= _MAX_SET_BYTES:
                sets[kind] = sets.get(kind, b"") + b"\0" + _START + nal
                self._read_set(kind, nal)
            elif kind == _SEI[self.encoding]:
                recovers |= _RECOVERY_POINT in _sei_kinds(nal[1 if self.encoding == "h264" else 2 :])
        self._sets |= sets
        if not picture:
            self._sets_unused |= bool(sets)
            return Unit(data, key=False, has_picture=False)
        has_sps = self._sets_unused or _H264_SPS in sets or _H265_SPS in sets
        unit = (self._h264_slice if self.encoding == "h264" else self._h265_slice)(data, picture, recovers, has_sps)
        if (unit.key or self._sets_unused) and len(sets) < len(self._sets):
            unit.data = self.parameter_sets + data
        self._sets_unused = False
        return self._with_both_fields(unit, picture) if self._has_fields else unit

    def _units(self, data: bytes) -> Iterator[tuple[int, bytes]]:
        """Up to the first slice, of which it gives only the start."""
        at = data.find(_START, 0, 64)
        for _ in range(_MAX_HEADERS):
            if at < 0 or (start := at + 3) >= len(data):
                return
            kind = data[start] & 31 if self.encoding == "h264" else data[start] >> 1 & 63
            if kind in _SLICES[self.encoding]:
                yield kind, data[start : start + 16]
                return
            at = data.find(_START, start)
            yield kind, data[start : at if at >= 0 else None].rstrip(b"\0")

    def _h264_header(self, nal: bytes) -> tuple[int, int, "_Bits"]:
        """A slice's type and its picture's number, and the bits that follow."""
        bits = _bits(nal[1:])
        _, kind, _ = bits.golomb(), bits.golomb() % 5, bits.golomb()
        return kind, bits.read(self._plane_bits + self._number_bits) % (1 << self._number_bits), bits

    def _h264_slice(self, data: bytes, nal: bytes, recovers: bool, has_sps: bool) -> Unit:
        (kind, number, _), last = self._h264_header(nal), self._number
        is_idr, disposable = nal[0] & 31 == _H264_IDR, not nal[0] & 0x60
        if not disposable:
            self._number = number
        follows = is_idr or last is None or self._allows_gaps or (number - last) % (1 << self._number_bits) <= 1
        key = is_idr or recovers or (kind == _I_SLICE and has_sps)
        return Unit(data, key, True, disposable, follows, recovers and kind != _I_SLICE, kind == _B_SLICE)

    def _with_both_fields(self, unit: Unit, nal: bytes) -> Unit:
        (_, number, bits), held, self._first_field = self._h264_header(nal), self._first_field, None
        is_field = bits.read(1) and len(_FIRST_SLICE.findall(unit.data)) < 2
        if held and is_field and held[1] == number:
            return replace(held[0], data=held[0].data + unit.data)
        unit.follows &= not held
        if not is_field:
            return unit
        self._first_field = unit, number
        return Unit(unit.data, key=False, has_picture=False, is_first_field=True)

    def _h265_slice(self, data: bytes, nal: bytes, recovers: bool, has_sps: bool) -> Unit:
        kind = nal[0] >> 1 & 63
        if kind in _H265_KEYS:
            self._true_keys, self._is_refreshing = self._true_keys + 1, False
            return Unit(data)
        # x265 marks a refresh only by its parameter sets. A camera that has key frames may repeat those anywhere.
        refreshes = not self._reorders and (recovers or (has_sps and self._true_keys < 2))
        disposable = kind < 16 and not kind % 2 and _bits(nal[1:2]).read(8) % 8 > self._top_layer
        if refreshes and not self._is_refreshing:
            self._is_refreshing, self._number, self._number_step = True, None, None
        follows = not self._is_refreshing or self._h265_follows(_bits(nal[2:]))
        return Unit(data, refreshes, True, disposable, follows, refreshes, self._reorders)

    def _h265_follows(self, bits: "_Bits") -> bool:
        """FFmpeg notices a missing picture by itself, except in video that it has joined without a key frame."""
        bits.read(1), bits.golomb(), bits.read(self._extra_bits), bits.golomb()
        bits.read(self._output_bits + self._plane_bits)
        last, self._number = self._number, bits.read(self._number_bits)
        step = None if last is None else (self._number - last) % (1 << self._number_bits)
        follows = self._number_step in (None, step)
        self._number_step = step if follows else None
        return follows

    def _read_set(self, kind: int, nal: bytes) -> None:
        if kind == _H264_SPS:
            self._read_h264_sps(_bits(nal[1:]))
        elif kind == _H265_SPS:
            self._read_h265_sps(_bits(nal[2:]))
        elif kind == _H265_PPS:
            (bits := _bits(nal[2:])).golomb(), bits.golomb(), bits.read(1)
            self._output_bits, self._extra_bits = bits.read(1), bits.read(3)

    def _read_h264_sps(self, bits: "_Bits") -> None:
        self._plane_bits, self.sampling = 0, (1, 8)
        profile, _, _ = bits.read(8), bits.read(16), bits.golomb()
        if profile in _HIGH_PROFILES:
            chroma = bits.golomb()
            self._plane_bits = 2 * bits.read(chroma == 3)
            self.sampling, _ = (chroma, 8 + max(bits.golomb(), bits.golomb())), bits.read(1)
            for index in range(bits.read(1) * (12 if chroma == 3 else 8)):
                _skip_scaling_list(bits, bits.read(1) * (16 if index < 6 else 64))
        self._number_bits, order_type = min(bits.golomb() + 4, 16), bits.golomb()
        if order_type == 0:
            bits.golomb()
        elif order_type == 1:
            bits.read(1), bits.golomb(), bits.golomb()
            for _ in range(min(bits.golomb(), 255)):
                bits.golomb()
        _, self._allows_gaps, _, _ = bits.golomb(), bool(bits.read(1)), bits.golomb(), bits.golomb()
        self._has_fields = not bits.read(1)

    def _read_h265_sps(self, bits: "_Bits") -> None:
        self._top_layer = layers = bits.read(7) % 8
        bits.read(1 + _PROFILE_BITS + 8)
        described = [(bits.read(1), bits.read(1)) for _ in range(8 if layers else 0)][:layers]
        bits.read(sum(_PROFILE_BITS * profile + 8 * level for profile, level in described))
        _, chroma = bits.golomb(), bits.golomb()
        self._plane_bits, _, _ = 2 * bits.read(chroma == 3), bits.golomb(), bits.golomb()
        for _ in range(4 * bits.read(1)):  # The cropping.
            bits.golomb()
        self.sampling = chroma, 8 + max(bits.golomb(), bits.golomb())
        self._number_bits = min(bits.golomb() + 4, 16)
        for _ in range(1 + layers * bits.read(1)):
            _, self._reorders, _ = bits.golomb(), bool(bits.golomb()), bits.golomb()


def begins_refresh(encoding: str, key: bytes) -> bool:
    return AccessUnits(encoding).read(key).refreshes


def _is_key_frame(encoding: str, data: bytes) -> bool:
    """Bags can also have VP9 and AV1. Any other encoding is one of still pictures."""
    if encoding == "vp9":
        bits = _Bits(data[:2])
        bits.read(2), bits.read(bits.read(2) == 3)
        return bits.read(2) == 0
    if encoding == "av1":  # A sequence header comes first, or after the two bytes of a temporal delimiter.
        return any(byte >> 3 == 1 for byte in data.removeprefix(b"\x12\0")[:1])
    return True


def _sei_kinds(escaped: bytes) -> Iterator[int]:
    """Each message begins with its kind and its length. Each of those goes on for as long as its bytes are 255."""
    data, at = escaped.replace(b"\0\0\3", b"\0\0"), 0
    for _ in range(_MAX_HEADERS):
        if not (head := _SEI_HEAD.match(data, at)):
            return
        yield sum(head[1])
        at = head.end() + sum(head[2])


class _Bits:
    """Past its end it gives zeros: judging a damaged packet is the decoder's job."""

    def __init__(self, data: bytes) -> None:
        self._value, self._left = int.from_bytes(data, "big"), 8 * len(data)

    def read(self, count: int) -> int:
        self._left = max(0, self._left - count)
        result, self._value = divmod(self._value, 1 << self._left)
        return result

    def golomb(self) -> int:
        return max(0, self.read(2 * (self._left - self._value.bit_length()) + 1) - 1)


def _bits(escaped: bytes) -> _Bits:
    return _Bits(escaped.replace(b"\0\0\3", b"\0\0"))


def _skip_scaling_list(bits: _Bits, length: int) -> None:
    scale = 8
    for _ in range(length):
        code = bits.golomb()
        if not (scale := (scale + ((code + 1) // 2 if code % 2 else -(code // 2))) % 256):
            return
