"""Gives each of torch's CUDA kernels a version that runs on the CPU, over the same bytes. All else in torch is real."""

import ctypes
import functools
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

# These launch no kernel.
_NATIVE = """_local_scalar_dense _pin_memory _reshape_alias as_strided copy_ empty empty_strided is_pinned is_set_to
record_stream resize_ set_ unfold view view_as_complex view_as_real"""
_CYCLES_A_SECOND = 1.5e9

_gpu = ctypes.CDLL("libcuda.so.1")
_library = torch.library.Library("aten", "IMPL")
_captured = []  # A graph calls these for as long as it lives.


def _on_host(value):
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("cpu")
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype)
    elements = 1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
    memory = (ctypes.c_char * (elements * value.element_size())).from_address(value.data_ptr())
    alias = torch.frombuffer(memory, dtype=value.dtype).as_strided(value.shape, value.stride())
    alias = alias.conj() if value.is_conj() else alias
    return torch._neg_view(alias) if value.is_neg() else alias


def _stream(device):
    return ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(device.index))


def _begin(device, tensors):
    """Waits for the work before a kernel, and refuses memory to which its GPU has no access."""
    addresses = [tensor.data_ptr() for tensor in tensors if tensor.is_cuda and tensor.numel()]
    array = (ctypes.c_size_t * len(addresses))(*addresses)
    if _gpu.rehearsal_begin_kernel(device.index, _stream(device), array, len(addresses)):
        raise RuntimeError(f"CUDA error: an illegal memory access was encountered on {device}")


def _capture(device, kernel):
    _captured.append(ctypes.CFUNCTYPE(None)(torch.no_grad()(kernel)))
    if _gpu.rehearsal_capture_kernel(_stream(device), _captured[-1]):
        raise RuntimeError("CUDA error: operation failed due to a previous error during capture")


def _device_of(op, leaves, tensors):
    device = next((tensor.device for tensor in tensors if tensor.is_cuda), None)
    device = device or next(leaf for leaf in leaves if isinstance(leaf, torch.device))
    if "index" not in op.__name__ and any(tensor.device != device and tensor.dim() for tensor in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


def _run(op, *args, **kwargs):
    leaves = tree_leaves((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    with torch._C.DisableTorchFunction():
        device = _device_of(op, leaves, tensors)
        _begin(device, tensors)
        capturing = torch.cuda.is_current_stream_capturing()
        aliases = {id(tensor): _on_host(tensor) for tensor in tensors}
        # A capture changes nothing, and runs the kernel only to learn the shapes of its results.
        inputs = {key: alias.clone() for key, alias in aliases.items()} if capturing else aliases
        originals = {id(inputs[id(tensor)]): tensor for tensor in tensors}

        def with_tensors(chosen):
            return tree_map(lambda leaf: chosen[id(leaf)] if id(leaf) in chosen else _on_host(leaf), (args, kwargs))

        def to_device(result):
            if not isinstance(result, torch.Tensor):
                return result
            tensor = originals.get(id(result))
            if tensor is None:
                tensor = torch.empty_like(result, device=device)
            elif tensor.shape != result.shape:
                tensor.resize_(result.shape)
            else:
                return tensor
            _on_host(tensor).copy_(result)
            return tensor

        host_args, host_kwargs = with_tensors(inputs)
        results = tree_map(to_device, op(*host_args, **host_kwargs))
        if capturing:
            _capture(device, functools.partial(_replay, op, *with_tensors(aliases), tree_map(_on_host, results)))
        return results


def _replay(op, args, kwargs, outputs):
    for output, result in zip(tree_leaves(outputs), tree_leaves(op(*args, **kwargs)), strict=True):
        if isinstance(output, torch.Tensor):
            output.copy_(result)


def _copy(native, keys, target, source, non_blocking=False):
    """torch's own code makes every copy that is only a memcpy. The rest follows its choice of kernel and GPU."""
    with torch._C.DisableTorchFunction():
        alike = all(getattr(target, trait)() == getattr(source, trait)() for trait in ("is_conj", "is_neg", "size"))
        if alike and target.dtype == source.dtype and target.is_contiguous() and source.is_contiguous():
            return native.call_boxed(keys, target, source, non_blocking)
        both = target.is_cuda and source.is_cuda
        if (
            both
            and target.device != source.device
            and not torch.cuda.can_device_access_peer(source.device, target.device)
        ):
            staged = torch.empty(target.shape, dtype=target.dtype, device=source.device).copy_(source)
            return target.copy_(staged.to(target.device))
        if both and target.device != source.device:
            torch.empty(1, device=target.device).copy_(torch.empty(1, device=source.device))  # Enables peer access.
            _begin(target.device, [])
        device = source.device if source.is_cuda else target.device
        _begin(device, [target, source])
        _gpu.rehearsal_count_copy(*map(ctypes.c_size_t, (target.data_ptr(), source.data_ptr(), target.nbytes)))
        kernel = functools.partial(_on_host(target).copy_, _on_host(source))
        _capture(device, kernel) if torch.cuda.is_current_stream_capturing() else kernel()
        return target


def _sleep(cycles):
    device = torch.device("cuda", torch.cuda.current_device())
    _gpu.rehearsal_pause(_stream(device), ctypes.c_double(cycles / _CYCLES_A_SECOND))


def install():
    has_kernel, native = torch._C._dispatch_has_kernel_for_dispatch_key, _NATIVE.split()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That kernels are being replaced.
        copy = functools.partial(_copy, torch.library.get_kernel("aten::copy_", "CUDA"))
        _library.impl("copy_", copy, "CUDA", with_keyset=True)
        for name in torch._C._dispatch_get_all_op_names():
            namespace, _, overloaded = name.partition("::")
            base, _, overload = overloaded.partition(".")
            wanted = (has_kernel(name, "CUDA") and has_kernel(name, "CPU")) or base == "convolution"
            if namespace == "aten" and wanted and base not in native:
                op = getattr(getattr(torch.ops.aten, base), overload or "default")
                _library.impl(overloaded, functools.partial(_run, op), "CUDA")
    torch.cuda._sleep = _sleep
