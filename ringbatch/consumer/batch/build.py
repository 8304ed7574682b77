"""Makes a batch's tensors from a grant: views of the ring where possible, else copies."""

from collections.abc import Callable, Mapping
from itertools import zip_longest
from typing import Any, TypeAlias

import torch

from ringbatch.consumer.batch.batch import Batch
from ringbatch.consumer.batch.guard import ReadOnlyTensor, read_only
from ringbatch.consumer.batch.lease import release_after
from ringbatch.consumer.batch.originals import Originals
from ringbatch.consumer.batch.ragged import Ragged
from ringbatch.consumer.batch.transfers import finished_copies, reachable_from
from ringbatch.errors import ConfigError, quoted
from ringbatch.frames.spec import Spec, notation
from ringbatch.ring.events import Grant
from ringbatch.ring.memory.views import Views
from ringbatch.transform.originals import SpecWithOriginals, shown_spec

Release: TypeAlias = Callable[[], object]


def checked_out(out: Any, spec: Spec, batch_size: int) -> list[torch.Tensor]:
    """The tensors of `get(out=)` in the order of the fields. A ragged field's has room for every row."""
    if not isinstance(out, Mapping):
        out = {spec.names[0]: out}
    if set(out) != set(spec.names):
        raise ConfigError(f"out must be a dict with a tensor for each field of {spec}.")
    for field in spec.fields:
        tensor, shape = out[field.name], (batch_size * (field.shape[0] if field.ragged else 1), *field.row_shape)
        if not isinstance(tensor, torch.Tensor) or isinstance(tensor, ReadOnlyTensor):
            raise ConfigError(f"out must be a tensor of your own, not {quoted(type(tensor))}.")
        dtype = str(tensor.dtype).removeprefix("torch.")
        if dtype != field.dtype or tensor.shape != shape:
            raise ConfigError(f"out must be {notation(field.dtype, shape)}, not {notation(dtype, tensor.shape)}.")
    return [out[name] for name in spec.names]


def build_batch(
    views: Views,
    segments: Mapping[int, Views],
    grant: Grant,
    release: Release,
    defer: Callable[[Release], Release],
    device: torch.device,
    out: list[torch.Tensor] | None,
) -> Batch:
    """`segments` are for a batch whose rows lie in several. `defer` makes the release of a view wait for the GPU."""
    spec, fields = views.spec, range(len(views.dtypes))
    names = shown_spec(spec).names
    is_view = grant.view and out is None and device == views.device
    if is_view:
        (run,) = grant.runs
        tensors = [views.tensor(index, False, run.offsets[index], run.sizes[index]) for index in fields]
        release_after(tensors, defer(release), views)
        tensors[: len(names)] = map(read_only, tensors[: len(names)])
    else:
        try:
            # Work that is queued on the caller's stream may still be reading `out`.
            devices = [device, *(its.device for its in (views, *segments.values())), *(t.device for t in out or ())]
            with finished_copies(devices, bool(out)) as made:
                tensors = [_gather(views, segments, grant, at, device, to) for at, to in zip_longest(fields, out or ())]
                made += () if out else tensors
        finally:
            release()
    named = {
        name: tensor if lengths is None else Ragged(tensor, lengths)
        for name, tensor, lengths in zip(names, tensors, grant.lengths, strict=False)
    }
    originals = None
    if isinstance(spec, SpecWithOriginals):
        originals = Originals(spec, Ragged(tensors[-1], grant.lengths[-1] or []), grant.records)
    batch = Batch(named, grant.frames, grant.records, originals)
    batch.is_view = is_view
    if grant.redelivered:
        batch.redelivered = True
    return batch


@torch.no_grad()
def _gather(
    views: Views,
    segments: Mapping[int, Views],
    grant: Grant,
    index: int,
    device: torch.device,
    out: torch.Tensor | None,
) -> torch.Tensor:
    field = views.spec.fields[index]
    rows = sum(run.sizes[index] for run in grant.runs) // field.row_bytes
    if out is None:
        out = torch.empty((rows, *field.row_shape), dtype=views.dtypes[index], device=device)
    row = 0
    for run in grant.runs:
        target = out[row : (row := row + run.sizes[index] // field.row_bytes)]
        if run.offsets:
            source = segments.get(run.segment, views).tensor(index, run.spare, run.offsets[index], run.sizes[index])
            target.copy_(reachable_from(out.device, source))
        else:
            target.zero_()
    if rows == len(out):
        return out
    out[rows:].zero_()
    return out[:rows]
