"""What the headers of an H.264 or H.265 packet say, without decoding it."""

from collections.abc import Iterator
from typing import NamedTuple

from ringbatch.frames.packet import VIDEO_ENCODINGS

_START = b"\0\0\1"
_H264_IDR, _H264_SEI, _H264_SPS, _H265_SPS = 5, 6, 7, 33
_RECOVERY_POINT = b"\x06"
_PARAMETER_SETS = {"h264": (7, 8), "h265": (32, 33, 34)}
_SLICES = {"h264": range(1, 6), "h265": range(32)}
# The H.264 profiles whose SPS has a chroma format and scaling lists.
_HIGH_PROFILES = {44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 244}
# Encoders put a handful of short units before a picture.
_MAX_HEADERS = 64
_MAX_SET_BYTES = 4096
_PROFILE_BITS = 88


class Unit(NamedTuple):
    data: bytes  # With the parameter sets that it needs.
    key: bool = True
    has_picture: bool = True
    disposable: bool = False  # No other picture is built on it.
    follows: bool = True  # If not, a picture before it is missing. FFmpeg would put an older one in its place.


class AccessUnits:
    """Reads the packets of one source in decoding order. `headers` may have parameter sets that came apart."""

    def __init__(self, encoding: str, headers: bytes = b"") -> None:
        self.encoding = encoding
        self._sets: dict[int, bytes] = {}
        self._sets_unused = False
        self._frame_num_bits = self._top_layer = 0
        self._frame_num: int | None = None  # Of the last picture that others may be built on.
        self.sampling = 0, 0  # The last SPS's chroma format, of which 1 is 4:2:0, and its bits.
        self.read(headers)

    def read(self, data: bytes) -> Unit:
        if self.encoding not in VIDEO_ENCODINGS:
            return Unit(data)
        sets: dict[int, bytes] = {}
        recovers, picture = False, b""
        for kind, unit in self._units(data):
            if kind in _SLICES[self.encoding]:
                picture = unit
            elif kind in _PARAMETER_SETS[self.encoding] and len(unit) <= _MAX_SET_BYTES:
                sets[kind] = sets.get(kind, b"") + b"\0" + _START + unit
                if kind in (_H264_SPS, _H265_SPS):
                    self._read_sps(unit)
            elif kind == _H264_SEI and unit[1:2] == _RECOVERY_POINT:
                recovers = True
        self._sets |= sets
        if not picture:
            self._sets_unused |= bool(sets)
            return Unit(data, key=False, has_picture=False)
        if self.encoding == "h264":
            key, disposable, follows = self._h264_slice(picture, recovers, _H264_SPS in sets)
        else:
            key, follows = 16 <= kind <= 21, True
            disposable = kind < 16 and not kind % 2 and _bits(picture[1:2]).read(8) % 8 > self._top_layer
        if (key or self._sets_unused) and len(sets) < len(self._sets):
            data = b"".join(self._sets[kind] for kind in sorted(self._sets)) + data
        self._sets_unused = False
        return Unit(data, key, True, disposable, follows)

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

    def _h264_slice(self, unit: bytes, recovers: bool, has_sps: bool) -> tuple[bool, bool, bool]:
        bits, is_idr, disposable = _bits(unit[1:]), unit[0] & 31 == _H264_IDR, not unit[0] & 0x60
        _, is_intra, _ = bits.golomb(), bits.golomb() % 5 == 2, bits.golomb()
        number, last = bits.read(self._frame_num_bits), self._frame_num
        if not disposable:
            self._frame_num = number
        follows = is_idr or last is None or (number - last) % (1 << self._frame_num_bits) <= 1
        return is_idr or recovers or (is_intra and has_sps), disposable, follows

    def _read_sps(self, unit: bytes) -> None:
        if self.encoding == "h265":
            return self._read_h265_sps(_bits(unit[2:]))
        bits, separate_planes, self.sampling = _bits(unit[1:]), 0, (1, 8)
        profile, _, _ = bits.read(8), bits.read(16), bits.golomb()
        if profile in _HIGH_PROFILES:
            chroma = bits.golomb()
            separate_planes = bits.read(chroma == 3)
            self.sampling, _ = (chroma, 8 + max(bits.golomb(), bits.golomb())), bits.read(1)
            for index in range(bits.read(1) * (12 if chroma == 3 else 8)):
                _skip_scaling_list(bits, bits.read(1) * (16 if index < 6 else 64))
        frame_num_bits, order_type = min(bits.golomb() + 4, 16), bits.golomb()
        if order_type == 0:
            bits.golomb()
        elif order_type == 1:
            bits.read(1), bits.golomb(), bits.golomb()
            for _ in range(min(bits.golomb(), 255)):
                bits.golomb()
        _, gaps_allowed = bits.golomb(), bits.read(1)
        self._frame_num_bits = 0 if gaps_allowed or separate_planes else frame_num_bits

    def _read_h265_sps(self, bits: "_Bits") -> None:
        self._top_layer = layers = bits.read(7) % 8
        bits.read(1 + _PROFILE_BITS + 8)
        described = [(bits.read(1), bits.read(1)) for _ in range(8 if layers else 0)][:layers]
        bits.read(sum(_PROFILE_BITS * profile + 8 * level for profile, level in described))
        _, chroma = bits.golomb(), bits.golomb()
        bits.read(chroma == 3), bits.golomb(), bits.golomb()
        for _ in range(4 * bits.read(1)):  # The cropping.
            bits.golomb()
        self.sampling = chroma, 8 + max(bits.golomb(), bits.golomb())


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
