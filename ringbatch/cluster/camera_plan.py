"""What each camera costs, and when cameras move. Plain state: times and the daemons' reports are passed in."""

import math
import statistics
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ringbatch.cluster.placement import balance, place

# Opening a camera costs more than reading it, so its first seconds on a daemon are not measured.
WARM_UP = 5.0
# Loads are averaged over about this many seconds.
MEMORY = 10.0
# Cameras move for balance only this long after the last change, when its effect has been measured.
REST = 15.0
# In cores. Differences below this are noise, and not worth a break in a camera's frames.
LIGHTEST = 0.01


class Daemon(NamedTuple):
    """One that is up."""

    cores: float
    cameras: Mapping[str, Mapping[str, Any]]  # As in its status.
    refusing: bool = False  # It has refused its share, so it gets no cameras that another could take.
    steady: bool = True  # It has been up for a while, with its models.


class _Reading(NamedTuple):
    daemon: str
    since: float
    last: float


class _Average(NamedTuple):
    load: float = 0.0
    seconds: float = 0.0

    def including(self, load: float, seconds: float) -> "_Average":
        span = min(self.seconds + seconds, max(MEMORY, seconds))
        return _Average(self.load + (load - self.load) * seconds / span, span) if span else self


class CameraPlan:
    def __init__(self) -> None:
        self.daemons: dict[str, str] = {}  # By camera. Replaced, never changed.
        self.moves = 0
        self._measured: dict[str, _Average] = {}
        self._readings: dict[str, _Reading] = {}
        self._rested_at = -math.inf

    def adopt(self, up: Mapping[str, Daemon], now: float) -> None:
        """Starts from where cameras are running."""
        self.daemons = {camera: name for name, daemon in up.items() for camera in daemon.cameras}
        self._rested_at = now + REST

    def update(self, cameras: Collection[str], up: Mapping[str, Daemon], now: float) -> None:
        if not up:
            return
        self._measure(cameras, up, now)
        loads = self._loads(cameras)
        cores = {name: daemon.cores for name, daemon in up.items()}
        placed = self.daemons
        if willing := {name: daemon.cores for name, daemon in up.items() if not daemon.refusing}:
            kept = {
                camera: name
                for camera, name in placed.items()
                if camera in loads and name in up and name not in willing and camera in up[name].cameras
            }
            placed = kept | place({camera: loads[camera] for camera in loads if camera not in kept}, willing, placed)
        else:
            placed = place(loads, cores, placed)
        if placed == self.daemons and now >= self._rested_at:
            placed = balance(loads, {name: willing[name] for name in willing if up[name].steady}, placed)
        if placed != self.daemons:
            self.moves += sum(self.daemons.get(camera, name) != name for camera, name in placed.items())
            self.daemons, self._rested_at = placed, now + REST

    def _loads(self, cameras: Collection[str]) -> dict[str, float]:
        """A camera that is down keeps its last load, and one that has never been measured counts as the average."""
        known = {camera: average.load for camera, average in self._measured.items()}
        usual = statistics.fmean(known.values()) if known else LIGHTEST
        return {camera: max(LIGHTEST, known.get(camera, usual)) for camera in cameras}

    def _measure(self, cameras: Collection[str], up: Mapping[str, Daemon], now: float) -> None:
        measured = {camera: average for camera, average in self._measured.items() if camera in cameras}
        readings = {}
        for camera, name in self.daemons.items():
            row = up[name].cameras.get(camera) if name in up else None
            if camera in cameras and row and row["state"] == "live":
                old = self._readings.get(camera)
                since, last = (old.since, old.last) if old and old.daemon == name else (now, now)
                readings[camera] = _Reading(name, since, now)
                if now - since >= WARM_UP:
                    measured[camera] = measured.get(camera, _Average()).including(row["cpu"], now - last)
        self._measured, self._readings = measured, readings
