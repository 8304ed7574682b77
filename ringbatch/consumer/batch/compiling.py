"""What `torch.compile` needs, to take a tensor subclass that has a `__torch_function__`. All of it is torch-private."""

import sys
from collections.abc import Callable
from typing import Any

import torch

# A tensor that is being traced has no memory to compare, so its views are known by how they were made.
_VIEWS = "__get__ __getitem__ chunk expand flatten movedim narrow permute reshape select split squeeze t transpose"
_VIEWING = frozenset({*_VIEWS.split(), "unbind", "unflatten", "unsqueeze", "view", "view_as"})


def traced_alias(result: torch.Tensor, name: str, source: torch.Tensor) -> bool:
    return result is source or name == "detach" or (name in _VIEWING and result._base is not None)


def admit_to_graphs(kind: type) -> bool:
    """torch checks the first run of a compiled graph in a mode that fails on any tensor type that it doesn't list."""
    checker: Any = sys.modules.get("torch._functorch._aot_autograd.runtime_wrappers")
    if kind not in getattr(checker, "HANDLED_TYPES", (kind,)):
        checker.HANDLED_TYPES = (*checker.HANDLED_TYPES, kind)
    return True


# `torch.compiler.assume_constant_result` without its slow import: the tracer runs this instead of tracing it.
admit_to_graphs._dynamo_marked_constant = True  # type: ignore[attr-defined]


def compile_only_inline(function: Callable[..., Any]) -> None:
    """Compiled on its own, a `__torch_function__` is cached whatever its `func`, so `sum` runs `mean`'s graph."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def make_traceable(kind: type) -> None:
    """Later versions trace any subclass, which spares them this slow import."""
    if torch.__version__.startswith("2.7."):
        from torch._dynamo import config

        config.traceable_tensor_subclasses.add(kind)
