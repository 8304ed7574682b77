"""Users' tensors and arrays, read without importing torch."""

import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ringbatch.errors import FrameError, quoted
from ringbatch.frames.spec import CARRIERS, Field

# A NumPy array or, for data on an accelerator, a torch tensor. Either way bfloat16 is carried as int16.
Array: TypeAlias = Any

# `dtype.name` is computed in Python on every access, at ten times the cost of this look-up.
_NAMES = {dtype: name for name, dtype in CARRIERS.items() if name != "bfloat16"}
_NOT_RGB = "P", "PA", "CMYK", "YCbCr", "HSV", "LAB", "RGBa"


def as_array(value: Any, field: Field) -> tuple[str, Array]:
    """The name of a value's dtype, and its data. Arrays and tensors are not copied."""
    if type(value) is not np.ndarray:
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):
            return _from_tensor(torch, value)
        value = _from_python(value, field)
    name = _NAMES.get(value.dtype) or value.dtype.name
    return name, value.view(np.int16) if name == "bfloat16" else value


def dtype_name(array: Array) -> str:
    return _NAMES.get(array.dtype) or str(getattr(array.dtype, "name", array.dtype)).removeprefix("torch.")


def _from_tensor(torch: Any, tensor: Any) -> tuple[str, Array]:
    name = str(tensor.dtype).removeprefix("torch.")
    if name not in CARRIERS or tensor.layout is not torch.strided or tensor.is_meta or tensor.is_nested:
        raise FrameError(f"a {name} tensor of layout {tensor.layout} on {tensor.device}, which no stream can hold.")
    if torch.cuda.is_initialized() and tensor.is_cpu and tensor.is_pinned():
        _finish_downloads(torch)
    if name == "bfloat16":
        tensor = tensor.detach().view(torch.int16)
    return name, tensor.numpy(force=True) if tensor.is_cpu else tensor.detach()


def _finish_downloads(torch: Any) -> None:
    """A copy into a pinned tensor may still be queued on any GPU. Asking one that isn't in use would cost it memory."""
    for index in range(torch.cuda.device_count()):
        if torch._C._cuda_hasPrimaryContext(index):
            torch.cuda.current_stream(index).synchronize()


def _from_python(value: Any, field: Field) -> NDArray[Any]:
    """Python's numbers have no dtype of their own, so they take the field's if that keeps their kind and range."""
    try:
        array = np.asarray(_true_colors(value, field) if hasattr(value, "getpalette") else value)
        if type(value) in (bool, int, float, complex, list, tuple) and not _holds_arrays(value):
            kinds = "biufc"
            if field.dtype != "bfloat16" and 0 <= kinds.find(array.dtype.kind) <= kinds.find(field.carrier.kind):
                cast = array.astype(field.carrier)
                return cast if field.carrier.kind in "fc" or np.array_equal(cast, array) else array
    except (ValueError, TypeError, RuntimeError) as error:
        raise FrameError(f"{quoted(value)}, which is not an array: {error}") from error
    return array


def _true_colors(image: Any, field: Field) -> Any:
    """NumPy would give the numbers of a PIL image's palette, or its inks, as if they were colours."""
    if image.mode not in _NOT_RGB:
        return image
    if field.shape[:1] == (1,) or field.shape[2:] in ((), (1,)):
        raise FrameError(
            f"a PIL image in mode {image.mode}, for {field}. "
            'Send image.convert("L") for its brightness, or np.asarray(image) for its numbers, as of a label mask.'
        )
    return image.convert("RGBA" if image.mode in ("P", "PA", "RGBa") else "RGB").convert("RGB")


def _holds_arrays(value: Any) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return hasattr(value, "dtype")
