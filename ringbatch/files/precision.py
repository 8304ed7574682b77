"""Which dtypes keep a column's values, and which would spoil them."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringbatch.errors import FrameError
from ringbatch.frames.spec import Field

_TIME = re.compile(r"^ts?$|time|stamp")
# The rounding that is allowed, in units of a float's epsilon. For float32 these are a millimetre, a microsecond,
# and a millionth of the span of the column's values.
_LENGTH_ERROR, _TIME_ERROR, _SPAN_ERROR = 8192, 8, 8
# A spec that is chosen from the first frames leaves room for later ones to lie further out.
_HEADROOM = 16


def cast(name: str, values: NDArray[Any], field: Field) -> NDArray[Any]:
    if field.numpy_dtype is None:
        raise FrameError(f"columns can't be sent as {field.dtype}. Make the stream's field float32.")
    if (at := _first_spoilt(name, values, field.carrier)) is None:
        return values.astype(field.carrier, copy=False)
    better = values.dtype.name if values.dtype.kind in "iu" else dtype_for([(name, values)])
    raise FrameError(
        f"the values of {name}, such as {values[at].item()}, would change in {field}. Make that field {better}, "
        "or give the column a field of its own with fields, as in 'points=x,y,z;times=t'."
    )


def dtype_for(columns: Sequence[tuple[str, NDArray[Any]]]) -> str:
    """The dtype of a field that holds all of these."""
    if all(values.dtype.kind != "f" for _, values in columns):
        return "uint64" if any(values.max(initial=0) >= 1 << 63 for _, values in columns) else "int64"
    narrow = np.dtype("float32")
    return "float32" if all(_first_spoilt(*column, narrow, _HEADROOM) is None for column in columns) else "float64"


def _first_spoilt(name: str, values: NDArray[Any], dtype: np.dtype[Any], headroom: int = 1) -> int | None:
    """Whole numbers must stay exact, unless they are times. Measurements may be rounded, but not by much."""
    if values.dtype == dtype or not len(values):
        return None
    with np.errstate(invalid="ignore", over="ignore"):
        result, is_time = values.astype(dtype), _TIME.search(name)
        if dtype.kind == "f" and (values.dtype.kind == "f" or is_time):
            finite = np.isfinite(values)
            span = float(values[finite].max()) - float(values[finite].min()) if finite.any() else 0.0
            allowed = max(_TIME_ERROR if is_time else _LENGTH_ERROR / headroom, _SPAN_ERROR * span)
            # float64 can't tell how far it is from a 64-bit integer.
            exact = np.longdouble if values.dtype.kind != "f" and values.itemsize == 8 else np.float64
            spoilt = finite & (np.abs(result.astype(exact) - values) > allowed * float(np.finfo(dtype).eps))
        else:
            spoilt = (result.real.astype(values.dtype) != values) | ((result.real < 0) != (values < 0))
    return int(spoilt.argmax()) if spoilt.any() else None
