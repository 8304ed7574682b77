"""A name, a Unix socket and a loop on a thread: what a daemon and a cluster's coordinator have in common."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Protocol, TypeAlias

from ringbatch.daemon.config import Config
from ringbatch.daemon.metrics import Metrics
from ringbatch.daemon.served_stream import ServedStream
from ringbatch.daemon.unix_listener import Claim, UnixListener
from ringbatch.errors import ClosedError, ConfigError, Error, ResourceError, needing_descriptors, quoted
from ringbatch.ingest.loop import Loop
from ringbatch.ingest.refusals import Refusals
from ringbatch.runtime import forks

log = logging.getLogger("ringbatch")


class Contents(Protocol):
    """What a service serves: a daemon's `Registry`, or a cluster's coordinator."""

    def stream(self, name: str) -> ServedStream: ...

    def prepare(self, config: Config) -> Any: ...

    def apply(self, config: Config, prepared: Any) -> dict[str, list[str]]: ...

    def addresses(self) -> dict[str, list[str]]: ...

    def describe(self) -> dict[str, Any]: ...


MakeContents: TypeAlias = Callable[[Loop, Refusals], AbstractContextManager[Contents]]


class Service:
    def __init__(self, config: Config, make_contents: MakeContents) -> None:
        self.config, self.refusals = config, Refusals()
        self.metrics: Metrics | None = None
        self._started = time.monotonic()
        self._stopping = False
        self._failure: Exception | None = None
        self._stopped: Future[None] = Future()
        self._changing = threading.Lock()
        with needing_descriptors(), ExitStack() as cleanup:
            claim = Claim(config.name, config.access)
            cleanup.callback(claim.close)
            self.loop = Loop(self.refusals.add_any)
            cleanup.callback(self.loop.close)
            self.contents = cleanup.enter_context(make_contents(self.loop, self.refusals))
            self.contents.apply(config, self.contents.prepare(config))
            self.addresses = self.contents.addresses()
            self.metrics = Metrics(config.name, config.metrics) if config.metrics else None
            cleanup.callback(lambda: self.metrics.close() if self.metrics else None)
            UnixListener(claim, self, cleanup)
            self._thread = threading.Thread(target=self._run, args=(cleanup.pop_all(),), name="ringbatch", daemon=True)
        self._thread.start()
        forks.disown_in_children(self)

    def stream(self, name: str) -> ServedStream:
        return self.contents.stream(name)

    def wait(self, timeout: float | None) -> bool:
        stopped = bool(wait([self._stopped], timeout).done)
        if failure := self._failure:
            raise ResourceError(f"the daemon failed: {failure!r}") from failure
        return stopped

    def reload(self, load: Callable[[], Config] | None = None) -> dict[str, list[str]]:
        """From any thread but the loop's. By default it reads the config's file again."""
        with self._changing:
            if self._stopping or self._stopped.done():
                raise ClosedError("this server is closed.")
            try:
                changes = self._change_to((load or self.config.read_again)())
            except Error as error:
                self.refusals.add(type(error)(f"the reload changed nothing: {error}"))
                raise
        log.info("reloaded: %s", changes)
        return changes

    def close(self) -> None:
        with self._changing:
            if not self._stopping:
                self._stopping = True
                self.loop.post(lambda: None)
                self._thread.join()

    def disown(self) -> None:
        self._stopping, self._changing = True, threading.Lock()

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.config.name,
            "metrics": self.metrics and self.metrics.url,
            "uptime": time.monotonic() - self._started,
            "refused": self.refusals.count,
            "last_refusal": self.refusals.last,
            **self.contents.describe(),
        }

    def _change_to(self, config: Config) -> dict[str, list[str]]:
        old = self.config
        for key, was, now in (("name", old.name, config.name), ("unix_group", old.access.gid, config.access.gid)):
            if was != now:
                raise ConfigError(f"{key} can't change from {quoted(was)} to {quoted(now)} without a restart.")
        with needing_descriptors(), ExitStack() as undo:
            metrics = self.metrics
            if config.metrics != old.metrics:
                metrics = Metrics(config.name, config.metrics) if config.metrics else None
                undo.callback(lambda: metrics.close() if metrics else None)
            prepared = self.contents.prepare(config)
            applying = self.loop.call(lambda: self.contents.apply(config, prepared))
            if applying not in wait([applying, self._stopped], return_when="FIRST_COMPLETED").done:  # type: ignore[arg-type]
                raise ClosedError("the server stopped during the reload.")
            changes = applying.result()
            undo.pop_all()
        for kind, its in (("added", metrics), ("removed", self.metrics)):
            if its and metrics is not self.metrics:
                changes[kind].append(f"metrics {its.url}")
        if self.metrics and self.metrics is not metrics:
            self.metrics.close()
        self.config, self.metrics, self.addresses = config, metrics, self.contents.addresses()
        return changes

    def _run(self, cleanup: ExitStack) -> None:
        try:
            with cleanup:
                while not self._stopping:
                    self.loop.turn()
        except Exception as failure:
            log.exception("the daemon failed.")
            self._failure = failure
        finally:
            self._stopped.set_result(None)
