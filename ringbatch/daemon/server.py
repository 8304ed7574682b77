"""The public daemon."""

import gc
import logging
import os
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from ringbatch import forks
from ringbatch.daemon.config import Config
from ringbatch.daemon.metrics import Metrics
from ringbatch.daemon.report import describe
from ringbatch.daemon.served_stream import ServedStream
from ringbatch.daemon.unix_listener import Claim, UnixListener
from ringbatch.errors import ResourceError
from ringbatch.ingest.loop import Loop
from ringbatch.ingest.pull import Pull
from ringbatch.ingest.refusals import Refusals
from ringbatch.ingest.router import Router
from ringbatch.ingest.subscriber import Listener
from ringbatch.ingest.zmq_auth import ZmqAuth

log = logging.getLogger("ringbatch")


class Server:
    """The daemon, on a thread. `config` is a TOML file or a dict of the same shape. Peers can connect on return."""

    def __init__(self, config: str | os.PathLike[str] | Mapping[str, Any] | Config) -> None:
        settings = config if isinstance(config, Config) else Config.load(config)
        self.name = settings.name
        self.listen: list[str] = []
        self.pull: list[str] = []
        self.inputs: list[str] = []
        self.metrics: str | None = None
        self._started = time.monotonic()
        self._stopping = False
        self._failure: Exception | None = None
        self._refusals = Refusals()
        self._streams: dict[str, ServedStream] = {}
        with ExitStack() as cleanup:
            self._open(settings, cleanup)
            self._thread = threading.Thread(target=self._run, args=(cleanup.pop_all(),), name="ringbatch", daemon=True)
        self._stopped = threading.Event()
        self._closing = threading.Lock()
        self._thread.start()
        forks.disown_in_children(self)

    def wait(self, timeout: float | None = None) -> bool:
        """Waits for the daemon to stop, and says whether it has. If it stopped on a failure, that is raised."""
        stopped = self._stopped.wait(timeout)
        if failure := self._failure:
            raise ResourceError(f"the daemon failed: {failure!r}") from failure
        return stopped

    def close(self) -> None:
        """Stops the daemon. Batches in hand stay valid, and peers wait for another daemon of the same name."""
        with self._closing:
            if not self._stopping:
                self._stopping = True
                self._loop.post(lambda: None)
                self._thread.join()
                gc.collect()  # Peers and streams refer to each other, and rings are too large to leave lying about.

    def disown(self) -> None:
        self._stopping = True

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self, config: Config, cleanup: ExitStack) -> None:
        claim = Claim(config.name, config.access)
        cleanup.callback(claim.close)
        loop = self._loop = Loop()
        cleanup.callback(loop.close)
        self._host(config, cleanup)
        if config.metrics:
            self.metrics = cleanup.enter_context(Metrics(config.name, config.metrics)).url
        UnixListener(claim, loop, self._streams, self._refusals, self._describe, cleanup)

    def _host(self, config: Config, cleanup: ExitStack) -> None:
        loop, streams, refusals = self._loop, self._streams, self._refusals
        cleanup.callback(streams.clear)
        for name, ring in config.streams.items():
            streams[name] = ServedStream(name, ring, loop)
            cleanup.callback(streams[name].close)
        guard = ZmqAuth(loop, config.access, refusals)
        cleanup.callback(guard.context.destroy, 0)
        self.listen = [Router(guard, endpoint, streams).endpoint for endpoint in config.listen]
        for endpoint, names in config.pull:
            self.pull.append(Pull(guard, endpoint, {name: streams[name] for name in names}).endpoint)
            if len(names) > 1 and any(config.streams[name].overflow == "block" for name in names):
                log.warning('%s is shared: a full "block" stream will stall the others that are sent to it.', endpoint)
        for settings in config.inputs:
            listener = Listener(settings, loop, config.access, streams, refusals)
            cleanup.callback(listener.close)
            self.inputs.append(listener.endpoint)

    def _run(self, cleanup: ExitStack) -> None:
        try:
            with cleanup:
                while not self._stopping:
                    self._loop.turn()
        except Exception as failure:
            log.exception("the daemon failed.")
            self._failure = failure
        finally:
            self._stopped.set()

    def _describe(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "listen": self.listen,
            "pull": self.pull,
            "inputs": self.inputs,
            "metrics": self.metrics,
            "uptime": time.monotonic() - self._started,
            "refused": self._refusals.count,
            "last_refusal": self._refusals.last,
            "streams": {name: describe(hosted) for name, hosted in self._streams.items()},
        }
