"""Keeps a site on each live node or GPU, from a thread of its own, and knows where each source belongs."""

import dataclasses
import itertools
import logging
import threading
import time
from collections import Counter
from typing import Any

import ray

from ringbatch import deadline
from ringbatch.cluster.assignments import Assignments
from ringbatch.cluster.site import Models, Site
from ringbatch.daemon.config import Config
from ringbatch.errors import Error, ResourceError
from ringbatch.ingest.inputs import Input
from ringbatch.protocol import address

log = logging.getLogger("ringbatch")

_ROUND = 0.25
_FIRST_ANSWER = 120.0
_DEAD_SITES_SHOWN = 64
_LOG_PAUSE = 5.0


class Fleet:
    def __init__(self, config: Config, per: str, models: Models) -> None:
        if not ray.is_initialized():
            ray.init()
        self.config, self._models = config, models
        wants_gpus = any(ring.device not in ("cpu", "pinned") for ring in config.streams.values())
        self._per_gpu = per == "gpu" or (per == "auto" and wants_gpus and "GPU" in ray.cluster_resources())
        self._numbers = itertools.count()
        self._assignments = Assignments()
        self._lock = threading.Lock()  # Of the assignments. It is never held across a call to Ray.
        self.sites: list[Site] = []  # Replaced, never changed, so that any thread may read it.
        self._stopping = threading.Event()
        self._quiet_until = 0.0
        self._thread = threading.Thread(target=self._run, name="ringbatch fleet", daemon=True)
        try:
            self._await_first_answers()
        except BaseException:
            self._close_sites()
            raise
        self._thread.start()

    def where(self, source: str) -> dict[str, Any]:
        up = self._reports()
        with self._lock:
            report = up[self._assignments.place(source, up, time.monotonic())]
        return {"name": report["name"], "listen": report["listen"][0], "pull": report["pull"]}

    def describe(self) -> dict[str, Any]:
        """Streams are named DAEMON/STREAM, so that all that shows a daemon's status can show a cluster's."""
        with self._lock:
            placed, moves = dict(self._assignments.daemons), self._assignments.moves
        loads = Counter(placed.values())
        return {
            "streams": {
                f"{daemon}/{name}": stream
                for daemon, report in self._reports().items()
                for name, stream in report["streams"].items()
            },
            "daemons": [_described(site, loads[site.name]) for site in self.sites],
            "placed": placed,
            "moves": moves,
        }

    def close(self) -> None:
        self._stopping.set()
        self._thread.join()
        if ray.is_initialized():
            self._close_sites()

    def _reports(self) -> dict[str, dict[str, Any]]:
        """Of the daemons that are up."""
        return {site.name: site.report for site in self.sites if site.up and site.report}

    def _close_sites(self) -> None:
        live = [site for site in self.sites if not site.gone]
        if stopping := [asked for site in live if (asked := site.stop())]:
            ray.wait(stopping, num_returns=len(stopping), timeout=5)
        for site in live:
            site.close()

    def _await_first_answers(self) -> None:
        until = deadline.after(_FIRST_ANSWER)
        self._follow_nodes()
        if not self.sites:
            raise ResourceError(f"no node of the Ray cluster has a {'GPU' if self._per_gpu else 'CPU'} for a daemon.")
        while waiting := [site for site in self.sites if not site.up]:
            if failed := next((site for site in waiting if isinstance(site.error, Error)), None):
                raise ResourceError(f"{failed.name} can't start on node {failed.node[:8]}: {failed.error}")
            if deadline.passed(until):
                cause = waiting[0].error or "Does another job hold its GPU?"
                raise ResourceError(f"{waiting[0].name} didn't start on node {waiting[0].node[:8]} in time. {cause}")
            time.sleep(_ROUND / 5)
            for site in self.sites:
                site.tend(self._config_at(site, []))

    def _run(self) -> None:
        while not self._stopping.wait(_ROUND) and ray.is_initialized():
            try:
                self._follow_nodes()
            except Exception as error:  # Such as Ray's head being out of reach. The daemons go on meanwhile.
                self._log_trouble(error)
            try:
                inputs = self._spread_inputs()
            except Error as error:
                self._log_trouble(error)
                continue
            for site in self.sites:
                if not site.gone:
                    site.tend(self._config_at(site, inputs.get(site.name, [])))

    def _log_trouble(self, error: Exception) -> None:
        if deadline.passed(self._quiet_until):
            self._quiet_until = deadline.after(_LOG_PAUSE)
            log.error("can't look after the cluster.", exc_info=error)

    def _follow_nodes(self) -> None:
        nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        for site in self.sites:
            if not site.gone and site.node not in nodes:
                log.warning("the node of %s has died. Its sources move to the other daemons.", site.name)
                site.close()
        sites = [site for site in self.sites if site.gone][-_DEAD_SITES_SHOWN:]
        sites += [site for site in self.sites if not site.gone]
        for node in nodes.keys() - {site.node for site in sites}:
            resources, host = nodes[node]["Resources"], nodes[node]["NodeManagerAddress"]
            count = int(resources.get("GPU", 0)) if self._per_gpu else int("CPU" in resources)
            names = [address.daemon_name(f"{self.config.name}-{next(self._numbers)}") for _ in range(count)]
            sites += [Site(name, node, host, self._per_gpu, self._models) for name in names]
        self.sites = sites

    def _config_at(self, site: Site, inputs: list[Input]) -> Config:
        """Each daemon picks free ports. Producers learn them from the coordinator, which has the config's own."""
        config, host = self.config, site.host

        def like(endpoint: str) -> str:
            return (
                "tcp://127.0.0.1:*" if address.is_local(endpoint) else f"tcp://{f'[{host}]' if ':' in host else host}:*"
            )

        return dataclasses.replace(
            config,
            name=site.name,
            listen=[like(min(config.listen, key=address.is_local))],
            pull=[(like(endpoint), streams) for endpoint, streams in config.pull],
            inputs=inputs,
            metrics=None,
        )

    def _spread_inputs(self) -> dict[str, list[Input]]:
        """An input is a source that a daemon fetches. Also notes which other sources are still there."""
        up = self._reports()
        streams = [stream for report in up.values() for stream in report["streams"].values()]
        active = {row["source"] for stream in streams for row in stream["producers"]}
        active |= {row["source"] for stream in streams for row in stream["sources"] if (row["age"] or 0) < 10}
        spread: dict[str, list[Input]] = {}
        with self._lock:
            self._assignments.age(active, now := time.monotonic())
            for given in self.config.inputs if up else ():
                spread.setdefault(self._assignments.place(given.source, up, now), []).append(given)
        return spread


def _described(site: Site, sources: int) -> dict[str, Any]:
    report = site.report or {"listen": [None], "streams": {}, "refused": 0, "last_refusal": None}
    return {
        "name": site.name,
        "node": site.node,
        "state": "up" if site.up else "dead" if site.gone else "down",
        "listen": report["listen"][0],
        "sources": sources,
        "unread": sum(stream["unread"] for stream in report["streams"].values()),
        "refused": report["refused"],
        "last_refusal": report["last_refusal"],
        "error": str(site.error) if site.error else site.model_error,
    }
