"""The public cluster."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from ringbatch.daemon.handle import ConfigSource, ServiceHandle
from ringbatch.daemon.server import Server
from ringbatch.daemon.service import Contents
from ringbatch.errors import ConfigError, checks, import_extra, quoted
from ringbatch.frames import labels
from ringbatch.ingest.loop import Loop
from ringbatch.ingest.refusals import Refusals


@Server.register  # It stands in for one, and programs may ask `isinstance`.
class Cluster(ServiceHandle):
    """A daemon on each node or GPU of a Ray cluster, and their coordinator on a thread. All answer on return.

    `model` is a Ray actor class. Beside each daemon, `models` of them are made as `model(daemon_name, *args)`, and
    their `run()` is called, again after any failure.

    `close()` stops them all. If this process is killed they go on, and the next cluster of the same name adopts them.
    """

    def __init__(
        self,
        config: ConfigSource,
        model: Any = None,
        *,
        args: Sequence[Any] = (),
        models: int = 1,
        per: str = "auto",
    ) -> None:
        ray = import_extra("ray", "ray")
        if model is not None and not (isinstance(model, ray.actor.ActorClass) and hasattr(model, "run")):
            raise ConfigError(f"model must be a class with @ray.remote and a method run, not {quoted(model)}.")
        self._wanted = model, tuple(args), 0 if model is None else checks.whole("models", models, 1, 256)
        self._per = checks.choice("per", per, ("auto", "node", "gpu"))
        super().__init__(config, self._contents, replace=False)

    @property
    def models(self) -> dict[str, list[Any]]:
        """The model actors of each daemon whose node is alive."""
        return {site.name: list(site.models.handles) for site in self._coordinator.fleet.sites if not site.gone}

    def where(self, source: str) -> dict[str, Any]:
        """The `name`, `listen` and `pull` endpoints of the daemon that takes a source."""
        return self._coordinator.fleet.where(labels.source(source))

    def _contents(self, loop: Loop, refusals: Refusals) -> AbstractContextManager[Contents]:
        from ringbatch.cluster.coordinator import Coordinator  # These need Ray.
        from ringbatch.cluster.models import ModelSettings

        self._coordinator = Coordinator(loop, refusals, self._per, ModelSettings(*self._wanted))
        return self._coordinator
