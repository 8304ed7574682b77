"""What PCD and PLY share: a header of words, and then a record for each point, as text or as bytes."""

import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringbatch.errors import quoted

# Far over any real header, so that a file of another kind is refused quickly.
_MAX_HEADER = 1 << 20
# PCL's largest descriptors have about 2,000.
_MAX_VALUES = 1 << 16


class Property(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    values: int = 1


def split_header(data: bytes, last_word: str) -> tuple[list[list[str]], memoryview]:
    """The words of each line, up to the line that starts with `last_word`, and the bytes after that line."""
    end = re.search(rf"(?i)[\r\n][ \t]*{last_word}\b[ \t\w]*(\r*\n|\r|\Z)".encode(), data[:_MAX_HEADER])
    if not end:
        wide = " It looks like UTF-16: save it as UTF-8" * (b"\0" in data[:4] and data[:4].count(0) < 3)
        raise ValueError(f"its header is missing or incomplete, as it has no {last_word} line.{wide}")
    lines = (line.decode("utf-8-sig", "replace").partition("#")[0].split() for line in data[: end.end()].splitlines())
    return [words for words in lines if words], memoryview(data)[end.end() :]


def whole_number(word: str, what: str) -> int:
    if not re.fullmatch(r"\+?[0-9]{1,18}", word):
        raise ValueError(f"its {what} must be a whole number, not {quoted(word)}")
    return int(word)


def text_lines(body: memoryview) -> list[bytes]:
    """Without blank lines, comments, and the end-of-file mark of DOS."""
    return [kept for line in bytes(body).splitlines() if (kept := line.partition(b"#")[0].strip(b" \t\0\x1a"))]


def from_bytes(body: bytes | memoryview, properties: list[Property], points: int) -> dict[str, NDArray[Any]]:
    layout = _layout(properties, [dtype for _, dtype, _ in properties])
    if len(body) < points * layout.itemsize:
        raise ValueError(f"its header says {points} points, but it is cut off after {len(body) // layout.itemsize}")
    records = np.frombuffer(body, layout, points)
    return {name: records[str(at)] for at, (name, _, _) in enumerate(properties)}


def from_text(lines: list[bytes], properties: list[Property], points: int) -> dict[str, NDArray[Any]]:
    if len(lines) != points:
        raise ValueError(f"its header says {points} points, but it has {len(lines)}")
    # float64 holds every other type exactly, and takes a whole number that is written as 7.0.
    layout = _layout(properties, [dtype if dtype.itemsize == 8 else np.dtype("f8") for _, dtype, _ in properties])
    try:
        records = np.loadtxt(lines, layout, comments=None, ndmin=1) if lines else np.empty(0, layout)
    except ValueError as error:
        raise ValueError(_first_bad_line(lines, sum(values for _, _, values in properties)) or error) from None
    return {name: _as_declared(records[str(at)], dtype) for at, (name, dtype, _) in enumerate(properties)}


def _layout(properties: list[Property], dtypes: list[np.dtype[Any]]) -> np.dtype[Any]:
    if not 0 < (total := sum(values for _, _, values in properties)) <= _MAX_VALUES:
        raise ValueError(f"a point has 1 to {_MAX_VALUES} values, but its header gives {total}")
    return np.dtype([(str(at), dtype, (properties[at].values,)) for at, dtype in enumerate(dtypes)])


def _as_declared(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Text that says more than its declared type can hold, such as map coordinates called float, stays float64."""
    with np.errstate(invalid="ignore", over="ignore"):
        narrow = values.astype(dtype)
        if dtype.kind != "f":
            return narrow if np.array_equal(narrow, values) else values
        errors = np.nan_to_num(np.abs(narrow - values)).ravel()
    # A float32 that was printed gives the same text when it is printed again, with as many digits.
    worst = np.argpartition(errors, -8)[-8:] if errors.size > 8 else range(errors.size)
    printed = (
        any(float(f"{narrow.flat[at]:.{digits}g}") == values.flat[at] for digits in range(1, 18))
        for at in worst
        if errors[at] > 1e-30  # A packed colour can be this small, and must stay four bytes.
    )
    return narrow if all(printed) else values


def _first_bad_line(lines: list[bytes], width: int) -> str | None:
    for number, line in enumerate(lines, 1):
        try:
            if len([float(word) for word in line.split()]) == width:
                continue
        except ValueError:
            pass
        text = quoted(line.decode(errors="replace"))
        return f"point {number} is {text}, but must be {width} numbers with spaces between them and decimal points"
    return None
