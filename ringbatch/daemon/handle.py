"""What a program holds of a service: the calls that `Server` and `Cluster` both have."""

import os
import weakref
from abc import ABC
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from ringbatch.daemon.config import Config
from ringbatch.daemon.service import MakeContents, Service
from ringbatch.errors import ResourceError, checks, quoted
from ringbatch.protocol import address

ConfigSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Config
Handle = TypeVar("Handle", bound="ServiceHandle")

# Those of this process that are running, by their socket, with the handle if the program still has it.
_running: dict[Path, tuple[Service, weakref.ref["ServiceHandle"]]] = {}
os.register_at_fork(after_in_child=_running.clear)


class ServiceHandle(ABC):  # noqa: B024 (so that `Cluster` can be registered as a `Server`)
    def __init__(self, config: ConfigSource, make_contents: MakeContents, replace: bool) -> None:
        settings = _loaded(config)
        self.name, self._path = settings.name, address.socket_path(settings.name)
        replace = checks.switch("replace", replace)
        if other := _running.get(self._path):
            if other[1]() and not replace and self._path.exists():
                raise ResourceError(
                    f"a daemon named {quoted(self.name)} is already running in this process. "
                    "Call its close(), or make this one with replace=True."
                )
            other[0].close()
        self._service = Service(settings, make_contents)
        _running[self._path] = self._service, weakref.ref(self)

    @property
    def listen(self) -> list[str]:
        return self._service.addresses["listen"]

    @property
    def pull(self) -> list[str]:
        return self._service.addresses["pull"]

    @property
    def inputs(self) -> list[str]:
        return self._service.addresses["inputs"]

    @property
    def metrics(self) -> str | None:
        return self._service.metrics.url if self._service.metrics else None

    def reload(self, config: ConfigSource | None = None) -> dict[str, list[str]]:
        """Changes to another config, or reads the same file again. If it raises, nothing has changed.

        Returns the streams, cameras and endpoints that were "added", "changed" and "removed". If unread frames went
        with an old ring, "lost" tells of them.
        """
        return self._service.reload(None if config is None else lambda: _loaded(config))

    def wait(self, timeout: float | None = None) -> bool:
        """Waits for the daemon to stop, and says whether it has. If it stopped on a failure, that is raised."""
        return self._service.wait(timeout)

    def close(self) -> None:
        """Stops the daemon. Batches in hand stay valid, and peers wait for another daemon of the same name."""
        self._service.close()
        if _running.get(self._path, (None,))[0] is self._service:
            del _running[self._path]

    def __enter__(self: Handle) -> Handle:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _loaded(config: ConfigSource) -> Config:
    return config if isinstance(config, Config) else Config.load(config)
