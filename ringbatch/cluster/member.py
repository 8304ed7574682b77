"""What runs in a daemon's Ray actor."""

import contextlib
from concurrent.futures import Future
from typing import Any

from ringbatch.daemon.config import Config
from ringbatch.daemon.process import dedicate
from ringbatch.daemon.server import Server
from ringbatch.errors import Error
from ringbatch.ingest.inputs import Input
from ringbatch.ingest.subscriber import Listener
from ringbatch.protocol.dialer import status


class _Daemon(Server):
    """Its inputs come and go, as the coordinator moves them."""

    def read_only(self, inputs: dict[int, Input]) -> None:
        if inputs.keys() != self._listeners.keys():
            done: Future[None] = Future()
            self._loop.post(lambda: self._swap(inputs, done))
            done.result(timeout=10)

    def _host(self, config: Config, cleanup: contextlib.ExitStack) -> None:
        super()._host(config, cleanup)
        self._access = config.access
        self._listeners: dict[int, Listener] = {}
        cleanup.callback(self._swap, {}, Future())

    def _swap(self, inputs: dict[int, Input], done: Future[None]) -> None:
        for number in self._listeners.keys() - inputs.keys():
            self._listeners.pop(number).close()
        for number in inputs.keys() - self._listeners.keys():
            try:
                self._listeners[number] = Listener(
                    inputs[number], self._loop, self._access, self._streams, self._refusals
                )
            except Error as error:
                self._refusals.add(error)
        self.inputs = [listener.endpoint for listener in self._listeners.values()]
        done.set_result(None)


class Member:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._daemon: _Daemon | None = None

    def report(self, inputs: dict[int, Input]) -> dict[str, Any]:
        """Starts the daemon if it isn't running. Not in `__init__`, since Ray never retries that."""
        if not self._daemon:
            self._daemon = _Daemon(self._config)
            dedicate()
        try:
            self._daemon.wait(0)
        except Error:
            self._daemon = None
            raise
        self._daemon.read_only(inputs)
        return status(self._daemon.name)

    def close(self) -> None:
        if self._daemon:
            self._daemon.close()
