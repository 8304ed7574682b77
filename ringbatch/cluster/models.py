"""The user's model actors beside one daemon."""

import functools
import hashlib
import logging
import time
from concurrent.futures import Future
from typing import Any, NamedTuple

import ray

from ringbatch.cluster.actors import Actors

log = logging.getLogger("ringbatch")

_CHECK_PAUSE = 1.0
_RESTART_PAUSE = 2.0


class ModelSettings(NamedTuple):
    actor_class: Any
    arguments: tuple[Any, ...]
    each: int  # For each daemon.

    def roles(self) -> list[str]:
        """They differ with the settings, so that a coordinator adopts only the models that it would have started."""
        described = f"{type(self.actor_class)!r} {self.arguments!r} {self.each}"
        digest = hashlib.sha256(described.encode(errors="replace")).hexdigest()[:12]
        return [f"model-{digest}-{index}" for index in range(self.each)]


class Models:
    """Ray restarts a model whose process dies. One whose `run` raises is replaced here."""

    def __init__(self, daemon: str, actors: Actors, settings: ModelSettings) -> None:
        self._daemon, self._actors, self._settings = daemon, actors, settings
        self.roles = settings.roles()
        self.handles: list[Any] = []
        self.error: str | None = None
        self._running: set[int] = set()
        self._checks: dict[int, Any] = {}
        self._due: dict[int, float] = {}
        self._failed: set[int] = set()

    @property
    def ready(self) -> bool:
        return len(self._running) == len(self.roles)

    def tend(self) -> None:
        while len(self.handles) < len(self.roles):
            self.handles.append(self._find_or_start(len(self.handles)))
        for index in range(len(self.roles)):
            if index in self._checks:
                if ray.wait([self._checks[index]], timeout=0)[0]:
                    self._conclude(index)
            elif time.monotonic() >= self._due.get(index, 0):
                if index in self._failed:
                    self.handles[index] = self._find_or_start(index)
                    self._failed.remove(index)
                self._checks[index] = (
                    self.handles[index].__ray_call__.options(max_task_retries=-1).remote(_keep_running)
                )

    def presume_running(self) -> None:
        """For adopted models. One that has a single thread can't answer until its `run` ends."""
        self._running = set(range(len(self.roles)))

    def _conclude(self, index: int) -> None:
        try:
            ray.get(self._checks.pop(index))
        except ray.exceptions.RayError as error:
            before, self.error = self.error, str(error).strip().splitlines()[-1]
            traceback = error if self.error != before else None
            log.warning("a model of %s failed, and will be restarted: %r", self._daemon, self.error, exc_info=traceback)
            self._due[index] = time.monotonic() + _RESTART_PAUSE
            self._running.discard(index)
            self._failed.add(index)
            ray.kill(self.handles[index])
        else:
            self._due[index] = time.monotonic() + _CHECK_PAUSE
            self._running.add(index)

    def _find_or_start(self, index: int) -> Any:
        actor_class, arguments, each = self._settings
        return self._actors.find_or_start(
            self.roles[index], actor_class, (self._daemon, *arguments), 999 // each / 1000
        )


def _keep_running(_model: object) -> None:
    """Runs in the model's process, and raises what its `run` has raised."""
    if (run := _run_once()).done():
        run.result()


@functools.cache
def _run_once() -> Future[Any]:
    """The model calls itself, so the call doesn't depend on a coordinator, and the next one doesn't repeat it."""
    run: Future[Any] = ray.get_runtime_context().current_actor.run.remote().future()
    return run
