"""The public consumer."""

import asyncio
import time
import warnings
import weakref
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from ringbatch.consumer.batch.batch import Batch
from ringbatch.consumer.batch.build import Release, build_batch, checked_out
from ringbatch.consumer.bell import Bell
from ringbatch.consumer.link import Link
from ringbatch.consumer.remote import RemoteLink
from ringbatch.errors import ClosedError, EndOfStream, Timeout
from ringbatch.frames.matching import Clock
from ringbatch.frames.spec import Spec
from ringbatch.ring.events import End, Grant
from ringbatch.ring.memory import fences
from ringbatch.ring.memory.gpu import resolve_device
from ringbatch.ring.memory.views import Views
from ringbatch.ring.settings import Limit, ReadOptions, device_name
from ringbatch.runtime import deadline
from ringbatch.runtime.turn import Turn
from ringbatch.transform.originals import shown_spec

Result = TypeVar("Result")

# Even a `get` with no time left waits this long for the GPU, rather than turn the batch into a copy.
_FENCE_PATIENCE = 0.005
# A consumer that wants fresh frames gives a batch back if that took longer than this to reach it, as after a pause.
_LONGEST_TRANSIT = 0.02
# A loop that begins after its stream has ended waits this long for the next epoch's frames.
RESTART_PATIENCE = 10.0


