"""What `torch.jit.trace` needs: its check traces a plain copy of the input too, and wants the very same graph."""

from collections.abc import Callable
from types import FrameType
from typing import Any

_CALL = compile("__func__(*__args__, **__kwargs__)", "", "eval")


def call_from(frame: FrameType, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A graph has the file, line and variable names of each call. This gives it those of `frame`, not the guard's."""
    place = frame.f_code
    code = _CALL.replace(co_filename=place.co_filename, co_name=place.co_name, co_firstlineno=frame.f_lineno)
    return eval(code, {"__func__": func, "__args__": args, "__kwargs__": kwargs}, dict(frame.f_locals))
