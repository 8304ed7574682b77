"""Turns a write to a view of the ring into an exception. The memory is mapped read-only, so it would be a crash."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch

from ringbatch.consumer.batch import faults, inherited
from ringbatch.consumer.batch.compiling import admit_to_graphs, compile_only_inline, make_traceable, traced_alias
from ringbatch.consumer.batch.tracing import call_from
from ringbatch.consumer.batch.transfers import TRANSFERS, reduce_for_queue, staged_arguments
from ringbatch.errors import ReadOnlyError
from ringbatch.ring.memory.views import on_host_mapping

_REFUSAL = (
    "would write to a batch that is a read-only view of the ring. "
    "Use the out-of-place form, clone() it first, or make the consumer with copy=True."
)
_AUGMENTED = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_WRITING_OPERATORS = frozenset({"__setitem__", *(f"__i{name}__" for name in _AUGMENTED.split())})
# Named like writes, but they change only the tensor's description.
_DESCRIBING = "as_strided_ detach_ rename_ requires_grad_ squeeze_ swapaxes_ swapdims_ t_ transpose_ unsqueeze_"
_HARMLESS = frozenset(_DESCRIBING.split())


class ReadOnlyTensor(torch.Tensor):
    """Views of it are read-only too. Whatever has memory of its own is a plain tensor."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        targets = _targets(func, name, args, kwargs)
        if targets is not None and _read_only_among([targets]):
            raise ReadOnlyError(f"{name} {_REFUSAL}")
        compiling = torch.compiler.is_compiling()
        with torch._C.DisableTorchFunctionSubclass():
            if not compiling and inherited.unusable:
                inherited.check_usable(map(_storage, _read_only_among([*args, *kwargs.values()])))
            if name in TRANSFERS:
                args = staged_arguments(func, name, args, kwargs, ReadOnlyTensor)
            if not compiling and torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
                result = call_from(sys._getframe(1), func, args, kwargs)
            else:
                result = func(*args, **kwargs)
            if isinstance(result, torch.Tensor):
                return _guarded(result, name, _read_only_among([*args, *kwargs.values()]))
            if type(result) in (tuple, list) and result and isinstance(result[0], torch.Tensor):
                sources = _read_only_among([*args, *kwargs.values()])
                return type(result)([_guarded(item, name, sources) for item in result])
            if isinstance(result, np.ndarray) and not result.flags.owndata:
                result.flags.writeable = False
            return result

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("real", "imag"):  # These setters copy, and bypass `__torch_function__`.
            raise ReadOnlyError(f"setting {name} {_REFUSAL}")
        super().__setattr__(name, value)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(_plain(self))

    def __format__(self, spec: str) -> str:
        return format(_plain(self), spec)

    def __dlpack__(self, *args: Any, **options: Any) -> Any:
        """DLPack 1.0 has a read-only flag, which NumPy sets and torch doesn't."""
        flaggable = (options.get("max_version") or (0,))[0] >= 1 and self.is_cpu and self.dtype is not torch.bfloat16
        return (self.numpy() if flaggable else _plain(self)).__dlpack__(*args, **options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Saved or sent elsewhere, it is a plain tensor, which loads without ringbatch."""
        return self.__deepcopy__({}).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)


def read_only(tensor: torch.Tensor) -> torch.Tensor:
    """The last step for a view, once it has its lease."""
    inherited.wait_for_fork()
    return torch.Tensor._make_subclass(ReadOnlyTensor, tensor) if _guarding else tensor


def _plain(view: torch.Tensor) -> torch.Tensor:
    plain = view.as_subclass(torch.Tensor)
    inherited.check_usable([_storage(plain)])
    return plain


def _targets(func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The arguments that a call writes to."""
    if isinstance(func, torch._ops.OpOverload):
        return [args[at] if at < len(args) else kwargs.get(key) for at, key in _written_arguments(func)]
    in_place = name[-1:] == "_" and name[-2:] != "__" and name not in _HARMLESS
    if in_place or name in _WRITING_OPERATORS or kwargs.get("inplace"):
        return args[0] if args else list(kwargs.values())[:1]
    return kwargs.get("out")


@functools.cache
def _written_arguments(op: Any) -> list[tuple[int, str]]:
    if op._schema.name.rpartition(":")[2] in _HARMLESS:
        return []
    arguments = enumerate(op._schema.arguments)
    return [(at, argument.name) for at, argument in arguments if argument.alias_info and argument.alias_info.is_write]


def _read_only_among(values: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    for value in values:
        if isinstance(value, ReadOnlyTensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += _read_only_among(value)
    return found


def _guarded(result: Any, name: str, sources: list[torch.Tensor]) -> Any:
    plain = type(result) is torch.Tensor
    if torch.compiler.is_compiling() and admit_to_graphs(ReadOnlyTensor):
        for source in sources:
            if plain and traced_alias(result, name, source):
                return result.as_subclass(ReadOnlyTensor)
    elif plain and (storage := _storage(result)) is not None:
        for source in sources:
            if storage is _storage(source):
                result.__class__ = ReadOnlyTensor  # `as_subclass` would add an operation to a trace.
    return result


def _storage(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    try:
        return tensor.untyped_storage()
    except RuntimeError:  # It is sparse, or the wrapper of a transform such as `vmap`.
        return None


def _start_guarding() -> bool:
    """The guard rests on private parts of torch. If they have changed, views are plain tensors."""
    try:
        compile_only_inline(ReadOnlyTensor.__torch_function__)
        torch.Tensor._make_subclass(ReadOnlyTensor, torch.empty(1, device="cpu")).detach()
    except Exception as error:
        warnings.warn(
            f"ringbatch can't guard views with torch {torch.__version__} ({error!r}), so a write to one will end the "
            "process instead of raising ReadOnlyError. Make consumers with copy=True if you write to batches.",
            RuntimeWarning,
            stacklevel=1,
        )
        return False
    with contextlib.suppress(Exception):  # Then `torch.compile` leaves views to the interpreter.
        make_traceable(ReadOnlyTensor)
    return True


ForkingPickler.register(ReadOnlyTensor, reduce_for_queue)
on_host_mapping.extend([faults.explain_writes, inherited.cut_off_in_children])
_guarding = _start_guarding()
