"""Ends a `DataLoader`'s epoch without losing what its workers have prefetched.

When a loop is left early, the workers are told to take no more, and the loader is read to its end. The next epoch
begins with what that gave. Only the loader's iterator knows what the user was given, and torch tells a dataset nothing
of it, so making an `rb.Dataset` wraps `DataLoader.__iter__`. Loaders of other datasets pass straight through.
"""

import ctypes
import functools
import itertools
import os
import signal
import sys
import threading
import warnings
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from multiprocessing.sharedctypes import RawValue
from typing import Any

from torch.utils.data import DataLoader

from ringbatch.consumer.receipts import Receipt, Signer, WithReceipts
from ringbatch.runtime import deadline

NO_END = -1
# Longer than a worker takes to start or to collate. One that hangs must not hang the end of the loop for good.
_DRAIN_PATIENCE = 30.0

_Begin = Callable[[], Iterator[Any]]


class Stopped(Exception):
    """A worker was asked to begin reading after its epoch was left."""


class Signals(ctypes.Structure):
    """In memory that a loader shares with its workers."""

    _fields_ = (
        ("stop", ctypes.c_bool),
        ("batches_per_item", ctypes.c_int64),
        ("old_end", ctypes.c_int64),
        ("seen_end", ctypes.c_int64),
    )


class History:
    """What a dataset remembers between epochs."""

    def __init__(self, new_signer: Callable[[], Signer] | None) -> None:
        self._new_signer = new_signer
        self.signer: Signer | None = None
        self.program = ""  # The workers go by the signer's program name.
        self.old_end = NO_END  # The last end of the stream at which the user's loop finished.
        self.signals: Signals | None = None  # Set while workers start, so that their copies of the dataset have it.
        self.prefetched: defaultdict[Hashable, deque[Any]] = defaultdict(deque)

    def sign(self, receipts: list[Receipt]) -> None:
        """With none, it only connects, which must come before the workers do."""
        if self._new_signer:
            self.signer = self.signer or self._new_signer()
            self.program = self.signer.program
            self.signer.sign(receipts)

    def __getstate__(self) -> dict[str, Any]:
        """A copy must not give the prefetched batches a second time."""
        return {**vars(self), "prefetched": defaultdict(deque), "signer": None}


class _Workers:
    """One run of a loader's workers."""

    def __init__(self, begin: _Begin, history: History, signals: Signals, prefetched: deque[Any]) -> None:
        self._history, self._signals, self._prefetched = history, signals, prefetched
        self._process, self._interrupted = os.getpid(), False
        signals.stop, signals.old_end, signals.seen_end = False, history.old_end, NO_END
        history.signals = signals
        history.sign([])
        try:
            self._items: Iterator[Any] | None = begin()
        finally:
            history.signals = None

    def __next__(self) -> Any:
        if self._items is None:
            raise StopIteration
        # An interrupt inside torch's iterator would lose a batch. So it stops the workers, and is raised after.
        defers = threading.current_thread() is threading.main_thread()
        defers = defers and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        item, self._interrupted = [], False
        try:
            if defers:
                signal.signal(signal.SIGINT, self._interrupt)
            item.append(next(self._items))
        except StopIteration:
            self._items = None
            if self._signals.seen_end != NO_END and not self._interrupted:
                self._history.old_end = self._signals.seen_end
            raise
        finally:
            if defers:
                signal.signal(signal.SIGINT, signal.default_int_handler)
            if self._interrupted:
                self._prefetched.extend(item)
                raise KeyboardInterrupt from None
        return item[0]

    def _interrupt(self, *_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A second Ctrl-C doesn't wait.
        self._interrupted = self._signals.stop = True

    def drain(self) -> None:
        items: Any = self._items
        self._items = None
        if items is None or os.getpid() != self._process or sys.is_finalizing():
            return
        self._signals.stop = True
        timeout, items._timeout = getattr(items, "_timeout", 0), _DRAIN_PATIENCE
        until, errors = deadline.after(_DRAIN_PATIENCE), []
        while not deadline.passed(until):
            try:
                self._prefetched.append(next(items))
                until = deadline.after(_DRAIN_PATIENCE)
            except StopIteration:
                break
            except Stopped:
                pass
            except Exception as error:
                errors.append(str(error))
        items._timeout = timeout
        if errors:
            warnings.warn(f"a DataLoader lost batches that it had prefetched: {errors[0]}", RuntimeWarning, 1)


class _Epoch:
    """Workers start only once nothing is left of the last epoch, so short epochs can't pile batches up."""

    def __init__(self, start: Callable[[], _Workers], history: History, prefetched: deque[Any]) -> None:
        self._start, self._history, self._prefetched = start, history, prefetched
        self._workers: _Workers | None = None
        if not prefetched:
            self._running()

    def __iter__(self) -> "_Epoch":
        return self

    def __next__(self) -> Any:
        return _signed(self._prefetched.popleft() if self._prefetched else next(self._running()), self._history)

    def _running(self) -> _Workers:
        if not self._workers:
            self._workers = self._start()
            # Unlike `__del__`, this keeps torch's iterator from being collected first, as part of the same cycle.
            weakref.finalize(self, self._workers.drain).atexit = False
        return self._workers


# Persistent workers keep their first signals, and serve one epoch at a time.
_persistent: weakref.WeakKeyDictionary[DataLoader[Any], tuple[Signals, weakref.ref[_Workers]]]
_persistent = weakref.WeakKeyDictionary()


@functools.cache
def keep_prefetched(history_of: Callable[[object], History | None]) -> None:
    """From now on, for every loader whose dataset has a history."""
    plain = DataLoader.__iter__

    @functools.wraps(plain)
    def iterate(loader: DataLoader[Any]) -> Any:
        history = history_of(loader.dataset)
        return _epoch(loader, functools.partial(plain, loader), history) if history else plain(loader)

    DataLoader.__iter__ = iterate  # type: ignore[method-assign]


def _epoch(loader: DataLoader[Any], begin: _Begin, history: History) -> Iterator[Any]:
    prefetched = history.prefetched[_form(loader)]
    if not loader.num_workers:
        return itertools.chain(_emptying(prefetched, history), begin()) if prefetched else begin()

    def end_last_epoch() -> None:
        if loader in _persistent and (last := _persistent[loader][1]()):
            last.drain()

    def start() -> _Workers:
        end_last_epoch()
        signals = _persistent[loader][0] if loader in _persistent else RawValue(Signals)
        signals.batches_per_item = loader.batch_size or 1
        collate, loader.collate_fn = loader.collate_fn, WithReceipts(loader.collate_fn)
        try:
            workers = _Workers(begin, history, signals, prefetched)
        finally:
            loader.collate_fn = collate
        if loader.persistent_workers:
            _persistent[loader] = signals, weakref.ref(workers)
        return workers

    end_last_epoch()
    return _Epoch(start, history, prefetched)


def _form(loader: DataLoader[Any]) -> Hashable:
    """Prefetched items are collated already, so they suit only a loader that collates alike, though it may be new."""
    collate: Any = getattr(loader.collate_fn, "func", loader.collate_fn)
    return loader.batch_size, getattr(collate, "__code__", collate.__class__)


def _emptying(items: deque[Any], history: History) -> Iterator[Any]:
    while items:
        yield _signed(items.popleft(), history)


def _signed(pair: tuple[Any, list[Receipt]], history: History) -> Any:
    history.sign(pair[1])
    return pair[0]
