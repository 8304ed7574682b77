"""The public consumer."""

import asyncio
import contextlib
import functools
import threading
import time
import warnings
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence

import torch

from ringbatch import deadline
from ringbatch.consumer.batch.batch import Batch
from ringbatch.consumer.batch.build import build_batch, checked_out
from ringbatch.consumer.bell import Bell
from ringbatch.consumer.link import Link
from ringbatch.consumer.remote import RemoteLink
from ringbatch.errors import ClosedError, EndOfStream, ResourceError, Timeout
from ringbatch.frames.spec import Spec
from ringbatch.ring.memory import fences
from ringbatch.ring.memory.gpu import resolve_device
from ringbatch.ring.memory.views import Views
from ringbatch.ring.reader import Grant
from ringbatch.ring.settings import ReadOptions, device_name

# Even a `get` with no time left waits this long for the GPU, rather than turn the batch into a copy.
_FENCE_PATIENCE = 0.005


class Consumer:
    """Reads batches from a stream of the daemon `name`, which may start later. `Ring.consumer` makes one too."""

    _visits: str | None = None

    def __init__(
        self,
        name: str | Link,
        stream: str,
        batch_size: int = 1,
        *,
        max_wait: float | None = None,
        start: str = "oldest",
        copy: bool = False,
        device: str | torch.device | None = None,
        latest: bool = False,
        step: int | None = None,
        group: str | None = None,
        redeliver: bool = True,
        sources: Sequence[str] | None = None,
        tolerance: float | None = None,
    ) -> None:
        self._options = ReadOptions.checked(
            batch_size, max_wait, start, copy, latest, step, group, redeliver, sources, tolerance, self._visits
        )
        self._device = None if device is None else resolve_device(device_name(device))
        self._reading = threading.Lock()
        self._closed = self._warned = False
        self._views: Views | None = None
        self._bell: Bell | None = None
        self._sampler: Sampler | None = None
        on_host = self._device is not None and self._device.type == "cpu"
        self._link = name if isinstance(name, Link) else RemoteLink(name, stream, on_host)
        self._link.open(self._options)

    @property
    def batch_size(self) -> int:
        return self._options.batch_size

    @property
    def device(self) -> torch.device:
        """Where batches are. Unless it was chosen, this waits for the daemon: call `connect` to set a limit."""
        return self._device or (self._link.views or self._connected(deadline.NEVER, None)).device

    def connect(self, timeout: float | None = None) -> Spec:
        """Waits for the daemon, and returns the stream's spec. `get` does this by itself."""
        return self._connected(deadline.after(timeout), timeout).spec

    def get(
        self, timeout: float | None = None, *, out: torch.Tensor | Mapping[str, torch.Tensor] | None = None
    ) -> Batch:
        """The next batch. With `out`, it is copied there, and the rows that it doesn't fill are zeroed."""
        until, link = deadline.after(timeout), self._link
        self._lock(until, timeout)
        try:
            while True:
                views = self._attach(until, timeout)
                targets = None if out is None else checked_out(out, views.spec, self.batch_size)
                answer = link.take(self._poll_gpu(views, until) if views.fences else until)
                if isinstance(answer, Grant):
                    return self._batch(views, answer, targets)
                if answer == "end":
                    raise EndOfStream("the stream has ended.")
                if deadline.passed(until):
                    raise Timeout(f"no batch of {self.batch_size} came within {timeout} s.")
        finally:
            try:
                if self._bell and not self._closed:
                    link.watch(self._bell)
            finally:
                self._reading.release()

    def sample(self, n: int, timeout: float | None = None) -> Batch:
        """A copy of `n` random frames of the ring, read or not, all different if it has so many. It waits for one."""
        if self._closed:
            raise ClosedError("this consumer is closed.")
        sampler = self._sampler
        if not sampler or sampler.batch_size != n:
            sampler = self._sampler = Sampler(self._link.sibling(), "", n, copy=True, device=self._device)
        return sampler.get(timeout)

    def fileno(self) -> int:
        """A descriptor for event loops: readable when `get(timeout=0)` is worth calling. Never read from it."""
        if not self._bell:
            self._lock(deadline.NEVER, None)
            try:
                self._bell = Bell()
                if self._closed:
                    self._bell.ring()
                else:
                    self._link.watch(self._bell)
            finally:
                self._reading.release()
        return self._bell.fileno()

    def __iter__(self) -> Iterator[Batch]:
        return self

    def __next__(self) -> Batch:
        if batch := self._next(None):
            return batch
        raise StopIteration

    def __aiter__(self) -> AsyncIterator[Batch]:
        return self

    async def __anext__(self) -> Batch:
        loop, descriptor = asyncio.get_running_loop(), self.fileno()
        while True:
            while self._gpu_is_behind():
                await asyncio.sleep(fences.POLL)
            # A batch is taken only after the last `await`, so cancelling this loses none.
            readable = asyncio.Event()
            loop.add_reader(descriptor, readable.set)
            if self._views and self._views.fences and self._views.fences.waiting:
                loop.call_later(fences.POLL, readable.set)  # Only a `get` ends their leases.
            try:
                await readable.wait()
            finally:
                loop.remove_reader(descriptor)
            with contextlib.suppress(Timeout):
                if batch := self._next(0):
                    return batch
                raise StopAsyncIteration

    def close(self) -> None:
        """Gives up this consumer's place, and ends a loop over it in any thread. Batches in hand stay valid."""
        self._leave(finished=True)

    def __enter__(self) -> "Consumer":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._leave(finished=failure is None)

    def _next(self, timeout: float | None) -> Batch | None:
        try:
            return self.get(timeout)
        except EndOfStream:
            return None
        except ClosedError:
            if self._closed:
                return None
            raise

    def _leave(self, finished: bool) -> None:
        if self._closed or self._link.inherited:
            return
        self._closed = True
        self._link.interrupt()
        with self._reading:
            views, self._views = self._views or self._link.views, None
            self._link.close(finished)
        if self._sampler:
            self._sampler.close()
        if self._bell:
            self._bell.ring()
        if views and views.fences:
            views.fences.drain()

    def _lock(self, until: float, timeout: float | None) -> None:
        if self._link.inherited:
            raise ClosedError("this consumer belongs to the parent process. Make a new one after the fork.")
        if not deadline.acquire(self._reading, until):
            raise Timeout(f"another thread was still reading from this consumer after {timeout} s.")

    def _connected(self, until: float, timeout: float | None) -> Views:
        self._lock(until, timeout)
        try:
            return self._attach(until, timeout)
        finally:
            self._reading.release()

    def _attach(self, until: float, timeout: float | None) -> Views:
        attached = not self._closed and self._link.attach(until)
        if self._closed:
            raise ClosedError("this consumer is closed.")
        if not attached or not self._link.views:
            raise Timeout(f"no answer within {timeout} s from {self._link}. Is `ringbatch serve` running?")
        self._views = self._link.views.from_gpu(self._device) or self._link.views
        return self._views

    def _gpu_is_behind(self) -> bool:
        """A loop can queue work far ahead of the GPU. It has to wait before the batches of that work use up `hold`."""
        views = self._views
        if not views or not views.fences or self._link.inherited:
            return False
        return views.fences.advance() > max(0, self._link.hold // self.batch_size - 2)

    def _wait_for_gpu(self, until: float) -> None:
        while self._gpu_is_behind() and not deadline.passed(until):
            time.sleep(fences.POLL / 10)

    def _poll_gpu(self, views: Views, until: float) -> float:
        """Ends the leases that the GPU has finished with, and returns how long `take` may wait."""
        assert views.fences
        self._wait_for_gpu(max(until, deadline.after(_FENCE_PATIENCE)))
        return min(until, deadline.after(fences.POLL)) if views.fences.waiting else until

    def _batch(self, views: Views, grant: Grant, out: list[torch.Tensor] | None) -> Batch:
        link, device = self._link, (views is self._link.views and self._device) or views.device
        release = link.releaser(grant.lease)
        if views.fences:
            release = functools.partial(views.fences.defer, release, views)
        batch = build_batch(views, grant, release, device, out)
        batch.restarted, link.restarted = link.restarted, False
        if views.fences and not batch.is_view:
            with contextlib.suppress(ResourceError):  # The next `get` raises it, and this batch isn't lost.
                views.fences.advance()  # Fences the copy alone, ahead of the model's work.
        if grant.past_hold and not self._warned and out is None and device == views.device:
            self._warned = True
            warnings.warn(
                f"consumers keep more than hold={link.hold} frames of this ring as views, so batches are now copies. "
                "Drop old batches, clone what you keep, or raise hold.",
                RuntimeWarning,
                stacklevel=3,
            )
        return batch


class Sampler(Consumer):
    """Draws each batch at random. It has no place in the stream, so it holds nothing back and never ends."""

    _visits = "sample"


class _Peeker(Consumer):
    _visits = "peek"


def peek(name: str, stream: str, n: int = 1, timeout: float | None = 5.0) -> Batch:
    """A copy on the CPU of the newest `n` frames of a daemon's stream, or of all that it has. It disturbs nobody."""
    with _Peeker(name, stream, n, copy=True, device="cpu") as visitor:
        return visitor.get(timeout)