class _Told(NamedTuple):
    """What the user has been given. It is put back if an exception keeps a batch from them."""

    life: int = 1
    lease: int = 0
    missed: int = 0  # In this life of the stream,
    missed_before: int = 0  # and in earlier ones.
    restarted: bool = False
    segment: int = 0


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
        one_per_source: bool = False,
        max_age: float | None = None,
    ) -> None:
        self._options = ReadOptions.checked(
            batch_size,
            max_wait,
            start,
            copy,
            latest,
            step,
            group,
            redeliver,
            sources,
            tolerance,
            self._visits,
            one_per_source,
            max_age,
        )
        self._device = None if device is None else resolve_device(device_name(device))
        wants_fresh = max_age is not None or not (
            self._options.wants_every_frame or self._visits in ("sample", "glance", "observe")
        )
        self._longest_transit = _LONGEST_TRANSIT * wants_fresh
        self._turn = Turn("this consumer")
        self._told = _Told()
        self._restart_by = 0.0  # A new loop waits until then for a stream that had ended.
        self._past_end = False
        self._closed = self._finished = self._warned = False
        self._views: Views | None = None
        self._unreleased: set[weakref.ref[Release]] = set()  # Its views of a GPU, in hand or behind a fence.
        self._demand = 0
        self._left_gpus: set[Any] = set()  # The fences of GPUs that the stream has left.
        self._bell: Bell | None = None
        self._sampler: Sampler | None = None
        on_host = self._device is not None and self._device.type == "cpu"
        self._link = name if isinstance(name, Link) else RemoteLink(name, stream, on_host)
        self._link.open(self._options)

    @property
    def batch_size(self) -> int:
        return self._options.batch_size

    @property
    def missed(self) -> int:
        """All the frames that it has passed over, those after its last batch included once the stream has ended."""
        return self._told.missed_before + self._told.missed

    @property
    def device(self) -> torch.device:
        """Where batches are. Unless it was chosen, this waits for the daemon: call `connect` to set a limit."""
        if self._device:
            return self._device
        views = self._link.views or self._connected(deadline.NEVER, None)
        return self._link.device or views.device

    def connect(self, timeout: float | None = None) -> Spec:
        """Waits for the daemon, and returns the stream's spec. `get` does this by itself."""
        return shown_spec(self._connected(deadline.after(timeout), timeout).spec)

    def get(
        self, timeout: float | None = None, *, out: torch.Tensor | Mapping[str, torch.Tensor] | None = None
    ) -> Batch:
        """The next batch. With `out`, it is copied there, and the rows that it doesn't fill are zeroed."""
        return self._next(timeout, out)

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
        return (self._bell or self._run(deadline.NEVER, self._new_bell)).fileno()

    def __iter__(self) -> Iterator[Batch]:
        self._begin_loop()
        return self

    def __next__(self) -> Batch:
        while True:
            try:
                return self.get(deadline.left(self._restart_by) if self._past_end else None)
            except (EndOfStream, ClosedError, Timeout) as error:
                if self._ends_loop(error):
                    raise StopIteration from None

    def __aiter__(self) -> AsyncIterator[Batch]:
        self._begin_loop()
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
            elif self._past_end:
                loop.call_later(deadline.left(self._restart_by), readable.set)
            try:
                await readable.wait()
            finally:
                loop.remove_reader(descriptor)
            try:
                return self.get(0)
            except (EndOfStream, ClosedError, Timeout) as error:
                if self._ends_loop(error):
                    raise StopAsyncIteration from None

    def close(self) -> None:
        """Gives up this consumer's place, and ends a loop over it in any thread. Batches in hand stay valid."""
        self._leave(finished=True)

    def __enter__(self) -> "Consumer":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._leave(finished=failure is None)

    def _next(self, timeout: float | None, out: Any = None, limit: Limit | None = None) -> Batch:
        undo: list[_Told] = []
        try:
            return self._run(until := deadline.after(timeout), self._get, until, timeout, out, limit, undo)
        except BaseException:
            if undo:
                self._told, self._turn.cut_short = undo[0], True
            raise

    def _begin_loop(self) -> None:
        self._restart_by = deadline.after(RESTART_PATIENCE if self._link.can_restart else 0)

    def _ends_loop(self, error: Exception) -> bool:
        if isinstance(error, ClosedError) and not self._closed:
            raise error
        return not isinstance(error, Timeout)

    def _run(self, until: float, work: Callable[..., Result], *arguments: Any) -> Result:
        if self._link.inherited:
            raise ClosedError("this consumer belongs to the parent process. Make a new one after the fork.")
        return self._turn.run(until, self._repair, work, *arguments)

    def _repair(self) -> None:
        if not self._closed:
            self._link.resync(self._delivered())

    def _delivered(self) -> int:
        return self._told.lease if self._told.life == self._link.life else 0

    def _get(self, until: float, timeout: float | None, out: Any, limit: Limit | None, undo: list[_Told]) -> Batch:
        link, transit = self._link, self._longest_transit
        try:
            while True:
                views = self._attach(until, timeout)
                targets = None if out is None else checked_out(out, shown_spec(views.spec), self.batch_size)
                self._past_end = self._past_end and not deadline.passed(self._restart_by)
                segment = link.segment
                answer = link.take(self._poll_gpu(views, until) if views.fences else until, self._past_end, limit)
                told = self._told
                if told.life != link.life:
                    told = _Told(link.life, 0, 0, told.missed_before + told.missed, True)
                if isinstance(answer, Grant):
                    undo.append(self._told)
                    if transit and time.monotonic() - answer.sent_at > transit:  # A newer one may be there by now.
                        link.resync(answer.lease - 1)
                        undo.clear()
                        transit *= 2
                        continue
                    batch = self._batch(views if link.segment == segment else self._current_views(), answer, targets)
                    if not answer.view and link.was_revoked(answer.lease):
                        link.resync(answer.lease - 1)
                        undo.clear()
                        continue
                    batch.missed = answer.missed - told.missed
                    batch.restarted = told.restarted or link.segment > (
                        told.segment if told.lease else link.first_segment
                    )
                    self._told = _Told(told.life, answer.lease, answer.missed, told.missed_before, False, link.segment)
                    self._restart_by, self._past_end = 0.0, False
                    return batch
                if isinstance(answer, End):
                    self._told = told._replace(missed=answer.missed)
                    self._past_end = self._is_old(answer) and not deadline.passed(self._restart_by)
                    if not self._past_end:
                        self._restart_by = 0.0
                        raise EndOfStream("the stream has ended.")
                if deadline.passed(until) or (self._past_end and timeout is None):
                    raise Timeout(f"no batch of {self.batch_size} came within {timeout} s.")
        finally:
            if self._closed:
                self._close_link()
            elif self._bell:
                link.watch(self._bell)
            while link.complaints:
                warnings.warn(link.complaints.pop(), RuntimeWarning, stacklevel=6)

    def _clock(self, source: str | None) -> Clock | None:
        def read() -> Clock | None:
            clock = None if self._closed else self._link.clock(source)
            if self._bell and not self._closed:
                self._link.watch(self._bell)
            return clock

        return self._run(deadline.NEVER, read)

    def _is_old(self, end: End) -> bool:
        """Whether an earlier loop has finished at this end."""
        return end.repeated

    def _new_bell(self) -> Bell:
        if not self._bell:
            self._bell = Bell()
            self._bell.ring() if self._closed else self._link.watch(self._bell)
        return self._bell

    def _leave(self, finished: bool) -> None:
        if self._closed or self._link.inherited:
            return
        self._closed, self._finished = True, finished
        self._link.interrupt()
        if self._sampler:
            self._sampler.close()
        if self._bell:
            self._bell.ring()
        if not self._turn.is_mine():  # In a signal's handler, the interrupted `get` does the rest.
            views = self._views or self._link.views
            self._run(deadline.NEVER, self._close_link)
            if views and views.fences:
                views.fences.drain()

    def _close_link(self) -> None:
        self._views = None
        self._link.close(self._delivered(), self._finished)

    def _connected(self, until: float, timeout: float | None) -> Views:
        return self._run(until, self._attach, until, timeout)

    def _attach(self, until: float, timeout: float | None) -> Views:
        attached = not self._closed and self._link.attach(until)
        if self._closed:
            raise ClosedError("this consumer is closed.")
        if not attached or not self._link.views:
            raise Timeout(f"no answer within {timeout} s from {self._link}. Is `ringbatch serve` running?")
        return self._current_views()

    def _current_views(self) -> Views:
        assert self._link.views
        views = self._link.views.from_gpu(self._device) or self._link.views
        if views is not self._views:
            self._left_gpus = {*self._left_gpus, self._views and self._views.fences} - {views.fences, None}
            self._views = views
        for left in self._left_gpus:  # Batches from before a reload may still be dropped there.
            left.advance()
        return views

    def _gpu_is_behind(self) -> bool:
        """A loop can queue work far ahead of the GPU. It has to wait before that uses up its share of `hold`."""
        views = self._views
        if not views or not views.fences or self._link.inherited or not views.fences.advance():
            return False
        size = self.batch_size
        share = self._link.hold * size // max(size, self._demand)
        return bool(self._unreleased) and len(self._unreleased) * min(self._options.step or size, size) + size > share

    def _wait_for_gpu(self, until: float) -> None:
        while self._gpu_is_behind() and not deadline.passed(until):
            time.sleep(fences.POLL / 10)

    def _poll_gpu(self, views: Views, until: float) -> float:
        """Ends the leases that the GPU has finished with, and returns how long `take` may wait."""
        assert views.fences
        self._wait_for_gpu(max(until, deadline.after(_FENCE_PATIENCE)))
        return min(until, deadline.after(fences.POLL)) if views.fences.waiting else until

    def _deferred(self, views: Views, release: Release) -> Release:
        if not views.fences:
            return release
        release = partial(release)  # An object of its own, which lives until the fence has passed.
        self._unreleased.add(weakref.ref(release, self._unreleased.discard))
        return views.fences.deferred(release, views)

    def _batch(self, views: Views, grant: Grant, out: list[torch.Tensor] | None) -> Batch:
        link, device = self._link, (views is self._link.views and (self._device or self._link.device)) or views.device
        self._demand = grant.demand
        release, defer = link.releaser(grant.lease), partial(self._deferred, views)
        batch = build_batch(views, link.segments if len(link.segments) > 1 else {}, grant, release, defer, device, out)
        batch._route = link.route
        if grant.past_hold and not self._warned and out is None and device == views.device:
            self._warned = True
            warnings.warn(
                f"consumers keep more than hold={link.hold} frames of this ring as views, so batches are now copies. "
                "Drop old batches, clone what you keep, or raise hold.",
                RuntimeWarning,
                stacklevel=7,
            )
        return batch


class Sampler(Consumer):
    """Draws each batch at random. It has no place in the stream, so it holds nothing back and never ends."""

    _visits = "sample"


class Glancer(Consumer):
    """Gets what has come since its last batch, or with `latest` each source's newest. It has no place in the stream."""

    _visits = "glance"

    @property
    def spec(self) -> Spec:
        """With the recipes by which its last batch was made. After a reload, the stream's own may be newer."""
        assert self._link.views
        return self._link.views.with_recipes


class _Peeker(Consumer):
    _visits = "peek"


def peek(name: str, stream: str, n: int = 1, timeout: float | None = 5.0) -> Batch:
    """A copy on the CPU of the newest `n` frames of a daemon's stream, or of all that it has. It disturbs nobody."""
    with _Peeker(name, stream, n, copy=True, device="cpu") as visitor:
        return visitor.get(timeout)
