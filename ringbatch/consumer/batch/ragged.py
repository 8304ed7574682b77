"""A batch's field whose frames differ in length."""

import operator
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate

import torch

from ringbatch.errors import ConfigError, checks


class Ragged:
    """`values` is the frames joined along their first axis. Frame `i` is `values[offsets[i]:offsets[i + 1]]`."""

    def __init__(self, values: torch.Tensor, lengths: list[int]) -> None:
        self.values = values
        self._lengths = lengths
        self._offsets = [0, *accumulate(lengths)]

    @cached_property
    def offsets(self) -> torch.Tensor:
        return torch.tensor(self._offsets, dtype=torch.int64, device=self.values.device)

    @cached_property
    def lengths(self) -> torch.Tensor:
        return torch.tensor(self._lengths, dtype=torch.int64, device=self.values.device)

    def __len__(self) -> int:
        return len(self._lengths)

    def __getitem__(self, index: int) -> torch.Tensor:
        index = range(len(self))[operator.index(index)]
        return self.values[self._offsets[index] : self._offsets[index + 1]]

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter(torch.split(self.values, self._lengths))

    def padded(self, length: int | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        """A copy `[n, length, ...]` filled up with zeros, and a mask `[n, length]` that is true for real rows."""
        longest = max(self._lengths)
        length = longest if length is None else checks.whole("length", length, 0, 1 << 40)
        if length < longest:
            raise ConfigError(f"length {length} would cut a frame of {longest}. Leave it out to fit the longest.")
        padded = self.values.new_zeros((len(self), length, *self.values.shape[1:]))
        for row, frame in zip(padded.unbind(), self, strict=True):
            row[: len(frame)] = frame.detach()
        return padded, torch.arange(length, device=padded.device) < self.lengths[:, None]

    def nested(self) -> torch.Tensor:
        """A jagged nested tensor. It is a copy, since torch's wrapper would hide a write from the read-only check."""
        return torch.nested.nested_tensor_from_jagged(self.values.clone(), self.offsets)

    def batch_index(self) -> torch.Tensor:
        """For each row of `values`, the frame that it belongs to: PyG's `batch`, and spconv's first column."""
        return torch.repeat_interleave(self.lengths, output_size=self._offsets[-1])

    def __repr__(self) -> str:
        return f"Ragged({len(self)} frames, values {list(self.values.shape)})"
