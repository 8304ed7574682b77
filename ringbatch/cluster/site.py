"""One daemon and its models, as Ray actors on one node or GPU."""

import contextlib
import logging
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from ringbatch.cluster.member import Member
from ringbatch.daemon.config import Config

log = logging.getLogger("ringbatch")

# A daemon that has left a question unanswered for this long loses the sources that ask again.
_SILENCE = 3.0
_MODEL_PAUSE = 2.0


class Models(NamedTuple):
    actor_class: Any
    arguments: tuple[Any, ...]
    each: int  # For each daemon.


class Site:
    def __init__(self, name: str, node: str, host: str, on_gpu: bool, models: Models) -> None:
        self.name, self.node, self.host = name, node, host
        self.report: dict[str, Any] | None = None  # The last that came.
        self.error: Exception | None = None
        self.model_error: str | None = None
        self.gone = False
        self._answering = False
        self._asked_at = self._looked_at = 0.0
        self._models = models
        self._group = None
        self._options: dict[str, Any] = {"num_cpus": 0, "num_gpus": 0, "max_restarts": -1}
        if on_gpu:  # Shares of a bundle's one GPU are shares of the same GPU.
            self._group = ray.util.placement_group([{"GPU": 1}], bundle_label_selector=[{"ray.io/node-id": node}])
            self._options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(self._group, 0)
            self._options["num_gpus"] = 1000 // (models.each + 1) / 1000
        else:
            self._options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(node, soft=False)
        self._member: Any = ray.remote(Member).options(**self._options).remote()
        self._asked: Any = None
        self.models: list[Any] = []
        self._runs: dict[Any, int] = {}
        self._restart_at: dict[int, float] = {}

    @property
    def up(self) -> bool:
        """Silence counts only up to the last look, so a pause of the coordinator's own is held against nobody."""
        return not self.gone and self._answering and self._looked_at - self._asked_at < _SILENCE

    def tend(self, config: Config) -> None:
        """Never waits or raises, so that a node that hangs or dies holds up no other."""
        with self._trouble_noted():
            now = time.monotonic()
            if self._asked and ray.wait([self._asked], timeout=0)[0]:
                asked, self._asked = self._asked, None
                self.report, self.error, self._answering = ray.get(asked), None, True
            if not self._asked:
                self._asked, self._asked_at = self._member.report.remote(config), now
            self._looked_at = now
        if self.report:
            with self._trouble_noted():
                self._tend_models()

    def stop(self) -> Any:
        """Asks the daemon to tidy up, and returns what to wait for before `close`, if anything."""
        self._kill(self.models)
        with self._trouble_noted():
            return self._member.close.remote()

    def close(self) -> None:
        self.gone = True
        self._kill([*self.models, self._member])
        if self._group:
            with self._trouble_noted():
                ray.util.remove_placement_group(self._group)

    @contextlib.contextmanager
    def _trouble_noted(self) -> Iterator[None]:
        """While a node dies, any call about its actors can fail, and not only with the errors that name an actor."""
        try:
            yield
        except Exception as error:
            self.error, self._answering = getattr(error, "cause", None) or error, False

    def _kill(self, actors: list[Any]) -> None:
        for actor in actors:
            with self._trouble_noted():
                ray.kill(actor)

    def _tend_models(self) -> None:
        """Ray restarts a model whose process dies. One whose `run` raises is replaced here."""
        while len(self.models) < self._models.each:
            self.models.append(self._start_model(len(self.models)))
        for run in ray.wait(list(self._runs), num_returns=len(self._runs), timeout=0)[0] if self._runs else ():
            index = self._runs.pop(run)
            try:
                ray.get(run)
            except ray.exceptions.RayError as error:
                self.model_error = str(error).strip().splitlines()[-1]
                log.warning("a model of %s failed, and will be restarted: %r", self.name, self.model_error)
                self._kill([self.models[index]])
                self._restart_at[index] = time.monotonic() + _MODEL_PAUSE
        for index in [index for index, when in self._restart_at.items() if when <= time.monotonic()]:
            self.models[index] = self._start_model(index)
            del self._restart_at[index]

    def _start_model(self, index: int) -> Any:
        actor = self._models.actor_class.options(**self._options).remote(self.name, *self._models.arguments)
        self._runs[actor.run.options(max_task_retries=-1).remote()] = index
        return actor
