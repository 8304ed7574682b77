"""What a cluster's coordinator has in place of streams: the fleet, and sockets that say where to send."""

from typing import Any

from ringbatch.cluster.directory import Directory
from ringbatch.cluster.fleet import Fleet
from ringbatch.cluster.site import Models
from ringbatch.daemon.config import Config
from ringbatch.daemon.served_stream import ServedStream
from ringbatch.errors import ConfigError
from ringbatch.ingest.loop import Loop
from ringbatch.ingest.refusals import Refusals
from ringbatch.ingest.zmq_auth import ZmqAuth


class Coordinator:
    fleet: Fleet

    def __init__(self, loop: Loop, refusals: Refusals, per: str, models: Models) -> None:
        self._loop, self._refusals, self._per, self._models = loop, refusals, per, models
        self.streams: dict[str, ServedStream] = {}
        self._config: Config | None = None
        self._auths: list[ZmqAuth] = []
        self._listen: list[str] = []

    def prepare(self, config: Config) -> None:
        if not config.listen:
            raise ConfigError("a cluster needs listen: that is where producers ask where to send.")
        if bound := next((given for given in config.inputs if given.binds), None):
            raise ConfigError(f"the input that binds {bound.endpoint} couldn't move to another node. Let it connect.")
        if self._config and (config.listen, config.access.key) != (self._config.listen, self._config.access.key):
            raise ConfigError("a cluster's listen and key can't change without a restart.")

    def apply(self, config: Config, prepared: None) -> dict[str, list[str]]:
        """Each daemon follows within a second."""
        old = self._config.streams if self._config else {}
        if not self._config:
            for endpoint in config.listen:
                self._auths.append(ZmqAuth(self._loop, config.access, self._refusals))
                self._listen.append(Directory(self._auths[-1], endpoint, lambda name: self.fleet.where(name)).endpoint)
            self.fleet = Fleet(config, self._per, self._models)
        self._config = self.fleet.config = config
        for auth in self._auths:
            auth.access = config.access
        return {
            "added": [f"stream {name}" for name in config.streams if name not in old],
            "changed": [f"stream {name}" for name, ring in config.streams.items() if old.get(name, ring) != ring],
            "removed": [f"stream {name}" for name in old if name not in config.streams],
        }

    def addresses(self) -> dict[str, list[str]]:
        return {"listen": self._listen, "pull": [], "inputs": []}

    def describe(self) -> dict[str, Any]:
        return self.addresses() | self.fleet.describe()

    def close(self) -> None:
        if self._config:
            self.fleet.close()
        while self._auths:
            self._auths.pop().close()
