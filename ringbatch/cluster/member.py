"""What runs in a daemon's Ray actor: a `Server`, which follows one coordinator at a time."""

import contextlib
import math
import threading
import time
from typing import Any, NamedTuple

from ringbatch.daemon.config import Config
from ringbatch.daemon.process import dedicate
from ringbatch.daemon.server import Server
from ringbatch.errors import Error, ResourceError
from ringbatch.ingest.decoding.camera import check_can_open
from ringbatch.protocol.dialer import status
from ringbatch.video.camera.settings import CameraSettings

# A coordinator asks for reports several times a second. One that hasn't for this long can be succeeded.
LEASE = 3.0


class Superseded(ResourceError):
    """Another coordinator has this daemon."""


class Report(NamedTuple):
    status: dict[str, Any] | None  # None if the daemon has yet to be started, as after Ray has restarted the actor.
    inputs: list[str]  # Each input is named by its source.
    coordinator: str
    unattended: float  # Seconds since its coordinator last called.


class Member:
    """It takes calls on several threads, so that a long reload is not mistaken for a dead node."""

    def __init__(self) -> None:
        self._server: Server | None = None
        self._inputs: list[str] = []
        self._coordinator, self._called_at = "", -math.inf
        self._changing = threading.Lock()

    def check(self, cameras: dict[str, CameraSettings]) -> dict[str, Error]:
        """The cameras for which this node lacks a package or a variable."""
        objections = {}
        for name, camera in cameras.items():
            try:
                check_can_open(name, camera)
            except Error as error:
                objections[name] = error
        return objections

    def follow(self, coordinator: str, config: Config) -> None:
        """Starts or reloads the daemon. Not in `__init__`, since Ray never retries that."""
        self._attend(coordinator)
        with self._changing:
            if server := self._running():
                server.reload(config)
            else:
                self._server = Server(config)
                dedicate()
            self._inputs = [given.source for given in config.inputs]

    def report(self, coordinator: str | None) -> Report:
        """Anyone may ask without a name."""
        if coordinator:
            self._attend(coordinator)
        server = self._running()
        described = status(server.name) if server else None
        return Report(described, self._inputs, self._coordinator, time.monotonic() - self._called_at)

    def close(self) -> None:
        with self._changing:
            if self._server:
                self._server.close()

    def _running(self) -> Server | None:
        with contextlib.suppress(Error):  # The daemon has logged its failure.
            if (server := self._server) and not server.wait(0):
                return server
        return None

    def _attend(self, coordinator: str) -> None:
        if coordinator != self._coordinator and time.monotonic() - self._called_at < LEASE:
            raise Superseded(f"another coordinator, {self._coordinator}, has taken over this cluster.")
        self._coordinator, self._called_at = coordinator, time.monotonic()
