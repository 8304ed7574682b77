"""What a cluster's coordinator has in place of streams: the fleet, and sockets that say where to send."""

from collections.abc import Mapping
from typing import Any

from ringbatch.cluster.directory import Directory
from ringbatch.cluster.fleet import Fleet
from ringbatch.cluster.models import ModelSettings
from ringbatch.daemon.config import Config
from ringbatch.daemon.served_stream import ServedStream
from ringbatch.errors import ConfigError, Error, quoted
from ringbatch.ingest.loop import Loop
from ringbatch.ingest.queue import find
from ringbatch.ingest.refusals import Refusals
from ringbatch.ingest.zmq_auth import ZmqAuth


class Coordinator:
    fleet: Fleet

    def __init__(self, loop: Loop, refusals: Refusals, per: str, models: ModelSettings) -> None:
        self._loop, self._refusals, self._per, self._models = loop, refusals, per, models
        self._config: Config | None = None
        self._auths: list[ZmqAuth] = []
        self._listen: list[str] = []
        self._has_served = False

    def stream(self, name: str) -> ServedStream:
        return find(dict[str, ServedStream](), name)  # Its error says where to go instead.

    def prepare(self, config: Config) -> None:
        """The daemons change here, since that takes long and can fail."""
        if not config.listen:
            raise ConfigError("a cluster needs listen: that is where producers ask where to send.")
        if bound := next((given for given in config.inputs if given.binds), None):
            raise ConfigError(f"the input that binds {bound.endpoint} couldn't move to another node. Let it connect.")
        if plugged := next((name for name, camera in config.cameras.items() if camera.url.startswith("/dev/")), None):
            raise ConfigError(
                f"camera {quoted(plugged)} is a device of one machine, so it couldn't move to another node. "
                "Send it to the cluster with `ringbatch publish` on that machine."
            )
        if self._config:
            if (config.listen, config.access.key) != (self._config.listen, self._config.access.key):
                raise ConfigError("a cluster's listen and key can't change without a restart.")
            self.fleet.change_to(config)

    def apply(self, config: Config, prepared: None) -> dict[str, list[str]]:
        old = _parts(self._config) if self._config else {}
        if not self._config:
            self._start(config)
        self._config, new = config, _parts(config)
        for auth in self._auths:
            auth.change_access(config.access)
        return {
            "added": [part for part in new if part not in old],
            "changed": [part for part in new if old.get(part, new[part]) != new[part]],
            "removed": [part for part in old if part not in new],
        }

    def addresses(self) -> dict[str, list[str]]:
        return {"listen": self._listen, "pull": [], "inputs": []}

    def describe(self) -> dict[str, Any]:
        return self.addresses() | self.fleet.describe()

    def __enter__(self) -> "Coordinator":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        """A coordinator that fails leaves a working fleet to the next one."""
        try:
            if self._config:
                self.fleet.close(leave_running=bool(failure) and (self._has_served or self.fleet.adopted))
        finally:
            while self._auths:
                self._auths.pop().close()

    def _start(self, config: Config) -> None:
        for endpoint in config.listen:
            self._auths.append(ZmqAuth(self._loop, config.access, self._refusals))
            self._listen.append(Directory(self._auths[-1], endpoint, lambda name: self.fleet.where(name)).endpoint)
        self.fleet, self._config = Fleet(config, self._per, self._models, self._fail), config
        self.fleet.start()
        self._loop.post(self._note_serving)

    def _note_serving(self) -> None:
        self._has_served = True

    def _fail(self, error: Error) -> None:
        def fail() -> None:
            raise error

        self._loop.post(fail)


def _parts(config: Config) -> Mapping[str, object]:
    return {
        **{f"stream {name}": settings for name, settings in config.streams.items()},
        **{f"camera {name}": settings for name, settings in config.cameras.items()},
        **{f"input {given.endpoint}": given for given in config.inputs},
        **{f"pull {endpoint}": streams for endpoint, streams in config.pull},
    }
