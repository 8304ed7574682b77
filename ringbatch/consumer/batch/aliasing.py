"""Follows a view through the parts of torch that make an alias of it without asking `__torch_function__`.

The wrappers act only on a view, and one whose function has gone is left out.
"""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import torch

from ringbatch.consumer.batch.compiling import admit_to_graphs, compile_only_inline

# How `vmap`, `grad` and the other transforms of `torch.func` wrap their inputs and unwrap their outputs.
_TRANSFORMS = {
    "torch._functorch.vmap": ("_add_batch_dim", "_remove_batch_dim"),
    "torch._functorch.eager_transforms": ("_wrap_for_grad", "_unwrap_for_grad"),
}

_Guard = Callable[[Any, torch.Tensor], Any]


def follow_aliases(view_type: type, guard: _Guard) -> None:
    """`guard(result, view)` is called on whatever one of them makes of a view, and gives what to return."""
    constructors: list[Any] = [torch.Tensor, getattr(torch.autograd, "Variable", None)]
    for constructor in constructors:
        with contextlib.suppress(AttributeError, TypeError):  # It has gone, or can't be changed.
            constructor.__new__ = staticmethod(_following(constructor.__new__, 1, view_type, guard))
    for module, names in _TRANSFORMS.items():
        for name in names:
            if function := getattr(sys.modules.get(module), name, None):
                setattr(sys.modules[module], name, _following(function, 0, view_type, guard))


def _following(function: Callable[..., Any], at: int, view_type: Any, guard: _Guard) -> Callable[..., Any]:
    def following(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if len(args) > at and isinstance(args[at], view_type):
            if not torch.compiler.is_compiling():
                return guard(result, args[at])
            admit_to_graphs(view_type)
        return result

    compile_only_inline(following)
    return following
