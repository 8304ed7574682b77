"""The vertices of PLY files."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ringbatch.errors import quoted
from ringbatch.files.clouds.records import Property, from_bytes, from_text, split_header, text_lines, whole_number
from ringbatch.files.columns import Table

_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_OLD_NAMES = {
    "char": "i1",
    "uchar": "u1",
    "short": "i2",
    "ushort": "u2",
    "int": "i4",
    "uint": "u4",
    "float": "f4",
    "double": "f8",
}
_TYPES = _OLD_NAMES | {np.dtype(code).name: code for code in (*_OLD_NAMES.values(), "i8", "u8", "f2")}


class Element(NamedTuple):
    name: str
    records: int
    # Each with the dtype of its length, if it is a list. Lists are skipped.
    properties: list[tuple[Property, np.dtype[Any] | None]]


def read_ply(path: Path) -> Table:
    lines, body = split_header(path.read_bytes(), "end_header")
    form = next((words[1].lower() for words in lines if words[0].lower() == "format" and words[1:]), "")
    if form not in _BYTE_ORDERS:
        raise ValueError(f"its format is {quoted(form)}, not {' or '.join(_BYTE_ORDERS)}")
    elements = _elements(lines, _BYTE_ORDERS[form])
    if (at := next((at for at, element in enumerate(elements) if element.name == "vertex"), None)) is None:
        raise ValueError("it has no vertex element")
    vertex = elements[at]
    scalars = [each for each, length in vertex.properties if length is None]
    if form != "ascii":
        for element in elements[: at + 1]:
            records, body = _binary_records(body, element)
        return Table(from_bytes(records, scalars, vertex.records))
    rows = text_lines(body)[sum(element.records for element in elements[:at]) :]
    if any(element.records for element in elements[at + 1 :]):
        rows = rows[: vertex.records]
    if len(scalars) < len(vertex.properties):
        rows = [_without_lists(row, vertex) for row in rows]
    return Table(from_text(rows, scalars, vertex.records))


def _elements(lines: list[list[str]], byte_order: str) -> list[Element]:
    elements: list[Element] = []
    for words in lines:
        match [word.lower() for word in words]:
            case ["element", name, count]:
                elements.append(Element(name, whole_number(count, "element count"), []))
            case ["property", kind, _, *_] if elements and kind in _TYPES:
                elements[-1].properties.append(
                    (Property("_".join(words[2:]), np.dtype(byte_order + _TYPES[kind])), None)
                )
            case ["property", "list", length, kind, name, *_] if elements and {length, kind} <= _TYPES.keys():
                item, size = (np.dtype(byte_order + _TYPES[each]) for each in (kind, length))
                elements[-1].properties.append((Property(name, item), size))
            case ["element" | "property", *_]:
                raise ValueError(f"its header's line {quoted(' '.join(words))} is not valid PLY")
    return elements


def _binary_records(body: memoryview, element: Element) -> tuple[bytes | memoryview, memoryview]:
    """The element's records without their lists, and what follows them."""
    if all(length is None for _, length in element.properties):
        size = element.records * sum(each.dtype.itemsize for each, _ in element.properties)
        return body[:size], body[size:]
    kept, at = bytearray(), 0
    for _ in range(element.records):
        for each, length in element.properties:
            size = (each.dtype if length is None else length).itemsize
            if at + size > len(body):
                raise ValueError(f"it is cut off in its element {quoted(element.name)}")
            if length is None:
                kept += body[at : at + size]
            else:
                size += max(0, int(np.frombuffer(body, length, 1, at)[0])) * each.dtype.itemsize
            at += size
    return bytes(kept), body[at:]


def _without_lists(row: bytes, element: Element) -> bytes:
    words, kept = row.split(), []
    for _, length in element.properties:
        first, words = words[:1], words[1:]
        if length is None:
            kept += first
        elif first:
            words = words[int(first[0]) :]
    return b" ".join(kept + words)
