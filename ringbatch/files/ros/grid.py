"""The rows of bytes in an Image or a PointCloud2, as an array."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringbatch.errors import FrameError


def grid(message: Any, code: str, row_step: int, step: int, offset: int, count: int) -> NDArray[Any]:
    """`[height, width, count]` values, in this machine's byte order, without the padding of rows and points."""
    dtype = np.dtype((">" if getattr(message, "is_bigendian", False) else "<") + code)
    shape, data = (message.height, message.width, count), memoryview(message.data)
    if not message.height * message.width:
        return np.empty(shape, code)
    if offset + count * dtype.itemsize > step or message.width * step > row_step:
        raise FrameError(f"its values don't fit its steps of {step} and {row_step} bytes.")
    if data.nbytes < (message.height - 1) * row_step + message.width * step:
        raise FrameError(f"it has {data.nbytes} bytes, too few for {message.height} rows of {row_step}.")
    return np.ndarray(shape, dtype, data, offset, (row_step, step, dtype.itemsize)).astype(code, copy=False)
