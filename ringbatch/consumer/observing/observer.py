"""The public observer."""

import asyncio
import logging
import math
import os
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch

from ringbatch.consumer.batch.batch import Batch
from ringbatch.consumer.consumer import Consumer
from ringbatch.consumer.local import Alarm
from ringbatch.consumer.observing.lookouts import LocalLookout, Lookout, RemoteLookout
from ringbatch.consumer.observing.observation import Fields, Observation, blended, zeros
from ringbatch.errors import ClosedError, ConfigError, EndOfStream, Timeout, checks, quoted
from ringbatch.frames.at import At, check_blends, checked_inputs
from ringbatch.ring.looking import Chosen, Lack, Look, Sight
from ringbatch.ring.settings import Limit
from ringbatch.runtime import deadline
from ringbatch.runtime.turn import Turn

log = logging.getLogger("ringbatch")

Result = TypeVar("Result")

# Seconds. A longer wait asks again after so long, which tells it why it waits.
_ROUND = 0.5
# An observation is chosen again if fetching it took this much longer than usual, as when the process was stopped.
_LONGEST_FETCH = 0.05
# A ring is too small, and no sensor is merely late, once the moments of so many seconds have lacked its frames.
_TOO_SMALL_FOR = 1.0


class _Fetcher(Consumer):
    _visits = "observe"


class Observer:
    """Gives a policy all its inputs at one moment, from the daemon `name` or from a dict of `Ring`s.

    It holds up no stream. A required input whose newest frame came over `max_age` seconds ago makes it wait.
    """

    def __init__(
        self,
        name: str | Mapping[str, Any],
        inputs: Mapping[str, At],
        *,
        max_age: float | None = 1.0,
        device: str | torch.device | None = None,
    ) -> None:
        max_age = None if max_age is None else checks.seconds("max_age", max_age)
        self._inputs = {
            key: replace(at, max_age=max_age) if at.max_age is None and not at.last else at
            for key, at in checked_inputs(inputs).items()
        }
        if not any(at.sets_moment for at in self._inputs.values()):
            raise ConfigError("at least one input must be neither optional nor last, since such inputs set the moment.")
        if ahead := [key for key, at in self._inputs.items() if max(at.offsets or at.steps or [0]) > 0]:
            raise ConfigError(
                f"input {quoted(ahead[0])} asks for the future, which only rb.Observations has. "
                "The past is below 0: the last four frames are steps=range(-3, 1)."
            )
        self._lookout: Lookout = (
            LocalLookout(name, self._inputs) if isinstance(name, Mapping) else RemoteLookout(name, self._inputs)
        )
        on_host = device is not None and str(device).strip().lower() == "cpu"
        self._fetchers = {
            key: _Fetcher(
                self._lookout.link_to(str(at.stream), on_host),
                "",
                at.rows * (1 + at.interpolate),
                copy=at.interpolate,
                device=device,
            )
            for key, at in self._inputs.items()
        }
        self._turn, self._closing, self._pid = Turn("this observer"), Alarm(), os.getpid()
        self._last: Sight | None = None
        self._specs: dict[str, Any] = {}
        self._fetch_seconds = 0.0
        self._lacking_since, self._told = math.inf, False
        self._lost: tuple[int, float] | None = None  # The first of the moments whose frames had left a ring, and when.
        self._closed = False

    def get(self, timeout: float | None = None) -> Observation:
        """The present observation, once there is one with a later moment than the last. `Timeout` says why not."""
        return self._run(until := deadline.after(timeout), self._get, until, timeout)

    def every(self, period: float, timeout: float | None = None) -> "Ticks":
        """For `for` or `async for`: an observation each `period` seconds. Ticks that were missed are skipped."""
        if not 0 < checks.seconds("period", period) < math.inf:
            raise ConfigError(f"period must be above 0 seconds, not {quoted(period)}.")
        return Ticks(self, period, timeout)

    def __iter__(self) -> Iterator[Observation]:
        return iter(Ticks(self, 0, None))

    def __aiter__(self) -> AsyncIterator[Observation]:
        return aiter(Ticks(self, 0, None))

    def close(self) -> None:
        """Ends a loop over it in any thread. Observations in hand stay valid."""
        if self._closed or self._pid != os.getpid():
            return
        self._closed = True
        self._lookout.interrupt()
        self._closing.wake()
        for fetcher in self._fetchers.values():
            fetcher.close()
        if not self._turn.is_mine():
            self._run(deadline.NEVER, self._lookout.reset)

    def __enter__(self) -> "Observer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, until: float, work: Callable[..., Result], *arguments: Any) -> Result:
        if self._pid != os.getpid():
            raise ClosedError("this observer belongs to the parent process. Make a new one after the fork.")
        return self._turn.run(until, self._lookout.reset, work, *arguments)

    def _get(self, until: float, timeout: float | None) -> Observation:
        longest = _LONGEST_FETCH + 2 * self._fetch_seconds
        while True:
            sight = self._look(until, timeout)
            try:
                fields, batches = self._fetch(sight)
            except (EndOfStream, Timeout):  # The daemon has restarted, or has needed the memory.
                if time.monotonic() > until + _ROUND:
                    raise Timeout(
                        f"no observation came within {timeout} s: its frames went as they were fetched."
                    ) from None
                continue
            now = time.monotonic_ns()
            if (seconds := (now - sight.chosen_at) / 1e9) > longest:
                longest *= 2
                continue
            rows = {key: chosen.rows for key, chosen in zip(self._inputs, sight.inputs, strict=True)}
            seen = Observation.of(fields, rows, sight.moment, (now - sight.arrival) / 1e9)
            self._last, self._fetch_seconds = sight, seconds
            return replace(seen, _batches=batches)

    def _look(self, until: float, timeout: float | None) -> Sight:
        last = self._last
        while True:
            # The end of an earlier run of the sensors, which a daemon still knows of, is not the end of this one.
            heeds_ends = bool(last) or not self._lookout.can_restart
            request = Look(
                deadline.left(until, _ROUND), last.moment if last else None, last.chosen_at if last else 0, heeds_ends
            )
            answer = None if self._closed else self._lookout.look(request)
            if self._closed or not answer:
                raise ClosedError("this observer is closed.")
            if isinstance(answer, Sight):
                self._lacking_since, self._told, self._lost = math.inf, False, None
                return answer
            self._judge(answer, timeout is None)
            if deadline.passed(until):
                raise Timeout(f"no observation came within {timeout} s: {answer.text}")

    def _judge(self, lack: Lack, waits_for_ever: bool) -> None:
        now = time.monotonic()
        if lack.is_final:
            raise EndOfStream(f"a stream has ended: {lack.text}")
        self._lost = None if lack.lost_at is None else self._lost or (lack.lost_at, now)
        if self._lost and self._lost[0] != lack.lost_at and now - self._lost[1] >= _TOO_SMALL_FOR:
            raise ConfigError(lack.text)
        self._lacking_since = min(self._lacking_since, now)
        if waits_for_ever and not self._told and now - self._lacking_since >= 1.5 * _ROUND:
            self._told = True
            log.warning("the observer is waiting: %s", lack.text)

    def _wait_for_sight(self, waits_for_ever: bool) -> None:
        """For an event loop's thread, which then takes the observation at once."""
        try:
            self._run(deadline.NEVER, self._look, deadline.after(_ROUND / 5), None if waits_for_ever else 0)
        except Timeout:
            return

    def _fetch(self, sight: Sight) -> tuple[dict[str, Fields], dict[str, Batch]]:
        fields, batches = {}, {}
        for (key, at), chosen in zip(self._inputs.items(), sight.inputs, strict=True):
            fetcher = self._fetchers[key]
            if key not in self._specs:
                check_blends(key, at, spec := fetcher.connect(_ROUND))
                self._specs[key] = spec
            if not chosen.token:
                fields[key] = zeros(self._specs[key], at.rows, fetcher.device)
                continue
            batch = batches[key] = fetcher._next(_ROUND, None, Limit(kept=chosen.token))
            if not _has_rows(batch, chosen):  # It is the late answer to an earlier request.
                raise Timeout
            fields[key] = blended(batch._fields, chosen.rows) if at.interpolate else batch._fields
        return fields, batches


