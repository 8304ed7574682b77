"""Each daemon's share of a config's cameras and inputs, and of the producers that ask."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ringbatch.cluster.assignments import Assignments
from ringbatch.cluster.camera_plan import CameraPlan, Daemon
from ringbatch.cluster.site import SILENCE, Site
from ringbatch.daemon.config import Config
from ringbatch.ingest.inputs import Input
from ringbatch.video.camera.settings import CameraSettings

# A daemon gets cameras from working daemons only when it has been up for this long.
STEADY_AFTER = 10.0
# A source whose newest frame is older than this has stopped.
_RECENT = 10.0


class Share(NamedTuple):
    inputs: list[Input]
    cameras: dict[str, CameraSettings]


class Shares:
    def __init__(self) -> None:
        self.cameras = CameraPlan()
        self.sources = Assignments()
        self._still_until = -math.inf

    def adopt(self, sites: Sequence[Site], now: float) -> None:
        """Takes everything as the running daemons have it."""
        up = [site for site in sites if site.up]
        self.cameras.adopt({site.name: _daemon(site, 0, now) for site in up}, now)
        for site in up:
            assert site.report
            for source in {*_sending_to(site), *site.report.inputs} - self.cameras.daemons.keys():
                self.sources.place(source, [site.name], now)
        self.sources.moves = 0

    def daemon_of(self, source: str, up: Collection[str], now: float) -> str:
        """A producer that has a camera's name joins that camera."""
        daemon = self.cameras.daemons.get(source)
        return daemon if daemon and daemon in up else self.sources.place(source, up, now)

    def divide(self, config: Config, generation: int, sites: Sequence[Site], now: float) -> dict[str, Share]:
        up = {site.name: site for site in sites if site.up}
        if not up:  # It may be the coordinator that is cut off. The first daemon that it hears again must not get all.
            self._still_until = now + SILENCE
        self.sources.age({source for site in up.values() for source in _sending_to(site)}, now)
        if now >= self._still_until:
            self.cameras.update(config.cameras, {name: _daemon(up[name], generation, now) for name in up}, now)
        shares = {site.name: Share([], {}) for site in sites}
        objections = {site.name: site.objections for site in sites}
        for camera, daemon in self.cameras.daemons.items():
            # A daemon refuses its share whole, so one camera that it can't open would keep all its others dark.
            if camera in config.cameras and daemon in shares and camera not in objections[daemon]:
                shares[daemon].cameras[camera] = config.cameras[camera]
        for given in config.inputs:
            known = self.sources.daemons.get(given.source)
            among = up if now >= self._still_until else [known] if known in shares else []
            if among:
                shares[self.sources.place(given.source, among, now)].inputs.append(given)
        return shares


def _daemon(site: Site, generation: int, now: float) -> Daemon:
    assert site.status
    steady = site.models.ready and now >= site.up_since + STEADY_AFTER
    return Daemon(site.cores, site.status["cameras"], site.refused(generation) or bool(site.objections), steady)


def _sending_to(site: Site) -> set[str]:
    assert site.status
    streams = site.status["streams"].values()
    return {row["source"] for stream in streams for row in stream["producers"]} | {
        row["source"] for stream in streams for row in stream["sources"] if (row["age"] or 0) < _RECENT
    }
