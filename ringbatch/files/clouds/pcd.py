"""PCD files, of every version that PCL reads."""

import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringbatch.errors import import_extra, quoted
from ringbatch.files.clouds.records import Property, from_bytes, from_text, split_header, text_lines, whole_number
from ringbatch.files.columns import Table

_TYPES = {"f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"}
_PADDING = "_"
# LZF's longest match turns 3 bytes into 264.
_MAX_RATIO = 88


def read_pcd(path: Path) -> Table:
    lines, body = split_header(path.read_bytes(), "DATA")
    header = {key.upper(): words for key, *words in lines}
    sizes = {key: whole_number("".join(header[key]), key) for key in ("WIDTH", "HEIGHT", "POINTS") if key in header}
    if "POINTS" not in sizes and "WIDTH" not in sizes:
        raise ValueError("its header has neither POINTS nor WIDTH")
    height, width = sizes.get("HEIGHT", 1), sizes.get("WIDTH", 0)
    properties, points = _properties(header), sizes.get("POINTS", height * width)
    match "".join(header["DATA"]).lower():
        case "ascii":
            columns = from_text(text_lines(body), properties, points)
            with np.errstate(over="ignore"):  # A packed colour is its four bytes, however it was printed.
                columns |= {p.name: _packed(columns[p.name], p.dtype) for p in properties if p.name in ("rgb", "rgba")}
        case "binary":
            columns = from_bytes(body, properties, points)
        case "binary_compressed":
            columns = _decompressed(body, properties, points) if points else from_bytes(b"", properties, 0)
        case other:
            raise ValueError(f"its DATA is {quoted(other)}, not ascii, binary or binary_compressed")
    columns.pop(_PADDING, None)
    return Table(columns, (height, width) if height * width == points else None)


def _packed(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Some writers declare a float, but print an opaque colour's four bytes as a whole number."""
    if dtype == np.float32 and ((values >= 0xFF000000) & (values.astype(float) <= 0xFFFFFFFF)).all():
        return values.astype(np.uint32).view(dtype)
    return values.astype(dtype)


def _properties(header: dict[str, list[str]]) -> list[Property]:
    if not (names := header.get("FIELDS") or header.get("COLUMNS")):
        raise ValueError("its header has no FIELDS line")
    described = {
        key: header.get(key, [usual] * len(names)) for key, usual in {"TYPE": "F", "SIZE": "4", "COUNT": "1"}.items()
    }
    if short := [key for key, words in described.items() if len(words) != len(names)]:
        raise ValueError(f"its header has {len(names)} FIELDS, but {len(described[short[0]])} values of {short[0]}")
    properties = []
    for name, kind, size, count in zip(names, *described.values(), strict=True):
        if not (values := whole_number(count, "COUNT")):
            continue
        if (code := kind.lower() + size) not in _TYPES:
            raise ValueError(f"its field {quoted(name)} has the unknown TYPE and SIZE {quoted(f'{kind} {size}')}")
        properties.append(Property(name, np.dtype(f"<{code}"), values))
    return properties


def _decompressed(body: memoryview, properties: list[Property], points: int) -> dict[str, NDArray[Any]]:
    """The data holds one field after another. Within a field, a point's several values lie together."""
    packed, size = struct.unpack_from("<II", body) if len(body) >= 8 else (len(body), 0)
    if len(body) < 8 + packed:
        raise ValueError("its compressed data is cut off")
    for stored in (properties, [each for each in properties if each.name != _PADDING]):  # PCL leaves padding out.
        lengths = [points * values * dtype.itemsize for _, dtype, values in stored]
        if sum(lengths) == size <= _MAX_RATIO * packed:
            break
    else:
        raise ValueError(f"its header says {points} points, which its {packed} compressed bytes don't hold")
    data = import_extra("imagecodecs", "sensors").lzf_decode(body[8 : 8 + packed], out=size)
    if len(data) != size:
        raise ValueError("its compressed data is damaged")
    parts = np.split(np.frombuffer(data, np.uint8), np.cumsum(lengths)[:-1])
    return {each.name: part.view(each.dtype).reshape(points, -1) for each, part in zip(stored, parts, strict=True)}
