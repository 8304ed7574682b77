"""Keeps a site on each live node or GPU, from a thread of its own, and gives each its share of the config."""

import atexit
import contextlib
import dataclasses
import logging
import os
import socket
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable
from typing import Any

import ray

from ringbatch.cluster import actors
from ringbatch.cluster.actors import Seat
from ringbatch.cluster.member import LEASE
from ringbatch.cluster.models import ModelSettings
from ringbatch.cluster.report import describe
from ringbatch.cluster.shares import Shares
from ringbatch.cluster.site import SILENCE, Orders, Site
from ringbatch.daemon.config import Config
from ringbatch.errors import Error, ResourceError, quoted
from ringbatch.protocol import address
from ringbatch.runtime import deadline, forks
from ringbatch.video.camera.settings import CameraSettings

log = logging.getLogger("ringbatch")

_ROUND = 0.25
_FIRST_ANSWER = 120.0
# A restarted coordinator waits this long for a daemon that was running, before it moves that daemon's cameras.
_ADOPTION = 10.0
_RELOAD = 100.0
_DEAD_SITES_SHOWN = 64
_LOG_PAUSE = 5.0


class Fleet:
    def __init__(self, config: Config, per: str, models: ModelSettings, fail: Callable[[Error], None]) -> None:
        if not ray.is_initialized():
            ray.init()
        self.config, self._generation, self._models, self._fail = config, 0, models, fail
        wants_gpus = any(ring.device not in ("cpu", "pinned") for ring in config.streams.values())
        self._per_gpu = per == "gpu" or (per == "auto" and wants_gpus and "GPU" in ray.cluster_resources())
        self._identity = f"pid {os.getpid()} on {socket.gethostname()} ({uuid.uuid4().hex[:8]})"
        self._lock = threading.Lock()  # It guards the config and shares, never across a call to Ray.
        self._shares = Shares()
        self.sites: list[Site] = []  # Replaced, never changed, so that any thread may read it.
        self._left_running = actors.seats(config.name)
        self.adopted = bool(self._left_running)
        self._next_number = max((seat.number + 1 for seat in self._left_running), default=0)
        self._stopping = threading.Event()
        self._quiet_until, self._tended_at = 0.0, time.monotonic()
        self._thread = threading.Thread(target=self._run, name="ringbatch fleet", daemon=True)

    def start(self) -> None:
        if not any(_seats_on(node, self._per_gpu) for node in _live_nodes().values()):
            raise self._no_seat()  # Before adopting, which would end the daemons that don't fit.
        if self.adopted:
            self._adopt()
        if not any(site.up for site in self.sites):
            self.adopted = False
            self._start_afresh()
        # A fleet that is running can do without a node that lacks something.
        objections = self._objections(self.config.cameras)
        if objections and (not self.adopted or len(objections) == sum(site.up for site in self.sites)):
            raise objections[0]
        self._thread.start()
        atexit.register(self.close)
        forks.disown_in_children(self)
        if refusal := self._await_following(0):
            if not self.adopted:
                raise refusal
            log.error("%s", refusal)

    def change_to(self, config: Config) -> None:
        """Returns when every daemon that is up has the config. If one refuses it, all go back."""
        fresh = {name: camera for name, camera in config.cameras.items() if camera != self.config.cameras.get(name)}
        if objections := self._objections(fresh):
            raise objections[0]
        with self._lock:
            old, placed, moves = self.config, self._shares.cameras.daemons, self._shares.cameras.moves
            self.config, self._generation = config, self._generation + 1
        if refusal := self._await_following(self._generation):
            with self._lock:
                self._shares.cameras.daemons, self._shares.cameras.moves = placed, moves
                self.config, self._generation = old, self._generation + 1
            self._await_following(self._generation)
            raise refusal

    def where(self, source: str) -> dict[str, Any]:
        with self._lock:
            up = {site.name: site.status for site in self.sites if site.up and site.status}
            status = up[self._shares.daemon_of(source, up, time.monotonic())]
        return {"name": status["name"], "listen": status["listen"][0], "pull": status["pull"]}

    def describe(self) -> dict[str, Any]:
        with self._lock:
            return describe(self.config, self.sites, self._shares, time.monotonic() - self._tended_at)

    def close(self, leave_running: bool = False) -> None:
        atexit.unregister(self.close)
        if self._stopping.is_set():
            return
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()
        if ray.is_initialized() and not leave_running and not any(site.superseded for site in self.sites):
            if stopping := [asked for site in self.sites if not site.gone and (asked := site.stop())]:
                ray.wait(stopping, num_returns=len(stopping), timeout=5)
            for site in self.sites:
                site.gone = True
            actors.vacate(self.config.name, actors.seats(self.config.name))

    def disown(self) -> None:
        atexit.unregister(self.close)

    def _start_afresh(self) -> None:
        """Cameras are given out only when all daemons are up, or the first would get them all."""
        until = deadline.after(_FIRST_ANSWER)
        self._follow_nodes()
        while waiting := [site for site in self.sites if not site.up and not site.gone]:
            for site in waiting:
                if site.refusal:
                    raise ResourceError(f"{site.name} can't start on node {site.seat.node[:8]}: {site.refusal.error}")
            if deadline.passed(until):
                late, cause = waiting[0], waiting[0].error or "Does another job hold its GPU?"
                raise ResourceError(f"{late.name} didn't start on node {late.seat.node[:8]} in time. {cause}")
            time.sleep(_ROUND / 5)
            self._follow_nodes()  # Ray lists a node as alive for some time after its death.
            for site in self.sites:
                if not site.gone:
                    site.tend(Orders(-1, _config_at(site, self.config, inputs=[], cameras={})))
        if all(site.gone for site in self.sites):
            raise self._no_seat()

    def _adopt(self) -> None:
        """Changes nothing until it knows what each daemon is doing, and that their last coordinator has gone."""
        nodes, until = _live_nodes(), deadline.after(_ADOPTION)
        fitting = [seat for seat in self._left_running if seat.node in nodes and seat.on_gpu == self._per_gpu]
        watched = [self._site(seat, nodes[seat.node]) for seat in self._left_running if seat.node in nodes]
        while True:
            for site in watched:
                site.tend(None)
            attended = [site.report for site in watched if site.report and site.report.unattended < LEASE]
            if deadline.passed(until) or (not attended and all(site.report for site in watched)):
                break
            time.sleep(_ROUND / 5)
        if attended:
            raise ResourceError(
                f"the cluster {quoted(self.config.name)} has a coordinator already: {attended[0].coordinator}. "
                "Stop that one, or give this config another name."
            )
        actors.vacate(self.config.name, set(self._left_running) - set(fitting))
        self.sites = [site for site in watched if site.seat in fitting]
        for site in self.sites:
            site.adopt()
        self._shares.adopt(self.sites, time.monotonic())
        self._follow_nodes()

    def _objections(self, cameras: dict[str, CameraSettings]) -> list[Error]:
        """Any camera may move to any daemon, so all are asked before any changes."""
        asked = {site.check(cameras): site for site in self.sites if site.up and cameras}
        objections = []
        for answer in ray.wait(list(asked), num_returns=len(asked), timeout=SILENCE)[0] if asked else ():
            with contextlib.suppress(ray.exceptions.RayError):  # A daemon that has just died has no say.
                objections += [asked[answer].blamed(error) for error in ray.get(answer).values()][:1]
        return objections

    def _await_following(self, generation: int) -> Error | None:
        until = deadline.after(_RELOAD)
        while self._thread.is_alive() and not deadline.passed(until):
            up = [site for site in self.sites if site.up]
            for site in up:
                if (refusal := site.refusal) and refusal.generation == generation:
                    return site.blamed(refusal.error)
            if all((orders := site.followed) and orders.generation == generation for site in up):
                break
            time.sleep(_ROUND / 5)
        return None

    def _run(self) -> None:
        while ray.is_initialized() and not self._stopping.is_set():
            for step in (self._follow_nodes, self._give_orders):
                try:
                    step()
                except Exception as error:  # Such as Ray's head being out of reach. The daemons go on meanwhile.
                    if deadline.passed(self._quiet_until):
                        self._quiet_until = deadline.after(_LOG_PAUSE)
                        log.error("can't look after the cluster.", exc_info=error)
            if any(site.superseded for site in self.sites):
                return self._fail(ResourceError("another coordinator has taken over this cluster."))
            self._stopping.wait(_ROUND)

    def _give_orders(self) -> None:
        with self._lock:
            config, generation = self.config, self._generation
            shares = self._shares.divide(config, generation, self.sites, time.monotonic())
        for site in self.sites:
            if not site.gone:
                inputs, cameras = shares[site.name]
                site.tend(Orders(generation, _config_at(site, config, inputs=inputs, cameras=cameras)))
                site.vet(config.cameras)
        self._tended_at = time.monotonic()

    def _follow_nodes(self) -> None:
        nodes = _live_nodes()
        dead = [site for site in self.sites if not site.gone and site.seat.node not in nodes]
        for site in dead:
            log.warning("the node of %s has died.", site.name)
            site.gone = True
        live = [site for site in self.sites if not site.gone]
        self.sites = [site for site in self.sites if site.gone][-_DEAD_SITES_SHOWN:] + live
        seated = Counter(site.seat.node for site in live)
        for identity, node in nodes.items():
            for _ in range(_seats_on(node, self._per_gpu) - seated[identity]):
                seat = Seat(self.config.name, self._next_number, identity, self._per_gpu)
                address.daemon_name(seat.daemon)
                self._next_number += 1
                self.sites = [*self.sites, self._site(seat, node)]
        if dead:
            actors.vacate(self.config.name, [site.seat for site in dead])
        if not self.sites:
            raise self._no_seat()

    def _no_seat(self) -> Error:
        return ResourceError(f"no node of the Ray cluster has a {'GPU' if self._per_gpu else 'CPU'} for a daemon.")

    def _site(self, seat: Seat, node: dict[str, Any]) -> Site:
        cores = max(1, node["Resources"].get("CPU", 0)) / max(1, _seats_on(node, seat.on_gpu))
        return Site(seat, node["NodeManagerAddress"], cores, self._models, self._identity)


def _live_nodes() -> dict[str, dict[str, Any]]:
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}


def _seats_on(node: dict[str, Any], per_gpu: bool) -> int:
    return int(node["Resources"].get("GPU", 0)) if per_gpu else int("CPU" in node["Resources"])


def _config_at(site: Site, config: Config, **share: Any) -> Config:
    """Each daemon picks free ports. Producers learn them from the coordinator, which has the config's own."""
    host = f"[{site.host}]" if ":" in site.host else site.host

    def like(endpoint: str) -> str:
        return f"tcp://{'127.0.0.1' if address.is_local(endpoint) else host}:*"

    return dataclasses.replace(
        config,
        name=site.name,
        listen=[like(min(config.listen, key=address.is_local))],
        pull=[(like(endpoint), streams) for endpoint, streams in config.pull],
        metrics=None,
        origin=None,
        **share,
    )
