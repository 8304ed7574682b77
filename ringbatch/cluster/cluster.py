"""The public cluster."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from ringbatch import checks
from ringbatch.cluster.directory import Directory
from ringbatch.daemon.config import Config
from ringbatch.daemon.server import Server
from ringbatch.errors import ConfigError, import_extra, quoted
from ringbatch.frames import labels
from ringbatch.ingest.zmq_auth import ZmqAuth


class Cluster(Server):
    """A daemon on each node or GPU of a Ray cluster, and their coordinator on a thread. All answer on return.

    `model` is a Ray actor class. Beside each daemon, `models` of them are made as `model(daemon_name, *args)`, and
    their `run()` is called, again after any failure.
    """

    def __init__(
        self,
        config: str | os.PathLike[str] | Mapping[str, Any] | Config,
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
        super().__init__(config)

    @property
    def models(self) -> dict[str, list[Any]]:
        """The model actors of each daemon whose node is alive."""
        return {site.name: list(site.models) for site in self._fleet.sites if not site.gone}

    def where(self, source: str) -> dict[str, Any]:
        """The `name`, `listen` and `pull` endpoints of the daemon that takes a source."""
        return self._fleet.where(labels.source(source))

    def _host(self, config: Config, cleanup: ExitStack) -> None:
        from ringbatch.cluster.fleet import Fleet  # These need Ray.
        from ringbatch.cluster.site import Models

        if not config.listen:
            raise ConfigError("a cluster needs listen: that is where producers ask where to send.")
        if bound := next((given for given in config.inputs if given.binds), None):
            raise ConfigError(f"the input that binds {bound.endpoint} couldn't move to another node. Let it connect.")
        guard = ZmqAuth(self._loop, config.access, self._refusals)
        cleanup.callback(guard.context.destroy, 0)
        self.listen = [Directory(guard, endpoint, self.where).endpoint for endpoint in config.listen]
        self._fleet = Fleet(config, self._per, Models(*self._wanted))
        cleanup.callback(self._fleet.close)

    def _describe(self) -> dict[str, Any]:
        return super()._describe() | self._fleet.describe()
