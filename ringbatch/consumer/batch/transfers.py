"""Takes a view of a CUDA ring to another GPU or process. torch's own ways work only on memory that it allocated."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ringbatch.ring.memory.gpu import side_stream
from ringbatch.runtime.graph_capture import RelaxedCaptureMode

_MOVING = frozenset({"cuda", "to", "type_as"})
TRANSFERS = _MOVING | {"__setitem__", "copy_"}


def reachable_from(device: torch.device, view: torch.Tensor) -> torch.Tensor:
    """Only its own GPU has access to a ring, so the way to another GPU leads through ordinary memory."""
    return view.clone() if view.is_cuda and device.type == "cuda" and device != view.device else view


@contextlib.contextmanager
def finished_copies(devices: Iterable[torch.device], in_order: bool = False) -> Iterator[list[torch.Tensor]]:
    """What the block copies on these devices is ready on any CUDA stream after it.

    The copies don't wait for the model's queued work, unless they must be `in_order` with the caller's stream. New
    tensors go in the list, so that torch knows that the caller's stream uses them too.
    """
    made: list[torch.Tensor] = []
    with contextlib.ExitStack() as stack:
        for device in {device for device in devices if device.type == "cuda"}:
            stream = torch.cuda.current_stream(device) if in_order else side_stream(device)
            stack.enter_context(RelaxedCaptureMode())
            stack.enter_context(torch.cuda.stream(stream))
            stack.callback(stream.synchronize)
        yield made
    for tensor in made:
        if tensor.is_cuda:
            tensor.record_stream(torch.cuda.current_stream(tensor.device))


def staged_arguments(
    func: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any], view_type: type
) -> tuple[Any, ...]:
    """The arguments for one of the `TRANSFERS`, with a view replaced if it is going to another GPU."""
    at = 0 if name in _MOVING else 1 if name == "copy_" else 2
    view = args[at] if at < len(args) else None
    if not isinstance(view, torch.Tensor) or not isinstance(view, view_type) or not view.is_cuda:
        return args
    if torch.compiler.is_compiling() or torch.cuda.device_count() == 1:
        return args
    # The same call on no elements tells where the result would be, however the device was named.
    target = func(view.new_empty([0] * view.dim()), *args[1:], **kwargs) if at == 0 else args[0]
    return (*args[:at], reachable_from(target.device, view), *args[at + 1 :])


def reduce_for_queue(view: torch.Tensor) -> Any:
    """Through host memory, since torch's sharing of GPU memory fails on Jetson and needs the sender to stay alive."""
    if not view.is_cuda:
        return view.__reduce_ex__(2)
    with RelaxedCaptureMode():  # A queue pickles on a thread of its own.
        return _rebuild, (view.detach().cpu(), view.device, view.requires_grad)


def _rebuild(tensor: torch.Tensor, device: torch.device, requires_grad: bool) -> torch.Tensor:
    return tensor.to(device).requires_grad_(requires_grad)
