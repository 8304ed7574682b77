"""One daemon and its models, as the coordinator sees them."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import ray

from ringbatch.cluster.actors import Actors, Seat
from ringbatch.cluster.member import Member, Report, Superseded
from ringbatch.cluster.models import Models, ModelSettings
from ringbatch.daemon.config import Config
from ringbatch.errors import Error, ResourceError
from ringbatch.video.camera.settings import CameraSettings

# A daemon that leaves a question unanswered for this long counts as down. Ray takes far longer to give up on a node.
# A producer asks where to send after 4 s, and must not be sent back.
SILENCE = 3.0
_RETRY_PAUSE = 2.0
_VET_PAUSE = 10.0
_MEMBER: Any = ray.remote(max_concurrency=4)(Member)  # type: ignore[call-overload]


class Orders(NamedTuple):
    generation: int  # It counts the reloads of the cluster's config.
    config: Config


class Refusal(NamedTuple):
    generation: int
    error: Error
    when: float


class Site:
    def __init__(self, seat: Seat, host: str, cores: float, models: ModelSettings, coordinator: str) -> None:
        self.seat, self.name, self.host, self.cores = seat, seat.daemon, host, cores
        self._coordinator = coordinator
        self.report: Report | None = None  # The last that came.
        self.status: dict[str, Any] | None = None  # The last from a daemon that was running.
        self.followed: Orders | None = None
        self.error: Exception | None = None
        self.refusal: Refusal | None = None  # It stands until the daemon starts, or follows another generation.
        self.objections: dict[str, Error] = {}  # Why its node couldn't open these cameras of the fleet.
        self.up_since = math.inf
        self.gone = self.superseded = False
        self._actors = Actors(seat)
        self.models = Models(self.name, self._actors, models)
        self._member: Any = None
        self._question: Any = None
        self._vetting: Any = None
        self._vet_at = 0.0
        self._command: tuple[Any, Orders] | None = None
        self._answering = False
        self._asked_at = self._looked_at = self._find_at = 0.0

    @property
    def up(self) -> bool:
        """Silence counts only up to the last look, so a pause of the coordinator's own is held against nobody."""
        return not self.gone and self._answering and self._looked_at - self._asked_at < SILENCE

    def refused(self, generation: int) -> bool:
        return bool(self.refusal and self.refusal.generation == generation)

    def adopt(self) -> None:
        """Takes over from an earlier coordinator, and ends its models if they are not those that are wanted now."""
        if set(self.models.roles) <= self._actors.keep_only(["daemon", *self.models.roles]):
            self.models.presume_running()

    def tend(self, orders: Orders | None) -> None:
        """Never waits for the node, or raises, so that one that hangs or dies holds up no other.

        Without orders it only asks for a report, and leaves the daemon to whichever coordinator it has.
        """
        with self._trouble_noted():
            if time.monotonic() >= self._find_at:
                self._member, self._find_at = self._actors.find_or_start("daemon", _MEMBER, (), 0.001), math.inf
            self._ask(self._coordinator if orders else None)
        self.up_since = min(self.up_since, time.monotonic()) if self.up else math.inf
        if orders and self._member:
            with self._trouble_noted():
                self._give(orders)
            with self._trouble_noted():
                if self.status:
                    self.models.tend()

    def check(self, cameras: dict[str, CameraSettings]) -> Any:
        return self._member.check.remote(cameras)

    def vet(self, cameras: dict[str, CameraSettings]) -> None:
        """Asks ahead, so that no camera leaves a working daemon for a node that lacks its password."""
        with self._trouble_noted():
            if self._vetting and ray.wait([self._vetting], timeout=0)[0]:
                answer, self._vetting = self._vetting, None
                self.objections = ray.get(answer)
            if self.up and not self._vetting and time.monotonic() >= self._vet_at:
                self._vetting, self._vet_at = self.check(cameras), time.monotonic() + _VET_PAUSE

    def blamed(self, error: Error) -> Error:
        return type(error)(f"{self.name}, at {self.host}: {error}")

    def stop(self) -> Any:
        """Asks the daemon to tidy up, and returns what to wait for, if anything."""
        for model in self.models.handles:
            with self._trouble_noted():
                ray.kill(model)
        with self._trouble_noted():
            return self._member and self._member.close.remote()

    def _ask(self, coordinator: str | None) -> None:
        now = time.monotonic()
        if self._question and ray.wait([self._question], timeout=0)[0]:
            question, self._question = self._question, None
            self.report = report = ray.get(question)
            self.status = report.status or self.status
            self.error, self._answering = None, bool(report.status)
            if not report.status:
                self.followed = None
        if not self._question:
            self._question, self._asked_at = self._member.report.remote(coordinator), now
        self._looked_at = now

    def _give(self, orders: Orders) -> None:
        if self._command and ray.wait([self._command[0]], timeout=0)[0]:
            (command, given), self._command = self._command, None
            followed, self.followed = self.followed, None  # If the call broke off, it is unknown what the daemon has.
            try:
                ray.get(command)
                self.followed = given
                if not followed or not self.refused(given.generation):
                    self.refusal = None
            except ray.exceptions.RayTaskError as error:
                if isinstance(error.cause, Superseded):
                    raise
                self.followed = followed
                cause = error.cause if isinstance(error.cause, Error) else ResourceError(repr(error.cause))
                self.refusal = Refusal(given.generation, cause, time.monotonic())
        pausing = (
            self.refusal and self.refused(orders.generation) and time.monotonic() < self.refusal.when + _RETRY_PAUSE
        )
        if not self._command and not pausing and orders != self.followed:
            self._command = self._member.follow.remote(self._coordinator, orders.config), orders

    @contextlib.contextmanager
    def _trouble_noted(self) -> Iterator[None]:
        """While a node dies, any call about its actors can fail, and not only with the errors that name an actor."""
        try:
            yield
        except Exception as error:
            self.error, self._answering = getattr(error, "cause", None) or error, False
            self.superseded |= isinstance(self.error, Superseded)
            if isinstance(error, ray.exceptions.RayActorError):  # Ray doesn't restart one that was killed on purpose.
                self._find_at = min(self._find_at, time.monotonic() + _RETRY_PAUSE)