def _has_rows(batch: Batch, chosen: Chosen) -> bool:
    stamps, count = batch.stamps.tolist(), len(chosen.rows)
    return all(stamps[at] <= row.stamp <= stamps[at - count] for at, row in enumerate(chosen.rows))


class Ticks:
    """It ends when the observer is closed, or when a stream that it waits for ends."""

    def __init__(self, observer: Observer, period: float, timeout: float | None) -> None:
        self._observer, self._period, self._timeout = observer, period, timeout
        self._first = self._given = math.nan

    def __iter__(self) -> Iterator[Observation]:
        return self

    def __next__(self) -> Observation:
        tick = self._next_tick()
        while not deadline.passed(tick) and not self._observer._closed:
            self._observer._closing.wait(deadline.left(tick))
        try:
            return self._note(self._observer.get(self._timeout))
        except (EndOfStream, ClosedError) as error:
            raise StopIteration if self._ends(error) else error from None

    def __aiter__(self) -> AsyncIterator[Observation]:
        return self

    async def __anext__(self) -> Observation:
        await asyncio.sleep(deadline.left(self._next_tick()))
        observer, until = self._observer, deadline.after(self._timeout)
        try:
            while True:
                await asyncio.to_thread(observer._wait_for_sight, self._timeout is None)
                try:
                    return self._note(
                        observer._run(deadline.NEVER, observer._get, time.monotonic(), self._timeout or 0)
                    )
                except Timeout:
                    if deadline.passed(until):
                        raise
        except (EndOfStream, ClosedError) as error:
            raise StopAsyncIteration if self._ends(error) else error from None

    def _ends(self, error: Exception) -> bool:
        return isinstance(error, EndOfStream) or self._observer._closed

    def _next_tick(self) -> float:
        """A tick that comes just after a late observation counts as missed too."""
        if not self._period or math.isnan(self._first):
            return 0.0
        earliest = max(time.monotonic(), self._given + self._period / 2)
        return self._first + math.ceil((earliest - self._first) / self._period) * self._period

    def _note(self, seen: Observation) -> Observation:
        self._given = time.monotonic()
        self._first = self._given if math.isnan(self._first) else self._first
        return seen
