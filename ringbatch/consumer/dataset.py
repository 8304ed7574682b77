"""A stream as a PyTorch dataset."""

import uuid
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from ringbatch.consumer.batch.batch import Batch
from ringbatch.consumer.consumer import Consumer


class Dataset(IterableDataset[Batch]):
    """Yields each `Batch` once, however many workers and epochs read it: use `DataLoader(dataset, batch_size=None)`.

    `name` is a daemon's name or, without workers, a `Ring`. The options are those of `Consumer`.
    """

    def __init__(self, name: Any, stream: str = "", batch_size: int = 1, **options: Any) -> None:
        self._name, self._stream, self._batch_size = name, stream, batch_size
        # A DataLoader doesn't outlive a worker, and a worker that waited for another's batch could deadlock it.
        self._options = {"group": f"dataset-{uuid.uuid4().hex}", "redeliver": False, **options}

    def __iter__(self) -> Iterator[Batch]:
        if hasattr(self._name, "consumer"):
            consumer = self._name.consumer(self._batch_size, **self._options)
        else:
            # A worker is forked, so it can't use CUDA once its parent has.
            options = {"device": "cpu" if get_worker_info() else None, **self._options}
            consumer = Consumer(self._name, self._stream, self._batch_size, **options)
        with consumer:
            yield from consumer
