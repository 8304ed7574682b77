"""What runs in a daemon's Ray actor."""

import contextlib
from typing import Any

from ringbatch.daemon.config import Config
from ringbatch.daemon.process import dedicate
from ringbatch.daemon.server import Server
from ringbatch.errors import Error
from ringbatch.protocol.dialer import status


class Member:
    def __init__(self) -> None:
        self._server: Server | None = None
        self._config: Config | None = None

    def report(self, config: Config) -> dict[str, Any]:
        """Starts the daemon if it isn't running. Not in `__init__`, since Ray never retries that."""
        if not self._server:
            self._server = Server(config)
            dedicate()
        elif config != self._config:
            with contextlib.suppress(Error):  # Its status has the cause.
                self._server.reload(config)
        self._config = config
        try:
            self._server.wait(0)
        except Error:
            self._server = None
            raise
        return status(self._server.name)

    def close(self) -> None:
        if self._server:
            self._server.close()
