"""A stream as a PyTorch dataset."""

import functools
import os
import signal
import threading
import uuid
import warnings
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from ringbatch.consumer import receipts
from ringbatch.consumer.batch.batch import Batch
from ringbatch.consumer.consumer import Consumer
from ringbatch.consumer.epochs import NO_END, History, Signals, Stopped, keep_prefetched
from ringbatch.consumer.receipts import Receipt, Signer
from ringbatch.consumer.remote import RemoteLink
from ringbatch.errors import EndOfStream, Timeout
from ringbatch.ring.events import End

# How often a worker that waits for frames looks whether its epoch is over.
_POLL = 0.05


class Dataset(IterableDataset[Batch]):
    """Yields each `Batch` once, however many workers and epochs read it: use `DataLoader(dataset, batch_size=None)`.

    `name` is a daemon's name or, without workers, a `Ring`. The options are those of `Consumer`.
    """

    def __init__(self, name: Any, stream: str = "", batch_size: int = 1, **options: Any) -> None:
        self._name, self._stream, self._batch_size = name, stream, batch_size
        # A DataLoader doesn't outlive a worker, and a worker that waited for another's batch could deadlock it.
        self._options = {"group": f"dataset-{uuid.uuid4().hex}", "redeliver": False, **options}
        self._epochs = History(
            functools.partial(Signer, name, stream, "group" not in options) if isinstance(name, str) else None
        )
        keep_prefetched(_history_of)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        keep_prefetched(_history_of)

    def __iter__(self) -> Iterator[Batch]:
        history, worker = self._epochs, get_worker_info()
        if hasattr(self._name, "consumer"):
            with self._name.consumer(self._batch_size, **self._options) as consumer:
                yield from consumer
        elif worker and history.signals:
            yield from self._until_stopped(history.signals)
        else:
            if worker and not worker.id:
                warnings.warn(
                    "this rb.Dataset is inside another dataset, or its loader is not torch's DataLoader, so leaving an "
                    "epoch early loses the prefetched batches. Subclass rb.Dataset, or use collate_fn.",
                    RuntimeWarning,
                    stacklevel=2,
                )
            consumer = self._consumer(history.old_end)
            with consumer:
                yield from consumer
            history.old_end = consumer.seen_end

    def _consumer(self, old_end: int, program: str = "") -> "_EpochConsumer":
        # A worker is forked, so it can't use CUDA once its parent has.
        options = {"device": "cpu" if get_worker_info() else None, **self._options}
        link = RemoteLink(self._name, self._stream, str(options["device"]) == "cpu", program)
        consumer = _EpochConsumer(link, self._stream, self._batch_size, **options)
        consumer.old_end = old_end
        return consumer

    def _until_stopped(self, signals: Signals) -> Iterator[Batch]:
        if signals.stop:
            raise Stopped  # Returning would make a subclass that reads in an endless loop spin.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C ends the user's loop, and that stops this worker.
        parent, taken, consumer = os.getppid(), 0, self._consumer(signals.old_end, self._epochs.program)
        with consumer:
            iter(consumer)  # Begins the wait at an old end.
            # An item of several batches is completed, if the frames for it are there.
            while (not signals.stop or taken % signals.batches_per_item) and os.getppid() == parent:
                try:
                    batch = consumer.get(_POLL)
                    receipts.taken.append(consumer.receipt)
                    yield batch
                    taken += 1
                except Timeout:
                    if signals.stop:
                        return
                except EndOfStream:
                    signals.seen_end = consumer.seen_end
                    return


class _EpochConsumer(Consumer):
    """Its group may have been told of an end that the user has not reached: by another worker, or in prefetching."""

    old_end = seen_end = NO_END

    @property
    def receipt(self) -> Receipt:
        """The receipt for its last batch."""
        assert isinstance(self._link, RemoteLink)
        return self._link.stream_life, self._told.lease

    def _is_old(self, end: End) -> bool:
        self.seen_end = end.frames
        return end.repeated and end.frames == self.old_end


def _history_of(dataset: object) -> History | None:
    return getattr(dataset, "_epochs", None) if isinstance(dataset, Dataset) else None
